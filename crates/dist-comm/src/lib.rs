//! Collectives over threads, shared memory, TCP and MPI, with calls matched across ranks.

pub mod bench;
mod environment;
#[cfg(feature = "launch")]
pub mod launch;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod scheduler;
