//! MPI's life in this process. It can be started only once, which is why this has the crate's only
//! global state.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use ::mpi::environment::{self, Threading};
use ::mpi::ffi;
use crossbeam_channel::{RecvTimeoutError, bounded};

use crate::{Error, Result};

/// Sessions that are open, or that closed without every peer. `MPI_Finalize` would wait for those
/// peers, whereas an exit without it makes `mpirun` end the job.
pub(super) static UNSETTLED: AtomicUsize = AtomicUsize::new(0);

/// Starts MPI unless it has been, and then finalizes it at exit.
pub(super) fn start() -> Result<()> {
    extern "C" fn finalize() {
        if UNSETTLED.load(SeqCst) == 0 && !environment::is_finalized() {
            // SAFETY: MPI was started, is not finalized, and no session is using it.
            unsafe { ffi::MPI_Finalize() };
        }
    }
    let Some((universe, _)) = environment::initialize_with_threading(Threading::Multiple) else {
        return Ok(());
    };
    // Dropping it would finalize MPI, and no later group could be made.
    std::mem::forget(universe);
    // SAFETY: `finalize` does not unwind.
    match unsafe { libc::atexit(finalize) } {
        0 => Ok(()),
        _ => Err(Error::system("starting MPI", "cannot arrange to finalize it at exit")),
    }
}

pub(super) fn check_running() -> Result<()> {
    if environment::is_initialized() && !environment::is_finalized() {
        return Ok(());
    }
    Err(Error::invalid("mpi", "MPI has not been started, or has been finalized"))
}

pub(super) fn check_usable() -> Result<()> {
    check_running()?;
    match environment::threading_support() {
        Threading::Multiple => Ok(()),
        level => Err(Error::invalid(
            "mpi",
            format_args!("heartbeats need Threading::Multiple, but MPI was started with {level:?}"),
        )),
    }
}

/// Runs blocking MPI calls, and ends the process if they outlast `limit`.
pub(super) fn within<R>(limit: Duration, what: &str, calls: impl FnOnce() -> R) -> Result<R> {
    let (done, waiting) = bounded::<()>(0);
    std::thread::scope(|scope| {
        let watch = move || {
            if waiting.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                give_up(format_args!("{what} timed out after {limit:?}: a rank has not joined"));
            }
        };
        let watching = std::thread::Builder::new().spawn_scoped(scope, watch);
        watching.map_err(|error| Error::system(what, error))?;
        let result = calls();
        drop(done);
        Ok(result)
    })
}

/// The only way out of a blocking MPI call that will not end. `MPI_Abort` can itself hang.
pub(super) fn give_up(error: impl Display) -> ! {
    let _ = io::stderr().write_all(format!("error: {error}\n").as_bytes());
    // SAFETY: `_exit` has no preconditions. It runs no exit handler, which could call MPI.
    unsafe { libc::_exit(1) }
}
