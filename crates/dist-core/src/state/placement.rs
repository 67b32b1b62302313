use std::ops::Range;

use crate::{Error, Result, element_count};

/// Which part of a tensor a rank holds when it saves or loads it, like the placements of PyTorch's
/// `DTensor`. The *logical* tensor is the whole one, however it is sharded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// The rank holds the whole tensor. Every rank that lists it has the same values, so it is
    /// stored once.
    Replicated,
    /// The rank of this number holds a whole tensor of its own. Each rank's copy is stored.
    PerRank(usize),
    /// The rank holds a part of the tensor. It may list any number of pieces under one name; equal
    /// pieces on several ranks are replicas, and all the pieces together must cover the tensor.
    Piece(Piece),
}

/// A shard of a tensor: a rectangular box of it, or a flat range of that box's elements in
/// row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    /// The index in the whole tensor at which the box starts, on each axis.
    pub offset: Vec<usize>,
    /// The size of the box on each axis.
    pub shape: Vec<usize>,
    /// The range of the box's elements that is held, in row-major order, or `None` for all.
    pub range: Option<Range<usize>>,
}

impl Placement {
    /// Returns the number of elements that this placement covers in a tensor of `shape`. It fails
    /// if the placement does not lie inside such a tensor.
    pub fn element_count(&self, shape: &[usize]) -> Result<usize> {
        let total = element_count(shape)?;
        let Self::Piece(piece) = self else { return Ok(total) };
        let outside = || Error::invalid(format_args!("{piece:?}"), format!("not inside {shape:?}"));
        let fits = |axis: usize| {
            piece.offset[axis].checked_add(piece.shape[axis]).is_some_and(|end| end <= shape[axis])
        };
        let same_axes = piece.offset.len() == shape.len() && piece.shape.len() == shape.len();
        if !same_axes || !(0..shape.len()).all(fits) {
            return Err(outside());
        }
        let in_box = element_count(&piece.shape)?;
        match &piece.range {
            None => Ok(in_box),
            Some(range) if range.start <= range.end && range.end <= in_box => Ok(range.len()),
            Some(_) => Err(outside()),
        }
    }

    /// Where its elements lie among those of `other`, if they are a run of them.
    pub(super) fn run_within(&self, other: &Self, shape: &[usize]) -> Option<Range<usize>> {
        if self == other {
            return Some(0..self.element_count(shape).ok()?);
        }
        let as_run_of_box = |placement: &Self| match placement {
            Self::Replicated => {
                Some((vec![0; shape.len()], shape.to_vec(), 0..element_count(shape).ok()?))
            }
            Self::PerRank(_) => None,
            Self::Piece(Piece { offset, shape, range }) => Some((
                offset.clone(),
                shape.clone(),
                range.clone().unwrap_or(0..element_count(shape).ok()?),
            )),
        };
        let (offset, extents, inner) = as_run_of_box(self)?;
        let (other_offset, other_extents, outer) = as_run_of_box(other)?;
        let is_same_box = offset == other_offset && extents == other_extents;
        let is_inside = is_same_box && outer.start <= inner.start && inner.end <= outer.end;
        is_inside.then(|| inner.start - outer.start..inner.end - outer.start)
    }

    /// Fails, naming the tensor, unless this places exactly `len` elements.
    pub(super) fn check(&self, name: &str, shape: &[usize], len: usize) -> Result<()> {
        let expected = self
            .element_count(shape)
            .map_err(|error| Error::invalid(format_args!("tensor `{name}`"), error))?;
        Error::expect_equal(format_args!("elements of tensor `{name}`"), expected, len)
    }
}
