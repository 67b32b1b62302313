//! A keeper carries a trainer's state to a group of other ranks, with no checkpoint.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dist_comm::backend::{Collective, Envelope, Payload, ProcessGroup, Request, Topology};
use dist_comm::{Error, Group};
use dist_core::Result;
use dist_core::state::Snapshot;
use dist_train::{Keeper, Trainer};
use parking_lot::Mutex;

use crate::harness::{agreed, config, gpt_trainer, on_ranks, train, weights};

/// Each stands for a process, which outlives its groups.
struct Processes {
    keepers: Vec<Mutex<Keeper<Trainer>>>,
    words: String,
}

impl Processes {
    fn new(words: &str) -> Self {
        Self { keepers: (0..8).map(|_| Mutex::default()).collect(), words: words.into() }
    }

    /// Runs `work` on a group of the processes `members`, each with the trainer that it then keeps.
    fn regroup<R: Send>(
        &self,
        members: &[usize],
        wrap: impl Fn(Group) -> Group + Sync,
        work: impl Fn(&Group, &mut Trainer) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        on_ranks(members.len(), |group| {
            let group = wrap(group);
            let mut keeper = self.keepers[members[group.rank()]].lock();
            let trainer = gpt_trainer(&group, &config(&self.words))?;
            let result = keeper.keep(&group, trainer).and_then(|trainer| work(&group, trainer));
            keeper.put_aside();
            result
        })
    }

    /// Trains up to step `end`, and returns the step that it found and the weights that it leaves.
    fn leg(&self, members: &[usize], end: u64) -> (u64, Vec<f64>) {
        let work = |_: &Group, trainer: &mut Trainer| {
            let found = trainer.steps();
            train(trainer, found..end)?;
            Ok((found, weights(trainer)?))
        };
        agreed(self.regroup(members, |group| group, work).unwrap())
    }
}

fn undisturbed(words: &str, ranks: usize, steps: u64) -> Vec<f64> {
    Processes::new(words).leg(&Vec::from_iter(0..ranks), steps).1
}

#[test]
fn a_replicated_state_outlives_all_its_first_ranks() {
    for words in ["", "precision=f16 optimizer=muon"] {
        let job = Processes::new(words);
        job.leg(&[0, 1, 2], 2);
        assert_eq!(job.leg(&[2], 3).0, 2);
        assert_eq!(job.leg(&[3, 2, 4], 4).0, 3);
        assert!(job.leg(&[4, 5], 6) == (4, undisturbed(words, 1, 6)), "{words}");
    }
}

#[test]
fn shards_are_cut_anew_for_ranks_that_join() {
    let mut layouts = vec![
        "zero=1 bucket-mb=0.004",
        "zero=2 optimizer=muon",
        "zero=3",
        "servers=1",
        "tensor=2 zero=3",
    ];
    layouts.extend(cfg!(feature = "pipeline").then_some("stages=2 zero=1"));
    for words in layouts {
        let job = Processes::new(words);
        job.leg(&[0, 1], 2);
        assert_eq!(job.leg(&[0, 1, 2, 3], 3).0, 2, "{words}");
        assert!(job.leg(&[4, 3, 2, 1, 0, 5], 5) == (3, undisturbed(words, 2, 5)), "{words}");
    }
}

#[test]
fn a_part_that_another_replica_has_is_not_lost() {
    let mut layouts = vec![("servers=1", [1, 3]), ("tensor=2", [1, 2])];
    layouts.extend(cfg!(feature = "pipeline").then_some(("stages=2", [1, 2])));
    for (words, survivors) in layouts {
        let job = Processes::new(words);
        job.leg(&[0, 1, 2, 3], 2);
        assert!(job.leg(&survivors, 4) == (2, undisturbed(words, 2, 4)), "{words}");
    }
}

#[test]
fn a_lost_shard_leaves_the_trainer_at_its_start_and_the_old_state_never_comes_back() {
    let mut layouts = vec!["zero=1", "zero=3", "servers=1", "tensor=2"];
    layouts.extend(cfg!(feature = "pipeline").then_some("stages=2"));
    for words in layouts {
        let job = Processes::new(words);
        job.leg(&[0, 1], 3);
        assert!(job.leg(&[0, 2], 1) == (0, undisturbed(words, 2, 1)), "{words}");
        assert_eq!(job.leg(&[0, 2, 1, 3], 2).0, 1, "{words}");
    }
}

#[test]
fn error_feedback_stays_with_its_process_and_a_newcomer_has_none() {
    let residuals = |trainer: &mut Trainer| {
        let snapshot = Snapshot::of(trainer)?;
        let own = snapshot.tensors().filter(|(name, _)| name.starts_with("compression.residual"));
        Ok(Vec::from_iter(own.flat_map(|(_, tensor)| tensor.parts[0].1.to_vec())))
    };
    let job = Processes::new(r#"compress=topk:0.1 compression={"warmup-steps":0}"#);
    let before =
        job.regroup(&[0, 1, 2], |it| it, |_, it| train(it, 0..2).and_then(|_| residuals(it)));
    let before = before.unwrap();
    let after = job.regroup(&[2, 3, 0], |it| it, |_, it| residuals(it)).unwrap();
    assert!(before[0] != before[2] && after[0] == before[2] && after[2] == before[0]);
    assert!(after[1].len() == before[0].len() && after[1].iter().all(|&byte| byte == 0));
}

/// A back end on which rank 1 loses the job just as one of its collectives has served the others.
struct Failing {
    inner: Arc<dyn ProcessGroup>,
    /// The collectives that are left until then, over all groups.
    left: Arc<AtomicUsize>,
}

impl ProcessGroup for Failing {
    fn topology(&self) -> &Topology {
        self.inner.topology()
    }

    fn start_send(
        &self,
        to: Envelope,
        data: Box<dyn Payload>,
    ) -> dist_comm::Result<Box<dyn Request>> {
        self.inner.start_send(to, data)
    }

    fn start_recv(
        &self,
        from: Envelope,
        data: Box<dyn Payload>,
    ) -> dist_comm::Result<Box<dyn Request>> {
        self.inner.start_recv(from, data)
    }

    fn split(&self, members: &[usize]) -> dist_comm::Result<Box<dyn ProcessGroup>> {
        Ok(Box::new(Self { inner: self.inner.split(members)?.into(), left: self.left.clone() }))
    }

    fn fail(&self, error: Error) {
        self.inner.fail(error);
    }

    fn collective(&self, call: Collective<'_>) -> dist_comm::Result<()> {
        self.inner.collective(call)?;
        let is_rank_1 = self.topology().job_rank(self.topology().rank()) == 1;
        if is_rank_1 && self.left.fetch_sub(1, Relaxed) == 1 {
            // So that the others get as far as they can without it.
            std::thread::sleep(std::time::Duration::from_millis(50));
            Err(Error::Regrouping)
        } else {
            Ok(())
        }
    }
}

/// For each collective of some steps, the step that three ranks find after a failure in it.
fn found_after_each_failure(words: &str, steps: Range<u64>) -> Vec<u64> {
    let expected = undisturbed(words, 1, steps.end + 1);
    let mut found = Vec::new();
    for count in 1.. {
        let left = Arc::new(AtomicUsize::new(usize::MAX));
        let job = Processes::new(words);
        job.leg(&[0, 1, 2], steps.start);
        let failing =
            |group: Group| Group::new(Failing { inner: group.process_group(), left: left.clone() });
        let outcome = job.regroup(&[0, 1, 2], failing, |group, trainer| {
            group.barrier()?;
            if group.rank() == 1 {
                left.store(count, Relaxed);
            }
            train(trainer, steps.clone())
        });
        if outcome.is_ok() {
            break;
        }
        let (step, weights) = job.leg(&[0, 1, 2], steps.end + 1);
        assert!(weights == expected, "{words}, failing in collective {count}");
        found.push(step);
    }
    found
}

#[test]
fn a_failure_in_any_collective_of_a_step_changes_no_bit() {
    // Where rank 1 alone fails in the last, the others have applied the step, and it gets that.
    let found = found_after_each_failure("overlap=false", 2..3);
    assert!(
        found.first() == Some(&2) && found.is_sorted() && found.last() == Some(&3),
        "{found:?}"
    );
    // A shard that has been updated and not gathered, or whose rank is a step behind, is of no use.
    let found = found_after_each_failure("overlap=false zero=1 bucket-mb=1", 2..3);
    assert!(found.first() == Some(&2) && found.last() == Some(&0), "{found:?}");
}
