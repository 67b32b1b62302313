//! Where weights, gradients and optimizer state live, and how they move between ranks.

mod arrays;
mod cpu;
mod host;
mod of_model;
mod transport;

use std::borrow::Cow;
use std::ops::Range;

use dist_core::{BufferPool, DType, Float, Real, Result, Tensor};

pub use self::cpu::{Cpu, CpuBuffer};
pub(crate) use self::host::{apply_rule, download_real, modify, rounded, with_element, write_real};
pub(crate) use self::of_model::{ModelBuffer, ModelDevice};
pub use self::transport::Transport;
use crate::rules::{Update, UpdateRule};

/// A flat array of floating-point numbers in a [`Device`]'s memory.
pub trait DeviceBuffer: Send + Sync + Sized + 'static {
    /// Returns the type of the buffer's elements: the device's [`Real`](Device::Real), bf16 or f16.
    fn dtype(&self) -> DType;

    /// Returns the number of elements in the buffer.
    fn len(&self) -> usize;

    /// Returns whether the buffer has no elements.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns a read-only view of the whole buffer.
    fn view(&self) -> View<'_, Self> {
        View { range: 0..self.len(), buffer: self }
    }

    /// Returns a mutable view of the whole buffer.
    fn view_mut(&mut self) -> ViewMut<'_, Self> {
        ViewMut { range: 0..self.len(), buffer: self }
    }
}

/// A read-only view of a contiguous range of a [`DeviceBuffer`]'s elements.
#[derive(Debug)]
pub struct View<'a, B> {
    /// The whole buffer that the view is a part of.
    pub buffer: &'a B,
    /// The range of the buffer's elements that the view covers.
    pub range: Range<usize>,
}

/// A mutable view of a contiguous range of a [`DeviceBuffer`]'s elements.
#[derive(Debug)]
pub struct ViewMut<'a, B> {
    /// The whole buffer that the view is a part of.
    pub buffer: &'a mut B,
    /// The range of the buffer's elements that the view covers.
    pub range: Range<usize>,
}

fn within(outer: &Range<usize>, inner: Range<usize>) -> Range<usize> {
    assert!(inner.end <= outer.len(), "{inner:?} lies outside a view of {} elements", outer.len());
    outer.start + inner.start..outer.start + inner.end
}

impl<B> View<'_, B> {
    /// Returns a view of `range`, which is counted from the start of this view.
    ///
    /// # Panics
    /// If `range` is out of bounds, as indexing a slice does.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { buffer: self.buffer, range: within(&self.range, range) }
    }
}

impl<B> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer, range: self.range.clone() }
    }
}

impl<B> ViewMut<'_, B> {
    /// Narrows the view to `range`, which is counted from the start of this view.
    ///
    /// # Panics
    /// If `range` is out of bounds, as indexing a slice does.
    pub fn slice(self, range: Range<usize>) -> Self {
        Self { buffer: self.buffer, range: within(&self.range, range) }
    }

    /// Returns a shorter-lived mutable view of the same elements, so that this one can be used
    /// again.
    pub fn reborrow(&mut self) -> ViewMut<'_, B> {
        ViewMut { buffer: self.buffer, range: self.range.clone() }
    }

    /// Returns a read-only view of the same elements.
    pub fn view(&self) -> View<'_, B> {
        View { buffer: self.buffer, range: self.range.clone() }
    }
}

/// The memory that holds the engine's weights, gradients and optimizer state, with the few
/// operations that the engine needs on it. [`Cpu`] is the host's.
///
/// The views of one call have equal lengths. For the same bits on any layout, each result must
/// depend on the values alone: not on where they lie in a buffer, nor on timing. Calls come from
/// several threads, with a [fence](Device::fence) wherever one hands its buffers to another.
pub trait Device: Clone + Send + Sync + 'static {
    /// The type of master weights, gradients and optimizer state.
    type Real: Real;
    /// A flat array in the device's memory.
    type Buffer: DeviceBuffer;
    /// The type of the activations and gradients that one block passes to the next.
    type Tensor: Send;

    /// Allocates a buffer of `len` zeros, which may be kept for the whole run.
    fn zeros(&self, dtype: DType, len: usize) -> Result<Self::Buffer>;

    /// Allocates a buffer of `len` arbitrary elements, which is overwritten and dropped within a
    /// step. By default it calls [`Device::zeros`].
    fn scratch(&self, dtype: DType, len: usize) -> Result<Self::Buffer> {
        self.zeros(dtype, len)
    }

    /// Copies the elements of `from` into `to`. If `to` has a narrower type, they are rounded to
    /// the nearest.
    fn copy(&self, from: View<'_, Self::Buffer>, to: ViewMut<'_, Self::Buffer>) -> Result<()>;

    /// Overwrites the elements of `values` with zeros.
    fn clear(&self, values: ViewMut<'_, Self::Buffer>) -> Result<()>;

    /// Adds `term` to `sum` element by element.
    fn add(&self, sum: ViewMut<'_, Self::Buffer>, term: View<'_, Self::Buffer>) -> Result<()>;

    /// Adds the range `term` of `sum`'s whole buffer to `sum`, element by element. The two ranges
    /// do not overlap.
    fn add_within(&self, sum: ViewMut<'_, Self::Buffer>, term: Range<usize>) -> Result<()> {
        let mut copy = self.scratch(sum.buffer.dtype(), term.len())?;
        self.copy(sum.buffer.view().slice(term), copy.view_mut())?;
        self.add(sum, copy.view())
    }

    /// Computes the sums of squares for the gradient norm. It cuts each view into runs of `run`
    /// elements, which is a power of two, and a shorter last one. It calls `each` with every run's
    /// sum of squares, or with any numbers of the same exact total.
    fn sum_squares(
        &self,
        views: &[View<'_, Self::Buffer>],
        run: usize,
        each: &mut dyn FnMut(f64),
    ) -> Result<()>;

    /// Returns the elements of `from`, which are of type `E`, in the host's memory.
    fn download<'a, E: Float>(&self, from: View<'a, Self::Buffer>) -> Result<Cow<'a, [E]>>;

    /// Overwrites the elements of `to`, which are of type `E`, with `values` from the host's
    /// memory.
    fn upload<E: Float>(&self, values: &[E], to: ViewMut<'_, Self::Buffer>) -> Result<()>;

    /// Returns the whole buffer as a slice, if it lies in the host's memory and has elements of
    /// type `E`. What runs on the host then needs no download and no upload. The default is `None`.
    fn in_place<'a, E: Float>(&self, buffer: &'a mut Self::Buffer) -> Option<&'a mut [E]> {
        let _ = buffer;
        None
    }

    /// Applies `rule` to a run of one parameter, whose gradient is `gradient_factor` × `gradient`.
    ///
    /// By default the rule runs on the host. A device overrides this to run the rules that it
    /// knows, which it tells by a downcast of `rule as &dyn Any`.
    fn update(
        &self,
        rule: &dyn UpdateRule<Self::Real>,
        update: &Update<'_>,
        weights: ViewMut<'_, Self::Buffer>,
        gradient_factor: f64,
        gradient: View<'_, Self::Buffer>,
        state: &mut [Self::Buffer],
    ) -> Result<()> {
        self.update_on_host(rule, update, weights, gradient_factor, gradient, state)
    }

    /// Applies `rule` on the host, and writes the new weights and state back to the device. It is
    /// the default of [`Device::update`], for an override to call with the rules that it does not
    /// know.
    fn update_on_host(
        &self,
        rule: &dyn UpdateRule<Self::Real>,
        update: &Update<'_>,
        weights: ViewMut<'_, Self::Buffer>,
        gradient_factor: f64,
        gradient: View<'_, Self::Buffer>,
        state: &mut [Self::Buffer],
    ) -> Result<()> {
        modify(self, weights, |weights| {
            apply_rule(self, rule, update, weights, gradient_factor, gradient, state)
        })
    }

    /// Returns a tensor with the same values, which stays as it is when `tensor` is used up.
    fn duplicate(&self, tensor: &Self::Tensor) -> Result<Self::Tensor>;

    /// Returns the size of `tensor`'s elements in bytes.
    fn tensor_bytes(&self, tensor: &Self::Tensor) -> usize;

    /// Moves a tensor to the host, on its way to another pipeline stage.
    fn download_tensor(&self, tensor: Self::Tensor) -> Result<Tensor>;

    /// Moves a tensor from the host to the device, as when it has come from another pipeline stage.
    fn upload_tensor(&self, tensor: Tensor) -> Result<Self::Tensor>;

    /// Returns the pool of host memory for transfers, and for the scratch of blocks.
    fn host_buffers(&self) -> &BufferPool;

    /// Is called before another thread takes over buffers that this one has worked on. A device
    /// that has a stream for each thread waits here for this thread's stream. By default it does
    /// nothing.
    fn fence(&self) -> Result<()> {
        Ok(())
    }
}
