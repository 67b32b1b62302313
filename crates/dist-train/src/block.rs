//! The one model trait inside the engine, and where a model's gradients go.

use std::fmt;
use std::ops::Range;

use dist_core::device::Elements;
use dist_core::{Context, Error, LossSum, ParameterSpec, Real, Result, Stash, kernels};

use crate::device::{Cpu, Device, DeviceBuffer, ModelBuffer, ModelDevice, View, ViewMut, modify};

/// Whether the engine or the block holds a [`Block`]'s weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Holding {
    /// The engine holds the weights, and lends them to every pass. Under ZeRO-3 it gathers them for
    /// each pass.
    Borrowed,
    /// The engine holds the weights, and the block computes on a copy, which [`Block::load`] brings
    /// up to date once per step. Under ZeRO-3 they are gathered only for that.
    Copied,
    /// The engine holds the trained weights, and the block computes on a copy that [`Block::load`]
    /// brings up to date. The block alone holds the frozen weights.
    CopiedIfTrained,
    /// The block is the whole model and holds the weights itself. The engine updates them through
    /// [`Block::lend`].
    Owned,
}

/// What the engine must know of a block before it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Declaration {
    /// The block's parameters, in an order that is the same in every process. One that several
    /// blocks declare is tied.
    pub parameters: Vec<ParameterSpec>,
    /// The block's work per sample, in any unit that all blocks share. Pipelines balance their
    /// stages by it.
    pub cost: f64,
    /// Whether the engine or the block holds the block's weights.
    pub holding: Holding,
    /// Whether the block implements [`Block::backward_input`] and [`Block::backward_weights`]. The
    /// default is false.
    pub splits_backward: bool,
    /// Whether the block's activations are always dropped and computed again for its backward pass,
    /// as under [`recompute`](crate::Config::recompute). The default is false.
    pub is_recomputed: bool,
}

impl Declaration {
    /// Declares a block whose backward pass is not split, and whose cost is its number of weights.
    pub fn new(parameters: Vec<ParameterSpec>, holding: Holding) -> Self {
        let elements = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
        let cost = parameters.iter().map(|parameter| elements(&parameter.shape)).sum();
        Self { parameters, cost, holding, splits_backward: false, is_recomputed: false }
    }
}

/// What a [`Block`] is told about one forward or backward pass over one micro-batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pass<'a> {
    /// The pass's mode and random key, and the host's memory and threads that it may use.
    pub context: Context<'a>,
    /// The positions of the micro-batch's samples in the global batch.
    pub positions: Range<usize>,
    /// What the summed loss is multiplied by before the backward pass.
    pub loss_factor: f64,
}

/// The values of one weight, which a block lends to the engine to be updated in place.
pub enum Lent<'a, D: Device> {
    /// The values are in the device's memory.
    OnDevice(ViewMut<'a, D::Buffer>),
    /// The values are in the host's memory.
    OnHost(&'a mut [D::Real]),
}

impl<D: Device> fmt::Debug for Lent<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::OnHost(_)) { "OnHost" } else { "OnDevice" })
    }
}

impl<D: Device> Lent<'_, D> {
    pub(crate) fn slice(&mut self, range: Range<usize>) -> Lent<'_, D> {
        match self {
            Self::OnDevice(view) => Lent::OnDevice(view.reborrow().slice(range)),
            Self::OnHost(values) => Lent::OnHost(&mut values[range]),
        }
    }

    pub(crate) fn copy_to(self, device: &D, to: ViewMut<'_, D::Buffer>) -> Result<()> {
        match self {
            Self::OnDevice(view) => device.copy(view.view(), to),
            Self::OnHost(values) => device.upload(values, to),
        }
    }

    pub(crate) fn copy_from(self, device: &D, from: View<'_, D::Buffer>) -> Result<()> {
        match self {
            Self::OnDevice(view) => device.copy(from, view),
            Self::OnHost(values) => device.download(from).map(|from| values.copy_from_slice(&from)),
        }
    }
}

/// The callback of [`Block::lend`], which gets the number and the values of each weight that a
/// block [owns](Holding::Owned).
pub type Borrower<'a, D> = &'a mut dyn FnMut(usize, Lent<'_, D>) -> Result<()>;

/// One of the consecutive pieces of a model: a layer with a written-out backward pass, a segment
/// with a framework's, or a whole model. Parameters are numbered as it declares them.
///
/// Its passes take `weights`, one view per parameter if they are [borrowed](Holding::Borrowed) and
/// none otherwise. What a pass leaves for a later one goes on the `tape`.
pub trait Block<D: Device> {
    /// Declares the block's parameters, and how the engine is to run it.
    fn declare(&self) -> Declaration;

    /// Brings the block's [copy](Holding::Copied) of the weights up to date. `weights` has one
    /// entry per parameter, which is `None` if the block alone holds it. The default fails.
    fn load(&mut self, weights: &[Option<View<'_, D::Buffer>>]) -> Result<()> {
        let _ = weights;
        Err(lacks("load"))
    }

    /// Shows `borrower` each trained weight that the block [owns](Holding::Owned), in any order.
    /// What is left there is the weight from then on. The default fails.
    fn lend(&mut self, borrower: Borrower<'_, D>) -> Result<()> {
        let _ = borrower;
        Err(lacks("lend"))
    }

    /// Runs the forward pass: returns the outputs for `inputs`, and pushes on `tape` what the
    /// backward pass needs.
    fn forward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, D::Buffer>],
        inputs: Vec<D::Tensor>,
        tape: &mut Stash,
    ) -> Result<Vec<D::Tensor>>;

    /// Runs the backward pass. It adds to `gradients` those of the weights that want one, and
    /// returns the gradients of the floating-point inputs if the context needs them.
    fn backward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, D::Buffer>],
        output_gradients: Vec<D::Tensor>,
        tape: Stash,
        gradients: &mut Gradients<'_, D>,
    ) -> Result<Vec<D::Tensor>>;

    /// Computes only the inputs' gradients, the half of [`Block::backward`] that the previous block
    /// waits for. A block that declares `splits_backward` must implement it.
    fn backward_input(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, D::Buffer>],
        output_gradients: Vec<D::Tensor>,
        tape: &mut Stash,
    ) -> Result<Vec<D::Tensor>> {
        let _ = (pass, weights, output_gradients, tape);
        Err(lacks("backward_input"))
    }

    /// Computes only the weights' gradients, after [`Block::backward_input`]. A zero-bubble
    /// schedule puts this half off. A block that declares `splits_backward` must implement it.
    fn backward_weights(
        &mut self,
        pass: &Pass<'_>,
        tape: Stash,
        gradients: &mut Gradients<'_, D>,
    ) -> Result<()> {
        let _ = (pass, tape, gradients);
        Err(lacks("backward_weights"))
    }
}

fn lacks(method: &str) -> Error {
    Error::invalid(
        "a block",
        format_args!("its declaration needs `{method}`, which it does not implement"),
    )
}

/// Where one parameter's gradient goes.
pub(crate) struct Target {
    /// Which of the buffers that come with it.
    pub(crate) buffer: usize,
    pub(crate) range: Range<usize>,
}

/// Collects the gradients of one block's parameters for one micro-batch. Parameters are numbered as
/// the block declares them, and a number out of range panics. A parameter that is given no gradient
/// counts as not reached.
pub struct Gradients<'a, D: Device> {
    device: &'a D,
    buffers: Vec<&'a mut D::Buffer>,
    /// `None` for a frozen parameter.
    targets: Vec<Option<Target>>,
    reached: Vec<bool>,
    loss: LossSum,
}

impl<D: Device> fmt::Debug for Gradients<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients").field("reached", &self.reached).finish_non_exhaustive()
    }
}

impl<'a, D: Device> Gradients<'a, D> {
    pub(crate) fn new(
        device: &'a D,
        buffers: Vec<&'a mut D::Buffer>,
        targets: Vec<Option<Target>>,
    ) -> Self {
        let reached = vec![false; targets.len()];
        Self { device, buffers, targets, reached, loss: LossSum::default() }
    }

    /// Whether a parameter wants a gradient. A frozen one does not, and one given to it is dropped.
    pub fn is_wanted(&self, parameter: usize) -> bool {
        self.targets[parameter].is_some()
    }

    /// Returns whether the parameter of this number has been given a gradient in this pass.
    pub fn is_reached(&self, parameter: usize) -> bool {
        self.reached[parameter]
    }

    /// Hands over a gradient for the parameter of this number. Several for one parameter add up,
    /// and one for a frozen parameter is dropped. It fails if the number of elements is wrong.
    pub fn add(&mut self, parameter: usize, gradient: View<'_, D::Buffer>) -> Result<()> {
        let device = self.device;
        match self.reach(parameter, gradient.range.len())? {
            Some((sum, true)) => device.add(sum, gradient),
            Some((first, false)) => device.copy(gradient, first),
            None => Ok(()),
        }
    }

    /// Hands over a gradient that is in the host's memory, as [`Gradients::add`] does one on the
    /// device.
    pub fn add_from_host(&mut self, parameter: usize, gradient: &[D::Real]) -> Result<()> {
        let device = self.device;
        match self.reach(parameter, gradient.len())? {
            Some((sum, true)) => modify(device, sum, |sum| {
                kernels::add(sum, gradient);
                Ok(())
            }),
            Some((first, false)) => device.upload(gradient, first),
            None => Ok(()),
        }
    }

    /// Adds a loss that the block has computed itself to the step's loss.
    pub fn add_loss(&mut self, loss: LossSum) {
        self.loss = self.loss + loss;
    }

    /// Marks a parameter as reached, and returns its place and whether it had been before.
    fn reach(
        &mut self,
        parameter: usize,
        len: usize,
    ) -> Result<Option<(ViewMut<'_, D::Buffer>, bool)>> {
        let Some(Target { buffer, range }) = &self.targets[parameter] else { return Ok(None) };
        Error::expect_equal("elements of a gradient", range.len(), len)?;
        let view = self.buffers[*buffer].view_mut().slice(range.clone());
        Ok(Some((view, std::mem::replace(&mut self.reached[parameter], true))))
    }

    /// Gives zeros to the parameters that were not reached. Returns which were, and the loss.
    pub(crate) fn finish(mut self) -> Result<(Vec<bool>, LossSum)> {
        for (target, _) in self.targets.iter().zip(&self.reached).filter(|(_, reached)| !**reached)
        {
            if let Some(Target { buffer, range }) = target {
                self.device.clear(self.buffers[*buffer].view_mut().slice(range.clone()))?;
            }
        }
        Ok((self.reached, self.loss))
    }
}

impl<T: Real> Gradients<'_, ModelDevice<T>> {
    /// [`Gradients::add`] for a gradient wherever its framework has left it.
    pub(crate) fn add_elements(
        &mut self,
        parameter: usize,
        gradient: Elements<'_, T>,
    ) -> Result<()> {
        let array = match gradient {
            _ if !self.is_wanted(parameter) => return Ok(()),
            Elements::Host(values) => {
                self.device.count_download(size_of_val(values));
                return self.add_from_host(parameter, values);
            }
            Elements::Device(array) => array.cast(T::DTYPE)?,
        };
        match self.device.is_accelerator() {
            true => self.add(parameter, ModelBuffer::of(array.flatten()?).view()),
            false => array.read(&mut |it| self.add_from_host(parameter, bytemuck::cast_slice(it))),
        }
    }
}

impl<T: Real> Gradients<'_, Cpu<T>> {
    /// Returns one slice per parameter, which the block must *overwrite* with its gradient, so that
    /// none is copied. A frozen parameter's slice is empty, and all the others count as reached.
    pub fn slices(&mut self) -> Result<Vec<&mut [T]>> {
        let mut slices: Vec<&mut [T]> = self.targets.iter().map(|_| Default::default()).collect();
        let targets = self.targets.iter().enumerate();
        let mut wanted: Vec<_> =
            targets.filter_map(|(number, target)| Some((number, target.as_ref()?))).collect();
        // From the back of each buffer, so that cutting one slice off moves none of the others.
        wanted.sort_by_key(|(_, target)| std::cmp::Reverse((target.range.start, target.range.end)));
        let fronts = self.buffers.iter_mut().map(|buffer| buffer.view_mut().into_slice::<T>());
        let mut fronts = fronts.collect::<Result<Vec<_>>>()?;
        for (number, Target { buffer, range }) in wanted {
            let (front, back) = std::mem::take(&mut fronts[*buffer]).split_at_mut(range.start);
            fronts[*buffer] = front;
            slices[number] = &mut back[..range.len()];
            self.reached[number] = true;
        }
        Ok(slices)
    }
}
