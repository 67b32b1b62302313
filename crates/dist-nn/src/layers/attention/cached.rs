use std::sync::{Mutex, PoisonError};

use dist_core::{Context, Error, Layer, Real, Result, Stash, Tensor};
use ndarray::{ArrayView4, Axis, s};

use super::blocks::{Head, attend};
use super::{CausalAttention, NAME, by_head_mut, try_for_each};
use crate::arguments::only;

/// Attention over one sequence, whose positions arrive a few at a time.
pub(crate) struct CachedAttention<T> {
    attention: CausalAttention,
    /// Every input so far.
    seen: Mutex<Vec<T>>,
}

impl<T> CachedAttention<T> {
    pub(crate) fn new(attention: CausalAttention) -> Self {
        Self { attention, seen: Mutex::default() }
    }
}

impl<T: Real> Layer<T> for CachedAttention<T> {
    fn forward(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        inputs: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let input = only(NAME, inputs)?;
        let [_, new, parts, heads, width] = self.attention.split_shape(&input)?;
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        seen.extend_from_slice(input.as_slice()?);
        let length = seen.len() / (parts * heads * width);
        let seen = ArrayView4::from_shape([length, parts, heads, width], &seen[..]);
        let mut output = Tensor::scratch::<T>(context.buffers, &[1, new, heads * width])?;
        let tasks = (seen.map_err(Error::external)?.into_axis_iter(Axis(2)))
            .zip(by_head_mut(&mut output, [1, new, 1, heads, width])?);
        try_for_each(context, length, tasks, |(input, output), scratch| {
            let mut head = Head::of_fused(input);
            head.queries.slice_collapse(s![length - new.., ..]);
            attend::<T>(head, output.remove_axis(Axis(1)), None, scratch);
        })?;
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        _: &Context<'_>,
        _: &[&[T]],
        _: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        Err(Error::invalid(NAME, "a decoder's has no backward pass"))
    }
}
