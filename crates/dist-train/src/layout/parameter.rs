//! One parameter, and how the values that a rank holds map to the logical tensor.

use std::borrow::Cow;
use std::ops::Range;

use dist_core::state::{Piece, Placement, Restore, Snapshot};
use dist_core::{Error, ParameterSpec, RandomKey, Real, Result, Role, Split, element_count};

#[derive(Debug)]
pub(crate) struct Parameter {
    pub(crate) spec: ParameterSpec,
    /// Elements of the part that this rank's layers see: all, unless it is split.
    pub(crate) len: usize,
    /// The layer of each declaration, in order. With more than one, it is tied.
    pub(crate) layers: Vec<usize>,
}

/// Held values that are consecutive in the logical tensor too.
pub(crate) struct Run {
    /// Where they lie, counted from the start of the range asked for.
    pub(crate) held: Range<usize>,
    pub(crate) logical_start: usize,
    group: usize,
    start_in_group: usize,
}

impl Parameter {
    pub(crate) fn new(spec: ParameterSpec, mesh_split: (usize, usize)) -> Result<Self> {
        let mut len = element_count(&spec.shape)?;
        if let Some(Split { axis, runs: groups, rank, ranks, .. }) = spec.split {
            let what = format_args!("split of parameter `{}`", spec.name);
            Error::expect_equal(
                format_args!("{what}, as (rank, ranks)"),
                mesh_split,
                (rank, ranks),
            )?;
            let parts = groups.saturating_mul(ranks);
            if parts == 0
                || !spec.shape.get(axis).is_some_and(|extent| extent.is_multiple_of(parts))
            {
                let reason =
                    format_args!("axis {axis} of {:?} has no {parts} equal parts", spec.shape);
                return Err(Error::invalid(what, reason));
            }
            len /= ranks;
        }
        Ok(Self { spec, len, layers: Vec::new() })
    }

    pub(crate) fn name(&self) -> &str {
        &self.spec.name
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.spec.role != Role::Frozen
    }

    pub(crate) fn is_tied(&self) -> bool {
        self.layers.len() > 1
    }

    /// The runs that make up `range` of this rank's part.
    pub(crate) fn runs(&self, range: Range<usize>) -> impl Iterator<Item = Run> {
        let (stripe, Split { runs: groups, rank, ranks, .. }) = match self.spec.split {
            None => (self.len, Split::new(0, 0, 1)),
            Some(split) => {
                let from_axis: usize = self.spec.shape[split.axis..].iter().product();
                (from_axis / (split.runs * split.ranks), split)
            }
        };
        let stripes =
            if range.is_empty() { 0..0 } else { range.start / stripe..range.end.div_ceil(stripe) };
        stripes.map(move |index| {
            let (start, end) =
                (range.start.max(index * stripe), range.end.min((index + 1) * stripe));
            Run {
                held: start - range.start..end - range.start,
                logical_start: (index * ranks + rank) * stripe + start % stripe,
                group: index % groups,
                start_in_group: index / groups * stripe + start % stripe,
            }
        })
    }

    /// Draws the first values of `range`. They depend on the name and the logical index alone.
    pub(crate) fn initialize<T: Real>(
        &self,
        key: RandomKey,
        range: Range<usize>,
        values: &mut [T],
    ) {
        for run in self.runs(range) {
            self.spec.init.fill(key.named(self.name()), run.logical_start, &mut values[run.held]);
        }
    }

    /// `range` as a checkpoint sees it: each placement, with the held values that fill it in order.
    fn placements(&self, range: Range<usize>) -> Vec<(Placement, Vec<Range<usize>>)> {
        let shape = &self.spec.shape;
        if self.spec.split.is_none() && range.len() == self.len {
            return vec![(Placement::Replicated, std::iter::once(0..self.len).collect())];
        }
        let groups = self.spec.split.map_or(1, |split| split.runs);
        let placement = |group| {
            let runs: Vec<_> = self.runs(range.clone()).filter(|run| run.group == group).collect();
            let flat = runs.first()?.start_in_group
                ..runs.last().map(|run| run.start_in_group + run.held.len())?;
            let mut piece =
                Piece { offset: vec![0; shape.len()], shape: shape.clone(), range: Some(flat) };
            if let Some(Split { axis, rank, ranks, .. }) = self.spec.split {
                piece.shape[axis] /= groups * ranks;
                piece.offset[axis] = (group * ranks + rank) * piece.shape[axis];
            }
            let held = match groups {
                1 => std::iter::once(0..range.len()).collect(),
                _ => runs.into_iter().map(|run| run.held).collect(),
            };
            Some((Placement::Piece(piece), held))
        };
        (0..groups).filter_map(placement).collect()
    }

    /// Saves `values`, which are `range` of this rank's part of the weights or of a moment.
    pub(crate) fn save<'a, T: Real>(
        &self,
        to: &mut Snapshot<'a>,
        range: Range<usize>,
        values: &'a [T],
    ) -> Result<()> {
        self.placements(range).into_iter().try_for_each(|(placement, held)| {
            let part = match &held[..] {
                [only] => Cow::Borrowed(&values[only.clone()]),
                _ => held.into_iter().flat_map(|run| &values[run]).copied().collect(),
            };
            to.tensor(self.name(), &self.spec.shape, placement, part)
        })
    }

    /// The reverse of [`Parameter::save`].
    pub(crate) fn load<T: Real>(
        &self,
        from: &Restore<'_>,
        range: Range<usize>,
        values: &mut [T],
    ) -> Result<()> {
        for (placement, held) in self.placements(range) {
            let read =
                |part: &mut [T]| from.tensor(self.name(), &self.spec.shape, &placement, part);
            if let [only] = &held[..] {
                read(&mut values[only.clone()])?;
                continue;
            }
            let mut part = vec![T::zero(); held.iter().map(Range::len).sum()];
            read(&mut part)?;
            held.into_iter().flatten().zip(part).for_each(|(index, value)| values[index] = value);
        }
        Ok(())
    }
}
