use dist_core::{Error, Mode};
use dist_train::Task;

use crate::boundary::{enter, leave};
use crate::host::External;
use crate::{Boundary, MeanLoss, Model};

impl Model {
    /// What a [`Segmented`](crate::Segmented) learns. `inputs` gives the first segment's input for
    /// some samples, and `loss` the mean loss of the last segment's output for them.
    pub fn task<'a, I: Boundary, O: Boundary, L: Into<MeanLoss>>(
        &self,
        inputs: impl Fn(&[usize]) -> candle_core::Result<I> + Send + Sync + 'a,
        loss: impl Fn(O, &[usize]) -> candle_core::Result<L> + Send + Sync + 'a,
    ) -> Task<'a> {
        let model = self.clone();
        Task::new(
            move |samples, pool| Ok(leave(inputs(samples).external()?, pool)?.0),
            move |context, outputs, samples, loss_factor| {
                let train = context.mode == Mode::Train;
                let (output, outputs) = enter(outputs, &model.device(), train)?;
                let mean: MeanLoss = loss(output, samples).external()?.into();
                let sum = mean.sum(samples.len())?;
                if !train {
                    return Ok((sum, Vec::new()));
                }
                let store = mean.backward(sum, loss_factor)?;
                model.hand_over(&store, &mut |name, _| {
                    let reason = "the loss uses it, which only a segment may";
                    Err(Error::invalid(format_args!("parameter `{name}`"), reason))
                })?;
                Ok((sum, outputs.gradients(&store, context.buffers)?))
            },
        )
    }
}
