//! A burn tensor as one of a trainer's arrays.

use burn::prelude::{Bool, Device, Int, Tensor, TensorData};
use burn::tensor::DType as BurnType;
use dist_core::device::{Array, Binary, DeviceArray, Operation};
use dist_core::{DType, Error, Result};

const FLOATS: [(BurnType, DType); 5] = [
    (BurnType::F32, DType::F32),
    (BurnType::Flex32, DType::F32),
    (BurnType::BF16, DType::BF16),
    (BurnType::F16, DType::F16),
    (BurnType::F64, DType::F64),
];

fn unsupported(dtype: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("a tensor of type {dtype}"), "a trainer cannot use it there")
}

pub(crate) fn their_type(dtype: DType) -> Result<BurnType> {
    let found = FLOATS.iter().find(|(_, ours)| *ours == dtype);
    found.map(|(theirs, _)| *theirs).ok_or_else(|| unsupported(dtype))
}

/// `None` for one that is not floating-point, or is quantized.
pub(crate) fn our_type(dtype: BurnType) -> Option<DType> {
    FLOATS.iter().find(|(theirs, _)| *theirs == dtype).map(|(_, ours)| *ours)
}

/// A burn tensor's rank is a part of its type. So this has its last axis and one for all the
/// others.
#[derive(Clone)]
pub(crate) enum Rows {
    Float(Tensor<2>),
    Int(Tensor<2, Int>),
    Bool(Tensor<2, Bool>),
}

/// It has no autodiff, so nothing that is computed from it keeps a graph.
#[derive(Clone)]
pub(crate) struct Native {
    /// `None` only within a write, which needs the one handle on the tensor to work in place.
    rows: Option<Rows>,
    dtype: DType,
    shape: Vec<usize>,
}

pub(crate) fn rows_of(shape: &[usize]) -> [usize; 2] {
    shape.split_last().map_or([1, 1], |(&width, others)| [others.iter().product(), width])
}

impl Native {
    pub(crate) fn new(rows: Rows, shape: &[usize]) -> Result<Self> {
        let dtype = match &rows {
            Rows::Float(it) => {
                our_type(it.dtype()).ok_or_else(|| unsupported(it.dtype().name()))?
            }
            Rows::Int(_) => DType::I64,
            Rows::Bool(_) => DType::Bool,
        };
        Ok(Self { rows: Some(rows), dtype, shape: shape.to_vec() })
    }

    pub(crate) fn float<const D: usize>(tensor: Tensor<D>) -> Result<Array> {
        let shape = tensor.dims();
        let rows = tensor.without_autodiff().reshape(rows_of(&shape));
        Ok(Box::new(Self::new(Rows::Float(rows), &shape)?))
    }

    /// A copy of native-endian `bytes` on `device`, which has no autodiff.
    pub(crate) fn upload(
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
        device: &Device,
    ) -> Result<Self> {
        let extents = rows_of(shape);
        let rows = match dtype {
            DType::I64 => {
                let values: Vec<i64> = bytemuck::pod_collect_to_vec(bytes);
                Rows::Int(Tensor::from_data(TensorData::new(values, extents), device))
            }
            DType::Bool => {
                let values = Vec::from_iter(bytes.iter().map(|&byte| byte != 0));
                Rows::Bool(Tensor::from_data(TensorData::new(values, extents), device))
            }
            _ => {
                let theirs = their_type(dtype)?;
                let data = TensorData::try_from_bytes_vec(bytes.to_vec(), extents, theirs);
                Rows::Float(Tensor::from_data(data.map_err(Error::external)?, (device, theirs)))
            }
        };
        Self::new(rows, shape)
    }

    pub(crate) fn into_rows(self) -> Result<Rows> {
        self.rows.ok_or_else(|| Error::invalid("a burn tensor", "a write to it has failed"))
    }

    fn into_floats(self) -> Result<Tensor<2>> {
        let dtype = self.dtype;
        let Rows::Float(rows) = self.into_rows()? else { return Err(unsupported(dtype)) };
        Ok(rows)
    }
}

/// Moves a tensor of any kind to a device, and gives it that device's autodiff if it has any. The
/// kinds share these methods, and no public trait that has them.
macro_rules! moved {
    ($tensor:expr, $device:expr) => {{
        let tensor = $tensor;
        let tensor = if tensor.device() == *$device { tensor } else { tensor.to_device($device) };
        match $device.gradient_checkpointing_strategy() {
            Some(strategy) => tensor.autodiff().with_gradient_checkpointing_strategy(strategy),
            None => tensor,
        }
    }};
}
pub(crate) use moved;

pub(crate) fn floats_of(array: Array) -> Result<Tensor<2>> {
    array.downcast::<Native>()?.into_floats()
}

impl DeviceArray for Native {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn share(&self) -> Array {
        Box::new(self.clone())
    }

    fn read(self: Box<Self>, reader: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self.into_rows()? {
            Rows::Float(rows) => reader(rows.try_into_data().map_err(Error::external)?.as_bytes()),
            Rows::Int(rows) => {
                let data = rows.try_into_data().map_err(Error::external)?;
                reader(bytemuck::cast_slice(&Vec::from_iter(data.iter::<i64>())))
            }
            Rows::Bool(rows) => {
                let data = rows.try_into_data().map_err(Error::external)?;
                reader(&Vec::from_iter(data.iter::<bool>().map(u8::from)))
            }
        }
    }

    fn write(&mut self, start: usize, values: Array) -> Result<()> {
        let place = start..start + values.len();
        let values = floats_of(values)?;
        let Some(Rows::Float(old)) = self.rows.take() else { return Err(unsupported(self.dtype)) };
        // Taking `values` over whole could keep a far larger tensor alive, of which it is a view.
        self.rows = Some(Rows::Float(old.slice_assign([0..1, place], values)));
        Ok(())
    }

    fn apply(self: Box<Self>, operation: Operation) -> Result<Array> {
        let mut shape = self.shape.clone();
        let x = self.into_floats()?;
        let [rows, _] = x.dims();
        let result = match operation {
            Operation::Reshape(new) => {
                shape = new;
                x.reshape(rows_of(&shape))
            }
            Operation::Narrow(range) => {
                shape.last_mut().into_iter().for_each(|width| *width = range.len());
                x.slice([0..rows, range])
            }
            Operation::Cast(dtype) => x.cast(their_type(dtype)?),
            Operation::Scale(factor) => x.mul_scalar(factor),
            Operation::Shift(term) => x.add_scalar(term),
            Operation::AtMost(limit) => x.clamp_max(limit),
            Operation::Sqrt => x.sqrt(),
            Operation::Floor => x.floor(),
            Operation::SumRows => {
                shape = vec![rows];
                x.sum_dim(1).reshape([1, rows])
            }
            Operation::With(binary, other) => {
                let result = combine(x, binary, floats_of(other)?);
                shape = result.dims()[2 - shape.len()..].to_vec();
                result
            }
            Operation::Where { condition, otherwise } => {
                x.mask_where(floats_of(condition)?.equal_elem(0.0), floats_of(otherwise)?)
            }
        };
        Ok(Box::new(Self::new(Rows::Float(result), &shape)?))
    }
}

fn combine(x: Tensor<2>, binary: Binary, y: Tensor<2>) -> Tensor<2> {
    match binary {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide => x / y,
        Binary::Equal => {
            let dtype = x.dtype();
            x.equal(y).float().cast(dtype)
        }
    }
}
