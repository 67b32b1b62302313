//! The MPI back end: the way onto a cluster's fast network.
//!
//! Under `mpirun` or `srun`, [`Group::from_env`] with [`Backend::Mpi`](crate::Backend::Mpi) starts
//! MPI and finalizes it at exit. An application that starts MPI itself calls [`wrap`]:
//!
//! ```no_run
//! use dist_comm::{Options, ReduceOp};
//!
//! let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).expect("started once");
//! let group = dist_comm::mpi::wrap(&universe.world(), &Options::default())?;
//! let mut values = [1.0f32; 4];
//! group.all_reduce(&mut values, ReduceOp::Sum)?;
//! # dist_comm::Result::<()>::Ok(())
//! ```
//!
//! Every call is matched across the ranks first. Then it runs on:
//!
//! | | |
//! |---|---|
//! | MPI's own collective | broadcast, gather, scatter, all-gather and all-to-all; sums and products of 32- and 64-bit numbers; means of `f32` and `f64` |
//! | this crate's algorithms, over MPI's messages | what MPI lacks or leaves open: 16-bit floats, 8- and 16-bit integers (which Open MPI may saturate), minimum and maximum (NaN), integer means, ordered sums, an algorithm chosen by name, and a buffer of shares above 1 GiB |
//!
//! [`Options::chunk_bytes`] replaces that 1 GiB, which keeps every count within MPI's 32 bits.
//! MPI does not say what its collectives move, so [`Group::stats`] counts the buffers given to it.
//!
//! Mismatches, timeouts, silent ranks and aborts are errors, as on the other back ends. But `mpirun`
//! ends the job when a rank dies. And MPI cannot give a collective up: if one stalls or fails after
//! all ranks have entered it, the process prints the error and exits with 1.

mod collectives;
mod group;
mod mailbox;
mod raw;
mod runtime;
mod session;

use ::mpi::topology::{Communicator, SimpleCommunicator};

use crate::{Environment, Error, Group, Launcher, Options, Result};

/// Collective: a group of the ranks of `communicator`, on a copy of it, so that its traffic never
/// crosses the application's. The type is the `mpi` crate's, version 0.8.
///
/// MPI must have been started with `MPI_THREAD_MULTIPLE`. Finalizing it waits for the collectives
/// under way and closes the groups that are left, whose later calls are errors.
pub fn wrap(communicator: &impl Communicator, options: &Options) -> Result<Group> {
    let _permit = runtime::first_permit()?;
    let options = &options.checked()?;
    let making = || group::MpiGroup::new(communicator, options);
    runtime::within(options.timeout, "making a group of MPI's ranks", making)?.map(Group::new)
}

/// The group of all ranks, after starting MPI if nothing has yet.
pub(crate) fn connect(options: &Options) -> Result<Group> {
    let environment = Environment::detect()?;
    let launched = environment.size();
    // Each rank would otherwise train alone, in a world of its own.
    let not_mpi = || {
        let remedy = "use mpirun, or srun with --mpi=pmix";
        Error::invalid("mpi", format_args!("MPI did not start these {launched} ranks: {remedy}"))
    };
    if launched > 1
        && matches!(environment.launcher(), Some(Launcher::Distkit | Launcher::Torchrun))
    {
        return Err(not_mpi());
    }
    runtime::within(options.timeout, "starting MPI", runtime::start)??;
    let group = wrap(&SimpleCommunicator::world(), options)?;
    if group.size() < launched { Err(not_mpi()) } else { Ok(group) }
}
