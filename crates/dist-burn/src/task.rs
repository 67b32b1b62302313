use std::sync::atomic::{AtomicBool, Ordering};

use burn::module::Module;
use dist_core::device::Value;
use dist_core::{BoxError, BufferPool, Error, Mode};
use dist_train::Task;

use crate::boundary::{enter, leave};
use crate::{Boundary, MeanLoss, Model};

fn uses_a_weight(closure: &str) -> Error {
    let reason = format_args!(
        "the task's closure for {closure} uses a tensor that requires a gradient, such as a weight of \
         the model, and only segments' gradients are kept. Compute that term in a segment, and pass \
         it on as one more output. If it is meant as a constant, give it \
         `.detach().set_require_grad(false)`"
    );
    Error::invalid("the gradient is cut", reason)
}

impl<M: Module> Model<M> {
    /// Makes the task, the inputs and the loss, that a [`Segmented`](crate::Segmented) trains on.
    /// `inputs` gives the first segment's input for some samples, and `loss` the mean loss of the
    /// last segment's output for them. Neither may use a weight of the model, whose gradient would
    /// be lost: the first step fails if one of them uses any tensor that requires a gradient. For
    /// that test, `loss` is called once more.
    pub fn task<'a, I, O, L, Inputs, Judge>(&self, inputs: Inputs, loss: Judge) -> Task<'a>
    where
        I: Boundary,
        O: Boundary,
        L: Into<MeanLoss>,
        Inputs: Fn(&[usize]) -> Result<I, BoxError> + Send + Sync + 'a,
        Judge: Fn(O, &[usize]) -> Result<L, BoxError> + Send + Sync + 'a,
    {
        self.task_of(inputs, loss)
    }

    /// Makes a task as [`Model::task`] does, for samples of any type that a [`Batch`](crate::Batch)
    /// gives.
    pub fn task_of<'a, S, I, O, L, Inputs, Judge>(&self, inputs: Inputs, loss: Judge) -> Task<'a, S>
    where
        I: Boundary,
        O: Boundary,
        L: Into<MeanLoss>,
        Inputs: Fn(&[S]) -> Result<I, BoxError> + Send + Sync + 'a,
        Judge: Fn(O, &[S]) -> Result<L, BoxError> + Send + Sync + 'a,
    {
        let devices = [self.device.clone().without_autodiff(), self.device.clone()];
        let is_checked = AtomicBool::new(false);
        Task::on_device(
            move |samples, _| {
                let (tensors, floats) = leave(inputs(samples).map_err(Error::external)?)?;
                if floats.is_tracked() { Err(uses_a_weight("the inputs")) } else { Ok(tensors) }
            },
            move |context, outputs, samples, loss_factor| {
                let train = context.mode == Mode::Train;
                let pool = context.buffers;
                let is_check_due = train && !is_checked.swap(true, Ordering::Relaxed);
                let copies = outputs.iter().filter(|_| is_check_due).map(|it| it.duplicate(pool));
                let copies = copies.collect::<Result<_, _>>()?;
                let (output, floats) = enter(outputs, &devices[usize::from(train)], train, pool)?;
                let mean: MeanLoss = loss(output, samples).map_err(Error::external)?.into();
                let (sum, store) = mean.backward(samples.len(), loss_factor)?;
                if is_check_due {
                    // With constant outputs, only a weight can make the loss need a gradient.
                    let (constant, _) = enter(copies, &devices[1], false, pool)?;
                    if loss(constant, samples).map_err(Error::external)?.into().is_tracked() {
                        return Err(uses_a_weight("the loss"));
                    }
                }
                Ok((sum, floats.gradients(store)?))
            },
        )
    }

    /// Adapts a closure on burn's tensors for
    /// [`Segmented::evaluate_sums`](crate::Segmented::evaluate_sums). `measure` takes the last
    /// segment's output for some samples, and adds their terms to the sums.
    pub fn measure<S, O: Boundary, F>(
        &self,
        mut measure: F,
    ) -> impl FnMut(Vec<Value>, &[S], &mut [f64]) -> Result<(), Error> + Send + use<M, S, O, F>
    where
        F: FnMut(O, &[S], &mut [f64]) -> Result<(), BoxError> + Send,
    {
        let device = self.device.clone().without_autodiff();
        let pool = BufferPool::default();
        move |outputs, samples, sums| {
            measure(enter(outputs, &device, false, &pool)?.0, samples, sums)
                .map_err(Error::external)
        }
    }
}
