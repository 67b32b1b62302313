//! One parameter, and how the values that a rank holds map to the logical tensor.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::Range;

use dist_amp::Weights;
use dist_core::state::{Piece, Placement, Restore, Snapshot};
use dist_core::{
    DType, Error, Float, ParameterSpec, RandomKey, Real, Result, Role, Split, bf16, element_count,
    f16,
};

use crate::config::Settings;
use crate::mesh::Mesh;

#[derive(Debug)]
pub(crate) struct Parameter {
    /// What its blocks declare. The role that counts is that of `settings`.
    pub(crate) spec: ParameterSpec,
    pub(crate) settings: Settings,
    /// The type in which its weights are held.
    pub(crate) dtype: DType,
    /// Whether the engine holds them. Otherwise its blocks do.
    pub(crate) is_held: bool,
    /// Elements of the part that this rank's blocks see: all, unless it is split.
    pub(crate) len: usize,
    /// The block of each declaration, in order. With more than one, it is tied.
    pub(crate) blocks: Vec<usize>,
}

pub(crate) fn parameter_error(name: &str, reason: impl Display) -> Error {
    Error::invalid(format_args!("parameter `{name}`"), reason)
}

/// [`Restore::tensor`] that also reads a tensor which was saved in 16 bits, as a frozen one may be.
pub(crate) fn read_real<T: Real>(
    from: &Restore<'_>,
    name: &str,
    shape: &[usize],
    placement: &Placement,
    values: &mut [T],
) -> Result<()> {
    match from.describe(name)?.map(|saved| saved.dtype) {
        Some(DType::BF16) => {
            let mut narrow = vec![bf16::ZERO; values.len()];
            from.tensor(name, shape, placement, &mut narrow)?;
            Weights::BF16(&narrow).widen_into(values)
        }
        Some(DType::F16) => {
            let mut narrow = vec![f16::ZERO; values.len()];
            from.tensor(name, shape, placement, &mut narrow)?;
            Weights::F16(&narrow).widen_into(values)
        }
        _ => from.tensor(name, shape, placement, values),
    }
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
    pub(super) fn new<T: Real>(spec: &ParameterSpec, mesh: &Mesh) -> Result<Self> {
        let settings = mesh.config.settings_of::<T>(spec);
        let dtype = match (settings.role, spec.frozen_storage) {
            (Role::Statistic, _) => {
                let reason = "a layer cannot change what it borrows, so it can have no statistic";
                return Err(parameter_error(&spec.name, reason));
            }
            (Role::Frozen, Some(narrow @ (DType::BF16 | DType::F16))) if T::DTYPE == DType::F32 => {
                narrow
            }
            (Role::Frozen, Some(other)) if other != T::DTYPE => {
                let reason =
                    format_args!("a model that computes in {} cannot hold it in {other}", T::DTYPE);
                return Err(parameter_error(&spec.name, reason));
            }
            _ => T::DTYPE,
        };
        let len = len_of_part(spec, mesh)?;
        let parameter =
            Self { spec: spec.clone(), settings, dtype, is_held: false, len, blocks: Vec::new() };
        if parameter.is_updated_whole() && len != element_count(&spec.shape)? {
            let rule = parameter.settings.rule.name();
            let reason =
                format_args!("`{rule}` needs the whole tensor, which tensor parallelism splits");
            return Err(parameter_error(&spec.name, reason));
        }
        Ok(parameter)
    }

    pub(crate) fn name(&self) -> &str {
        &self.spec.name
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.settings.role != Role::Frozen
    }

    pub(crate) fn is_tied(&self) -> bool {
        self.blocks.len() > 1
    }

    pub(crate) fn is_updated_whole(&self) -> bool {
        self.is_trained() && self.settings.rule.needs_whole_tensors()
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
            let start = range.start.max(index * stripe);
            let end = range.end.min((index + 1) * stripe);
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

    /// Saves `values`, which are `range` of this rank's part of the weights or of their state.
    pub(crate) fn save<'a, E: Float>(
        &self,
        to: &mut Snapshot<'a>,
        range: Range<usize>,
        values: Cow<'a, [E]>,
    ) -> Result<()> {
        self.placements(range).into_iter().try_for_each(|(placement, held)| {
            let part = match (&values, &held[..]) {
                (Cow::Borrowed(values), [only]) => Cow::Borrowed(&values[only.clone()]),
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
                |part: &mut [T]| read_real(from, self.name(), &self.spec.shape, &placement, part);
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

/// The elements of the part of a parameter that this rank of the tensor group holds.
fn len_of_part(spec: &ParameterSpec, mesh: &Mesh) -> Result<usize> {
    let whole = element_count(&spec.shape)?;
    let Some(Split { axis, runs, rank, ranks, .. }) = spec.split else { return Ok(whole) };
    let what = format_args!("split of parameter `{}`", spec.name);
    let of_mesh = (mesh.tensor.rank(), mesh.tensor.size());
    Error::expect_equal(format_args!("{what}, as (rank, ranks)"), of_mesh, (rank, ranks))?;
    let parts = runs.saturating_mul(ranks);
    if parts == 0 || !spec.shape.get(axis).is_some_and(|extent| extent.is_multiple_of(parts)) {
        let reason = format_args!("axis {axis} of {:?} has no {parts} equal parts", spec.shape);
        return Err(Error::invalid(what, reason));
    }
    Ok(whole / ranks)
}
