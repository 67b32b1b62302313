use std::ops::Range;

use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Buffer, Error, Real, Result, State, element_count, kernels};

/// A named tensor, and where it lies among others in a flat slice.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) range: Range<usize>,
}

impl Slot {
    /// The slot that follows `earlier`.
    pub(crate) fn after(earlier: &[Slot], name: &str, shape: &[usize]) -> Result<Self> {
        let start = Self::total(earlier);
        // A total this large is refused by the first allocation.
        let range = start..start.saturating_add(element_count(shape)?);
        Ok(Self { name: name.to_owned(), shape: shape.to_vec(), range })
    }

    pub(crate) fn total(slots: &[Slot]) -> usize {
        slots.last().map_or(0, |slot| slot.range.end)
    }
}

pub(crate) fn check_scale<T: Real>(scale: f64) -> Result<()> {
    match scale > 0.0 && T::of(scale).is_normal() {
        true => Ok(()),
        false => Err(Error::mismatch("scale of a gradient", "a positive, finite number", scale)),
    }
}

pub(crate) fn all_finite<T: Real>(values: &[T]) -> bool {
    kernels::vectorize(
        #[inline(always)]
        || values.iter().fold(true, |finite, value| finite & (value.abs() < T::infinity())),
    )
}

/// What one rank has failed to send of some tensors, at their true size: the loss scale may change
/// before it is sent. A step proposes new residuals, which replace these only if it is applied.
#[derive(Debug)]
pub(crate) struct Residuals<T: Real> {
    /// What a checkpoint calls them.
    kind: &'static str,
    slots: Vec<Slot>,
    rank: usize,
    ranks: usize,
    kept: Buffer<T>,
    proposed: Option<Buffer<T>>,
}

impl<T: Real> Residuals<T> {
    pub(crate) fn new(
        kind: &'static str,
        slots: Vec<Slot>,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        if rank >= ranks {
            return Err(Error::mismatch("rank", format_args!("less than {ranks}"), rank));
        }
        let kept = Buffer::zeros(Slot::total(&slots))?;
        Ok(Self { kind, kept, slots, rank, ranks, proposed: None })
    }

    pub(crate) fn values(&self) -> &[T] {
        &self.kept
    }

    /// Adds the residuals to a `gradient` that is `scale` times its true size.
    pub(crate) fn add_to(&self, gradient: &mut [T], scale: f64) {
        let (scale, kept) = (T::of(scale), self.values());
        kernels::vectorize(
            #[inline(always)]
            move || gradient.iter_mut().zip(kept).for_each(|(sum, &kept)| *sum += kept * scale),
        );
    }

    /// Proposes `unsent`, which is `scale` times its true size. Returns whether it is finite; if it
    /// is not, the proposal is dropped, so that even a wrong commit cannot poison later steps.
    pub(crate) fn propose(&mut self, mut unsent: Buffer<T>, scale: f64) -> bool {
        if scale != 1.0 {
            kernels::scale(&mut unsent, T::of(scale.recip()));
        }
        self.proposed = all_finite(&unsent).then_some(unsent);
        self.proposed.is_some()
    }

    pub(crate) fn commit(&mut self) {
        if let Some(proposed) = self.proposed.take() {
            self.kept = proposed;
        }
    }

    pub(crate) fn discard(&mut self) {
        self.proposed = None;
    }
}

/// Only the sum of the residuals over ranks matters: it is what the weights are still owed. So rank
/// r of W loads the sum of those saved by ranks r, r + W, r + 2W and so on.
impl<T: Real> State for Residuals<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        to.nest(self.kind, |to| {
            self.slots.iter().try_for_each(|Slot { name, shape, range }| {
                to.tensor(name, shape, Placement::PerRank(self.rank), &self.kept[range.clone()])
            })
        })
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let from = from.nest(self.kind);
        let mut loaded = Buffer::zeros(self.kept.len())?;
        for Slot { name, shape, range } in &self.slots {
            // A run that did not compress this tensor owes nothing.
            let Some(saved) = from.describe(name)? else { continue };
            let mut part = Buffer::zeros(range.len())?;
            for rank in saved.ranks.into_iter().filter(|rank| rank % self.ranks == self.rank) {
                from.tensor(name, shape, &Placement::PerRank(rank), &mut part)?;
                kernels::add(&mut loaded[range.clone()], &part);
            }
            if !all_finite(&loaded[range.clone()]) {
                let what = format_args!("loading the {} of `{name}`", self.kind);
                return Err(Error::invalid(what, "it is not finite"));
            }
        }
        (self.kept, self.proposed) = (loaded, None);
        Ok(())
    }
}

/// `difference[i] -= term[i]`.
pub(crate) fn subtract<T: Real>(difference: &mut [T], term: &[T]) {
    kernels::vectorize(
        #[inline(always)]
        move || difference.iter_mut().zip(term).for_each(|(difference, &term)| *difference -= term),
    );
}
