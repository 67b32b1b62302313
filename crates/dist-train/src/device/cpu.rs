//! The host's memory as a device.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use dist_amp::Weights;
use dist_comm::{Group, GroupBuffer, SharedSlice, SumPlan};
use dist_core::{
    Buffer, BufferPool, DType, Error, Float, Real, Result, Tensor, bf16, f16, kernels,
};

use super::{Device, DeviceBuffer, Transport, View, ViewMut};

/// The [`Device`] whose memory is the host's, and which computes in `T`. Ranks on one host add
/// their gradients in shared memory, with no copy.
#[derive(Clone, Debug)]
pub struct Cpu<T = f32> {
    pool: BufferPool,
    real: PhantomData<T>,
}

impl<T> Default for Cpu<T> {
    fn default() -> Self {
        Self { pool: BufferPool::new(usize::MAX), real: PhantomData }
    }
}

/// A flat array of floating-point numbers in the host's memory: the buffer of the device [`Cpu`].
#[derive(Debug)]
pub struct CpuBuffer {
    dtype: DType,
    memory: Memory,
}

#[derive(Debug)]
enum Memory {
    Private(Buffer<u8>),
    OfGroup(GroupBuffer<u8>),
    /// One copy for the ranks of a host, until this rank changes it.
    Shared(SharedSlice<u8>),
}

impl CpuBuffer {
    fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Private(bytes) => bytes,
            Memory::OfGroup(bytes) => bytes,
            Memory::Shared(bytes) => bytes,
        }
    }

    fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if let Memory::Shared(shared) = &self.memory {
            let mut own = Buffer::zeros(shared.len())?;
            own.copy_from_slice(shared);
            self.memory = Memory::Private(own);
        }
        match &mut self.memory {
            Memory::Private(bytes) => Ok(bytes),
            Memory::OfGroup(bytes) => Ok(bytes),
            Memory::Shared(_) => unreachable!("it has just been copied"),
        }
    }

    fn byte_range(&self, elements: Range<usize>) -> Range<usize> {
        elements.start * self.dtype.size()..elements.end * self.dtype.size()
    }

    fn expect<E: Float>(&self) -> Result<()> {
        Error::expect_equal("type of a buffer's elements", E::DTYPE, self.dtype)
    }
}

impl DeviceBuffer for CpuBuffer {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn len(&self) -> usize {
        self.bytes().len() / self.dtype.size()
    }
}

impl<'a> View<'a, CpuBuffer> {
    /// Borrows the view's elements as a slice. It fails unless they are of type `E`.
    pub fn as_slice<E: Float>(&self) -> Result<&'a [E]> {
        self.buffer.expect::<E>()?;
        Ok(&bytemuck::cast_slice(self.buffer.bytes())[self.range.clone()])
    }

    /// Borrows the view's elements as weights for a model that computes in `T`. It fails unless
    /// they are bf16, f16 or `T`.
    pub fn as_weights<T: Real>(&self) -> Result<Weights<'a, T>> {
        match self.buffer.dtype {
            DType::BF16 => self.as_slice().map(Weights::BF16),
            DType::F16 => self.as_slice().map(Weights::F16),
            _ => self.as_slice().map(Weights::Full),
        }
    }
}

impl<'a> ViewMut<'a, CpuBuffer> {
    /// Turns the view into a mutable slice of its elements. It fails unless they are of type `E`.
    pub fn into_slice<E: Float>(self) -> Result<&'a mut [E]> {
        self.buffer.expect::<E>()?;
        Ok(&mut bytemuck::cast_slice_mut(self.buffer.bytes_mut()?)[self.range])
    }

    fn into_bytes(self) -> Result<&'a mut [u8]> {
        let range = self.buffer.byte_range(self.range);
        Ok(&mut self.buffer.bytes_mut()?[range])
    }
}

impl<T: Real> Device for Cpu<T> {
    type Real = T;
    type Buffer = CpuBuffer;
    type Tensor = Tensor;

    fn zeros(&self, dtype: DType, len: usize) -> Result<CpuBuffer> {
        let bytes = Buffer::zeros(len.saturating_mul(dtype.size()))?;
        Ok(CpuBuffer { dtype, memory: Memory::Private(bytes) })
    }

    fn scratch(&self, dtype: DType, len: usize) -> Result<CpuBuffer> {
        let bytes = self.pool.take(len.saturating_mul(dtype.size()))?;
        Ok(CpuBuffer { dtype, memory: Memory::Private(bytes) })
    }

    fn copy(&self, from: View<'_, CpuBuffer>, to: ViewMut<'_, CpuBuffer>) -> Result<()> {
        match to.buffer.dtype {
            dtype if dtype == from.buffer.dtype => {
                let bytes = &from.buffer.bytes()[from.buffer.byte_range(from.range)];
                to.into_bytes()?.copy_from_slice(bytes);
            }
            DType::BF16 => bf16::narrow(from.as_slice()?, to.into_slice()?),
            DType::F16 => f16::narrow(from.as_slice()?, to.into_slice()?),
            _ => from.as_weights::<T>()?.widen_into(to.into_slice()?)?,
        }
        Ok(())
    }

    fn clear(&self, values: ViewMut<'_, CpuBuffer>) -> Result<()> {
        values.into_bytes()?.fill(0);
        Ok(())
    }

    fn add(&self, sum: ViewMut<'_, CpuBuffer>, term: View<'_, CpuBuffer>) -> Result<()> {
        kernels::add::<T>(sum.into_slice()?, term.as_slice()?);
        Ok(())
    }

    fn add_within(&self, sum: ViewMut<'_, CpuBuffer>, term: Range<usize>) -> Result<()> {
        let all = sum.buffer.view_mut().into_slice::<T>()?;
        let [sum, term] = all.get_disjoint_mut([sum.range, term]).map_err(Error::external)?;
        kernels::add(sum, term);
        Ok(())
    }

    fn sum_squares(
        &self,
        views: &[View<'_, CpuBuffer>],
        run: usize,
        each: &mut dyn FnMut(f64),
    ) -> Result<()> {
        for view in views {
            view.as_slice::<T>()?.chunks(run).for_each(|run| each(kernels::sum_squares(run)));
        }
        Ok(())
    }

    fn download<'a, E: Float>(&self, from: View<'a, CpuBuffer>) -> Result<Cow<'a, [E]>> {
        from.as_slice().map(Cow::Borrowed)
    }

    fn upload<E: Float>(&self, values: &[E], to: ViewMut<'_, CpuBuffer>) -> Result<()> {
        // A resume loads the frozen weights that are there already, and they must stay shared.
        if matches!(to.buffer.memory, Memory::Shared(_)) {
            let held = to.view().as_slice::<E>()?;
            if bytemuck::cast_slice::<E, u8>(held) == bytemuck::cast_slice::<E, u8>(values) {
                return Ok(());
            }
        }
        to.into_slice()?.copy_from_slice(values);
        Ok(())
    }

    fn in_place<'a, E: Float>(&self, buffer: &'a mut CpuBuffer) -> Option<&'a mut [E]> {
        match buffer.memory {
            Memory::Shared(_) => None,
            _ => buffer.view_mut().into_slice().ok(),
        }
    }

    fn duplicate(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.duplicate(&self.pool)
    }

    fn tensor_bytes(&self, tensor: &Tensor) -> usize {
        tensor.as_bytes().len()
    }

    fn download_tensor(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

    fn upload_tensor(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

    fn host_buffers(&self) -> &BufferPool {
        &self.pool
    }
}

impl<T: Real> Transport for Cpu<T> {
    fn sum_buffer(&self, group: &Group, len: usize) -> Result<CpuBuffer> {
        let bytes = group.alloc(len.saturating_mul(size_of::<T>()))?;
        Ok(CpuBuffer { dtype: T::DTYPE, memory: Memory::OfGroup(bytes) })
    }

    fn share(&self, group: &Group, buffer: &mut CpuBuffer) -> Result<()> {
        if let Some(shared) = group.share(buffer.bytes())? {
            buffer.memory = Memory::Shared(shared);
        }
        Ok(())
    }

    fn sum(
        &self,
        group: &Group,
        plan: &SumPlan,
        first: ViewMut<'_, CpuBuffer>,
        rest: &[View<'_, CpuBuffer>],
        shards: Option<&[usize]>,
    ) -> Result<()> {
        let first = first.into_slice::<T>()?;
        let rest = rest.iter().map(View::as_slice).collect::<Result<Vec<_>>>()?;
        match shards {
            Some(lengths) => group.ordered_reduce_scatter(plan, first, &rest, lengths)?,
            None => group.ordered_sum(plan, first, &rest)?,
        }
        Ok(())
    }
}
