use std::sync::atomic::{AtomicBool, Ordering};

use dist_core::device::Value;
use dist_core::{BufferPool, Error, Mode, Result};
use dist_train::Task;

use crate::boundary::{Floats, assemble, enter, leave, track};
use crate::host::External;
use crate::{Boundary, MeanLoss, Model};

impl Model {
    /// Makes the task, the inputs and the loss, that a [`Segmented`](crate::Segmented) trains on.
    /// `inputs` gives the first segment's input for some samples, and `loss` the mean loss of the
    /// last segment's output for them. A step fails if `loss` uses a weight of the model.
    pub fn task<'a, I: Boundary, O: Boundary, L: Into<MeanLoss>>(
        &self,
        inputs: impl Fn(&[usize]) -> candle_core::Result<I> + Send + Sync + 'a,
        loss: impl Fn(O, &[usize]) -> candle_core::Result<L> + Send + Sync + 'a,
    ) -> Task<'a> {
        self.task_of(inputs, loss)
    }

    /// Makes a task as [`Model::task`] does, for samples of any type that a [`Batch`](crate::Batch)
    /// gives.
    pub fn task_of<'a, S, I: Boundary, O: Boundary, L: Into<MeanLoss>>(
        &self,
        inputs: impl Fn(&[S]) -> candle_core::Result<I> + Send + Sync + 'a,
        loss: impl Fn(O, &[S]) -> candle_core::Result<L> + Send + Sync + 'a,
    ) -> Task<'a, S> {
        let model = self.clone();
        let is_checked = AtomicBool::new(!self.checks_gradient);
        Task::on_device(
            move |samples, _| Ok(leave(inputs(samples).external()?)?.0),
            move |context, outputs, samples, loss_factor| {
                let train = context.mode == Mode::Train;
                let key = context.key.at(context.first_sample as u64);
                let outputs = enter(outputs, &model.device(), train, context.buffers)?;
                model.prepare_pass(key)?;
                let mean: MeanLoss = loss(assemble(&outputs)?, samples).external()?.into();
                let sum = mean.sum(samples.len())?;
                if !train {
                    return Ok((sum, Vec::new()));
                }
                let store = mean.backward(sum, loss_factor)?;
                model.hand_over(&store, &mut |name, _| {
                    let reason = "the loss uses it, which only a segment may";
                    Err(Error::invalid(format_args!("parameter `{name}`"), reason))
                })?;
                let can_check = context.first_sample == 0 && sum.weight > 0.0;
                if can_check && !is_checked.swap(true, Ordering::Relaxed) {
                    let outputs = track(&outputs)?;
                    model.check("the loss", &outputs, &[], &mut || {
                        model.prepare_pass(key)?;
                        let trial: MeanLoss = loss(assemble(&outputs)?, samples).external()?.into();
                        Ok(vec![trial.mean])
                    })?;
                }
                Ok((sum, Floats::among(outputs).gradients(&store)?))
            },
        )
    }

    /// Adapts a closure on candle's tensors for
    /// [`Segmented::evaluate_sums`](crate::Segmented::evaluate_sums). `measure` takes the last
    /// segment's output for some samples, and adds their terms to the sums.
    pub fn measure<S, O: Boundary, F>(
        &self,
        mut measure: F,
    ) -> impl FnMut(Vec<Value>, &[S], &mut [f64]) -> Result<()> + Send + use<S, O, F>
    where
        F: FnMut(O, &[S], &mut [f64]) -> candle_core::Result<()> + Send,
    {
        let device = self.device();
        let pool = BufferPool::default();
        move |outputs, samples, sums| {
            let outputs = enter(outputs, &device, false, &pool)?;
            measure(assemble(&outputs)?, samples, sums).external()
        }
    }
}
