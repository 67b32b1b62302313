//! PowerSGD across ranks. Both M·Q and Mᵀ·P are linear in M, so the ranks' factors add up to those
//! of the summed matrix.

use std::ops::Range;

use dist_comm::ReduceOp;
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Buffer, Error, Real, Result, State};

use super::Round;
use crate::methods::low_rank::Factoring;
use crate::residuals::{Slot, all_finite};

/// One matrix, and where it and its factors lie among the others'.
#[derive(Debug)]
struct Matrix {
    name: String,
    sizes: Factoring,
    values: Range<usize>,
    p: Range<usize>,
    q: Range<usize>,
}

impl Matrix {
    fn q_shape(&self) -> [usize; 2] {
        [self.sizes.rank, self.sizes.columns]
    }
}

/// The Q of each matrix at the last applied step, from which the next iteration starts. Its size
/// does not matter, and zeros ask for a random start.
#[derive(Debug)]
pub(super) struct Factors<T: Real> {
    matrices: Vec<Matrix>,
    p_len: usize,
    kept: Buffer<T>,
    proposed: Option<Buffer<T>>,
}

impl<T: Real> Factors<T> {
    pub(super) fn new(slots: &[Slot], rank: usize) -> Result<Self> {
        let (mut matrices, mut p, mut q) = (Vec::new(), 0..0, 0..0);
        for Slot { name, shape, range } in slots {
            let sizes = Factoring::new(shape, rank).ok_or_else(|| {
                let reason = format_args!("shape {shape:?} has no factors of rank {rank}");
                Error::invalid(format_args!("tensor `{name}`"), reason)
            })?;
            (p, q) = (p.end..p.end + sizes.p_len(), q.end..q.end + sizes.q_len());
            let (name, values) = (name.clone(), range.clone());
            matrices.push(Matrix { name, sizes, values, p: p.clone(), q: q.clone() });
        }
        Ok(Self { matrices, p_len: p.end, kept: Buffer::zeros(q.end)?, proposed: None })
    }

    /// [`Exchange::LowRank`](crate::Exchange::LowRank).
    pub(super) fn exchange(
        &mut self,
        round: &Round<'_, T>,
        owed: &mut [T],
        total: &mut [T],
    ) -> Result<()> {
        let buffers = &round.codec.buffers;
        let (mut all_p, mut all_q) = (buffers.take(self.p_len)?, buffers.take(self.kept.len())?);
        all_q.copy_from_slice(&self.kept);
        for Matrix { name, sizes, values, p, q } in &self.matrices {
            let (p, q) = (&mut all_p[p.clone()], &mut all_q[q.clone()]);
            sizes.prepare_q(round.key.named(name), q);
            sizes.find_p(&owed[values.clone()], q, p);
        }
        round.group.all_reduce(&mut all_p, ReduceOp::Sum)?;

        for Matrix { sizes, values, p, q, .. } in &self.matrices {
            let (p, q) = (&mut all_p[p.clone()], &mut all_q[q.clone()]);
            sizes.find_q(&owed[values.clone()], p, q);
            sizes.add_product(-T::one(), p, q, &mut owed[values.clone()]);
        }
        round.group.all_reduce(&mut all_q, ReduceOp::Sum)?;

        for Matrix { sizes, values, p, q, .. } in &self.matrices {
            let total = &mut total[values.clone()];
            total.fill(T::zero());
            sizes.add_product(T::one(), &all_p[p.clone()], &all_q[q.clone()], total);
        }
        self.proposed = all_finite(&all_q).then_some(all_q);
        Ok(())
    }

    pub(super) fn commit(&mut self) {
        if let Some(proposed) = self.proposed.take() {
            self.kept = proposed;
        }
    }

    pub(super) fn discard(&mut self) {
        self.proposed = None;
    }
}

impl<T: Real> State for Factors<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        to.nest("factor", |to| {
            self.matrices.iter().try_for_each(|matrix| {
                let q = &self.kept[matrix.q.clone()];
                to.tensor(&matrix.name, &matrix.q_shape(), Placement::Replicated, q)
            })
        })
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let from = from.nest("factor");
        let mut loaded = Buffer::zeros(self.kept.len())?;
        for matrix in &self.matrices {
            let (name, shape) = (&matrix.name, matrix.q_shape());
            // Only a starting guess is lost if it was saved at another rank, or not at all.
            if from.describe(name)?.is_some_and(|saved| saved.shape == shape) {
                from.tensor(name, &shape, &Placement::Replicated, &mut loaded[matrix.q.clone()])?;
            }
        }
        (self.kept, self.proposed) = (loaded, None);
        Ok(())
    }
}
