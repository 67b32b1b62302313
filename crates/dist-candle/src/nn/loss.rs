//! All of [`candle_nn::loss`], and a cross-entropy that does not keep the logits.

use candle_core::{DType, Result, Tensor, bail};
pub use candle_nn::loss::*;

use crate::kernels::{self, cross_entropy::CrossEntropy};

/// Returns the mean cross-entropy of the logits `inp`, `[rows, classes]`, for the class numbers
/// `target`, `[rows]`, like `torch.nn.functional.cross_entropy`. It fails if a target is out of
/// range, or is not u8, u32 or i64.
///
/// As in candle, a target that is its type's largest number adds no loss, and counts in the mean.
/// The loss is f32 for 16-bit logits too.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    let (rows, classes) = inp.dims2()?;
    let targets = read_targets(target, rows, classes)?;
    let logits = widen(inp)?;
    if !kernels::can_run(&[&logits]) {
        return candle_nn::loss::cross_entropy(&logits, target);
    }
    kernels::apply(CrossEntropy::new(targets, classes, None), &[&logits], rows)?.mean_all()
}

/// [`cross_entropy`] of the logits `hidden` × `weight`ᵀ, for `hidden` of the shape `[rows, width]`
/// and a head's `weight` of the shape `[classes, width]`.
///
/// On the CPU, it holds the logits of only 2,048 classes at a time, and computes them again in the
/// backward pass. To leave tokens out of the loss, select the other rows first.
pub fn linear_cross_entropy(hidden: &Tensor, weight: &Tensor, target: &Tensor) -> Result<Tensor> {
    let (rows, width) = hidden.dims2()?;
    let classes = weight.dim(0)?;
    if weight.dims() != [classes, width] {
        bail!("cross-entropy: the weight {:?} does not fit {:?}", weight.shape(), hidden.shape())
    }
    if !kernels::can_run(&[hidden, weight]) {
        return cross_entropy(&hidden.matmul(&weight.t()?)?, target);
    }
    let kernel = CrossEntropy::new(read_targets(target, rows, classes)?, classes, Some(width));
    kernels::apply(kernel, &[&widen(hidden)?, weight], rows)?.mean_all()
}

fn widen(tensor: &Tensor) -> Result<Tensor> {
    match tensor.dtype() {
        DType::BF16 | DType::F16 => tensor.to_dtype(DType::F32),
        _ => Ok(tensor.clone()),
    }
}

fn read_targets(target: &Tensor, rows: usize, classes: usize) -> Result<Vec<Option<usize>>> {
    if target.dims() != [rows] {
        bail!("cross-entropy: {rows} rows have targets of the shape {:?}", target.shape())
    }
    let left_out = match target.dtype() {
        DType::U8 => u8::MAX.into(),
        DType::U32 => u32::MAX.into(),
        DType::I64 => i64::MAX,
        other => bail!("cross-entropy: the targets are {other:?}, and must be u8, u32 or i64"),
    };
    let class = |number: i64| match usize::try_from(number) {
        _ if number == left_out => Ok(None),
        Ok(class) if class < classes => Ok(Some(class)),
        _ => bail!("cross-entropy: a target is {number}, and there are {classes} classes"),
    };
    target.to_dtype(DType::I64)?.to_vec1()?.into_iter().map(class).collect()
}
