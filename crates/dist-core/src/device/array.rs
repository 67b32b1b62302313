//! A framework's tensor, as far as a trainer needs to compute with it.

use std::any::Any;
use std::fmt;
use std::ops::Range;

use crate::{DType, Result};

/// A framework's tensor, wherever it lies.
pub type Array = Box<dyn DeviceArray>;

/// What a framework's tensor must do to be an [`Array`]. None of it is recorded for a backward pass.
///
/// An array may share its memory with the one that it was made from, and so may or may not see
/// later writes to that.
pub trait DeviceArray: Any + Send + Sync {
    /// The type of its elements.
    fn dtype(&self) -> DType;

    /// The extent of each axis.
    fn shape(&self) -> &[usize];

    /// Another handle on it, which needs no copy.
    fn share(&self) -> Array;

    /// Shows `reader` the elements in the host's memory, as native-endian bytes in row-major order.
    fn read(self: Box<Self>, reader: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

    /// Overwrites its elements from `start` on. Both arrays have one axis and one type.
    fn write(&mut self, start: usize, values: Array) -> Result<()>;

    /// The result of `operation` on a floating-point array.
    fn apply(self: Box<Self>, operation: Operation) -> Result<Array>;
}

/// What [`DeviceArray::apply`] computes. All but the first three get f32 arrays of one or two axes.
///
/// An element's result must depend on the values alone, and not on where they lie. Only
/// [`Operation::SumRows`] may add in an order that depends on the shape.
#[derive(Debug)]
pub enum Operation {
    /// The same elements under this shape.
    Reshape(Vec<usize>),
    /// This range of the last axis.
    Narrow(Range<usize>),
    /// The nearest values of this type.
    Cast(DType),
    /// Each element times this number.
    Scale(f32),
    /// Each element plus this number.
    Shift(f32),
    /// The smaller of each element and this number.
    AtMost(f32),
    /// Each element's square root.
    Sqrt,
    /// Each element, rounded down to an integer.
    Floor,
    /// The sum of each row of a matrix, as an array of one axis.
    SumRows,
    /// Each element with that of another array. An axis of extent 1 in either is repeated.
    With(Binary, Array),
    /// Each element where `condition` is not 0, and that of `otherwise` elsewhere.
    Where {
        /// An array of the same shape.
        condition: Array,
        /// Another of that shape.
        otherwise: Array,
    },
}

/// An operation on two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// Their sum.
    Add,
    /// The first less the second.
    Subtract,
    /// Their product.
    Multiply,
    /// The first over the second.
    Divide,
    /// 1 if they are equal, and otherwise 0.
    Equal,
}

impl dyn DeviceArray {
    /// The number of its elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that its elements take.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype().size()
    }

    /// [`Operation::Reshape`].
    pub fn reshape(self: Box<Self>, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape { Ok(self) } else { self.apply(Operation::Reshape(shape.into())) }
    }

    /// The same elements along one axis.
    pub fn flatten(self: Box<Self>) -> Result<Array> {
        let len = self.len();
        self.reshape(&[len])
    }

    /// [`Operation::Narrow`].
    pub fn narrow(self: Box<Self>, range: Range<usize>) -> Result<Array> {
        let is_all = self.shape().last() == Some(&range.len());
        if is_all { Ok(self) } else { self.apply(Operation::Narrow(range)) }
    }

    /// [`Operation::Cast`].
    pub fn cast(self: Box<Self>, dtype: DType) -> Result<Array> {
        if self.dtype() == dtype { Ok(self) } else { self.apply(Operation::Cast(dtype)) }
    }

    /// [`Operation::Scale`] by the nearest f32.
    pub fn scale(self: Box<Self>, factor: f64) -> Result<Array> {
        self.apply(Operation::Scale(factor as f32))
    }

    /// [`Binary::Add`].
    pub fn plus(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Add, other))
    }

    /// [`Binary::Subtract`].
    pub fn minus(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Subtract, other))
    }

    /// [`Binary::Multiply`].
    pub fn times(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Multiply, other))
    }

    /// [`Binary::Equal`].
    pub fn equals(self: Box<Self>, other: Array) -> Result<Array> {
        self.apply(Operation::With(Binary::Equal, other))
    }

    /// Each element times itself.
    pub fn squared(self: Box<Self>) -> Result<Array> {
        self.share().times(self)
    }
}

impl fmt::Debug for dyn DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({}{:?})", self.dtype(), self.shape())
    }
}
