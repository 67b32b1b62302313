//! What may not overlap in MPI. Through MPI's profiling interface, this program stands between the
//! back end and two of MPI's functions, to hold a thread inside one or to make one fail.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use dist_comm::{Options, ReduceOp};
use mpi::ffi;

use super::{fails_with, passes, shared_back_end, world};
use crate::conformance::{sums, values};

const PAUSE: Duration = Duration::from_millis(500);

/// Holds up the next call of one function.
struct Trap {
    is_set: AtomicBool,
    is_sprung: AtomicBool,
}

static TESTSOME: Trap = Trap::new();
static ALLREDUCE: Trap = Trap::new();
static ALLREDUCE_FAILS: AtomicBool = AtomicBool::new(false);

impl Trap {
    const fn new() -> Self {
        Self { is_set: AtomicBool::new(false), is_sprung: AtomicBool::new(false) }
    }

    fn pass(&self) {
        if self.is_set.swap(false, SeqCst) {
            self.is_sprung.store(true, SeqCst);
            sleep(PAUSE);
            assert!(!mpi::environment::is_finalized(), "MPI was finalized with a thread in it");
        }
    }

    fn await_a_thread(&self) {
        let start = Instant::now();
        while !self.is_sprung.load(SeqCst) {
            assert!(start.elapsed() < Duration::from_secs(60), "no thread called the function");
            sleep(Duration::from_millis(1));
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Testsome(
    count: c_int,
    requests: *mut ffi::MPI_Request,
    done: *mut c_int,
    indices: *mut c_int,
    statuses: *mut ffi::MPI_Status,
) -> c_int {
    TESTSOME.pass();
    // SAFETY: this is the same function under its other name.
    unsafe { ffi::PMPI_Testsome(count, requests, done, indices, statuses) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Allreduce(
    from: *const c_void,
    to: *mut c_void,
    count: c_int,
    datatype: ffi::MPI_Datatype,
    op: ffi::MPI_Op,
    comm: ffi::MPI_Comm,
) -> c_int {
    if ALLREDUCE_FAILS.load(SeqCst) {
        return ffi::MPI_ERR_INTERN as c_int;
    }
    ALLREDUCE.pass();
    // SAFETY: this is the same function under its other name.
    unsafe { ffi::PMPI_Allreduce(from, to, count, datatype, op, comm) }
}

#[test]
#[ignore = "system: needs Open MPI"]
fn finalizing_waits_for_the_polling_thread_and_closes_the_groups() {
    passes(&[2], || {
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
        let group = dist_comm::mpi::wrap(&universe.world(), &Options::default())?;
        let subgroup = group.split(0, 0)?;
        TESTSOME.is_set.store(true, SeqCst);
        TESTSOME.await_a_thread();
        drop(universe);
        sleep(2 * PAUSE);
        let errors = [group.barrier(), subgroup.send(&[1u8], 1 - group.rank(), 0)];
        for error in errors.map(Result::unwrap_err) {
            assert!(error.to_string().contains("finalized"), "{error}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "system: needs Open MPI"]
fn finalizing_waits_for_a_collective_on_another_thread() {
    passes(&[2], || {
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
        let group = dist_comm::mpi::wrap(&universe.world(), &Options::default())?;
        ALLREDUCE.is_set.store(true, SeqCst);
        let mine = values(group.rank(), 1_000);
        let pending = group.start(mine, |group, data| group.all_reduce(data, ReduceOp::Sum));
        ALLREDUCE.await_a_thread();
        drop(universe);
        assert_eq!(pending.wait()?, sums(0..2, 1_000));
        Ok(())
    });
}

#[test]
#[ignore = "system: needs Open MPI"]
fn the_back_end_takes_one_collective_at_a_time() {
    passes(&[3], || shared_back_end::takes_one_call_at_a_time(&world(|_| ())?));
}

#[test]
#[ignore = "system: needs Open MPI"]
fn a_collective_that_fails_inside_mpi_never_gives_its_buffer_back() {
    fails_with(1, "error: MPI_Allreduce: MPI_ERR_INTERN", || {
        let group = world(|_| ())?;
        ALLREDUCE_FAILS.store(true, SeqCst);
        _ = group.all_reduce(&mut [1.0f32], ReduceOp::Sum);
        Ok(())
    });
}
