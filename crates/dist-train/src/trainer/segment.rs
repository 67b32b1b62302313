//! A piece of a model with its own storage, and the layer that stands for it in a trainer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dist_core::{
    Buffer, BufferPool, Context, Error, Layer, Mode, ParameterSpec, Result, Role, Stash, Tensor,
};
use parking_lot::Mutex;

use crate::adopted::{add_gradient, parameter_error};

/// One of the consecutive pieces that a [`Segmented`](super::Segmented) model is cut into. It
/// computes on a copy of its weights, with its own means of differentiation.
///
/// dist-candle and dist-burn make segments out of closures. Implement it for another framework.
pub trait Segment: Send {
    /// The names, within the whole model, of the weights that it uses. One that several segments
    /// name is tied.
    fn weights(&self) -> Vec<String>;

    /// Copies in the values of those weights, in that order. It comes once per step, before the
    /// first forward pass.
    fn load(&mut self, weights: &[&[f32]]) -> Result<()>;

    /// Returns the outputs for one micro-batch, and their backward pass. Several may be under way.
    fn forward(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Tensor>,
    ) -> Result<(Vec<Tensor>, Box<dyn Backward>)>;
}

/// The backward pass of one call of [`Segment::forward`].
pub trait Backward: Send {
    /// Takes the gradients of the floating-point outputs, and passes to `weights` the name and
    /// gradient of each of the model's weights that they reach.
    ///
    /// It returns the gradient of each floating-point input, or `None` for one that they do not
    /// reach. Without [`Context::needs_input_gradients`], the result is not read.
    fn run(
        self: Box<Self>,
        context: &Context<'_>,
        output_gradients: Vec<Tensor>,
        weights: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<Vec<Option<Tensor>>>;
}

/// Counts the calls of a trainer, between which its weights may change.
pub(super) type Calls = Arc<AtomicU64>;

pub(super) struct SegmentLayer {
    pub(super) index: usize,
    pub(super) specs: Vec<ParameterSpec>,
    pub(super) calls: Calls,
    /// With the call in which it last got its weights.
    pub(super) segment: Mutex<(Box<dyn Segment>, Option<u64>)>,
}

/// What waits for the backward pass: the pass itself, and the shape of each floating-point input.
struct Waiting(Box<dyn Backward>, Vec<Vec<usize>>);

impl SegmentLayer {
    fn require_reached(&self, reached: &[bool], gradients: &mut [&mut [f32]]) -> Result<()> {
        for ((spec, gradient), _) in
            self.specs.iter().zip(gradients).zip(reached).filter(|it| !it.1)
        {
            if spec.role == Role::Trained {
                let reason = format_args!(
                    "it got no gradient in segment {}; if that is intended, declare it frozen or optional",
                    self.index
                );
                return Err(parameter_error(&spec.name, reason));
            }
            gradient.fill(0.0);
        }
        Ok(())
    }
}

impl Layer for SegmentLayer {
    fn parameters(&self) -> Vec<ParameterSpec> {
        self.specs.clone()
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[f32]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let ((segment, loaded), call) = (&mut *self.segment.lock(), Some(self.calls.load(Relaxed)));
        if *loaded != call {
            segment.load(weights)?;
            *loaded = call;
        }
        let shapes = float_shapes(&inputs);
        let (outputs, backward) = segment.forward(context, inputs)?;
        if context.mode == Mode::Train {
            stash.push_value(Waiting(backward, shapes));
        }
        Ok(outputs)
    }

    /// A framework's backward pass has no halves, so the weights' gradients wait on the stash.
    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[f32]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let kept = weights.iter().map(|weight| context.buffers.take(weight.len()));
        let mut kept: Vec<Buffer<f32>> = kept.collect::<Result<_>>()?;
        let slices = &mut Vec::from_iter(kept.iter_mut().map(|gradient| &mut gradient[..]));
        let gradients =
            self.backward(context, weights, output_gradients, std::mem::take(stash), slices)?;
        stash.push_value(kept);
        Ok(gradients)
    }

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [f32]],
    ) -> Result<()> {
        let kept = stash.pop_value::<Vec<Buffer<f32>>>()?;
        gradients.iter_mut().zip(kept).for_each(|(gradient, kept)| gradient.copy_from_slice(&kept));
        Ok(())
    }

    fn backward(
        &self,
        context: &Context<'_>,
        _: &[&[f32]],
        output_gradients: Vec<Tensor>,
        mut stash: Stash,
        gradients: &mut [&mut [f32]],
    ) -> Result<Vec<Tensor>> {
        let (Waiting(backward, shapes), index) = (stash.pop_value()?, self.index);
        let mut reached = vec![false; self.specs.len()];
        let inputs = backward.run(context, output_gradients, &mut |name, gradient| {
            let Some(slot) = self.specs.iter().position(|spec| spec.name == name) else {
                let reason = format_args!("segment {index} uses it, and was not given it");
                return Err(parameter_error(name, reason));
            };
            add_gradient(name, (gradients[slot], &mut reached[slot]), gradient)
        })?;
        self.require_reached(&reached, gradients)?;
        if !context.needs_input_gradients {
            return Ok(Vec::new());
        }
        complete(format_args!("segment {index}"), inputs, shapes, context.buffers)
    }
}

pub(super) fn float_shapes(tensors: &[Tensor]) -> Vec<Vec<usize>> {
    let floats = tensors.iter().filter(|tensor| tensor.dtype().is_float());
    floats.map(|tensor| tensor.shape().to_vec()).collect()
}

/// The gradients of the inputs of `what`, with zeros for those that its backward pass missed.
pub(super) fn complete(
    what: impl std::fmt::Display,
    gradients: Vec<Option<Tensor>>,
    shapes: Vec<Vec<usize>>,
    pool: &BufferPool,
) -> Result<Vec<Tensor>> {
    let what = format_args!("gradients of the inputs of {what}");
    Error::expect_equal(what, shapes.len(), gradients.len())?;
    // Nothing but zeros would stop every earlier segment from learning, and nothing would show it.
    if !gradients.is_empty() && gradients.iter().all(Option::is_none) {
        let reason = "none came back; it detaches them, or uses an operation with no backward pass";
        return Err(Error::invalid(what, reason));
    }
    let or_zeros = |(gradient, shape): (Option<Tensor>, Vec<usize>)| {
        gradient.map_or_else(|| Tensor::zeros::<f32>(pool, &shape), Ok)
    };
    gradients.into_iter().zip(shapes).map(or_zeros).collect()
}
