//! Tensors that may be either the host's or a framework's.

use std::any::Any;

use super::{Array, DeviceArray};
use crate::{BufferPool, DType, Error, Result, Tensor};

/// A tensor that one piece of a model passes to the next, either in the host's memory or on a
/// framework's device.
#[derive(Debug)]
pub enum Value {
    /// The tensor is in the host's memory, as when it has come from another pipeline stage.
    Host(Tensor),
    /// The tensor is a framework's own, on whichever device the framework left it.
    Device(Array),
}

impl Value {
    /// Returns the type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(array) => array.dtype(),
        }
    }

    /// Returns the size of each of the tensor's axes.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(array) => array.shape(),
        }
    }

    /// Returns a second value with the same elements. A host tensor is copied into memory from
    /// `pool`, and a framework's tensor is shared without a copy.
    pub fn duplicate(&self, pool: &BufferPool) -> Result<Self> {
        match self {
            Self::Host(tensor) => tensor.duplicate(pool).map(Self::Host),
            Self::Device(array) => Ok(Self::Device(array.share())),
        }
    }

    /// Returns the value as a tensor in the host's memory, like PyTorch's `Tensor.cpu`. A
    /// framework's tensor is copied into memory from `pool`.
    pub fn into_host(self, pool: &BufferPool) -> Result<Tensor> {
        let array = match self {
            Self::Host(tensor) => return Ok(tensor),
            Self::Device(array) => array,
        };
        let dtype = array.dtype();
        let shape = array.shape().to_vec();
        let mut copy = None;
        array.read(&mut |bytes| {
            copy = Some(Tensor::from_bytes(pool, dtype, &shape, bytes)?);
            Ok(())
        })?;
        copy.ok_or_else(|| Error::invalid("a framework's tensor", "reading it showed nothing"))
    }

    /// Returns the value as a framework's array of type `A`. A value of any other type is brought
    /// to the host and passed to `upload`.
    pub fn into_array<A: DeviceArray>(
        self,
        pool: &BufferPool,
        upload: impl FnOnce(&Tensor) -> Result<A>,
    ) -> Result<A> {
        match self {
            Self::Device(array) if (&*array as &dyn Any).is::<A>() => array.downcast(),
            other => upload(&other.into_host(pool)?),
        }
    }
}

impl dyn DeviceArray {
    /// Returns the framework's own array type `A` behind this array. It fails if the array is of
    /// another type.
    pub fn downcast<A: DeviceArray>(self: Box<Self>) -> Result<A> {
        let own = (self as Box<dyn Any>).downcast().map(|own| *own);
        own.map_err(|_| Error::invalid("a tensor on a device", "it is another framework's"))
    }
}

/// The row-major elements of a weight or of its gradient.
#[derive(Debug)]
pub enum Elements<'a, T = f32> {
    /// The elements are a slice in the host's memory.
    Host(&'a [T]),
    /// The elements are in a framework's tensor, of any shape and any floating-point type.
    Device(Array),
}

impl<T> Elements<'_, T> {
    /// Returns the number of elements, wherever they are held.
    pub fn len(&self) -> usize {
        match self {
            Self::Host(values) => values.len(),
            Self::Device(array) => array.len(),
        }
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Elements<'_> {
    /// Calls `reader` with the elements as f32 in the host's memory, which takes a copy if they are
    /// on a device such as a GPU.
    pub fn read(self, mut reader: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        match self {
            Self::Host(values) => reader(values),
            Self::Device(array) => {
                array.cast(DType::F32)?.read(&mut |bytes| reader(bytemuck::cast_slice(bytes)))
            }
        }
    }
}
