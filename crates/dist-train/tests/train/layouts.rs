//! Any layout gives the bits of one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dist_comm::backend::{Collective, Envelope, Payload, Request, Topology};
use dist_comm::{Backend, Group, ProcessGroup, run_ranks};
#[cfg(feature = "pipeline")]
use proptest::prelude::*;

use crate::harness::{Outcome, agreed, assert_close, config, on_ranks, options, outcome};

const STEPS: u64 = 4;

fn run(ranks: usize, words: &str) -> Outcome {
    let outcomes = on_ranks(ranks, |group| outcome(&group, &config(words), STEPS));
    agreed(outcomes.unwrap_or_else(|error| panic!("{ranks} ranks, {words}: {error}")))
}

fn check(layouts: &[(usize, impl AsRef<str>)]) {
    for precision in ["precision=f32", "precision=f16"] {
        let alone = run(1, precision);
        assert!(
            alone.steps.iter().all(|step| step.applied && step.gradient_norm > 0.1),
            "clipping is at work"
        );
        for (ranks, words) in layouts {
            let words = format!("{precision} {}", words.as_ref());
            assert!(run(*ranks, &words) == alone, "{ranks} ranks, {words}");
        }
    }
}

#[test]
fn replicas_threads_and_buckets() {
    check(&[(2, ""), (3, "threads=2"), (4, "bucket-mb=0.004"), (5, "recompute=true"), (8, "")]);
    assert!(run(1, "seed=1").weights != run(1, "").weights);
    assert!(run(3, "precision=bf16") == run(1, "precision=bf16"));
}

#[test]
fn every_zero_level() {
    let levels =
        (1..=3).flat_map(|level| [1, 2, 3, 4].map(|ranks| (ranks, format!("zero={level}"))));
    check(&levels.chain([(5, "zero=3 overlap=false bucket-mb=0.004".into())]).collect::<Vec<_>>());
}

#[test]
fn synchronous_servers() {
    check(&[(2, "servers=1"), (4, "servers=1 bucket-mb=0.004"), (5, "servers=2")]);
}

#[cfg(feature = "pipeline")]
#[test]
fn every_schedule_and_hybrid() {
    let schedules = dist_pipeline::ScheduleKind::ALL.iter();
    let plain = schedules.flat_map(|kind| {
        [2, 3, 4].map(|stages| (stages, format!("stages={stages} schedule={kind}")))
    });
    let hybrids = [
        (4, "stages=2 zero=1"),
        (4, "stages=2 zero=2 schedule=zero-bubble recompute=true"),
        (6, "stages=2 zero=3 schedule=interleaved chunks=3"),
        (6, "stages=2 schedule=zero-bubble-v bucket-mb=0.004"),
    ];
    check(&plain.chain(hybrids.map(|(ranks, words)| (ranks, words.into()))).collect::<Vec<_>>());
}

#[test]
fn every_back_end() {
    let alone = run(1, "");
    for backend in [Backend::Shm, Backend::Tcp] {
        for words in ["bucket-mb=0.01", "zero=1", "zero=3", "servers=1"] {
            let outcomes =
                run_ranks(3, &options(backend), |group| outcome(&group, &config(words), STEPS));
            assert!(agreed(outcomes.unwrap()) == alone, "{backend}, {words}");
        }
    }
}

#[cfg(feature = "pipeline")]
proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn random_layouts(
        (replicas, stages, tensor, zero) in (1..=3usize, 1..=3usize, 1..=2usize, 0..=3u8),
        schedule in prop::sample::select(dist_pipeline::ScheduleKind::ALL),
        precision in prop::sample::select(&["f32", "bf16", "f16"][..]),
        (micro_batch, bucket_mb, overlap, recompute) in (1..=5usize, 0.001..0.1f64, any::<bool>(), any::<bool>()),
    ) {
        let numerics = format!("precision={precision} micro-batch={micro_batch} tensor={tensor}");
        let layout = format!(
            "{numerics} stages={stages} zero={zero} schedule={schedule} bucket-mb={bucket_mb} overlap={overlap} recompute={recompute}"
        );
        prop_assert!(run(replicas * stages * tensor, &layout) == run(tensor, &numerics));
    }
}

#[test]
fn tensor_parallelism_follows_one_process_for_twenty_steps() {
    let losses = |ranks: usize| {
        let config = config(&format!("tensor={ranks} lr=0.001"));
        let steps = agreed(on_ranks(ranks, |group| outcome(&group, &config, 20)).unwrap()).steps;
        steps.iter().map(|step| step.loss.mean().unwrap()).collect::<Vec<_>>()
    };
    let alone = losses(1);
    assert_close("two ranks", &losses(2), &alone, 1e-5);
    assert_close("four ranks", &losses(4), &alone, 1e-5);
}

#[test]
fn an_unordered_sum_is_close_and_repeats() {
    let alone = run(1, "optimizer=sgd");
    for (ranks, words) in [(1, ""), (3, ""), (8, ""), (3, "zero=1"), (3, "zero=2")] {
        let words = format!("optimizer=sgd unordered-sum=true {words}");
        let unordered = run(ranks, &words);
        assert_close(&words, &unordered.weights, &alone.weights, 1e-6);
        assert!(unordered == run(ranks, &words));
    }
}

/// A back end that holds up each collective, for longer on some ranks, and counts those that end.
pub(crate) struct Watched {
    inner: Arc<dyn ProcessGroup>,
    pub(crate) finished: Arc<AtomicUsize>,
}

impl Watched {
    pub(crate) fn new(group: &Group) -> Self {
        Self { inner: group.process_group(), finished: Arc::default() }
    }
}

impl ProcessGroup for Watched {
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
        Ok(Box::new(Self {
            inner: self.inner.split(members)?.into(),
            finished: self.finished.clone(),
        }))
    }

    fn fail(&self, error: dist_comm::Error) {
        self.inner.fail(error);
    }

    fn collective(&self, call: Collective<'_>) -> dist_comm::Result<()> {
        std::thread::sleep(Duration::from_micros(400) * self.topology().rank() as u32);
        self.inner.collective(call).inspect(|()| _ = self.finished.fetch_add(1, SeqCst))
    }
}

#[test]
fn overlap_keeps_the_bits_under_delays() {
    let alone = run(1, "");
    for overlap in [true, false] {
        // Buckets of 1,048 elements, where the widest weight has 2,304.
        let config = config(&format!("bucket-mb=0.004 overlap={overlap}"));
        let outcomes =
            on_ranks(3, |group| outcome(&Group::new(Watched::new(&group)), &config, STEPS));
        assert!(agreed(outcomes.unwrap()) == alone, "overlap {overlap}");
    }
}
