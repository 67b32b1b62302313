use std::fmt;

use ndarray::{ArrayViewD, ArrayViewMutD, AsArray, Dimension, IxDyn};

use crate::{Buffer, BufferPool, DType, Element, Error, Result};

/// The number of elements of a tensor of this shape, or an error if that overflows.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    shape
        .iter()
        .try_fold(1usize, |count, &extent| count.checked_mul(extent))
        .ok_or_else(|| Error::invalid(format_args!("shape {shape:?}"), "too many elements"))
}

/// A row-major array in pooled memory whose element type is known at run time: what layers pass
/// to each other. Borrow it as a slice or as an ndarray view.
pub struct Tensor {
    dtype: DType,
    shape: IxDyn,
    bytes: Buffer<u8>,
}

impl Tensor {
    /// Allocates a tensor to be overwritten, like `torch.empty`. Its elements are valid values of
    /// `T`, and otherwise arbitrary.
    pub fn scratch<T: Element>(pool: &BufferPool, shape: &[usize]) -> Result<Self> {
        let mut bytes = pool.take(element_count(shape)?.saturating_mul(size_of::<T>()))?;
        if T::DTYPE == DType::Bool {
            bytes.fill(0);
        }
        Ok(Self { dtype: T::DTYPE, shape: IxDyn(shape), bytes })
    }

    /// Allocates a tensor of zeros from `pool`.
    pub fn zeros<T: Element>(pool: &BufferPool, shape: &[usize]) -> Result<Self> {
        let mut tensor = Self::scratch::<T>(pool, shape)?;
        tensor.bytes.fill(0);
        Ok(tensor)
    }

    /// Copies the row-major `values` into a new tensor. It fails if their number does not fit
    /// `shape`.
    pub fn from_slice<T: Element>(
        pool: &BufferPool,
        shape: &[usize],
        values: &[T],
    ) -> Result<Self> {
        let what = format_args!("elements of a tensor of shape {shape:?}");
        Error::expect_equal(what, element_count(shape)?, values.len())?;
        let mut tensor = Self::scratch::<T>(pool, shape)?;
        tensor.bytes.copy_from_slice(bytemuck::cast_slice(values));
        Ok(tensor)
    }

    /// Copies the native-endian `bytes` of row-major elements into a new tensor. It fails if their
    /// number does not fit `dtype` and `shape`, or if a `bool` is neither 0 nor 1.
    pub fn from_bytes(
        pool: &BufferPool,
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        let what = format_args!("bytes of a {dtype} tensor of shape {shape:?}");
        Error::expect_equal(what, element_count(shape)?.saturating_mul(dtype.size()), bytes.len())?;
        if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return Err(Error::invalid("reading bool values", "a byte is neither 0 nor 1"));
        }
        let mut copy = pool.take(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(Self { dtype, shape: IxDyn(shape), bytes: copy })
    }

    /// Copies an ndarray array or view of any strides into a new row-major tensor.
    pub fn from_array<'a, T: Element, D: Dimension>(
        pool: &BufferPool,
        array: impl AsArray<'a, T, D>,
    ) -> Result<Self> {
        let array = array.into();
        let mut tensor = Self::scratch::<T>(pool, array.shape())?;
        tensor.view_mut()?.assign(&array);
        Ok(tensor)
    }

    /// Returns a copy of the tensor, in memory from `pool`.
    pub fn duplicate(&self, pool: &BufferPool) -> Result<Self> {
        let mut bytes = pool.take(self.bytes.len())?;
        bytes.copy_from_slice(&self.bytes);
        Ok(Self { dtype: self.dtype, shape: self.shape.clone(), bytes })
    }

    /// Gives the tensor another shape, without a copy. It fails if the number of elements differs.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        let what = format_args!("elements when reshaping {:?} to {shape:?}", self.shape());
        Error::expect_equal(what, self.len(), element_count(shape)?)?;
        self.shape = IxDyn(shape);
        Ok(self)
    }

    /// Returns the type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the size of each of the tensor's axes.
    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    /// Returns the number of elements over all axes, like PyTorch's `numel`.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Returns whether the tensor has no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Borrows the tensor's elements as native-endian bytes, in row-major order.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Borrows the tensor's elements in row-major order. It fails unless they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect_type::<T>()?;
        Ok(bytemuck::checked::cast_slice(&self.bytes))
    }

    /// Borrows the tensor's elements mutably, in row-major order. It fails unless they are of type
    /// `T`.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect_type::<T>()?;
        Ok(bytemuck::checked::cast_slice_mut(&mut self.bytes))
    }

    /// Borrows the tensor as an ndarray view. It fails unless the elements are of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape.clone(), self.as_slice()?).map_err(Error::external)
    }

    /// Borrows the tensor as a mutable ndarray view. It fails unless the elements are of type `T`.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMutD::from_shape(self.shape.clone(), self.as_slice_mut()?).map_err(Error::external)
    }

    fn expect_type<T: Element>(&self) -> Result<()> {
        if self.dtype == T::DTYPE {
            return Ok(());
        }
        let what = format_args!("element type of a tensor of shape {:?}", self.shape());
        Err(Error::mismatch(what, T::DTYPE, self.dtype))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor<{}>{:?}", self.dtype, self.shape())
    }
}
