//! Divides the writing among the ranks, so that what several of them hold is written once.
//!
//! An *item* is a part or a small value. Each rank lists its items, all see every list, and each
//! works out the same division from them.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use crate::label::Label;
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
    Refuse(u32, u32),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Held {
    bytes: Reverse<usize>,
    hash: u64,
    rank: u32,
    position: u32,
    checksum: u64,
}

/// The duties of `rank`, in the order of its list. Items are cut at multiples of `grain` bytes.
pub(super) fn divide(lists: &[Vec<u8>], rank: usize, grain: usize) -> Vec<Duty> {
    let items = |rank: usize| {
        let items: &[Item] = lists[rank].as_chunks().0.as_chunks().0;
        items.iter().map(|item| item.map(u64::from_le_bytes))
    };
    // Everyone's items with their rank and position, the largest first and replicas together.
    let listed = (0..lists.len()).flat_map(|holder| {
        items(holder).zip(0..).map(move |([hash, bytes, checksum], position)| Held {
            bytes: Reverse(bytes as usize),
            hash,
            rank: holder as u32,
            position,
            checksum,
        })
    });
    let mut held: Vec<Held> = listed.collect();
    held.sort_unstable();
    let (mut loads, mut duties) = (vec![0; lists.len()], vec![Duty::Leave; items(rank).len()]);
    let replicas = || held.chunk_by(|a, b| (a.bytes, a.hash) == (b.bytes, b.hash));
    // What only one rank can write comes first, so that the rest can even out the loads.
    let (alone, shared) =
        (replicas().filter(|it| it.len() == 1), replicas().filter(|it| it.len() > 1));
    for holders in alone.chain(shared) {
        let mut assign = |holder: &Held, duty| {
            if holder.rank as usize == rank {
                duties[holder.position as usize] = duty;
            }
        };
        let Held { bytes: Reverse(bytes), checksum, rank: first, .. } = holders[0];
        if let Some(odd) = holders.iter().find(|holder| holder.checksum != checksum) {
            holders.iter().for_each(|holder| assign(holder, Duty::Refuse(first, odd.rank)));
            continue;
        }
        let mut writers: Vec<&Held> = holders.iter().collect();
        writers.sort_by_key(|holder| loads[holder.rank as usize]);
        let each = bytes.div_ceil(writers.len()).max(1).next_multiple_of(grain);
        for (start, writer) in (0..bytes.max(1)).step_by(each).zip(writers) {
            let range = start..bytes.min(start + each);
            loads[writer.rank as usize] += range.len();
            assign(writer, Duty::Write(range));
        }
    }
    duties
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
