//! The log: one line of JSON for each step.

use std::fs::TryLockError;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use dist_core::paths::at_path;
use dist_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::side_file::{Kind, SideFile};

const KIND: Kind = Kind { option: "log", mark: b"{\"step\":" };
/// A longer line is read in pieces, none of which counts as a step's.
pub(crate) const MAX_LINE_BYTES: u64 = 1 << 16;

/// The step from which a resumed run goes on.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Position {
    pub(crate) step: u64,
    loss: Option<f64>,
}

/// A training log: a file with one line of JSON for each step, and each step once, however often
/// the run is resumed.
#[derive(Debug)]
pub struct Log {
    pub(crate) side: SideFile,
    is_failing: bool,
}

impl Log {
    /// Fails if `path` is a file that holds something other than a log. It changes nothing.
    pub fn check(path: impl AsRef<Path>) -> Result<()> {
        KIND.check_contents(path.as_ref())
    }

    /// Opens the log at `path`, and creates it if it is missing. For a run that is `resumed`, it
    /// removes the lines of the steps that will be taken again; a new run appends to what is there.
    /// It fails if the file holds something other than a log, or if another job is writing to it.
    pub fn open(path: impl AsRef<Path>, resumed: Option<Position>) -> Result<Self> {
        let path = path.as_ref();
        Self::check(path)?;
        let log = Self::of(SideFile::open(path)?);
        if !log.side.is_stream {
            if let Err(TryLockError::WouldBlock) = log.side.file.try_lock() {
                let reason = "another job is writing to it, so name another file";
                return Err(Error::invalid(format_args!("log {}", path.display()), reason));
            }
            log.rewind(resumed).map_err(at_path(path))?;
        }
        Ok(log)
    }

    pub(crate) fn of(side: SideFile) -> Self {
        Self { side, is_failing: false }
    }

    /// Cuts off the lines of the steps that will be taken again, and a line that was torn.
    pub(crate) fn rewind(&self, resumed: Option<Position>) -> io::Result<()> {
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

    /// Writes the line of `step`, which counts from 1: the key `step`, and then those of `fields`,
    /// a struct or a map such as a trainer's `Step`.
    ///
    /// A failure costs that line and nothing else. The first in a row returns a warning to show.
    pub fn append(&mut self, step: u64, fields: &impl Serialize) -> Option<String> {
        let failure = line_of(step, fields).and_then(|line| self.write(&line)).err();
        let was_failing = std::mem::replace(&mut self.is_failing, failure.is_some());
        failure.filter(|_| !was_failing).map(|error| {
            let path = self.side.path.display();
            format!("{path}: {error}; steps from {step} on are not logged while that lasts")
        })
    }

    fn write(&mut self, line: &str) -> io::Result<()> {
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

fn line_of(step: u64, fields: &impl Serialize) -> io::Result<String> {
    #[derive(Serialize)]
    struct Line<F> {
        step: u64,
        #[serde(flatten)]
        fields: F,
    }

    let line = serde_json::to_string(&Line { step, fields })?;
    // Fields that start with the step's number themselves would have it twice.
    let once = format!("\"step\":{step},");
    Ok(line.replacen(&once.repeat(2), &once, 1) + "\n")
}

impl Position {
    /// Creates the position of a run that resumes after `step` steps.
    pub fn after(step: u64) -> Self {
        Self { step, loss: None }
    }

    /// Adds the `loss` that was logged for the resumed step, if it is known. Later lines of the log
    /// are then kept if they follow a different loss for that step, since another run wrote them.
    pub fn with_loss(self, loss: Option<f64>) -> Self {
        Self { loss, ..self }
    }

    fn is_of_another_run_than(self, resumed: Self) -> bool {
        let losses = self.loss.zip(resumed.loss);
        self.step == resumed.step && losses.is_some_and(|(logged, saved)| logged != saved)
    }
}
