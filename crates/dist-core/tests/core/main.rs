//! dist-core through its public API.

mod kernels;
mod pools;
mod profiler;
mod random;
mod state;
mod tensors;
mod tree;

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 128,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
