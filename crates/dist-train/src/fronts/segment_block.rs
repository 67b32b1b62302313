//! A segment as one of the engine's blocks.

use dist_amp::Precision;
use dist_core::device::{Elements, Value};
use dist_core::{DType, Error, Mode, ParameterSpec, Result, Role, Stash};

use super::boundary::{complete, float_shapes, narrow, widen};
use super::repeats::Repeats;
use super::segment::{DeviceBackward, DeviceSegment};
use crate::device::{ModelBuffer, ModelDevice};
use crate::engine::{Block, Declaration, Device, DeviceBuffer, Gradients, Holding, Pass, View};
use crate::layout::parameter_error;

pub(super) struct SegmentBlock {
    pub(super) segment: Box<dyn DeviceSegment>,
    pub(super) device: ModelDevice,
    /// Its place among the model's segments.
    pub(super) index: usize,
    pub(super) specs: Vec<ParameterSpec>,
    /// If the weights are borrowed, the segment has a copy only for the length of a pass.
    pub(super) holding: Holding,
    pub(super) precision: Precision,
    pub(super) is_on_accelerator: bool,
    /// If its forward pass is computed again for the backward pass.
    pub(super) repeats: Option<Repeats>,
}

/// What a forward pass leaves for the backward pass.
struct Tape {
    backward: DeviceBackward,
    /// The shape of each floating-point input.
    input_shapes: Vec<Vec<usize>>,
}

impl SegmentBlock {
    /// An f32 copy of weights that the host holds in 16 bits. Others need none.
    fn widen(&self, weights: Option<&View<'_, ModelBuffer>>) -> Result<Option<ModelBuffer>> {
        let narrow = weights.filter(|view| view.buffer.dtype() != DType::F32);
        let Some(narrow) = narrow.filter(|_| !self.device.is_accelerator()) else {
            return Ok(None);
        };
        let mut wide = self.device.scratch(DType::F32, narrow.range.len())?;
        self.device.copy(narrow.clone(), wide.view_mut())?;
        Ok(Some(wide))
    }

    fn elements<'a>(&self, view: View<'a, ModelBuffer>) -> Result<Elements<'a>> {
        match self.device.is_accelerator() {
            true => Ok(view.array()?.map_or(Elements::Host(&[]), Elements::Device)),
            false => view.on_host().as_slice().map(Elements::Host),
        }
    }

    /// Runs `pass`, for which the segment gets a copy of the `weights` if they are borrowed.
    fn with_weights<R>(
        &mut self,
        weights: &[View<'_, ModelBuffer>],
        pass: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        if self.holding != Holding::Borrowed {
            return pass(self);
        }
        self.load(&Vec::from_iter(weights.iter().cloned().map(Some)))?;
        let result = pass(self);
        self.segment.release().and(result)
    }

    fn check_repeats(&mut self, pass: &Pass<'_>, outputs: &[Value]) -> Result<()> {
        let Some(repeats) = &mut self.repeats else { return Ok(()) };
        if repeats.agrees(pass.positions.start, outputs)? {
            return Ok(());
        }
        let reason = format_args!(
            "segment {} gave other outputs when it ran again; it may draw random numbers, as for \
             dropout, from a generator that cannot be seeded or that other ranks share",
            self.index
        );
        Err(Error::invalid("recomputation", reason))
    }

    fn require_reached(&self, gradients: &Gradients<'_, ModelDevice>) -> Result<()> {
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

impl Block<ModelDevice> for SegmentBlock {
    fn declare(&self) -> Declaration {
        let mut declaration = Declaration::new(self.specs.clone(), self.holding);
        declaration.is_recomputed = self.repeats.is_some();
        declaration
    }

    fn load(&mut self, weights: &[Option<View<'_, ModelBuffer>>]) -> Result<()> {
        let widened = weights.iter().map(|view| self.widen(view.as_ref()));
        let widened = widened.collect::<Result<Vec<_>>>()?;
        let elements = widened.iter().zip(weights).map(|(widened, view)| {
            let view = widened.as_ref().map(ModelBuffer::view).or(view.clone());
            view.map(|view| self.elements(view)).transpose()
        });
        let elements = elements.collect::<Result<_>>()?;
        self.segment.load_elements(elements)
    }

    fn forward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, ModelBuffer>],
        inputs: Vec<Value>,
        tape: &mut Stash,
    ) -> Result<Vec<Value>> {
        let pool = pass.context.buffers;
        let input_shapes = float_shapes(&inputs);
        let inputs = widen(self.precision, pool, inputs)?;
        let (outputs, backward) =
            self.with_weights(weights, |it| it.segment.forward_values(&pass.context, inputs))?;
        if pass.context.mode == Mode::Train {
            self.check_repeats(pass, &outputs)?;
            tape.push_value(Tape { backward, input_shapes });
        }
        narrow(self.precision, pool, outputs)
    }

    fn backward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, ModelBuffer>],
        output_gradients: Vec<Value>,
        mut tape: Stash,
        gradients: &mut Gradients<'_, ModelDevice>,
    ) -> Result<Vec<Value>> {
        let Tape { backward, input_shapes } = tape.pop_value()?;
        let index = self.index;
        let pool = pass.context.buffers;
        let output_gradients = widen(self.precision, pool, output_gradients)?;
        let run = |block: &mut Self| {
            backward(&pass.context, output_gradients, &mut |name, gradient| {
                let Some(number) = block.specs.iter().position(|spec| spec.name == name) else {
                    let reason = format_args!("segment {index} uses it, and was not given it");
                    return Err(parameter_error(name, reason));
                };
                gradients
                    .add_elements(number, gradient)
                    .map_err(|error| parameter_error(name, error))
            })
        };
        let inputs = self.with_weights(weights, run)?;
        self.require_reached(gradients)?;
        if !pass.context.needs_input_gradients {
            return Ok(Vec::new());
        }
        let inputs = complete(format_args!("segment {index}"), inputs, input_shapes, pool)?;
        narrow(self.precision, pool, inputs)
    }
}
