use crate::{
    BufferPool, ParameterSpec, RandomKey, Real, Result, Stash, Tensor, ThreadPool, Weights,
};

/// Whether a backward pass will follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Dropout is on, and the stash will be used.
    Train,
    /// Dropout is off, and the stash will be dropped.
    Evaluate,
}

/// What a layer may know about the micro-batch at hand. The rank is not among it, so nothing that
/// a layer computes can depend on the layout.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// Training or evaluating.
    pub mode: Mode,
    /// The position of the micro-batch's first sample in the global batch. The others follow it.
    pub first_sample: usize,
    /// A key for this layer at this step. Draw a sample's numbers from `key.at(its position)`.
    pub key: RandomKey,
    /// Whether anything reads the gradients of the inputs. Nothing does if no earlier layer has a
    /// parameter to train, and the layer may then skip them.
    pub needs_input_gradients: bool,
    /// Whether anything reads the gradient of any of this layer's parameters. A layer that begins
    /// on them in its forward pass may otherwise skip that.
    pub needs_weight_gradients: bool,
    /// Memory for outputs and scratch.
    pub buffers: &'a BufferPool,
    /// Threads to compute on.
    pub threads: &'a ThreadPool,
}

impl<'a> Context<'a> {
    /// A context for a micro-batch that starts its batch, with the key of seed 0.
    pub fn new(mode: Mode, buffers: &'a BufferPool, threads: &'a ThreadPool) -> Self {
        let key = RandomKey::new(0);
        Self {
            mode,
            first_sample: 0,
            key,
            needs_input_gradients: true,
            needs_weight_gradients: true,
            buffers,
            threads,
        }
    }

    /// The context for the layer at `index` of a sequence that was given this one.
    pub fn for_layer(&self, index: usize) -> Self {
        let needs_input_gradients = self.needs_input_gradients || index > 0;
        Self { key: self.key.at(index as u64), needs_input_gradients, ..*self }
    }
}

/// One stage of a model, with its backward pass written out. A model is a sequence of layers.
///
/// A layer owns no storage. Each call borrows `weights`, one slice per declared parameter, so that
/// the trainer decides where weights and gradients live. The backward pass comes in two halves,
/// so that a schedule can put off the half that nothing waits for.
pub trait Layer<T: Real = f32>: Send + Sync {
    /// The parameters, in an order that is the same in every process.
    fn parameters(&self) -> Vec<ParameterSpec> {
        Vec::new()
    }

    /// The work per token or sample, in any unit that all the model's layers share; pipelines cut
    /// the model by it. By default it is the number of weights, which suits matrix products.
    fn cost(&self) -> f64 {
        let elements = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
        self.parameters().iter().map(|parameter| elements(&parameter.shape)).sum()
    }

    /// Whether the backward pass takes an empty slice for the gradient of a frozen parameter, and
    /// then leaves out the work for it. Otherwise it is given scratch memory to write to.
    fn skips_frozen_gradients(&self) -> bool {
        self.parameters().is_empty()
    }

    /// This layer, if it can read weights that are held in 16 bits. Any other is lent a widened
    /// copy of them for each pass.
    fn as_narrow(&self) -> Option<&dyn NarrowLayer<T>> {
        None
    }

    /// Returns the outputs, and pushes on `stash` what the backward pass needs.
    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>>;

    /// Turns the gradients of the floating-point outputs into those of the floating-point inputs,
    /// and leaves on `stash` only what [`Layer::backward_weights`] needs.
    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>>;

    /// *Overwrites* `gradients`, one slice per declared parameter. A layer with parameters must
    /// implement it.
    fn backward_weights(
        &self,
        context: &Context<'_>,
        stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        let _ = (context, stash);
        match self.parameters().first().filter(|_| !gradients.is_empty()) {
            None => Ok(()),
            Some(parameter) => Err(crate::Error::invalid(
                format_args!("parameter `{}`", parameter.name),
                "its layer does not implement backward_weights",
            )),
        }
    }

    /// Both halves at once. A container overrides it to finish each inner layer while its tensors
    /// are in cache; the bits must be those of the two halves.
    fn backward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<Vec<Tensor>> {
        let input_gradients =
            self.backward_input(context, weights, output_gradients, &mut stash)?;
        self.backward_weights(context, stash, gradients)?;
        Ok(input_gradients)
    }
}

/// The passes of a [`Layer`] that widens 16-bit weights as it reads them. They must give the bits
/// that the layer's own give on widened weights.
pub trait NarrowLayer<T: Real = f32> {
    /// [`Layer::forward`].
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>>;

    /// [`Layer::backward_input`].
    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>>;
}
