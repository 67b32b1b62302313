//! Grouped-query attention between the projections: the heads' norms, their rotation, and the
//! attention itself. A row of the *fused* tensor has a token's queries, its keys and its values.

use std::ops::Range;
use std::sync::Arc;

use dist_core::kernels::vectorize;
use dist_core::{Context, Error, Mode, Real, Result, Tensor};
use ndarray::{ArrayView2, Axis, s};

use crate::arguments::{matrix, matrix_mut};
use crate::layers::attention::blocks::{Head, attend, differentiate};
use crate::layers::attention::try_for_each;
use crate::layers::dropout::{Dropout, Mask};
use crate::layers::llama::rms_norm::{Norm, ROWS};
use crate::layers::llama::rope::{Rotations, rotate};
use crate::matmul::Start;

/// The heads that one rank has of one layer.
pub(crate) struct Heads<T> {
    pub(crate) queries: usize,
    /// The heads of keys and values. Each serves a *group* of neighbouring query heads.
    pub(crate) groups: usize,
    pub(crate) width: usize,
    /// The number of the first query head in the whole layer.
    pub(crate) first: usize,
    pub(crate) window: Option<usize>,
    pub(crate) dropout: Option<Dropout>,
    pub(crate) rotations: Arc<Rotations<T>>,
}

/// The rows of each sample. One begins wherever the position is 0.
pub(super) fn samples(positions: &[u32]) -> Result<Vec<Range<usize>>> {
    let mut samples: Vec<Range<usize>> = Vec::new();
    for (row, &position) in positions.iter().enumerate() {
        match samples.last_mut() {
            _ if position == 0 => samples.push(row..row + 1),
            Some(sample) if sample.len() == position as usize => sample.end += 1,
            _ => {
                let reason = "each must be 0, or one more than the one before";
                return Err(Error::invalid("the tokens' positions", reason));
            }
        }
    }
    Ok(samples)
}

impl<T: Real> Heads<T> {
    /// The columns of the queries, of the keys and of the values.
    pub(super) fn columns(&self) -> [Range<usize>; 3] {
        let keys = self.queries * self.width;
        let values = keys + self.groups * self.width;
        [0..keys, keys..values, values..self.fused_width()]
    }

    pub(super) fn fused_width(&self) -> usize {
        (self.queries + 2 * self.groups) * self.width
    }

    fn group_width(&self) -> usize {
        self.queries / self.groups * self.width
    }

    fn table(&self, positions: &[u32]) -> Arc<Vec<T>> {
        self.rotations.table(positions.iter().max().map_or(0, |&last| last as usize + 1))
    }

    /// A copy of `fused` with its queries and keys normalised, if there are `norms`, and rotated.
    pub(super) fn prepare(
        &self,
        context: &Context<'_>,
        norms: &[Norm<'_, T>],
        positions: &[u32],
        fused: &Tensor,
    ) -> Result<Tensor> {
        let table = self.table(positions);
        let mut prepared = fused.duplicate(context.buffers)?;
        let blocks = prepared.as_slice_mut::<T>()?.chunks_mut(ROWS * self.fused_width());
        context.threads.for_each(blocks.zip(positions.chunks(ROWS)), |(rows, positions)| {
            vectorize(
                #[inline(always)]
                || {
                    for (row, &position) in rows.chunks_exact_mut(self.fused_width()).zip(positions)
                    {
                        let angles = &table[position as usize * self.width..][..self.width];
                        let heads =
                            row.chunks_exact_mut(self.width).take(self.queries + self.groups);
                        for (index, head) in heads.enumerate() {
                            if let Some(norm) = norms.get(usize::from(index >= self.queries)) {
                                norm.normalize(head);
                            }
                            rotate(head, angles, T::one());
                        }
                    }
                },
            );
        });
        Ok(prepared)
    }

    /// The backward pass of [`Heads::prepare`], in place. It returns partial sums of the gradients
    /// of the queries' gain and of the keys'.
    pub(super) fn prepare_back(
        &self,
        context: &Context<'_>,
        norms: &[Norm<'_, T>],
        positions: &[u32],
        fused: &[T],
        gradient: &mut [T],
    ) -> Result<[Tensor; 2]> {
        let table = self.table(positions);
        let shape = [positions.len().div_ceil(ROWS), self.width];
        let mut of_queries = Tensor::zeros::<T>(context.buffers, &shape)?;
        let mut of_keys = Tensor::zeros::<T>(context.buffers, &shape)?;
        let sums = (of_queries.as_slice_mut::<T>()?.chunks_mut(self.width))
            .zip(of_keys.as_slice_mut::<T>()?.chunks_mut(self.width));
        let block = ROWS * self.fused_width();
        let blocks =
            gradient.chunks_mut(block).zip(fused.chunks(block)).zip(positions.chunks(ROWS));
        context.threads.for_each(blocks.zip(sums), |(((gradients, inputs), positions), sums)| {
            let mut sums = <[&mut [T]; 2]>::from(sums);
            let heads = gradients.chunks_exact_mut(self.width).zip(inputs.chunks_exact(self.width));
            let per_row = self.queries + 2 * self.groups;
            vectorize(
                #[inline(always)]
                || {
                    for (index, (gradient, input)) in heads.enumerate() {
                        let head = index % per_row;
                        if head >= self.queries + self.groups {
                            continue;
                        }
                        let position = positions[index / per_row] as usize;
                        rotate(gradient, &table[position * self.width..][..self.width], -T::one());
                        let kind = usize::from(head >= self.queries);
                        if let Some(norm) = norms.get(kind) {
                            norm.differentiate(input, gradient, &mut *sums[kind]);
                        }
                    }
                },
            );
        });
        Ok([of_queries, of_keys])
    }

    /// One query head, given rows of queries, and rows of keys and values that end with theirs.
    fn head<'a>(
        &self,
        queries: ArrayView2<'a, T>,
        seen: ArrayView2<'a, T>,
        head: usize,
    ) -> Head<'a, T> {
        let group = head / (self.queries / self.groups);
        let columns = |index: usize| index * self.width..(index + 1) * self.width;
        Head {
            queries: queries.slice_move(s![.., columns(head)]),
            keys: seen.slice_move(s![.., columns(group)]),
            values: seen.slice_move(s![.., columns(self.groups + group)]),
            window: self.window,
        }
    }

    /// A sample's queries, and its keys and values.
    pub(super) fn split<'a>(
        &self,
        prepared: &'a [T],
        rows: Range<usize>,
    ) -> (ArrayView2<'a, T>, ArrayView2<'a, T>) {
        let sample = matrix(prepared, self.fused_width()).slice_move(s![rows, ..]);
        sample.split_at(Axis(1), self.queries * self.width)
    }

    fn mask(&self, context: &Context<'_>, sample: usize, head: usize) -> Option<Mask<T>> {
        let dropout = self.dropout.filter(|_| context.mode == Mode::Train)?;
        Some(dropout.mask(context).at(context.first_sample + sample).at(self.first + head))
    }

    /// The attention of each sample, given as [`Heads::split`] gives it.
    pub(super) fn attend(
        &self,
        context: &Context<'_>,
        samples: &[(ArrayView2<'_, T>, ArrayView2<'_, T>)],
    ) -> Result<Tensor> {
        let width = self.queries * self.width;
        let rows = samples.iter().map(|(queries, _)| queries.nrows()).sum();
        let mut output = Tensor::scratch::<T>(context.buffers, &[rows, width])?;
        let mut rest = output.as_slice_mut::<T>()?;
        let mut tasks = Vec::new();
        for (sample, &(queries, seen)) in samples.iter().enumerate() {
            let own;
            (own, rest) = rest.split_at_mut(queries.len());
            let outputs = matrix_mut(own, width).into_axis_chunks_iter_mut(Axis(1), self.width);
            tasks.extend(outputs.enumerate().map(|(head, output)| {
                let inputs = self.head(queries.reborrow(), seen.reborrow(), head);
                (inputs, output, self.mask(context, sample, head))
            }));
        }
        let longest = samples.iter().map(|(_, seen)| seen.nrows()).max().unwrap_or(0);
        try_for_each(context, longest, tasks.into_iter(), |(head, output, mask), scratch| {
            attend::<T>(head, output, mask, scratch);
        })?;
        Ok(output)
    }

    /// The gradient of `prepared`, given that of the attention.
    pub(super) fn attend_back(
        &self,
        context: &Context<'_>,
        prepared: &Tensor,
        samples: &[Range<usize>],
        gradient: &[T],
    ) -> Result<Tensor> {
        let mut result = Tensor::zeros::<T>(context.buffers, prepared.shape())?;
        let prepared = prepared.as_slice::<T>()?;
        let gradient = matrix(gradient, self.queries * self.width);
        let mut rest = result.as_slice_mut::<T>()?;
        // A group's heads add to the same keys and values, so they take turns within one task.
        let mut tasks = Vec::new();
        for (sample, rows) in samples.iter().enumerate() {
            let own;
            (own, rest) = rest.split_at_mut(rows.len() * self.fused_width());
            let [queries, keys, values] = self.columns();
            let parts = (s![.., queries], s![.., keys], s![.., values]);
            let (queries, keys, values) =
                matrix_mut(own, self.fused_width()).multi_slice_move(parts);
            let groups = (queries.into_axis_chunks_iter_mut(Axis(1), self.group_width()))
                .zip(keys.into_axis_chunks_iter_mut(Axis(1), self.width))
                .zip(values.into_axis_chunks_iter_mut(Axis(1), self.width));
            tasks.extend(groups.enumerate().map(|(group, results)| (sample, group, results)));
        }
        let longest = samples.iter().map(Range::len).max().unwrap_or(0);
        try_for_each(context, longest, tasks.into_iter(), |(sample, group, results), scratch| {
            let ((of_queries, mut of_keys), mut of_values) = results;
            let rows = samples[sample].clone();
            let (queries, seen) = self.split(prepared, rows.clone());
            let heads = of_queries.into_axis_chunks_iter_mut(Axis(1), self.width);
            for (of_queries, head) in heads.zip(group * (self.queries / self.groups)..) {
                differentiate::<T>(
                    self.head(queries, seen, head),
                    gradient.slice(s![rows.clone(), head * self.width..(head + 1) * self.width]),
                    [of_queries.reborrow(), of_keys.view_mut(), of_values.view_mut()],
                    Start::Keep,
                    self.mask(context, sample, head),
                    scratch,
                );
            }
        })?;
        Ok(result)
    }
}
