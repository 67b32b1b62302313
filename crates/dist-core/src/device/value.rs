//! Tensors that may be either the host's or a framework's.

use std::any::Any;

use super::{Array, DeviceArray};
use crate::{BufferPool, DType, Error, Result, Tensor};

/// A tensor on its way from one piece of a model to the next.
#[derive(Debug)]
pub enum Value {
    /// In the host's memory, as when it has come from another pipeline stage.
    Host(Tensor),
    /// Where the framework left it.
    Device(Array),
}

impl Value {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(array) => array.dtype(),
        }
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(array) => array.shape(),
        }
    }

    /// A value with the same elements, which stays as it is when this one is used up.
    pub fn duplicate(&self, pool: &BufferPool) -> Result<Self> {
        match self {
            Self::Host(tensor) => tensor.duplicate(pool).map(Self::Host),
            Self::Device(array) => Ok(Self::Device(array.share())),
        }
    }

    /// It as a tensor in the host's memory, which is a copy if it was a framework's.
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

    /// It as an array of the type `A`. Any other is brought to the host, and given to `upload`.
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
    /// The framework's own type behind it, which must be `A`.
    pub fn downcast<A: DeviceArray>(self: Box<Self>) -> Result<A> {
        let own = (self as Box<dyn Any>).downcast().map(|own| *own);
        own.map_err(|_| Error::invalid("a tensor on a device", "it is another framework's"))
    }
}

/// The row-major elements of a weight or of its gradient.
#[derive(Debug)]
pub enum Elements<'a, T = f32> {
    /// In the host's memory.
    Host(&'a [T]),
    /// In a framework's tensor, of any shape and any floating-point type.
    Device(Array),
}

impl<T> Elements<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        match self {
            Self::Host(values) => values.len(),
            Self::Device(array) => array.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Elements<'_> {
    /// Shows `reader` the elements in the host's memory.
    pub fn read(self, mut reader: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        match self {
            Self::Host(values) => reader(values),
            Self::Device(array) => {
                array.cast(DType::F32)?.read(&mut |bytes| reader(bytemuck::cast_slice(bytes)))
            }
        }
    }
}
