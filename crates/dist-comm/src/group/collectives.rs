use bytemuck::{cast_slice, cast_slice_mut};
use dist_core::{DType, Number};

use super::Group;
use crate::backend::{Collective, Operation, Shares};
use crate::collective::signature::Kind;
use crate::{Error, ReduceOp, Result};

/// Blocking collectives. Where a buffer holds a share for every rank, they lie in rank order;
/// `lengths` gives their numbers of elements, and is the same on every rank.
impl Group {
    /// Collective: returns when every rank of the group has called it.
    pub fn barrier(&self) -> Result<()> {
        self.call(DType::U8, Operation::Barrier)
    }

    /// Collective: replaces `data` with the elementwise reduction by `op` of every rank's `data`.
    /// All ranks get the same bits. Slices of shared [`GroupBuffer`](super::GroupBuffer)s are
    /// reduced with no copy.
    pub fn all_reduce<T: Number>(&self, data: &mut [T], op: ReduceOp) -> Result<()> {
        self.call(T::DTYPE, Operation::AllReduce { data: cast_slice_mut(data), op })
    }

    /// Collective: replaces `data` on the rank `root` with the elementwise reduction by `op` of
    /// every rank's `data`. The other ranks keep theirs.
    pub fn reduce<T: Number>(&self, data: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        self.check_rank("reduce", root)?;
        self.call(T::DTYPE, Operation::Reduce { data: cast_slice_mut(data), op, root })
    }

    /// Collective: replaces every rank's `data` with that of the rank `root`.
    pub fn broadcast<T: Number>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.check_rank("broadcast", root)?;
        self.call(T::DTYPE, Operation::Broadcast { data: cast_slice_mut(data), root })
    }

    /// Collective: fills `all` with every rank's `mine`, end to end in rank order, like PyTorch's
    /// `all_gather_into_tensor`. `mine` has the same length on every rank.
    pub fn all_gather<T: Number>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        self.check_len("all_gather", "`all`", mine.len() * self.size(), all.len())?;
        all[self.rank() * mine.len()..][..mine.len()].copy_from_slice(mine);
        self.all_gather_in_place(all, &self.even(mine.len()))
    }

    /// Collective: an all-gather within one buffer. `all` holds `lengths[r]` elements for each rank
    /// `r`, in rank order. Each rank fills its own share before the call, and gets the others'.
    /// `lengths` is the same on every rank.
    pub fn all_gather_in_place<T: Number>(&self, all: &mut [T], lengths: &[usize]) -> Result<()> {
        let shares = &self.shares("all_gather", T::DTYPE, lengths, None, Some(all.len()))?;
        self.call(T::DTYPE, Operation::AllGather { data: cast_slice_mut(all), shares })
    }

    /// Collective: returns every rank's `mine`, in rank order. Their lengths may differ, and need
    /// not be known beforehand.
    pub fn all_gather_vecs<T: Number>(&self, mine: &[T]) -> Result<Vec<Vec<T>>> {
        self.gather_vecs(Kind::AllGatherVecs, mine)
    }

    /// Collective: reduces every rank's `all` elementwise by `op`, cuts the result into one equal
    /// share for each rank, and leaves share `r` in `mine` on rank `r`, like PyTorch's
    /// `reduce_scatter_tensor`.
    pub fn reduce_scatter<T: Number>(&self, all: &[T], mine: &mut [T], op: ReduceOp) -> Result<()> {
        self.reduce_scatter_uneven(all, mine, &self.even(mine.len()), op)
    }

    /// Collective: reduces every rank's `all` elementwise by `op`, cuts the result into shares of
    /// `lengths` elements, and leaves share `r` in `mine` on rank `r`. `lengths` is the same on
    /// every rank.
    pub fn reduce_scatter_uneven<T: Number>(
        &self,
        all: &[T],
        mine: &mut [T],
        lengths: &[usize],
        op: ReduceOp,
    ) -> Result<()> {
        let shares =
            &self.shares("reduce_scatter", T::DTYPE, lengths, Some(mine.len()), Some(all.len()))?;
        let (all, mine) = (cast_slice(all), cast_slice_mut(mine));
        self.call(T::DTYPE, Operation::ReduceScatter { all, mine, shares, op })
    }

    /// Collective: fills `all` on the rank `root` with every rank's `mine`, end to end in rank
    /// order. `mine` has the same length on every rank. On other ranks, `all` is ignored.
    pub fn gather<T: Number>(&self, mine: &[T], all: &mut [T], root: usize) -> Result<()> {
        self.gather_uneven(mine, all, &self.even(mine.len()), root)
    }

    /// Collective: fills `all` on the rank `root` with every rank's `mine`, end to end in rank
    /// order, where rank `r` gives `lengths[r]` elements. `lengths` is the same on every rank. On
    /// other ranks, `all` is ignored.
    pub fn gather_uneven<T: Number>(
        &self,
        mine: &[T],
        all: &mut [T],
        lengths: &[usize],
        root: usize,
    ) -> Result<()> {
        self.check_rank("gather", root)?;
        let total = (self.rank() == root).then_some(all.len());
        let shares = &self.shares("gather", T::DTYPE, lengths, Some(mine.len()), total)?;
        let (mine, all) = (cast_slice(mine), cast_slice_mut(&mut all[..total.unwrap_or(0)]));
        self.call(T::DTYPE, Operation::Gather { mine, all, shares, root })
    }

    /// Collective: cuts `all` on the rank `root` into one equal share for each rank, and fills
    /// `mine` on rank `r` with share `r`. On other ranks, `all` is ignored.
    pub fn scatter<T: Number>(&self, all: &[T], mine: &mut [T], root: usize) -> Result<()> {
        self.scatter_uneven(all, mine, &self.even(mine.len()), root)
    }

    /// Collective: cuts `all` on the rank `root` into shares of `lengths` elements, and fills
    /// `mine` on rank `r` with share `r`. `lengths` is the same on every rank. On other ranks,
    /// `all` is ignored.
    pub fn scatter_uneven<T: Number>(
        &self,
        all: &[T],
        mine: &mut [T],
        lengths: &[usize],
        root: usize,
    ) -> Result<()> {
        self.check_rank("scatter", root)?;
        let total = (self.rank() == root).then_some(all.len());
        let shares = &self.shares("scatter", T::DTYPE, lengths, Some(mine.len()), total)?;
        let (all, mine) = (cast_slice(&all[..total.unwrap_or(0)]), cast_slice_mut(mine));
        self.call(T::DTYPE, Operation::Scatter { all, mine, shares, root })
    }

    /// Collective: sends share `r` of `input` to rank `r`, and fills share `r` of `output` from
    /// rank `r`, like PyTorch's `all_to_all_single`. Both buffers hold one equal share for each
    /// rank, in rank order.
    pub fn all_to_all<T: Number>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let name = "all_to_all";
        let lengths = self.even(input.len().div_ceil(self.size()));
        let sent = &self.shares(name, T::DTYPE, &lengths, None, Some(input.len()))?;
        self.check_len(name, "`output`", input.len(), output.len())?;
        let (input, output) = (cast_slice(input), cast_slice_mut(output));
        self.call(T::DTYPE, Operation::AllToAll { input, sent, output, received: sent })
    }

    /// Collective: sends `input_lengths[r]` elements of `input` to each rank `r`, and fills
    /// `output_lengths[r]` elements of `output` from it. The shares lie in rank order. The lengths
    /// may differ by rank: what one rank sends to another is checked against what that one expects.
    pub fn all_to_all_uneven<T: Number>(
        &self,
        input: &[T],
        input_lengths: &[usize],
        output: &mut [T],
        output_lengths: &[usize],
    ) -> Result<()> {
        let name = "all_to_all_uneven";
        let sent = &self.shares(name, T::DTYPE, input_lengths, None, Some(input.len()))?;
        let received = &self.shares(name, T::DTYPE, output_lengths, None, Some(output.len()))?;
        self.match_pairs(input_lengths, output_lengths)?;
        let (input, output) = (cast_slice(input), cast_slice_mut(output));
        let operation = Operation::AllToAll { input, sent, output, received };
        let mut call = Collective::new(T::DTYPE, operation).part_of(Kind::AllToAllUneven);
        call.signature = call.signature.with_bytes(0);
        self.run(call)
    }

    fn match_pairs(&self, sent: &[usize], expected: &[usize]) -> Result<()> {
        let sent: Vec<_> = sent.iter().map(|&len| len as u64).collect();
        let mut offered = vec![0u64; self.size()];
        let shares = &Shares::new(self.even(1), DType::U64);
        let (input, output) = (cast_slice(&sent), cast_slice_mut(&mut offered));
        let operation = Operation::AllToAll { input, sent: shares, output, received: shares };
        self.run(Collective::new(DType::U64, operation).part_of(Kind::AllToAllUneven))?;
        let Some(peer) = (0..self.size()).find(|&r| offered[r] != expected[r] as u64) else {
            return Ok(());
        };
        let (to, from) = (self.topology().job_rank(self.rank()), self.topology().job_rank(peer));
        Err(self.failed(Error::mismatch(
            (from, format_args!("all_to_all_uneven({} to rank {to})", offered[peer])),
            (to, format_args!("all_to_all_uneven({} from rank {from})", expected[peer])),
        )))
    }

    pub(super) fn gather_vecs<T: Number>(&self, kind: Kind, mine: &[T]) -> Result<Vec<Vec<T>>> {
        let lengths = self.gather_words(kind, [mine.len()])?;
        let shares = &Shares::new(lengths.iter().map(|&[len]| len), T::DTYPE);
        let mut all = vec![T::default(); shares.total() / size_of::<T>()];
        let data: &mut [u8] = cast_slice_mut(&mut all);
        data[shares.bytes(self.rank())].copy_from_slice(cast_slice(mine));
        self.run(Collective::new(T::DTYPE, Operation::AllGather { data, shares }).part_of(kind))?;
        let data: &[u8] = cast_slice(&all);
        Ok((0..self.size()).map(|rank| cast_slice(&data[shares.bytes(rank)]).to_vec()).collect())
    }

    pub(super) fn call(&self, dtype: DType, operation: Operation<'_>) -> Result<()> {
        self.run(Collective::new(dtype, operation))
    }

    fn even(&self, length: usize) -> Vec<usize> {
        vec![length; self.size()]
    }

    /// `lengths`, checked against the lengths of this rank's share and of all the shares.
    pub(crate) fn shares(
        &self,
        operation: &str,
        dtype: DType,
        lengths: &[usize],
        mine: Option<usize>,
        all: Option<usize>,
    ) -> Result<Shares> {
        self.check_len(operation, "a list of lengths, one per rank,", self.size(), lengths.len())?;
        let shares = Shares::new(lengths.iter().copied(), dtype);
        if let Some(mine) = mine {
            self.check_len(operation, "this rank's share", lengths[self.rank()], mine)?;
        }
        if let Some(all) = all {
            let total = shares.total() / dtype.size();
            self.check_len(operation, "a buffer with a share per rank,", total, all)?;
        }
        Ok(shares)
    }
}
