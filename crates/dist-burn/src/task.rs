use burn::module::Module;
use dist_core::{BoxError, Error, Mode, Tensor};
use dist_train::Task;

use crate::boundary::{enter, leave};
use crate::{Boundary, MeanLoss, Model};

impl<M: Module> Model<M> {
    /// What a [`Segmented`](crate::Segmented) learns. `inputs` gives the first segment's input for
    /// some samples, and `loss` the mean loss of the last segment's output for them. Neither may
    /// use a weight of the model.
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

    /// [`Model::task`] for samples of any type, as a [`Batch`](crate::Batch) gives them.
    pub fn task_of<'a, S, I, O, L, Inputs, Judge>(&self, inputs: Inputs, loss: Judge) -> Task<'a, S>
    where
        I: Boundary,
        O: Boundary,
        L: Into<MeanLoss>,
        Inputs: Fn(&[S]) -> Result<I, BoxError> + Send + Sync + 'a,
        Judge: Fn(O, &[S]) -> Result<L, BoxError> + Send + Sync + 'a,
    {
        let devices = [self.device.clone().without_autodiff(), self.device.clone()];
        Task::of(
            move |samples, pool| Ok(leave(inputs(samples).map_err(Error::external)?, pool)?.0),
            move |context, outputs, samples, loss_factor| {
                let train = context.mode == Mode::Train;
                let (output, outputs) = enter(outputs, &devices[usize::from(train)], train)?;
                let mean: MeanLoss = loss(output, samples).map_err(Error::external)?.into();
                let (sum, store) = mean.backward(samples.len(), loss_factor)?;
                Ok((sum, outputs.gradients(store, context.buffers)?))
            },
        )
    }

    /// The closure for [`Segmented::evaluate_sums`](crate::Segmented::evaluate_sums). `measure` takes
    /// the last segment's output for some samples, and adds their terms to the sums.
    pub fn measure<S, O: Boundary, F>(
        &self,
        mut measure: F,
    ) -> impl FnMut(&[Tensor], &[S], &mut [f64]) -> Result<(), Error> + Send + use<M, S, O, F>
    where
        F: FnMut(O, &[S], &mut [f64]) -> Result<(), BoxError> + Send,
    {
        let device = self.device.clone().without_autodiff();
        move |outputs, samples, sums| {
            measure(enter(outputs, &device, false)?.0, samples, sums).map_err(Error::external)
        }
    }
}
