//! dist-pipeline, through its public API.

mod balance;
mod executor;
mod gradients;
mod reference;
mod schedules;
mod simulator;
mod standalone;
mod unbuffered;

use std::time::Duration;

use dist_comm::{Group, Options, run_ranks};
use dist_core::Result;

/// Runs `work` as each rank, and gives every rank's outcome.
fn outcomes<R: Send>(ranks: usize, work: impl Fn(&Group) -> Result<R> + Sync) -> Vec<Result<R>> {
    let mut options = Options::default();
    options.timeout = Duration::from_secs(30);
    run_ranks(ranks, &options, |group| Result::<_>::Ok(work(&group))).unwrap()
}

/// Every rank's error.
fn errors<R: Send>(ranks: usize, work: impl Fn(&Group) -> Result<R> + Sync) -> Vec<String> {
    let message = |outcome: Result<R>| outcome.err().expect("a rank succeeded").to_string();
    outcomes(ranks, work).into_iter().map(message).collect()
}

/// Every rank's result.
fn results<R: Send>(ranks: usize, work: impl Fn(&Group) -> Result<R> + Sync) -> Vec<R> {
    outcomes(ranks, work).into_iter().map(Result::unwrap).collect()
}
