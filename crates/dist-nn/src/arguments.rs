//! The checks with which every layer opens, so that a wrong call is an error and never a panic.

use std::fmt::Display;

use dist_core::{Error, Result, Tensor};
use ndarray::{ArrayView2, ArrayViewMut2};

/// The only tensor of a list.
pub(crate) fn only(layer: impl Display, tensors: Vec<Tensor>) -> Result<Tensor> {
    let [tensor] = <[Tensor; 1]>::try_from(tensors).map_err(|tensors| {
        Error::mismatch(format_args!("{layer}: number of tensors"), 1, tensors.len())
    })?;
    Ok(tensor)
}

/// Checks that there is one slice per parameter, of the right length.
pub(crate) fn check_slices<T>(
    layer: impl Display,
    slices: &[impl AsRef<[T]>],
    lengths: &[usize],
) -> Result<()> {
    let actual = || slices.iter().map(|slice| slice.as_ref().len());
    if actual().eq(lengths.iter().copied()) {
        return Ok(());
    }
    let what = format_args!("{layer}: lengths of the parameters");
    Error::expect_equal(what, lengths, &actual().collect::<Vec<_>>())
}

/// [`check_slices`] for gradients, of which a frozen parameter's is empty.
pub(crate) fn check_gradient_slices<T>(
    layer: impl Display,
    slices: &[&mut [T]],
    lengths: &[usize],
) -> Result<()> {
    let fits = |(slice, &len): (&&mut [T], &usize)| slice.is_empty() || slice.len() == len;
    if slices.len() == lengths.len() && slices.iter().zip(lengths).all(fits) {
        return Ok(());
    }
    check_slices(layer, slices, lengths)
}

/// The number of rows of a tensor whose last axis must be `width`, which must not be 0.
pub(crate) fn rows(layer: impl Display, tensor: &Tensor, width: usize) -> Result<usize> {
    if width == 0 {
        return Err(Error::invalid(layer, "a width of 0"));
    }
    if tensor.shape().last() != Some(&width) {
        let what = format_args!("{layer}: shape");
        return Err(Error::mismatch(
            what,
            format!("[.., {width}]"),
            format!("{:?}", tensor.shape()),
        ));
    }
    Ok(tensor.len() / width)
}

/// The extents of a tensor that must have these `axes`, of which only the first may be empty.
pub(crate) fn extents<const N: usize>(
    layer: impl Display,
    tensor: &Tensor,
    axes: [&str; N],
) -> Result<[usize; N]> {
    let shape = <[usize; N]>::try_from(tensor.shape()).ok();
    shape.filter(|shape| !shape[1..].contains(&0)).ok_or_else(|| {
        let (expected, actual) =
            (format!("[{}]", axes.join(", ")), format!("{:?}", tensor.shape()));
        Error::mismatch(format_args!("{layer}: shape"), expected, actual)
    })
}

/// Checks an output's gradient against the shape that the output had.
pub(crate) fn check_gradient(
    layer: impl Display,
    gradient: &Tensor,
    shape: &[usize],
) -> Result<()> {
    Error::expect_equal(format_args!("{layer}: shape of the gradient"), shape, gradient.shape())
}

/// The shape of `tensor` with another last axis.
pub(crate) fn with_width(tensor: &Tensor, width: usize) -> Vec<usize> {
    let leading = tensor.shape().split_last().map_or(&[][..], |(_, leading)| leading);
    [leading, &[width]].concat()
}

/// Row-major `values` as a matrix. The caller has checked the length, and that `columns` is not 0.
pub(crate) fn matrix<T>(values: &[T], columns: usize) -> ArrayView2<'_, T> {
    ArrayView2::from_shape((values.len() / columns, columns), values).expect("whole rows fit")
}

/// As [`matrix`].
pub(crate) fn matrix_mut<T>(values: &mut [T], columns: usize) -> ArrayViewMut2<'_, T> {
    ArrayViewMut2::from_shape((values.len() / columns, columns), values).expect("whole rows fit")
}
