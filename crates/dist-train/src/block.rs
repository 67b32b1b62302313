//! The one model trait inside the engine, and where a model's gradients go.

use std::fmt;
use std::ops::Range;

use dist_core::device::Elements;
use dist_core::{Context, Error, LossSum, ParameterSpec, Real, Result, Stash, kernels};

use crate::device::{Cpu, Device, DeviceBuffer, ModelBuffer, ModelDevice, View, ViewMut, modify};

/// Who has a block's weights while it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Holding {
    /// The engine holds them, and lends them to every pass. Under ZeRO-3 it gathers them for each.
    Borrowed,
    /// The engine holds them, and the block computes on a copy, which [`Block::load`] brings up to
    /// date once per step. Under ZeRO-3 they are gathered only for that.
    Copied,
    /// As `Copied` for the weights that are trained. The frozen ones are the block's alone.
    CopiedIfTrained,
    /// The block is the whole model and holds them itself. The engine updates them through
    /// [`Block::lend`].
    Owned,
}

/// What the engine must know of a block before it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Declaration {
    /// Its parameters, in an order that is the same in every process. One that several blocks
    /// declare is tied.
    pub parameters: Vec<ParameterSpec>,
    /// Its work per sample, in any unit that all blocks share. Pipelines cut the model by it.
    pub cost: f64,
    /// Who has its weights while it computes.
    pub holding: Holding,
    /// Whether it implements [`Block::backward_input`] and [`Block::backward_weights`].
    pub splits_backward: bool,
    /// Whether its backward pass must be lent the weights again. If the tape keeps what it needs
    /// of them, ZeRO-3 is spared a gather.
    pub backward_borrows: bool,
}

impl Declaration {
    /// A block whose backward pass has no halves, and whose cost is its number of weights.
    pub fn new(parameters: Vec<ParameterSpec>, holding: Holding) -> Self {
        let elements = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
        let cost = parameters.iter().map(|parameter| elements(&parameter.shape)).sum();
        Self { parameters, cost, holding, splits_backward: false, backward_borrows: true }
    }
}

/// One pass over one micro-batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pass<'a> {
    /// The mode, the random key, and memory and threads on the host.
    pub context: Context<'a>,
    /// The positions of the micro-batch's samples in the global batch.
    pub positions: Range<usize>,
    /// What the summed loss is multiplied by before the backward pass.
    pub loss_factor: f64,
}

/// Weights that an update may change.
pub enum Lent<'a, D: Device> {
    /// In the device's memory.
    OnDevice(ViewMut<'a, D::Buffer>),
    /// In the host's.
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

/// Is shown the number and the values of each weight that a block [owns](Holding::Owned).
pub type Borrower<'a, D> = &'a mut dyn FnMut(usize, Lent<'_, D>) -> Result<()>;

/// One of the consecutive pieces of a model: a layer with a written-out backward pass, a segment
/// with a framework's, or a whole model. Parameters are numbered as it declares them.
///
/// Its passes take `weights`, one view per parameter if they are [borrowed](Holding::Borrowed) and
/// none otherwise. What a pass leaves for a later one goes on the `tape`.
pub trait Block<D: Device> {
    /// Its parameters, and how it is to be run.
    fn declare(&self) -> Declaration;

    /// Brings a [copy](Holding::Copied) of the weights up to date. Those that the block alone has
    /// are `None`.
    fn load(&mut self, weights: &[Option<View<'_, D::Buffer>>]) -> Result<()> {
        let _ = weights;
        Err(lacks("load"))
    }

    /// Shows `borrower` each trained weight that the block [owns](Holding::Owned), in any order.
    /// What is left there is the weight from then on.
    fn lend(&mut self, borrower: Borrower<'_, D>) -> Result<()> {
        let _ = borrower;
        Err(lacks("lend"))
    }

    /// Returns the outputs.
    fn forward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, D::Buffer>],
        inputs: Vec<D::Tensor>,
        tape: &mut Stash,
    ) -> Result<Vec<D::Tensor>>;

    /// Hands over the gradients of the weights that want one, and returns those of the
    /// floating-point inputs if the context needs them.
    fn backward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, D::Buffer>],
        output_gradients: Vec<D::Tensor>,
        tape: Stash,
        gradients: &mut Gradients<'_, D>,
    ) -> Result<Vec<D::Tensor>>;

    /// The half of [`Block::backward`] that the block before it waits for.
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

    /// The other half, which a zero-bubble schedule puts off.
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

/// Takes one micro-batch's gradients of one block's parameters, by their numbers. A parameter that
/// is given none counts as not reached.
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

    /// Whether a parameter has been given a gradient.
    pub fn is_reached(&self, parameter: usize) -> bool {
        self.reached[parameter]
    }

    /// Hands over a gradient. Several for one parameter add up.
    pub fn add(&mut self, parameter: usize, gradient: View<'_, D::Buffer>) -> Result<()> {
        let device = self.device;
        match self.reach(parameter, gradient.range.len())? {
            Some((sum, true)) => device.add(sum, gradient),
            Some((first, false)) => device.copy(gradient, first),
            None => Ok(()),
        }
    }

    /// [`Gradients::add`] for a gradient in the host's memory.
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

    /// Adds a loss that the block has computed itself to the step's.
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
    /// One slice per parameter, for the block to *overwrite*, so that no gradient is copied. That
    /// of a frozen parameter is empty, and all the others count as reached.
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
