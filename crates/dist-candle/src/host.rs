//! A tensor's elements as an f32 slice: in place on the CPU, and otherwise through a copy.

use std::cell::RefCell;

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Storage, Tensor, Var};
use dist_core::{Error, Result};

/// Passes candle's errors on as ours.
pub(crate) trait External<T> {
    fn external(self) -> Result<T>;
}

impl<T> External<T> for candle_core::Result<T> {
    fn external(self) -> Result<T> {
        self.map_err(Error::external)
    }
}

/// Shows `reader` the elements in row-major order. Each conversion is free where it changes
/// nothing.
pub(crate) fn read<R>(tensor: &Tensor, reader: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
    let plain = tensor.detach().to_device(&Device::Cpu).and_then(|it| it.to_dtype(DType::F32));
    let plain = plain.and_then(|it| it.contiguous()).external()?;
    let (storage, layout) = plain.storage_and_layout();
    match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => {
            reader(&all[layout.start_offset()..][..plain.elem_count()])
        }
        _ => Err(Error::invalid("reading a candle tensor", "it did not arrive on the CPU as f32")),
    }
}

/// Lets `writer` change the elements.
pub(crate) fn lend(var: &Var, writer: &mut dyn FnMut(&mut [f32]) -> Result<()>) -> Result<()> {
    if var.device().is_cpu() && var.dtype() == DType::F32 && var.is_contiguous() {
        let operation = InPlace(RefCell::new((writer, Ok(()))));
        var.inplace_op1(&operation).external()?;
        return operation.0.into_inner().1;
    }
    let mut values = read(var, |values| Ok(values.to_vec()))?;
    writer(&mut values)?;
    let changed = Tensor::from_vec(values, var.shape(), &Device::Cpu);
    changed.and_then(|it| var.set(&it.to_dtype(var.dtype())?.to_device(var.device())?)).external()
}

/// Lets `writer` change the little-endian bytes of a variable of any type.
pub(crate) fn lend_bytes(var: &Var, writer: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
    let mut bytes = Vec::new();
    var.write_bytes(&mut bytes).external()?;
    writer(&mut bytes)?;
    let changed = Tensor::from_raw_buffer(&bytes, var.dtype(), var.dims(), var.device());
    var.set(&changed.external()?).external()
}

/// The writer, and what it returned.
struct InPlace<W>(RefCell<(W, Result<()>)>);

impl<W: FnMut(&mut [f32]) -> Result<()>> InplaceOp1 for InPlace<W> {
    fn name(&self) -> &'static str {
        "distkit's update"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let (CpuStorage::F32(all), Some((start, end))) = (storage, layout.contiguous_offsets())
        else {
            candle_core::bail!("the variable is not a contiguous f32 tensor")
        };
        let (writer, outcome) = &mut *self.0.borrow_mut();
        *outcome = writer(&mut all[start..end]);
        Ok(())
    }
}
