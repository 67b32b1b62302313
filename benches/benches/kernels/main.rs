//! Criterion benchmarks of each crate's hot path, for telling whether a change helped. A
//! benchmark's name starts with its crate's, so `cargo xtask bench nn/` runs those of `dist-nn`.

mod arithmetic;
mod files;
#[cfg(feature = "frameworks")]
mod frameworks;
mod training;

use criterion::Criterion;
use dist_core::RandomKey;

/// Small values that are the same in every run.
fn random(len: usize) -> Vec<f32> {
    Vec::from_iter((0..len).map(|index| 0.1 * RandomKey::new(0).normal(index as u64) as f32))
}

/// Times `work`, which must not fail.
fn time<R, E: std::fmt::Debug>(
    criterion: &mut Criterion,
    name: &str,
    mut work: impl FnMut() -> Result<R, E>,
) {
    criterion.bench_function(name, |bencher| bencher.iter(|| work().expect(name)));
}

fn main() -> anyhow::Result<()> {
    let criterion = &mut Criterion::default().configure_from_args();
    arithmetic::core(criterion);
    arithmetic::amp(criterion)?;
    arithmetic::compress(criterion)?;
    arithmetic::nn(criterion)?;
    training::comm(criterion);
    training::pipeline(criterion)?;
    training::train(criterion);
    files::ckpt(criterion)?;
    files::log(criterion)?;
    files::hf_and_data(criterion)?;
    files::recipes(criterion)?;
    #[cfg(feature = "frameworks")]
    frameworks::all(criterion)?;
    criterion.final_summary();
    Ok(())
}
