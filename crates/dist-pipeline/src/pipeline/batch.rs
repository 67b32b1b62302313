use std::ops::Range;

use dist_comm::Group;
use dist_core::{BufferPool, Error, Result, Tensor};

/// A batch, cut along the first axis into micro-batches whose sizes differ by one row at most.
pub(super) struct Batch<'a> {
    pub(super) inputs: &'a [Tensor],
    pub(super) targets: &'a [Tensor],
    pub(super) rows: usize,
    /// As many as were wanted, or as there are rows.
    pub(super) micro_batches: usize,
}

impl<'a> Batch<'a> {
    /// Collective: ranks that were given no tensors learn the number of rows from the others. All
    /// must be at the same `step`.
    pub(super) fn agree(
        group: &Group,
        step: u64,
        inputs: &'a [Tensor],
        targets: &'a [Tensor],
        micro_batches: usize,
    ) -> Result<Self> {
        const UNKNOWN: u64 = u64::MAX;
        let mut mine = None;
        for tensor in inputs.iter().chain(targets) {
            let scalar = || Error::invalid("batch", format!("{tensor:?} has no axis of rows"));
            let rows = *tensor.shape().first().ok_or_else(scalar)?;
            let what = format_args!("rows of the batch's {tensor:?}");
            Error::expect_equal(what, *mine.get_or_insert(rows), rows)?;
        }
        let mine = [step, mine.map_or(UNKNOWN, |rows| rows as u64)];
        let mut all = vec![mine; group.size()];
        group.all_gather(&mine, all.as_flattened_mut())?;
        for (rank, &[step, _]) in all.iter().enumerate() {
            Error::expect_equal(
                format_args!("step on rank {rank}, as on rank 0"),
                all[0][0],
                step,
            )?;
        }
        let known =
            all.iter().map(|&[_, rows]| rows).enumerate().filter(|&(_, rows)| rows != UNKNOWN);
        let (first, rows) = known.clone().next().unwrap_or_default();
        for (rank, theirs) in known {
            let what = format_args!("rows of the batch on rank {rank}, as on rank {first}");
            Error::expect_equal(what, rows, theirs)?;
        }
        let rows = rows as usize;
        Ok(Self { inputs, targets, rows, micro_batches: micro_batches.min(rows) })
    }

    /// The longer micro-batches come first.
    pub(super) fn rows_of(&self, micro_batch: usize) -> Range<usize> {
        let (size, longer) = (self.rows / self.micro_batches, self.rows % self.micro_batches);
        let start = |index: usize| index * size + index.min(longer);
        start(micro_batch)..start(micro_batch + 1)
    }

    /// A copy of one micro-batch's rows of `tensors`, which are the inputs or the targets.
    pub(super) fn cut(
        &self,
        pool: &BufferPool,
        tensors: &[Tensor],
        micro_batch: usize,
    ) -> Result<Vec<Tensor>> {
        let rows = self.rows_of(micro_batch);
        let cut = |tensor: &Tensor| {
            let row_bytes = tensor.as_bytes().len() / self.rows;
            let bytes = &tensor.as_bytes()[rows.start * row_bytes..rows.end * row_bytes];
            let shape = [&[rows.len()], &tensor.shape()[1..]].concat();
            Tensor::from_bytes(pool, tensor.dtype(), &shape, bytes)
        };
        tensors.iter().map(cut).collect()
    }
}
