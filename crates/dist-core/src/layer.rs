use crate::{
    BufferPool, ParameterSpec, RandomKey, Real, Result, Stash, Tensor, ThreadPool, Weights,
};

/// Whether a forward pass is for training or for evaluation, like PyTorch's `Module.train` and
/// `Module.eval`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The pass is for training: dropout is on, and a backward pass will read the stash.
    Train,
    /// The pass is for evaluation: dropout is off, and no backward pass follows.
    Evaluate,
}

/// What a layer may know about the micro-batch at hand. The rank is not among it, so nothing that
/// a layer computes can depend on the layout.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// Whether this pass is for training or for evaluation.
    pub mode: Mode,
    /// The position of the micro-batch's first sample in the global batch. The others follow it.
    pub first_sample: usize,
    /// The random key of this layer at this step. Draw a sample's numbers from `key.at(position)`,
    /// with its position in the global batch.
    pub key: RandomKey,
    /// Whether anything reads the gradients of the inputs. Nothing does if no earlier layer has a
    /// parameter to train, and the layer may then skip them.
    pub needs_input_gradients: bool,
    /// Whether anything reads the gradient of any of this layer's parameters. A layer that begins
    /// on them in its forward pass may otherwise skip that.
    pub needs_weight_gradients: bool,
    /// Whether the user chose bf16, so that a large matrix product may round its operands to bf16
    /// and add in f32, as under PyTorch's `autocast`. It is `false` in a new context.
    pub bf16_products: bool,
    /// The pool from which to allocate outputs and scratch memory.
    pub buffers: &'a BufferPool,
    /// The threads that the layer may compute on.
    pub threads: &'a ThreadPool,
}

impl<'a> Context<'a> {
    /// Creates a context for the first micro-batch of a batch, with the random key of seed 0. It
    /// asks for the gradients of both inputs and weights.
    pub fn new(mode: Mode, buffers: &'a BufferPool, threads: &'a ThreadPool) -> Self {
        let key = RandomKey::new(0);
        Self {
            mode,
            first_sample: 0,
            key,
            needs_input_gradients: true,
            needs_weight_gradients: true,
            bf16_products: false,
            buffers,
            threads,
        }
    }

    /// Returns the context that a container of layers passes to its layer at `index`. That layer
    /// gets a random key of its own, and any but the first must compute its inputs' gradients.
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
    /// Declares the layer's parameters, in an order that is the same in every process. By default
    /// it has none.
    fn parameters(&self) -> Vec<ParameterSpec> {
        Vec::new()
    }

    /// Returns the layer's work per token or sample, in any unit that all the model's layers share.
    /// Pipelines balance their stages by it. By default it is the number of weights, which suits
    /// matrix products.
    fn cost(&self) -> f64 {
        let elements = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
        self.parameters().iter().map(|parameter| elements(&parameter.shape)).sum()
    }

    /// Whether the backward pass takes an empty slice for the gradient of a frozen parameter, and
    /// then leaves out the work for it. Otherwise it is given scratch memory to write to. By
    /// default only a layer without parameters returns true.
    fn skips_frozen_gradients(&self) -> bool {
        self.parameters().is_empty()
    }

    /// Returns this layer as a [`NarrowLayer`], if it can read weights that are held in 16 bits.
    /// With `None`, the default, it is lent a widened copy of them for each pass.
    fn as_narrow(&self) -> Option<&dyn NarrowLayer<T>> {
        None
    }

    /// Runs the forward pass: returns the outputs for `inputs`, and pushes on `stash` what the
    /// backward pass needs. `weights` has one slice per declared parameter.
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

    /// Computes the gradients of the layer's weights from what [`Layer::backward_input`] left on
    /// `stash`. It *overwrites* `gradients`, one slice per declared parameter. A layer with
    /// parameters must implement it, or its backward pass fails.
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

    /// Runs the whole backward pass, [`Layer::backward_input`] and then
    /// [`Layer::backward_weights`], and returns the inputs' gradients. A container overrides it to
    /// finish each inner layer while its tensors are in cache; the result must have the same bits
    /// as that of the two calls.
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
    /// Runs the forward pass as [`Layer::forward`] does, on weights that may be held in 16 bits.
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>>;

    /// Computes the inputs' gradients as [`Layer::backward_input`] does, on weights that may be
    /// held in 16 bits.
    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>>;
}
