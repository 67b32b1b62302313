//! The trace of all ranks, in the format that Perfetto opens.

use std::io::{self, BufWriter};
use std::path::Path;

use dist_comm::Group;
use dist_core::{Error, Profiler, Result, Trace};

use super::side_file::{Kind, SideFile};

pub(super) const KIND: Kind = Kind { option: "trace", mark: b"{\"traceEvents\":" };

/// Rank 0's open trace. An earlier one stays as it is until the run has ended.
pub(crate) struct TraceFile(SideFile);

impl TraceFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        SideFile::open(path).map(Self)
    }

    /// Replaces what the file held. A failure gives a warning, and leaves it empty and not torn.
    pub(crate) fn write(&self, traces: &[Trace]) -> Option<String> {
        let SideFile { path, file, is_stream } = &self.0;
        let empty = || if *is_stream { io::Result::Ok(()) } else { file.set_len(0) };
        let written = empty().and_then(|()| Trace::write_perfetto(traces, BufWriter::new(file)));
        let error = written.err()?;
        empty().ok();
        Some(format!("{}: {error}; the trace was not written", path.display()))
    }
}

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
