//! Divides the writing among the ranks, so that what several of them hold is written once.
//!
//! An *item* is a part or a small value. Each rank lists its items, all see every list, and each
//! works out the same division from them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use crate::format::index::Label;
use crate::sink::{Contents, Sink};
use crate::{Error, Result};

/// A hash of its label or name, its size, and a checksum of its contents; all little-endian.
type Item = [[u8; 8]; 3];

#[derive(Default)]
struct Lister {
    items: Vec<Item>,
    checksum: crc32fast::Hasher,
}

impl Lister {
    fn add(&mut self, identity: impl Hash, bytes: usize, checksum: u64) {
        let mut hasher = DefaultHasher::new();
        identity.hash(&mut hasher);
        self.items.push([hasher.finish(), bytes as u64, checksum].map(u64::to_le_bytes));
    }
}

impl Sink for Lister {
    fn value(&mut self, name: &str, json: &str) -> Result<()> {
        // A sum over the tokens, since equal hash maps list their entries in any order.
        let tokens = json.as_bytes().split(|byte| b",[]{}".contains(byte));
        self.add(name, 0, tokens.map(|token| u64::from(crc32fast::hash(token))).sum());
        Ok(())
    }

    fn begin(&mut self, label: Label) -> Result<bool> {
        self.checksum.reset();
        self.add(&label, label.bytes(), 0);
        Ok(true)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        let [.., checksum] = self.items.last_mut().expect("a part has begun");
        *checksum = u64::from(self.checksum.clone().finalize()).to_le_bytes();
        Ok(())
    }
}

/// This rank's list, as a message.
pub(super) fn list(contents: Contents<'_>) -> Result<Vec<u8>> {
    let mut lister = Lister::default();
    contents(&mut lister)?;
    Ok(lister.items.into_flattened().into_flattened())
}

/// What a rank is to do with one of its items.
#[derive(Clone)]
pub(super) enum Duty {
    Leave,
    Write(Range<usize>),
    /// The item differs between these two ranks.
    Refuse(usize, usize),
}

/// The duties of `rank`, in the order of its list. Items are cut at multiples of `grain` bytes.
pub(super) fn divide(lists: &[Vec<u8>], rank: usize, grain: usize) -> Vec<Duty> {
    let items = |rank: usize| {
        let items: &[Item] = lists[rank].as_chunks().0.as_chunks().0;
        items.iter().map(|item| item.map(u64::from_le_bytes))
    };
    // The ranks that hold each item, with their checksums.
    let mut holders: BTreeMap<(u64, u64), Vec<(usize, u64)>> = BTreeMap::new();
    for holder in 0..lists.len() {
        for [hash, bytes, checksum] in items(holder) {
            holders.entry((hash, bytes)).or_default().push((holder, checksum));
        }
    }
    // What only one rank can write comes first, and then the largest, to fill in evenly.
    let mut holders: Vec<_> = holders.into_iter().collect();
    holders.sort_by_key(|((_, bytes), holders)| (holders.len() > 1, Reverse(*bytes)));
    let (mut loads, mut duties) = (vec![0; lists.len()], BTreeMap::new());
    for ((hash, bytes), mut holders) in holders {
        if let Some(odd) = holders.iter().find(|holder| holder.1 != holders[0].1) {
            duties.insert(hash, Duty::Refuse(holders[0].0, odd.0));
            continue;
        }
        holders.dedup();
        holders.sort_by_key(|holder| loads[holder.0]);
        let bytes = bytes as usize;
        let each = bytes.div_ceil(holders.len()).max(1).next_multiple_of(grain);
        for (start, (holder, _)) in (0..bytes.max(1)).step_by(each).zip(holders) {
            let range = start..bytes.min(start + each);
            loads[holder] += range.len();
            if holder == rank {
                duties.insert(hash, Duty::Write(range));
            }
        }
    }
    items(rank).map(|[hash, ..]| duties.remove(&hash).unwrap_or(Duty::Leave)).collect()
}

/// Passes on a rank's share of its items.
pub(super) struct Share<'a> {
    sink: &'a mut dyn Sink,
    duties: std::slice::Iter<'a, Duty>,
    /// Of the current part, the bytes to pass on and the number seen so far.
    wanted: Range<usize>,
    seen: usize,
}

impl<'a> Share<'a> {
    pub(super) fn new(sink: &'a mut dyn Sink, duties: &'a [Duty]) -> Self {
        Self { sink, duties: duties.iter(), wanted: 0..0, seen: 0 }
    }

    fn next_duty(&mut self, kind: &str, name: &str) -> Result<Option<Range<usize>>> {
        match self.duties.next().expect("the same items as were listed") {
            Duty::Leave => Ok(None),
            Duty::Write(range) => Ok(Some(range.clone())),
            Duty::Refuse(first, second) => Err(Error::invalid(
                format_args!("saving {kind} `{name}`"),
                format_args!("ranks {first} and {second} hold it as replicas, but they differ"),
            )),
        }
    }
}

impl Sink for Share<'_> {
    fn value(&mut self, name: &str, json: &str) -> Result<()> {
        self.next_duty("value", name)?.map_or(Ok(()), |_| self.sink.value(name, json))
    }

    fn begin(&mut self, mut label: Label) -> Result<bool> {
        let Some(range) = self.next_duty("tensor", &label.name)? else { return Ok(false) };
        if range.len() < label.bytes() {
            let size = label.dtype.size();
            label.piece =
                Some(label.region().window(range.start / size, range.len() / size).into());
        }
        (self.wanted, self.seen) = (range, 0);
        self.sink.begin(label)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let local = |at: usize| at.saturating_sub(self.seen).min(bytes.len());
        let wanted = &bytes[local(self.wanted.start)..local(self.wanted.end)];
        self.seen += bytes.len();
        self.sink.write(wanted)
    }
}
