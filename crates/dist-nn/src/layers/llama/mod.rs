//! The layers of a [`Llama`](crate::Llama).
//!
//! A micro-batch's samples lie end to end, with a row per token. From the embedding to the last
//! norm, three tensors flow: the hidden values, each token's position in its sample, and the labels.
//! Each layer reads 16-bit weights as they are, and keeps little for its backward pass: what takes
//! no matrix product is computed again.

mod attention;
mod embedding;
mod feed_forward;
mod head;
mod rms_norm;
mod rope;

use std::ops::Range;

use dist_core::{Error, Layer, ParameterSpec, Real, Result, Tensor};

pub(crate) use self::attention::{Attention, Heads};
pub(crate) use self::embedding::TokenEmbedding;
pub(crate) use self::feed_forward::FeedForward;
pub(crate) use self::head::{Head, LastNorm};
pub(crate) use self::rms_norm::RmsNorm;
pub(crate) use self::rope::Rotations;
pub use self::rope::{Rope, RopeScaling};
use crate::arguments::exactly;
use crate::layers::Linear;

/// What flows from layer to layer.
struct Stream {
    /// `[tokens, width]`.
    hidden: Tensor,
    positions: Tensor,
    labels: Tensor,
}

impl Stream {
    fn new(layer: &str, inputs: Vec<Tensor>, width: usize) -> Result<Self> {
        let [hidden, positions, labels] = exactly(layer, inputs)?;
        let what = format_args!("{layer}: shape of the hidden values");
        Error::expect_equal(what, &[positions.len(), width][..], hidden.shape())?;
        let what = format_args!("{layer}: number of labels");
        Error::expect_equal(what, positions.len(), labels.len())?;
        Ok(Self { hidden, positions, labels })
    }
}

/// The parameters of a norm, of some linear layers, and of further norms, in that order.
fn parameters_of<T: Real>(
    norm: &RmsNorm,
    linears: &[Linear],
    more: &[RmsNorm],
) -> Vec<ParameterSpec> {
    let mut specs = vec![norm.parameter()];
    specs.extend(linears.iter().flat_map(Layer::<T>::parameters));
    specs.extend(more.iter().map(RmsNorm::parameter));
    specs
}

/// Where each linear layer's parameters lie among the `count` that [`parameters_of`] lists.
fn places<const N: usize>(
    linears: &[Linear; N],
    more: usize,
    count: usize,
) -> Result<[Range<usize>; N]> {
    let mut end = 1;
    let places = linears.each_ref().map(|linear| {
        end += linear.parameter_count();
        end - linear.parameter_count()..end
    });
    let what = format_args!("{}: number of parameters of its layer", linears[0].name());
    Error::expect_equal(what, end + more, count)?;
    Ok(places)
}
