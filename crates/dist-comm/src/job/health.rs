//! What a rank knows of the others: who has failed, who has left, and who waits for whom.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::monitor::Line;
use crate::{Error, Result};

/// How long a broken link waits for the control plane to say why it broke.
const VERDICT_WAIT: Duration = Duration::from_millis(300);

/// News that reaches every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Failed(Error),
    /// The rank has dropped its last group.
    Left(usize),
    /// The rank has long been waiting for that one, or no longer is.
    Waiting {
        rank: usize,
        on: Option<usize>,
    },
}

/// Hears of the job's failure before any caller does.
pub(crate) type Witness = Box<dyn Fn(&Error) + Send + Sync>;

/// One per rank, or one for all the ranks of the memory back end.
#[derive(Default)]
pub(crate) struct Health {
    failed: AtomicBool,
    facts: Mutex<Facts>,
    changed: Condvar,
    witness: Option<Witness>,
    /// The control connections, by rank. Never locked while `facts` is.
    pub(super) lines: Mutex<BTreeMap<usize, Line>>,
}

#[derive(Default)]
struct Facts {
    failure: Option<Error>,
    left: BTreeSet<usize>,
    waiting: BTreeMap<usize, usize>,
}

impl Health {
    pub(crate) fn new(witness: Option<Witness>) -> Self {
        Self { witness, ..Self::default() }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.failed.load(Acquire) { self.failure() } else { Ok(()) }
    }

    #[cold]
    fn failure(&self) -> Result<()> {
        self.facts.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the job, and returns its first failure.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.announce(Notice::Failed(error.clone()));
        self.failure().err().unwrap_or(error)
    }

    /// Fails the job because the link to `rank` broke. That is often only an effect: the rank
    /// may have closed it on hearing of another's failure.
    #[cold]
    pub(crate) fn lose(&self, rank: usize, symptom: impl Display) -> Error {
        let mut facts = self.facts.lock();
        let unexplained =
            |facts: &mut Facts| facts.failure.is_none() && !facts.left.contains(&rank);
        self.changed.wait_while_for(&mut facts, unexplained, VERDICT_WAIT);
        let reason = match facts.left.contains(&rank) {
            true => "it left the job while another rank still needed it".to_owned(),
            false => symptom.to_string(),
        };
        drop(facts);
        self.fail(Error::Lost { rank, reason })
    }

    /// Fails the job because the link to `rank` gave `error` in the middle of `operation`.
    #[cold]
    pub(crate) fn lose_link(
        &self,
        rank: usize,
        error: &io::Error,
        operation: impl Display,
    ) -> Error {
        let reason = format!("{error} during {operation}");
        match error.kind() {
            // Bad data is a cause and no effect, even if its sender has left since.
            ErrorKind::InvalidData => self.fail(Error::Lost { rank, reason }),
            _ => self.lose(rank, reason),
        }
    }

    /// Like [`Health::check`], after a fault that may be only the effect of another rank's.
    #[cfg(feature = "nccl")]
    pub(crate) fn await_verdict(&self) -> Result<()> {
        let mut facts = self.facts.lock();
        self.changed.wait_while_for(&mut facts, |facts| facts.failure.is_none(), VERDICT_WAIT);
        facts.failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn has_left(&self, rank: usize) -> bool {
        self.facts.lock().left.contains(&rank)
    }

    /// The end of the chain of waits that starts at `rank`, or `rank` if the chain is a circle.
    pub(crate) fn laggard(&self, rank: usize) -> usize {
        let waiting = &self.facts.lock().waiting;
        let chain = std::iter::successors(Some(rank), |rank| waiting.get(rank).copied());
        chain.take(waiting.len() + 1).find(|rank| !waiting.contains_key(rank)).unwrap_or(rank)
    }

    pub(crate) fn announce(&self, notice: Notice) {
        let lines = &mut *self.lines.lock();
        self.spread(&notice, None, lines);
        lines.values_mut().for_each(Line::flush);
    }

    /// Records `notice` and, if it is news, queues it on every line but the one it came from.
    pub(super) fn spread(
        &self,
        notice: &Notice,
        source: Option<usize>,
        lines: &mut BTreeMap<usize, Line>,
    ) {
        if self.record(notice) {
            let others = lines.iter_mut().filter(|(rank, _)| Some(**rank) != source);
            others.for_each(|(_, line)| line.queue(Some(notice)));
        }
    }

    /// What a rank that has just connected may have missed.
    pub(super) fn history(&self) -> Vec<Notice> {
        let facts = self.facts.lock();
        let failure = facts.failure.clone().map(Notice::Failed);
        failure.into_iter().chain(facts.left.iter().copied().map(Notice::Left)).collect()
    }

    fn record(&self, notice: &Notice) -> bool {
        let mut facts = self.facts.lock();
        self.changed.notify_all();
        match *notice {
            Notice::Failed(_) if facts.failure.is_some() => false,
            Notice::Failed(ref error) => {
                if let Some(witness) = &self.witness {
                    witness(error);
                }
                facts.failure = Some(error.clone());
                self.failed.store(true, Release);
                true
            }
            Notice::Left(rank) => facts.left.insert(rank),
            Notice::Waiting { rank, on: Some(on) } => facts.waiting.insert(rank, on) != Some(on),
            Notice::Waiting { rank, on: None } => facts.waiting.remove(&rank).is_some(),
        }
    }
}
