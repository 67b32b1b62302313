//! Finds the elements of one piece of a tensor among other pieces.

use std::fmt;
use std::ops::Range;

use dist_core::state::{Piece, Placement};
use serde::{Deserialize, Serialize};

/// Bounds on [`cover`], far above what any real layout needs, against an index made to stall it.
const MAX_OPEN_BOXES: usize = 1 << 14;
const MAX_COMPARISONS: usize = 1 << 27;

/// The number of elements of a shape that is known not to overflow.
pub(crate) fn volume(shape: &[usize]) -> usize {
    if shape.contains(&0) { 0 } else { shape.iter().product() }
}

/// Elements `start..end`, in row-major order, of a box of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Region {
    offset: Vec<usize>,
    shape: Vec<usize>,
    start: usize,
    end: usize,
}

/// A range on each axis of the tensor, none of them empty.
type Cuboid = Vec<Range<usize>>;

impl Region {
    pub(crate) fn whole(shape: &[usize]) -> Self {
        Self { offset: vec![0; shape.len()], shape: shape.to_vec(), start: 0, end: volume(shape) }
    }

    /// The region of a placement that is a piece, and known to fit its tensor.
    pub(crate) fn of(placement: &Placement) -> Option<Self> {
        let Placement::Piece(Piece { offset, shape, range }) = placement else { return None };
        let Range { start, end } = range.clone().unwrap_or(0..volume(shape));
        Some(Self { offset: offset.clone(), shape: shape.clone(), start, end })
    }

    pub(crate) fn is_inside(&self, tensor: &[usize]) -> bool {
        let (offset, shape) = (self.offset.clone(), self.shape.clone());
        let piece = Piece { offset, shape, range: Some(self.start..self.end) };
        Placement::Piece(piece).element_count(tensor).is_ok()
    }

    pub(crate) fn len(&self) -> usize {
        self.end - self.start
    }

    /// `len` of these elements, after the first `skip`.
    pub(crate) fn window(&self, skip: usize, len: usize) -> Self {
        Self { start: self.start + skip, end: self.start + skip + len, ..self.clone() }
    }

    /// The same elements as at most two cuboids for each axis.
    fn cuboids(&self) -> Vec<Cuboid> {
        let mut cuboids = Vec::new();
        let mut at = self.start;
        while at < self.end {
            // Take the largest slabs that start here and fit; all the axes within them are whole.
            let (mut stride, mut taken) = (volume(&self.shape), None);
            let ranges = self.offset.iter().zip(&self.shape).map(|(&offset, &extent)| {
                stride /= extent;
                let index = at / stride % extent;
                let count = if taken.is_some() {
                    extent
                } else if at.is_multiple_of(stride) && stride <= self.end - at {
                    let count = ((self.end - at) / stride).min(extent - index);
                    taken = Some(count * stride);
                    count
                } else {
                    1
                };
                offset + index..offset + index + count
            });
            cuboids.push(ranges.collect());
            at += taken.unwrap_or(1);
        }
        cuboids
    }

    /// Where the element at `point` of the tensor comes among these.
    fn position(&self, point: &[usize]) -> usize {
        let axes = point.iter().zip(&self.offset).zip(&self.shape);
        axes.fold(0, |flat, ((at, offset), extent)| flat * extent + (at - offset)) - self.start
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, shape, start, end } = self;
        write!(f, "elements {start}..{end} of the box {shape:?} at {offset:?}")
    }
}

/// Takes out of `from` what it shares with `other`, and adds the rest to `rest`.
fn cut(mut from: Cuboid, other: &Cuboid, rest: &mut Vec<Cuboid>) -> Option<Cuboid> {
    if from.iter().zip(other).any(|(a, b)| a.end <= b.start || b.end <= a.start) {
        rest.push(from);
        return None;
    }
    for (axis, limits) in other.iter().enumerate() {
        let Range { start, end } = from[axis];
        for side in [start..limits.start, limits.end..end] {
            if !side.is_empty() {
                from[axis] = side;
                rest.push(from.clone());
            }
        }
        from[axis] = start.max(limits.start)..end.min(limits.end);
    }
    Some(from)
}

/// Cuts `wanted` into cuboids, each with the position in `held` of a region that has it.
pub(crate) fn cover(wanted: &Region, held: &[Region]) -> Result<Vec<(usize, Cuboid)>, String> {
    let (mut open, mut found, mut comparisons) = (wanted.cuboids(), Vec::new(), 0);
    for (source, region) in held.iter().enumerate() {
        if open.is_empty() {
            break;
        }
        for cuboid in region.cuboids() {
            comparisons += open.len();
            if open.len() > MAX_OPEN_BOXES || comparisons > MAX_COMPARISONS {
                return Err("its pieces are too many and too tangled to put together".into());
            }
            for candidate in std::mem::take(&mut open) {
                found.extend(cut(candidate, &cuboid, &mut open).map(|shared| (source, shared)));
            }
        }
    }
    match open.first() {
        Some(gap) => Err(format!("no saved piece holds its elements {gap:?}")),
        None => Ok(found),
    }
}

/// `len` elements that lie together both in a held region and in the wanted one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) source: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

/// Calls `copy` with runs that make up `wanted` exactly, one held region after another.
pub(crate) fn assemble<E>(
    wanted: &Region,
    held: &[Region],
    gap: impl FnOnce(String) -> E,
    mut copy: impl FnMut(Run) -> Result<(), E>,
) -> Result<(), E> {
    let mut cuboids = cover(wanted, held).map_err(gap)?;
    let corner = |cuboid: &Cuboid| cuboid.iter().map(|range| range.start).collect::<Vec<_>>();
    cuboids.sort_by_cached_key(|(source, cuboid)| (*source, corner(cuboid)));
    let mut pending: Option<Run> = None;
    for (source, cuboid) in cuboids {
        let region = &held[source];
        // A run spans the innermost axes that are whole on both sides, and one more.
        let is_cut = |axis: &usize| {
            [region, wanted].iter().any(|side| side.shape[*axis] != cuboid[*axis].len())
        };
        let outer_axes = (0..cuboid.len()).rfind(is_cut).unwrap_or(0);
        let len = cuboid[outer_axes..].iter().map(Range::len).product();
        let mut point = corner(&cuboid);
        loop {
            let (from, to) = (region.position(&point), wanted.position(&point));
            match &mut pending {
                Some(run)
                    if (run.source, run.from + run.len, run.to + run.len) == (source, from, to) =>
                {
                    run.len += len;
                }
                _ => pending.replace(Run { source, from, to, len }).map_or(Ok(()), &mut copy)?,
            }
            let Some(axis) = (0..outer_axes).rfind(|&axis| point[axis] + 1 < cuboid[axis].end)
            else {
                break;
            };
            point[axis] += 1;
            (axis + 1..outer_axes).for_each(|inner| point[inner] = cuboid[inner].start);
        }
    }
    pending.map_or(Ok(()), copy)
}
