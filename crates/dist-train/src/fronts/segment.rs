//! The two traits of a piece of a model that has its own storage and its own backward pass: one on
//! the host's tensors, and one on a framework's. Each of them is also the other.

use dist_core::device::{Elements, Value};
use dist_core::{BufferPool, Context, Error, Result, Tensor};

/// One of the consecutive pieces that a [`Segmented`](super::Segmented) model is cut into. It
/// computes on a copy of its weights, with its own means of differentiation.
///
/// dist-candle and dist-burn make segments out of closures. For another framework, implement this
/// or, to keep its tensors on their device, [`DeviceSegment`].
pub trait Segment: Send {
    /// Returns the names, within the whole model, of the weights that the segment uses. One that
    /// several segments name is tied.
    fn weights(&self) -> Vec<String>;

    /// Copies in the values of the segment's weights, in the order of [`Segment::weights`]. It is
    /// called once per step, before the first forward pass.
    fn load(&mut self, weights: &[&[f32]]) -> Result<()>;

    /// Returns whether the segment implements [`Segment::load_changed`]; the default is false. If
    /// all of a model's segments do, that is called in place of `load`, and the trainer keeps no
    /// copy of the frozen weights.
    fn can_load_changed(&self) -> bool {
        false
    }

    /// Copies in the values of the segment's weights, as [`Segment::load`] does, but a weight that
    /// is `None` keeps the values that it was last given. The default fails.
    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
        let _ = weights;
        Err(Error::invalid("a segment", "it does not implement `load_changed`"))
    }

    /// Runs the forward pass on one micro-batch, and returns the outputs and their backward pass.
    /// Several micro-batches may be waiting for their backward passes at once.
    fn forward(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Tensor>,
    ) -> Result<(Vec<Tensor>, Box<dyn Backward>)>;

    /// Converts the segment to a [`DeviceSegment`], the form that a trainer runs. There is no need
    /// to implement this.
    fn into_device_segment(self: Box<Self>) -> Box<dyn DeviceSegment>
    where
        Self: 'static,
    {
        Box::new(OnHost(self))
    }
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

/// How a [`DeviceSegment`] keeps its copy of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightCopy {
    /// The segment must be given all its weights at every load, the frozen ones too.
    Whole,
    /// The segment keeps a weight that a load leaves out, so the trainer needs no copy of a frozen
    /// one.
    Kept,
    /// The segment keeps its weights between loads in the model's own memory, which the user can
    /// reach between steps. The trainer then loads them after each step rather than before, and
    /// refuses changes to them.
    InModel,
    /// The segment keeps its weights between loads, and can [release](DeviceSegment::release) them.
    /// A backward pass that is still to come holds on to them, so ZeRO-3 drops that pass and
    /// computes the forward pass again.
    Releasable,
    /// The segment keeps its weights between loads, and can release them even while a backward pass
    /// is still to come. They are loaded again for that pass.
    Refillable,
}

/// The callback to which a segment's backward pass gives the name and the gradient of each weight.
pub type GradientSink<'a> = &'a mut dyn FnMut(&str, Elements<'_>) -> Result<()>;

/// The backward pass of one call of [`DeviceSegment::forward_values`]. Like [`Backward::run`], it
/// takes the outputs' gradients, passes the weights' gradients to the sink, and returns those of
/// the inputs.
pub type DeviceBackward = Box<
    dyn FnOnce(&Context<'_>, Vec<Value>, GradientSink<'_>) -> Result<Vec<Option<Value>>> + Send,
>;

/// A [`Segment`] whose weights, inputs, outputs and gradients may stay on its framework's device.
/// It must also take those that are on the host, as they are when they come from another stage.
pub trait DeviceSegment: Send {
    /// Returns the names, within the whole model, of the weights that the segment uses. One that
    /// several segments name is tied.
    fn weight_names(&self) -> Vec<String>;

    /// Returns how the segment keeps its copy of the weights, which decides when it is loaded.
    fn weight_copy(&self) -> WeightCopy;

    /// Returns whether the segment's passes run on a device such as a GPU, wherever the trainer's
    /// state is. The default is false.
    fn is_on_accelerator(&self) -> bool {
        false
    }

    /// Tells the segment which of its weights are trained, in the order of
    /// [`DeviceSegment::weight_names`]. It is called once, before the first load.
    fn set_trained(&mut self, trained: &[bool]) {
        let _ = trained;
    }

    /// Copies in the values of the segment's weights, in the order of
    /// [`DeviceSegment::weight_names`]. One that is `None` stays as it is.
    fn load_elements(&mut self, weights: Vec<Option<Elements<'_>>>) -> Result<()>;

    /// Frees the memory of the segment's weights until the next load. Under ZeRO-3 it is called
    /// after every pass. By default it does nothing.
    fn release(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs the forward pass on one micro-batch, and returns the outputs and their backward pass.
    /// It is [`Segment::forward`] for tensors that may stay on the device.
    fn forward_values(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Value>,
    ) -> Result<(Vec<Value>, DeviceBackward)>;
}

pub(super) fn to_host(values: Vec<Value>, pool: &BufferPool) -> Result<Vec<Tensor>> {
    values.into_iter().map(|value| value.into_host(pool)).collect()
}

pub(super) fn from_host(tensors: Vec<Tensor>) -> Vec<Value> {
    tensors.into_iter().map(Value::Host).collect()
}

pub(super) fn gradients_from_host(gradients: Vec<Option<Tensor>>) -> Vec<Option<Value>> {
    gradients.into_iter().map(|gradient| gradient.map(Value::Host)).collect()
}

/// A [`Segment`] as a [`DeviceSegment`].
struct OnHost<S: ?Sized>(Box<S>);

impl<S: Segment + ?Sized> DeviceSegment for OnHost<S> {
    fn weight_names(&self) -> Vec<String> {
        self.0.weights()
    }

    fn weight_copy(&self) -> WeightCopy {
        if self.0.can_load_changed() { WeightCopy::Kept } else { WeightCopy::Whole }
    }

    fn load_elements(&mut self, weights: Vec<Option<Elements<'_>>>) -> Result<()> {
        let mut copies = vec![Vec::new(); weights.len()];
        let slices = weights.into_iter().zip(&mut copies).map(|(weight, copy)| match weight {
            None => Ok(None),
            Some(Elements::Host(values)) => Ok(Some(values)),
            Some(on_device) => {
                on_device.read(|values| {
                    copy.extend(values);
                    Ok(())
                })?;
                Ok(Some(&copy[..]))
            }
        });
        let slices = slices.collect::<Result<Vec<_>>>()?;
        match self.0.can_load_changed() {
            true => self.0.load_changed(&slices),
            false => self.0.load(&Vec::from_iter(slices.into_iter().flatten())),
        }
    }

    fn forward_values(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Value>,
    ) -> Result<(Vec<Value>, DeviceBackward)> {
        let (outputs, backward) = self.0.forward(context, to_host(inputs, context.buffers)?)?;
        let backward: DeviceBackward = Box::new(|context, gradients, sink| {
            let sink = &mut |name: &str, gradient: &[f32]| sink(name, Elements::Host(gradient));
            backward
                .run(context, to_host(gradients, context.buffers)?, sink)
                .map(gradients_from_host)
        });
        Ok((from_host(outputs), backward))
    }
}

impl<S: DeviceSegment> Segment for S {
    fn weights(&self) -> Vec<String> {
        self.weight_names()
    }

    fn load(&mut self, weights: &[&[f32]]) -> Result<()> {
        self.load_changed(&Vec::from_iter(weights.iter().copied().map(Some)))
    }

    fn can_load_changed(&self) -> bool {
        self.weight_copy() != WeightCopy::Whole
    }

    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
        self.load_elements(weights.iter().map(|weight| weight.map(Elements::Host)).collect())
    }

    fn forward(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Tensor>,
    ) -> Result<(Vec<Tensor>, Box<dyn Backward>)> {
        let (outputs, backward) = self.forward_values(context, from_host(inputs))?;
        Ok((to_host(outputs, context.buffers)?, Box::new(backward)))
    }

    fn into_device_segment(self: Box<Self>) -> Box<dyn DeviceSegment>
    where
        Self: 'static,
    {
        self
    }
}

impl Backward for DeviceBackward {
    fn run(
        self: Box<Self>,
        context: &Context<'_>,
        output_gradients: Vec<Tensor>,
        weights: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<Vec<Option<Tensor>>> {
        let sink = &mut |name: &str, gradient: Elements<'_>| gradient.read(|it| weights(name, it));
        let inputs = self(context, from_host(output_gradients), sink)?.into_iter();
        inputs
            .map(|it| it.map(|gradient| gradient.into_host(context.buffers)).transpose())
            .collect()
    }
}
