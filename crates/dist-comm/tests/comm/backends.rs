//! The conformance suite on each built-in back end and algorithm.

use std::time::Duration;

use dist_comm::{Algorithm, Backend, Options, run_ranks};

use crate::conformance;

fn conforms(mut options: Options) {
    options.timeout = Duration::from_secs(60);
    for size in [1, 2, 3, 5, 7] {
        run_ranks(size, &options, |group| conformance::run(&group)).unwrap();
        for algorithm in [Algorithm::Ring, Algorithm::Tree, Algorithm::Hierarchical] {
            let mut options = options.clone();
            options.algorithm = algorithm;
            options.chunk_bytes = Some(30_001);
            run_ranks(size, &options, |group| conformance::run_reductions(&group)).unwrap();
        }
    }
}

#[test]
fn memory_conforms() {
    conforms(Backend::Memory.into());
}
