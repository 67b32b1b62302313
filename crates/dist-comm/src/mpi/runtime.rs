//! MPI's life in this process. It can be started only once, which is why this has the crate's only
//! global state.
//!
//! Whoever started MPI may finalize it at any time, on any thread. The first thing that
//! `MPI_Finalize` does is to delete the attributes of `MPI_COMM_SELF`, and deleting ours runs
//! [`before_finalizing`]. Every MPI call of this crate is made either with a [`Permit`], for which
//! that function waits, or under the lock of a mailbox, which it closes.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::io::{self, Write};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ::mpi::environment::{self, Threading};
use ::mpi::ffi;
use crossbeam_channel::{RecvTimeoutError, bounded};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::raw::call;
use super::session::Session;
use crate::{Error, Result};

/// Sessions that are open, or that closed without every peer. `MPI_Finalize` would wait for those
/// peers, whereas an exit without it makes `mpirun` end the job.
pub(super) static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

static IS_FINALIZING: AtomicBool = AtomicBool::new(false);
static PERMITS: RwLock<()> = RwLock::new(());
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// MPI is not finalized while one of these is held. Its holder must have a deadline.
pub(super) type Permit = RwLockReadGuard<'static, ()>;

/// Starts MPI unless it has been, and then finalizes it at exit.
pub(super) fn start() -> Result<()> {
    extern "C" fn finalize() {
        if UNFINISHED.load(SeqCst) == 0 && !environment::is_finalized() {
            // SAFETY: MPI was started and is not finalized, and this crate leaves it when it is.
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

pub(super) fn not_running() -> Error {
    Error::invalid("mpi", "MPI has not been started, or has been finalized")
}

/// For a thread that has a group, or a part of one. It never waits, so permits may be nested.
pub(super) fn permit() -> Result<Permit> {
    let permit = PERMITS.try_read();
    permit.filter(|_| !IS_FINALIZING.load(SeqCst)).ok_or_else(not_running)
}

/// For a thread that is about to make a group.
pub(super) fn first_permit() -> Result<Permit> {
    static HOOKED: OnceLock<Result<()>> = OnceLock::new();
    let permit = permit()?;
    if !environment::is_initialized() || environment::is_finalized() {
        return Err(not_running());
    }
    let level = environment::threading_support();
    if level != Threading::Multiple {
        let reason = "heartbeats need Threading::Multiple, but MPI was started with";
        return Err(Error::invalid("mpi", format_args!("{reason} {level:?}")));
    }
    HOOKED.get_or_init(hook_finalizing).clone().map(|()| permit)
}

/// Has `session` closed before MPI is finalized. The caller holds a permit.
pub(super) fn register(session: &Arc<Session>) {
    let mut sessions = SESSIONS.lock();
    sessions.retain(|session| session.strong_count() > 0);
    sessions.push(Arc::downgrade(session));
}

fn hook_finalizing() -> Result<()> {
    unsafe extern "C" fn copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes the address of its flag.
        unsafe { is_copied.write(0) };
        ffi::MPI_SUCCESS as c_int
    }
    extern "C" fn delete(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        before_finalizing();
        ffi::MPI_SUCCESS as c_int
    }
    let mut key = 0;
    // SAFETY: MPI is running, and neither function unwinds or reads the null pointers.
    unsafe {
        call!(MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, ptr::null_mut()))?;
        call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))
    }
}

/// Lets the collectives under way end, and then closes the sessions as dropping their groups would.
fn before_finalizing() {
    IS_FINALIZING.store(true, SeqCst);
    drop(PERMITS.write());
    let sessions: Vec<_> = SESSIONS.lock().iter().filter_map(Weak::upgrade).collect();
    // All goodbyes go out before any is awaited, since a peer may close them in another order.
    for session in &sessions {
        _ = session.say_goodbye();
    }
    for session in &sessions {
        _ = session.await_goodbyes();
        _ = session.close(not_running());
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
