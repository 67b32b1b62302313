//! The trace of a run, in the format that Perfetto opens.

use std::io::{self, BufWriter};
use std::path::Path;

use dist_core::{Result, Trace};

use crate::side_file::{Kind, SideFile};

const KIND: Kind = Kind { option: "trace", mark: b"{\"traceEvents\":" };

/// The file for a run's [`Trace`]s, in the format that Perfetto opens. An earlier trace in it stays
/// as it is until they are written.
#[derive(Debug)]
pub struct TraceFile(SideFile);

impl TraceFile {
    /// Fails if `path` is a file that holds something other than a trace. It changes nothing.
    pub fn check(path: impl AsRef<Path>) -> Result<()> {
        KIND.check_contents(path.as_ref())
    }

    /// Opens the trace file at `path`, and creates it if it is missing. It fails if the file holds
    /// something other than a trace. Call it at the start of a run, so that a wrong path shows then
    /// and not at the end.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::check(&path)?;
        SideFile::open(path.as_ref()).map(Self)
    }

    /// Replaces the file's contents with `traces`. A failure returns a warning to show, and leaves
    /// the file empty and not half written.
    pub fn write(&self, traces: &[Trace]) -> Option<String> {
        let SideFile { path, file, is_stream } = &self.0;
        let empty = || if *is_stream { io::Result::Ok(()) } else { file.set_len(0) };
        let written = empty().and_then(|()| Trace::write_perfetto(traces, BufWriter::new(file)));
        let error = written.err()?;
        empty().ok();
        Some(format!("{}: {error}; the trace was not written", path.display()))
    }
}
