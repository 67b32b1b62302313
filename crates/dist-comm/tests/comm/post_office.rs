//! A user's back end: the least that one must do, on one shared table of messages.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dist_comm::backend::{Envelope, Payload, ProcessGroup, Request, Topology};
use dist_comm::{Error, Group, Result};
use parking_lot::{Condvar, Mutex};

/// The group, the sender, the receiver and the tag.
type Address = (Vec<u64>, usize, usize, u32);

#[derive(Default)]
struct Shelves {
    letters: HashMap<Address, VecDeque<Option<Vec<u8>>>>,
    /// Receives posted, and letters cleared from the front.
    counts: HashMap<Address, (usize, usize)>,
    failure: Option<Error>,
}

struct Office {
    shelves: Mutex<Shelves>,
    changed: Condvar,
    timeout: Duration,
}

struct Counter {
    office: Arc<Office>,
    topology: Topology,
    path: Vec<u64>,
    splits: AtomicU64,
}

pub(crate) fn groups(size: usize, timeout: Duration) -> Result<Vec<Group>> {
    let office = Arc::new(Office { shelves: Mutex::default(), changed: Condvar::new(), timeout });
    let group = |rank| {
        Ok(Group::new(Counter::new(&office, Topology::new(rank, vec![0; size], None)?, Vec::new())))
    };
    (0..size).map(group).collect()
}

impl Counter {
    fn new(office: &Arc<Office>, topology: Topology, path: Vec<u64>) -> Self {
        Self { office: office.clone(), topology, path, splits: 0.into() }
    }

    fn address(&self, from: usize, to: usize, tag: u32) -> Address {
        (self.path.clone(), self.topology.job_rank(from), self.topology.job_rank(to), tag)
    }
}

impl ProcessGroup for Counter {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn start_send(&self, to: Envelope, mut data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        let address = self.address(self.topology.rank(), to.peer, to.tag);
        let letter = (*data).as_mut().to_vec();
        let mut shelves = self.office.shelves.lock();
        shelves.failure.clone().map_or(Ok(()), Err)?;
        shelves.letters.entry(address).or_default().push_back(Some(letter));
        self.office.changed.notify_all();
        Ok(Box::new(Ticket { office: self.office.clone(), awaited: None, data }))
    }

    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        let address = self.address(from.peer, self.topology.rank(), from.tag);
        let mut shelves = self.office.shelves.lock();
        let (posted, _) = shelves.counts.entry(address.clone()).or_default();
        *posted += 1;
        let awaited = Some((address, *posted - 1));
        Ok(Box::new(Ticket { office: self.office.clone(), awaited, data }))
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        let path = [&self.path[..], &[self.splits.fetch_add(1, Relaxed)]].concat();
        Ok(Box::new(Self::new(&self.office, self.topology.subset(members)?, path)))
    }

    fn fail(&self, error: Error) {
        self.office.shelves.lock().failure.get_or_insert(error);
        self.office.changed.notify_all();
    }
}

struct Ticket {
    office: Arc<Office>,
    /// For a receive, the address and the number of its letter.
    awaited: Option<(Address, usize)>,
    data: Box<dyn Payload>,
}

impl Shelves {
    fn letter(&mut self, (address, number): &(Address, usize)) -> Option<&mut Option<Vec<u8>>> {
        self.letters.get_mut(address)?.get_mut(number - self.counts[address].1)
    }
}

impl Request for Ticket {
    fn is_done(&mut self) -> bool {
        self.awaited.as_ref().is_none_or(|it| self.office.shelves.lock().letter(it).is_some())
    }

    fn wait(mut self: Box<Self>) -> Result<Box<dyn Payload>> {
        let Some(awaited) = &self.awaited else { return Ok(self.data) };
        let (mut shelves, limit) = (self.office.shelves.lock(), self.office.timeout);
        let letter = loop {
            if let Some(letter) = shelves.letter(awaited).and_then(Option::take) {
                break letter;
            }
            shelves.failure.clone().map_or(Ok(()), Err)?;
            if self.office.changed.wait_for(&mut shelves, limit).timed_out() {
                return Err(Error::Timeout {
                    operation: "recv".into(),
                    ranks: vec![awaited.0.1],
                    limit,
                });
            }
        };
        let Shelves { letters, counts, .. } = &mut *shelves;
        let queue = letters.entry(awaited.0.clone()).or_default();
        while queue.pop_front_if(|letter| letter.is_none()).is_some() {
            counts.entry(awaited.0.clone()).or_default().1 += 1;
        }
        let data = (*self.data).as_mut();
        if data.len() != letter.len() {
            return Err(Error::invalid("recv", "the message has another length"));
        }
        data.copy_from_slice(&letter);
        Ok(self.data)
    }
}
