//! Puts together what each micro-batch of a batch has computed, on every rank.

use std::ops::Range;

use dist_comm::Group;
use dist_core::{Error, Real, Result};

/// Collective. `own` has the positions and the rows of this rank's micro-batches, and the result
/// has all the batch's rows in order.
pub(super) fn rows<T: Real>(
    world: &Group,
    samples: usize,
    own: &[(Range<usize>, Vec<T>)],
) -> Result<Vec<T>> {
    let header = |(positions, rows): &(Range<usize>, Vec<T>)| {
        [positions.start, positions.len(), rows.len()].map(|number| number as u64)
    };
    let headers = world.all_gather_vecs(&Vec::from_iter(own.iter().flat_map(header)))?.concat();
    let values = Vec::from_iter(own.iter().flat_map(|(_, rows)| rows).copied());
    let values = world.all_gather_vecs(&values)?.concat();

    let mut rest = &values[..];
    let mut parts = Vec::new();
    for header in headers.as_chunks::<3>().0 {
        let [start, count, len] = header.map(|number| number as usize);
        parts.push((start, count, rest.split_off(..len).unwrap_or_default()));
    }
    parts.sort_by_key(|&(start, ..)| start);
    let covered: usize = parts.iter().map(|&(_, count, _)| count).sum();
    Error::expect_equal("samples of the batch over all ranks", samples, covered)?;
    if parts.iter().any(|&(_, count, rows)| rows.len() != count * (values.len() / samples)) {
        return Err(Error::invalid(
            "gathering rows",
            "every sample must have one of the same length",
        ));
    }
    Ok(parts.into_iter().flat_map(|(.., rows)| rows).copied().collect())
}
