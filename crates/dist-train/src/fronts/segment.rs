//! A piece of a model with its own storage and its own backward pass, as a block.

use std::collections::HashMap;

use dist_amp::Precision;
use dist_core::{
    BufferPool, Context, DType, Error, Mode, ParameterSpec, Result, Role, Stash, Tensor,
};

use crate::engine::{
    Block, Cpu, CpuBuffer, Declaration, Device, DeviceBuffer, Gradients, Holding, Pass, View,
};
use crate::layout::parameter_error;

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

    /// Whether it implements [`Segment::load_changed`]. If all of a model's segments do, that comes
    /// in place of `load`, and the trainer keeps no copy of the frozen weights.
    fn can_load_changed(&self) -> bool {
        false
    }

    /// [`Segment::load`], in which a weight that is `None` keeps the values that it was last given.
    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
        let _ = weights;
        Err(Error::invalid("a segment", "it does not implement `load_changed`"))
    }

    /// Whether its copy of the weights is the model's own memory, which its user can reach between
    /// steps. The trainer then loads it after each step in place of before, and refuses changes to it.
    fn computes_in_the_model(&self) -> bool {
        false
    }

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

pub(super) struct SegmentBlock {
    pub(super) segment: Box<dyn Segment>,
    /// The engine's, whose pool lends the memory in which 16-bit weights are widened.
    pub(super) device: Cpu,
    /// Its place among the model's segments.
    pub(super) index: usize,
    pub(super) specs: Vec<ParameterSpec>,
    pub(super) holding: Holding,
    pub(super) precision: Precision,
    /// Under recomputation, a hash of the outputs of each micro-batch that has had one forward
    /// pass in this step, by its first position.
    pub(super) first_outputs: Option<HashMap<usize, blake3::Hash>>,
}

/// What a forward pass leaves for the backward pass.
struct Tape {
    backward: Box<dyn Backward>,
    /// The shape of each floating-point input.
    input_shapes: Vec<Vec<usize>>,
}

impl SegmentBlock {
    /// An f32 copy of weights that are held in 16 bits. Others need none.
    fn widen(&self, weights: Option<&View<'_, CpuBuffer>>) -> Result<Option<CpuBuffer>> {
        let Some(narrow) = weights.filter(|view| view.buffer.dtype() != DType::F32) else {
            return Ok(None);
        };
        let mut wide = self.device.scratch(DType::F32, narrow.range.len())?;
        self.device.copy(narrow.clone(), wide.view_mut())?;
        Ok(Some(wide))
    }

    /// A second forward pass that differs from the first would give the gradient of another loss.
    fn check_repeats(&mut self, pass: &Pass<'_>, outputs: &[Tensor]) -> Result<()> {
        let Some(first_outputs) = &mut self.first_outputs else { return Ok(()) };
        let mut hasher = blake3::Hasher::new();
        outputs.iter().for_each(|output| _ = hasher.update(output.as_bytes()));
        let hash = hasher.finalize();
        if *first_outputs.entry(pass.positions.start).or_insert(hash) == hash {
            return Ok(());
        }
        let reason = format_args!(
            "segment {} gave other outputs when it ran again; it may draw random numbers, as for \
             dropout, from a generator that cannot be seeded",
            self.index
        );
        Err(Error::invalid("recompute", reason))
    }

    fn require_reached(&self, gradients: &Gradients<'_, Cpu>) -> Result<()> {
        let is_missed = |&(number, spec): &(usize, &ParameterSpec)| {
            gradients.is_wanted(number)
                && !gradients.is_reached(number)
                && spec.role != Role::Optional
        };
        let Some((_, missed)) = self.specs.iter().enumerate().find(is_missed) else {
            return Ok(());
        };
        let reason = format_args!(
            "it got no gradient in segment {}; if that is intended, declare it frozen or optional",
            self.index
        );
        Err(parameter_error(&missed.name, reason))
    }
}

impl Block<Cpu> for SegmentBlock {
    fn declare(&self) -> Declaration {
        Declaration::new(self.specs.clone(), self.holding)
    }

    fn load(&mut self, weights: &[Option<View<'_, CpuBuffer>>]) -> Result<()> {
        self.first_outputs.iter_mut().for_each(HashMap::clear);
        let widened = weights.iter().map(|view| self.widen(view.as_ref()));
        let widened = widened.collect::<Result<Vec<_>>>()?;
        let slices = widened.iter().zip(weights).map(|(widened, view)| {
            let view = widened.as_ref().map(CpuBuffer::view).or(view.clone());
            view.map(|view| view.as_slice()).transpose()
        });
        let slices = slices.collect::<Result<Vec<_>>>()?;
        match self.holding {
            Holding::CopiedIfTrained => self.segment.load_changed(&slices),
            _ => self.segment.load(&Vec::from_iter(slices.into_iter().flatten())),
        }
    }

    fn forward(
        &mut self,
        pass: &Pass<'_>,
        _: &[View<'_, CpuBuffer>],
        inputs: Vec<Tensor>,
        tape: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let pool = pass.context.buffers;
        let input_shapes = float_shapes(&inputs);
        let (outputs, backward) =
            self.segment.forward(&pass.context, self.precision.widen(pool, inputs)?)?;
        if pass.context.mode == Mode::Train {
            self.check_repeats(pass, &outputs)?;
            tape.push_value(Tape { backward, input_shapes });
        }
        self.precision.narrow(pool, outputs)
    }

    fn backward(
        &mut self,
        pass: &Pass<'_>,
        _: &[View<'_, CpuBuffer>],
        output_gradients: Vec<Tensor>,
        mut tape: Stash,
        gradients: &mut Gradients<'_, Cpu>,
    ) -> Result<Vec<Tensor>> {
        let Tape { backward, input_shapes } = tape.pop_value()?;
        let index = self.index;
        let pool = pass.context.buffers;
        let output_gradients = self.precision.widen(pool, output_gradients)?;
        let inputs = backward.run(&pass.context, output_gradients, &mut |name, gradient| {
            let Some(number) = self.specs.iter().position(|spec| spec.name == name) else {
                return Err(parameter_error(
                    name,
                    format_args!("segment {index} uses it, and was not given it"),
                ));
            };
            gradients.add_from_host(number, gradient).map_err(|error| parameter_error(name, error))
        })?;
        self.require_reached(gradients)?;
        if !pass.context.needs_input_gradients {
            return Ok(Vec::new());
        }
        self.precision
            .narrow(pool, complete(format_args!("segment {index}"), inputs, input_shapes, pool)?)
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
