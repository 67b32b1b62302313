//! Orders a batch, compares it across the ranks, and runs it.

use std::cmp::Reverse;
use std::fmt;

use super::fusion::{self, Part};
use crate::digest::digest;
use crate::{Error, Group, Result};

type Closure = Box<dyn FnOnce(&Group) -> Result<()> + Send>;

pub(super) struct Entry {
    pub(super) priority: i32,
    pub(super) bytes: usize,
    pub(super) work: Work,
}

pub(super) enum Work {
    Fusible(Part),
    /// `None` once it has run.
    Other(Option<Closure>),
}

impl Entry {
    fn part(&mut self) -> Option<&mut Part> {
        match &mut self.work {
            Work::Fusible(part) => Some(part),
            Work::Other(_) => None,
        }
    }

    fn fuses_with(&self, other: &Self) -> bool {
        matches!((&self.work, &other.work), (Work::Fusible(a), Work::Fusible(b)) if a.is_like(b))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.work {
            Work::Fusible(part) => write!(f, "{part}")?,
            Work::Other(_) => write!(f, "a closure of {} bytes", self.bytes)?,
        }
        write!(f, " at priority {}", self.priority)
    }
}

pub(super) fn run(group: &Group, entries: &mut [Entry], fuse_bytes: usize) -> Result<()> {
    compare(group, entries, fuse_bytes)?;
    entries.sort_by_key(|entry| Reverse(entry.priority));
    let mut rest = entries;
    while !rest.is_empty() {
        let (call, later) = rest.split_at_mut(fused_count(rest, fuse_bytes));
        rest = later;
        if let Work::Other(closure) = &mut call[0].work {
            closure.take().map_or(Ok(()), |closure| closure(group))?;
        } else {
            fusion::run(group, call.iter_mut().filter_map(Entry::part).collect())?;
        }
    }
    Ok(())
}

/// How many of the first entries make one call: at least one.
fn fused_count(entries: &[Entry], fuse_bytes: usize) -> usize {
    let mut bytes = entries[0].bytes;
    let fits = |entry: &&Entry| {
        bytes = bytes.saturating_add(entry.bytes);
        entry.fuses_with(&entries[0]) && fuse_bytes > 0 && bytes <= fuse_bytes
    };
    1 + entries[1..].iter().take_while(fits).count()
}

/// The group's own matching sees only fused calls, where lengths 3 and 5 would pass for 5 and 3.
fn compare(group: &Group, entries: &[Entry], fuse_bytes: usize) -> Result<()> {
    let mut text: String = entries.iter().map(|entry| format!("{entry}\n")).collect();
    text += &format!("a flush that fuses up to {fuse_bytes} bytes");
    let mut digests = vec![0; group.size()];
    group.all_gather(&[digest(text.bytes().map(usize::from))], &mut digests)?;
    let Some(other) = digests.iter().position(|&digest| digest != digests[0]) else {
        return Ok(());
    };

    let sent = if [0, other].contains(&group.rank()) { text.as_bytes() } else { &[] };
    let texts = group.all_gather_vecs(sent)?;
    let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(&texts[rank]));
    let mut pairs = first.lines().zip(second.lines()).enumerate();
    let (index, lines) = pairs.find(|(_, (first, second))| first != second).unwrap_or_default();
    let side = |rank, line| {
        let job_rank = group.process_group().topology().job_rank(rank);
        (job_rank, format!("{line} (number {} in the scheduler's batch)", index + 1))
    };
    Err(Error::mismatch(side(0, lines.0), side(other, lines.1)))
}
