//! The log: one line of JSON for each step.

use std::fs::TryLockError;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use dist_core::{Error, Result};
use serde::Deserialize;

use super::side_file::{Kind, SideFile};
use crate::{Progress, at_path};

pub(super) const KIND: Kind = Kind { option: "log", mark: b"{\"step\":" };
/// A longer line is read in pieces, none of which counts as a step's.
const MAX_LINE_BYTES: u64 = 1 << 16;

/// The step from which a run goes on, and that step's loss if it is known.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: u64,
    pub(crate) loss: Option<f64>,
}

pub(crate) struct Log {
    side: SideFile,
    is_failing: bool,
}

impl Log {
    /// Opens the log of a run that goes on from `resumed`, or of a new one, which appends.
    pub(crate) fn open(path: &Path, resumed: Option<Position>) -> Result<Self> {
        let log = Self { side: SideFile::open(path)?, is_failing: false };
        if !log.side.is_stream {
            if let Err(TryLockError::WouldBlock) = log.side.file.try_lock() {
                let reason = "another job is writing to it, so name another file";
                return Err(Error::invalid(format_args!("log {}", path.display()), reason));
            }
            log.rewind(resumed).map_err(at_path(path))?;
        }
        Ok(log)
    }

    /// Cuts off the lines of the steps that will be taken again, and a line that was torn.
    fn rewind(&self, resumed: Option<Position>) -> io::Result<()> {
        let mut file = &self.side.file;
        let mut reader = BufReader::new(file);
        let mut line = Vec::new();
        let mut previous: Option<Position> = None;
        let mut cut = None;
        let mut offset = 0;
        let mut is_ended = true;
        while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            let logged = serde_json::from_slice::<Position>(&line).ok();
            is_ended = line.ends_with(b"\n");
            cut = match (logged, resumed) {
                (_, _) if !is_ended && KIND.owns(&line) => cut.or(Some(offset)),
                (Some(logged), Some(resumed)) if logged.step > resumed.step => {
                    match previous.filter(|previous| previous.step < logged.step) {
                        Some(previous) if previous.step > resumed.step => cut,
                        Some(previous) if previous.is_of_another_run_than(resumed) => None,
                        _ => Some(offset),
                    }
                }
                _ => None,
            };
            previous = logged;
            offset += line.len() as u64;
            line.clear();
        }
        match cut {
            Some(length) => file.set_len(length),
            None if is_ended => Ok(()),
            None => file.write_all(b"\n"),
        }
    }

    /// A failure costs the step's line and nothing else. The first in a row gives a warning.
    pub(crate) fn append(&mut self, progress: &Progress) -> Option<String> {
        let failure = self.write(progress).err();
        let was_failing = std::mem::replace(&mut self.is_failing, failure.is_some());
        failure.filter(|_| !was_failing).map(|error| {
            let path = self.side.path.display();
            format!(
                "{path}: {error}; steps from {} on are not logged while that lasts",
                progress.step
            )
        })
    }

    fn write(&mut self, progress: &Progress) -> io::Result<()> {
        let line = serde_json::to_string(progress)? + "\n";
        let file = &mut self.side.file;
        let length = file.metadata()?.len();
        file.write_all(line.as_bytes()).inspect_err(|_| {
            if !self.side.is_stream {
                // A full disk takes part of a line, to which the next would be glued.
                file.set_len(length).ok();
            }
        })
    }
}

impl Position {
    fn is_of_another_run_than(self, resumed: Self) -> bool {
        let losses = self.loss.zip(resumed.loss);
        self.step == resumed.step && losses.is_some_and(|(logged, saved)| logged != saved)
    }
}
