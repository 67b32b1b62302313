//! A framework's tensor, as far as a trainer needs to compute with it.

use std::any::Any;
use std::fmt;
use std::ops::Range;

use crate::{DType, Result};

/// A tensor of a framework such as candle or burn, on whichever device the framework keeps it.
pub type Array = Box<dyn DeviceArray>;

/// The operations that a trainer needs from a framework's tensor, which make it an [`Array`].
/// Autograd records none of them, as under `torch.no_grad`.
///
/// An array may share its memory with the one that it was made from, and so may or may not see
/// later writes to that.
pub trait DeviceArray: Any + Send + Sync {
    /// Returns the type of the array's elements.
    fn dtype(&self) -> DType;

    /// Returns the size of each of the array's axes.
    fn shape(&self) -> &[usize];

    /// Returns another handle on the same array, without copying its elements.
    fn share(&self) -> Array;

    /// Calls `reader` with the array's elements in the host's memory, as native-endian bytes in
    /// row-major order.
    fn read(self: Box<Self>, reader: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

    /// Overwrites the array's elements from index `start` on with `values`. Both arrays must have
    /// one axis and the same element type.
    fn write(&mut self, start: usize, values: Array) -> Result<()>;

    /// Returns the result of `operation` on this array, which must be floating-point.
    fn apply(self: Box<Self>, operation: Operation) -> Result<Array>;
}

/// An operation that [`DeviceArray::apply`] computes. Except for `Reshape`, `Narrow` and `Cast`, it
/// is only applied to f32 arrays of one or two axes.
///
/// An element's result must depend on the values alone, and not on where they lie. Only
/// [`Operation::SumRows`] may add in an order that depends on the shape.
#[derive(Debug)]
pub enum Operation {
    /// Gives the elements this shape, in the same row-major order.
    Reshape(Vec<usize>),
    /// Keeps this range of the last axis.
    Narrow(Range<usize>),
    /// Converts each element to the nearest value of this type.
    Cast(DType),
    /// Multiplies each element by this number.
    Scale(f32),
    /// Adds this number to each element.
    Shift(f32),
    /// Limits each element to at most this number, like `torch.clamp` with `max`.
    AtMost(f32),
    /// Takes the square root of each element.
    Sqrt,
    /// Rounds each element down to an integer.
    Floor,
    /// Sums each row of a matrix, and gives an array of one axis.
    SumRows,
    /// Combines each element with that of a second array. An axis of size 1 in either is broadcast.
    With(Binary, Array),
    /// Keeps each element where `condition` is not 0, and takes that of `otherwise` elsewhere, like
    /// `torch.where`.
    Where {
        /// The mask, of the array's shape: an element is kept where this is not 0.
        condition: Array,
        /// The values to take where `condition` is 0, in an array of the same shape.
        otherwise: Array,
    },
}

/// An element-wise operation on two arrays, for [`Operation::With`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// Adds the two elements.
    Add,
    /// Subtracts the second element from the first.
    Subtract,
    /// Multiplies the two elements.
    Multiply,
    /// Divides the first element by the second.
    Divide,
    /// Gives 1 if the two elements are equal, and otherwise 0.
    Equal,
}

impl dyn DeviceArray {
    /// Returns the number of elements in the array.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Returns whether the array has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the size of the array's elements in bytes.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype().size()
    }

    /// Returns the array under another `shape`, which must have as many elements.
    pub fn reshape(self: Box<Self>, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape { Ok(self) } else { self.apply(Operation::Reshape(shape.into())) }
    }

    /// Returns the array's elements along one axis, in row-major order.
    pub fn flatten(self: Box<Self>) -> Result<Array> {
        let len = self.len();
        self.reshape(&[len])
    }

    /// Returns `range` of the array's last axis. The range must lie within that axis.
    pub fn narrow(self: Box<Self>, range: Range<usize>) -> Result<Array> {
        let is_all = range.start == 0 && self.shape().last() == Some(&range.end);
        if is_all { Ok(self) } else { self.apply(Operation::Narrow(range)) }
    }

    /// Converts each element to the nearest value of `dtype`.
    pub fn cast(self: Box<Self>, dtype: DType) -> Result<Array> {
        if self.dtype() == dtype { Ok(self) } else { self.apply(Operation::Cast(dtype)) }
    }

    /// Multiplies each element by `factor`, which is first rounded to f32.
    pub fn scale(self: Box<Self>, factor: f64) -> Result<Array> {
        self.apply(Operation::Scale(factor as f32))
    }

    /// Adds `other` element by element. An axis of size 1 in either array is broadcast.
    pub fn plus(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Add, other))
    }

    /// Subtracts `other` element by element. An axis of size 1 in either array is broadcast.
    pub fn minus(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Subtract, other))
    }

    /// Multiplies by `other` element by element. An axis of size 1 in either array is broadcast.
    pub fn times(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Multiply, other))
    }

    /// Returns 1 where the elements equal those of `other`, and 0 elsewhere. An axis of size 1 in
    /// either array is broadcast.
    pub fn equals(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Equal, other))
    }

    /// Squares each element of the array.
    pub fn squared(self: Box<Self>) -> Result<Array> {
        self.share().times(self)
    }
}

impl fmt::Debug for dyn DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({}{:?})", self.dtype(), self.shape())
    }
}
