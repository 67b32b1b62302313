//! Stands in for the tests of each back end that this build lacks, so that the report lists them.

#[cfg(not(feature = "gloo"))]
#[test]
#[ignore = "system: needs --features gloo"]
fn the_tests_of_gloo() {
    panic!("the tests of Gloo were not built: add --features gloo");
}

#[cfg(not(feature = "mpi"))]
#[test]
#[ignore = "system: needs --features mpi"]
fn the_tests_of_mpi() {
    panic!("the tests of MPI were not built: add --features mpi");
}

#[cfg(not(feature = "nccl"))]
#[test]
#[ignore = "system: needs --features nccl"]
fn the_tests_of_nccl() {
    panic!("the tests of NCCL were not built: add --features nccl");
}
