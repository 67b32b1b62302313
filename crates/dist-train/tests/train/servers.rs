//! Workers that run ahead of their parameter servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dist_core::state::Snapshot;

use crate::harness::{Tokens, agreed, assert_fails, config, gpt_trainer, on_ranks, train, weights};
use crate::rules::{Table, descent, eventually, probe};

#[test]
fn a_worker_runs_ahead_of_a_straggler_by_the_staleness_and_no_more() {
    const STALENESS: usize = 2;
    let passes: Arc<[AtomicUsize; 2]> = Arc::default();
    let results = on_ranks(3, |group| {
        let (rank, passes) = (group.rank(), passes.clone());
        let layer = probe("w", 1, move |flowing, gradient| {
            gradient[0] = flowing[0];
            let step = passes[rank].load(SeqCst);
            if rank == 1 && step == 0 {
                assert!(
                    eventually(|| passes[0].load(SeqCst) > STALENESS),
                    "rank 0 waited for the straggler"
                );
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            assert!(
                step <= passes[1 - rank].load(SeqCst) + STALENESS,
                "rank {rank} is too far ahead"
            );
            passes[rank].fetch_add(1, SeqCst);
        });
        let mut trainer =
            descent(&group, &format!("servers=1 staleness={STALENESS}"), vec![layer])?;
        for _ in 0..8 {
            trainer.step(&Table::ones(2), &[0, 1], &Table::ones(2))?;
        }
        if rank < 2 {
            assert_fails(Snapshot::of(&trainer), "call `settle` first");
        }
        Ok((weights(&mut trainer)?, trainer.updates()))
    });
    assert_eq!(agreed(results.unwrap()), (vec![-8.0], 8), "every gradient is applied, once");
}

#[test]
fn stale_gradients_train_nearly_as_well_as_fresh_ones() {
    let gain = |staleness: usize| {
        let results = on_ranks(4, |group| {
            let config = config(&format!("servers=2 staleness={staleness} lr=0.001"));
            let (mut trainer, all) = (gpt_trainer(&group, &config)?, Vec::from_iter(0..29));
            let before = trainer.evaluate(&Tokens, &all, &dist_nn::CrossEntropy)?;
            train(&mut trainer, 0..40)?;
            Ok(before.sum - trainer.evaluate(&Tokens, &all, &dist_nn::CrossEntropy)?.sum)
        });
        agreed(results.unwrap())
    };
    let (fresh, stale) = (gain(0), gain(2));
    assert!(fresh > 0.0 && stale > 0.5 * fresh && stale != fresh, "{stale} against {fresh}");
}
