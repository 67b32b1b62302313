//! A candle tensor as one of a trainer's arrays.

use candle_core::{CpuStorage, D, Device, Storage, Tensor};
use dist_core::device::{Array, Binary, DeviceArray, Operation};
use dist_core::{DType, Error, Result};

use crate::host::External;

/// The types that both candle and a trainer have.
const TYPES: [(candle_core::DType, DType); 9] = [
    (candle_core::DType::F32, DType::F32),
    (candle_core::DType::BF16, DType::BF16),
    (candle_core::DType::F16, DType::F16),
    (candle_core::DType::F64, DType::F64),
    (candle_core::DType::U8, DType::U8),
    (candle_core::DType::U32, DType::U32),
    (candle_core::DType::I16, DType::I16),
    (candle_core::DType::I32, DType::I32),
    (candle_core::DType::I64, DType::I64),
];

fn unsupported(dtype: impl std::fmt::Display) -> Error {
    Error::invalid(
        format_args!("a tensor of type {dtype}"),
        "it cannot pass between candle and a trainer",
    )
}

pub(crate) fn their_type(dtype: DType) -> Result<candle_core::DType> {
    let found = TYPES.iter().find(|(_, ours)| *ours == dtype);
    found.map(|(theirs, _)| *theirs).ok_or_else(|| unsupported(dtype))
}

/// A copy of native-endian `bytes` on `device`.
pub(crate) fn upload(
    dtype: DType,
    shape: &[usize],
    bytes: &[u8],
    device: &Device,
) -> Result<Tensor> {
    Tensor::from_raw_buffer(bytes, their_type(dtype)?, shape, device).external()
}

pub(crate) fn tensor_of(array: Array) -> Result<Tensor> {
    array.downcast().map(|native: Native| native.tensor)
}

/// It is detached, so nothing that is computed from it keeps a graph.
pub(crate) struct Native {
    pub(crate) tensor: Tensor,
    dtype: DType,
}

impl Native {
    /// It shares the memory of `tensor`.
    pub(crate) fn new(tensor: Tensor) -> Result<Self> {
        let found = TYPES.iter().find(|(theirs, _)| *theirs == tensor.dtype());
        let (_, dtype) = *found.ok_or_else(|| unsupported(tensor.dtype().as_str()))?;
        Ok(Self { tensor: tensor.detach(), dtype })
    }

    pub(crate) fn array(tensor: Tensor) -> Result<Array> {
        Ok(Box::new(Self::new(tensor)?))
    }
}

impl DeviceArray for Native {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        self.tensor.dims()
    }

    fn share(&self) -> Array {
        Box::new(Self { tensor: self.tensor.clone(), dtype: self.dtype })
    }

    fn read(self: Box<Self>, reader: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        // A move to the CPU takes the whole of the memory that a tensor is a view of.
        let own = match self.tensor.device() {
            Device::Cpu => self.tensor.contiguous(),
            _ => self.tensor.force_contiguous().and_then(|it| it.to_device(&Device::Cpu)),
        };
        let own = own.external()?;
        let (storage, layout) = own.storage_and_layout();
        let all: &[u8] = match &*storage {
            Storage::Cpu(CpuStorage::F32(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::BF16(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::F16(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::F64(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::U8(all)) => all,
            Storage::Cpu(CpuStorage::U32(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::I16(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::I32(all)) => bytemuck::cast_slice(all),
            Storage::Cpu(CpuStorage::I64(all)) => bytemuck::cast_slice(all),
            _ => return Err(unsupported(self.dtype)),
        };
        let size = self.dtype.size();
        reader(&all[layout.start_offset() * size..][..own.elem_count() * size])
    }

    fn write(&mut self, start: usize, values: Array) -> Result<()> {
        let values = tensor_of(values)?.contiguous().external()?;
        self.tensor.slice_set(&values, 0, start).external()
    }

    fn apply(self: Box<Self>, operation: Operation) -> Result<Array> {
        let x = &self.tensor;
        let result = match operation {
            Operation::Reshape(shape) => x.reshape(shape),
            Operation::Narrow(range) => x.narrow(D::Minus1, range.start, range.len()),
            Operation::Cast(dtype) => x.to_dtype(their_type(dtype)?),
            Operation::Scale(factor) => x.affine(factor.into(), 0.0),
            Operation::Shift(term) => x.affine(1.0, term.into()),
            Operation::AtMost(limit) => x.minimum(limit),
            Operation::Sqrt => x.sqrt(),
            Operation::Floor => x.floor(),
            Operation::SumRows => x.sum(1),
            Operation::With(binary, other) => combine(x, binary, &tensor_of(other)?),
            Operation::Where { condition, otherwise } => {
                let chosen = tensor_of(condition)?.to_dtype(candle_core::DType::U8).external()?;
                chosen.where_cond(x, &tensor_of(otherwise)?)
            }
        };
        Self::array(result.external()?)
    }
}

fn combine(x: &Tensor, binary: Binary, y: &Tensor) -> candle_core::Result<Tensor> {
    match binary {
        Binary::Add => x.broadcast_add(y),
        Binary::Subtract => x.broadcast_sub(y),
        Binary::Multiply => x.broadcast_mul(y),
        Binary::Divide => x.broadcast_div(y),
        Binary::Equal => x.broadcast_eq(y)?.to_dtype(x.dtype()),
    }
}
