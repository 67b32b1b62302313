//! The checks with which every layer opens, so that a wrong call is an error and never a panic.

use std::borrow::Cow;
use std::fmt::Display;

use dist_core::{Error, Real, Result, Tensor, Weights};
use ndarray::{ArrayView2, ArrayViewMut2};

/// The only tensor of a list.
pub(crate) fn only(layer: impl Display, tensors: Vec<Tensor>) -> Result<Tensor> {
    exactly(layer, tensors).map(|[tensor]| tensor)
}

/// The tensors of a list that must have `N`.
pub(crate) fn exactly<const N: usize>(
    layer: impl Display,
    tensors: Vec<Tensor>,
) -> Result<[Tensor; N]> {
    <[Tensor; N]>::try_from(tensors).map_err(|tensors| {
        Error::mismatch(format_args!("{layer}: number of tensors"), N, tensors.len())
    })
}

/// Checks that there is one slice per parameter, of the right length.
pub(crate) fn check_slices<T>(
    layer: impl Display,
    slices: &[impl AsRef<[T]>],
    lengths: &[usize],
) -> Result<()> {
    check_lengths(layer, slices.iter().map(|slice| slice.as_ref().len()), lengths)
}

/// [`check_slices`] for weights of any type.
pub(crate) fn check_weights<T: Real>(
    layer: impl Display,
    weights: &[Weights<'_, T>],
    lengths: &[usize],
) -> Result<()> {
    check_lengths(layer, weights.iter().map(|weights| weights.len()), lengths)
}

fn check_lengths(
    layer: impl Display,
    actual: impl Iterator<Item = usize> + Clone,
    lengths: &[usize],
) -> Result<()> {
    if actual.clone().eq(lengths.iter().copied()) {
        return Ok(());
    }
    let what = format_args!("{layer}: lengths of the parameters");
    Error::expect_equal(what, lengths, &actual.collect::<Vec<_>>())
}

/// A small parameter, such as a bias, in the type that the layer computes in.
pub(crate) fn widened<T: Real>(weights: Weights<'_, T>) -> Result<Cow<'_, [T]>> {
    if let Weights::Full(values) = weights {
        return Ok(Cow::Borrowed(values));
    }
    let mut values = vec![T::zero(); weights.len()];
    weights.widen_into(&mut values)?;
    Ok(Cow::Owned(values))
}

/// The methods of `Layer<T>` that follow from a layer's being a `NarrowLayer<T>`.
macro_rules! passes_of_narrow {
    () => {
        fn skips_frozen_gradients(&self) -> bool {
            true
        }

        fn as_narrow(&self) -> Option<&dyn NarrowLayer<T>> {
            Some(self)
        }

        fn forward(
            &self,
            context: &Context<'_>,
            weights: &[&[T]],
            inputs: Vec<Tensor>,
            stash: &mut Stash,
        ) -> Result<Vec<Tensor>> {
            let weights = Vec::from_iter(weights.iter().copied().map(Weights::Full));
            self.forward_narrow(context, &weights, inputs, stash)
        }

        fn backward_input(
            &self,
            context: &Context<'_>,
            weights: &[&[T]],
            output_gradients: Vec<Tensor>,
            stash: &mut Stash,
        ) -> Result<Vec<Tensor>> {
            let weights = Vec::from_iter(weights.iter().copied().map(Weights::Full));
            self.backward_input_narrow(context, &weights, output_gradients, stash)
        }
    };
}
pub(crate) use passes_of_narrow;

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
