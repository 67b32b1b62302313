//! The trace of all ranks.

use dist_comm::Group;
use dist_core::{Error, Profiler, Result, Trace};

/// Collective: every rank's events on rank 0, and none on the others.
pub(crate) fn gather(group: &Group, profiler: &Profiler) -> Result<Vec<Trace>> {
    let json = serde_json::to_vec(&profiler.trace(group.rank())).map_err(Error::external)?;
    let mut lengths = vec![0; group.size()];
    group.all_gather(&[json.len() as u64], &mut lengths)?;
    let lengths: Vec<_> = lengths.into_iter().map(|len| len as usize).collect();
    let mut all = vec![0; if group.rank() == 0 { lengths.iter().sum() } else { 0 }];
    group.gather_uneven(&json, &mut all, &lengths, 0)?;
    let traces = serde_json::Deserializer::from_slice(&all).into_iter();
    traces.collect::<Result<_, _>>().map_err(Error::external)
}
