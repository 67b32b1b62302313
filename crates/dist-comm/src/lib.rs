//! Collectives over threads, shared memory, TCP, MPI, Gloo and NCCL, with calls matched across ranks.
//!
//! ```
//! use dist_comm::{Options, ReduceOp, Result, run_ranks};
//!
//! // Three ranks as threads. Under a launcher, each process calls `Group::from_env` instead.
//! let sums = run_ranks(3, &Options::default(), |group| -> Result<_> {
//!     let mut values = [group.rank() as f32, 1.0];
//!     group.all_reduce(&mut values, ReduceOp::Sum)?;
//!     Ok(values)
//! })?;
//! assert_eq!(sums, [[3.0, 3.0]; 3]);
//! # Result::<()>::Ok(())
//! ```
//!
//! [`Group`] has every call. Ranks that disagree on a call, and ranks that die, stop or never
//! arrive, give an [`Error`] that names them: no wait is endless. Connections prove the job's
//! [`Secret`], and between hosts they are [encrypted](Options::encryption).

mod algorithms;
pub mod backend;
mod collective;
mod connect;
mod digest;
mod environment;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
mod fuzzing;
mod generation;
#[cfg(feature = "gloo")]
mod gloo;
mod group;
mod job;
#[cfg(feature = "launch")]
pub mod launch;
#[cfg(any(feature = "gloo", feature = "nccl"))]
mod library;
mod membership;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "nccl")]
pub mod nccl;
mod net;
mod options;
mod os;
mod plan;
mod resources;
mod service;
mod stop;
mod topology;
mod transport;

pub mod scheduler;
mod threads;

pub use backend::ProcessGroup;
pub use environment::{Environment, Launcher, VariableError};
pub use error::{Error, Result};
pub use generation::Generation;
pub use group::{Group, GroupBuffer, Pending, SharedSlice, Stats};
pub use membership::Membership;
pub use options::{Algorithm, Backend, Options, ReduceOp, Secret};
pub use plan::SumPlan;
pub use resources::Resources;
pub use stop::StopSignal;
pub use threads::run_ranks;
