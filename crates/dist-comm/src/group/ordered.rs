use bytemuck::{cast_slice, cast_slice_mut};
use dist_core::{DType, Number};

use super::Group;
use crate::backend::{Operation, Shares};
use crate::{Result, SumPlan};

/// Sums whose bits do not depend on the ranks or the back end.
impl Group {
    /// Collective: an all-reduce whose order of additions does not depend on the ranks or the back
    /// end. It adds the leaves of `plan`, which are the terms of the sum, along the one tree of
    /// [`dist_core::Subtree`], and leaves the sum in every rank's `data`.
    ///
    /// A rank passes its sum of each of [`SumPlan::subtrees`]: the first in `data`, the others in
    /// `rest`. With no leaves, its `data` may hold anything. Nothing is copied if every buffer on
    /// every rank lies in a shared [`GroupBuffer`](super::GroupBuffer). (16-bit floats are added
    /// in `f32`, so their bits do depend on where the ranks' subtrees were rounded.)
    ///
    /// ```
    /// # use dist_comm::{Options, Result, SumPlan, run_ranks};
    /// // Rank 0 holds leaf 0; rank 1 holds leaf 1 and the subtree of leaves 2 and 3.
    /// let plan = SumPlan::new(&[0..1, 1..4])?;
    /// run_ranks(2, &Options::default(), |group| -> Result<()> {
    ///     let (mut data, rest): (_, &[&[f32]]) = match group.rank() {
    ///         0 => ([0.1], &[]),
    ///         _ => ([0.2], &[&[0.3 + 0.4]]),
    ///     };
    ///     group.ordered_sum(&plan, &mut data, rest)?;
    ///     assert_eq!(data, [(0.1 + 0.2) + (0.3 + 0.4)]);
    ///     Ok(())
    /// })?;
    /// # Result::<()>::Ok(())
    /// ```
    pub fn ordered_sum<T: Number>(
        &self,
        plan: &SumPlan,
        data: &mut [T],
        rest: &[&[T]],
    ) -> Result<()> {
        self.sum_terms(T::DTYPE, plan, cast_slice_mut(data), &as_bytes(rest), None)
    }

    /// Collective: adds the leaves of `plan` as [`Group::ordered_sum`] does, but gives each rank
    /// only its share of the sum. `data` is cut into consecutive shares of `lengths` elements, and
    /// outside this rank's share it is unchanged. [`Group::all_gather_in_place`] then gives every
    /// rank the whole sum.
    pub fn ordered_reduce_scatter<T: Number>(
        &self,
        plan: &SumPlan,
        data: &mut [T],
        rest: &[&[T]],
        lengths: &[usize],
    ) -> Result<()> {
        let shares =
            self.shares("ordered_reduce_scatter", T::DTYPE, lengths, None, Some(data.len()))?;
        self.sum_terms(T::DTYPE, plan, cast_slice_mut(data), &as_bytes(rest), Some(&shares))
    }

    fn sum_terms(
        &self,
        dtype: DType,
        plan: &SumPlan,
        data: &mut [u8],
        rest: &[&[u8]],
        shares: Option<&Shares>,
    ) -> Result<()> {
        let name = "ordered_sum";
        self.check_len(name, "a plan, with a range per rank,", self.size(), plan.ranks())?;
        let further = plan.subtrees(self.rank()).len().saturating_sub(1);
        self.check_len(name, "`rest`, with a buffer per further subtree,", further, rest.len())?;
        for term in rest {
            let size = dtype.size();
            self.check_len(name, "a buffer in `rest`", data.len() / size, term.len() / size)?;
        }
        self.call(dtype, Operation::OrderedSum { plan, data, rest, shares })
    }
}

fn as_bytes<'a, T: Number>(terms: &[&'a [T]]) -> Vec<&'a [u8]> {
    terms.iter().map(|&term| cast_slice(term)).collect()
}
