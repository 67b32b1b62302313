//! Buffers outlive the kernels that use them.

use std::time::Duration;

use dist_comm::ReduceOp::Sum;
use dist_comm::nccl::DeviceGroup;
use dist_comm::nccl::cudarc::driver::CudaContext;
use dist_comm::{Group, Result};

use super::buffers::Caller;
use super::{Place, reconnect, start_on_double};
use crate::conformance::{assert_same, sums, values};
use crate::processes::harness::{Script, say};

/// Longer than a rank waits for an abort.
const LATE: Duration = Duration::from_secs(7);

/// Fails the job while NCCL has yet to launch `call`, frees everything, and outlasts the launch.
fn abort_during(group: Group, call: fn(&Group) -> Result<()>) -> Result<()> {
    group.barrier()?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_secs(1));
            group.abort("it gave up");
        });
        say(call(&group).unwrap_err());
    });
    drop(group);
    std::thread::sleep(Duration::from_secs(3));
    Ok(())
}

fn sum_on_a_stream(group: &Group) -> Result<()> {
    let caller = Caller::new(group)?;
    caller.gpus.all_reduce(&mut caller.upload(&[1; 4]), Sum, &caller.stream)
}

fn nothing_is_used_after_it_is_freed(script: &Script) {
    let seconds = LATE.as_secs().to_string().leak();
    let started = start_on_double(script, 2, &[("DOUBLE_LAUNCH_SECONDS", seconds)], |_| ());
    started.ranks.expect(None, "rank ");
    started.ranks.expect(None, "ok");
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn a_device_buffer_outlives_a_launch_that_outlasts_the_abort() {
    nothing_is_used_after_it_is_freed(&Script::new(|group| abort_during(group, sum_on_a_stream)));
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn the_memory_for_slices_outlives_a_launch_that_outlasts_the_abort() {
    let sum = |group: &Group| group.all_reduce(&mut [1u32; 4], Sum);
    nothing_is_used_after_it_is_freed(&Script::new(|group| abort_during(group, sum)));
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn a_rank_exits_rather_than_return_a_buffer_that_nccl_keeps() {
    let script = Script::new(|_| {
        let group = reconnect(|options| options.timeout = Duration::from_secs(2))?;
        sum_on_a_stream(&group)
    });
    let mut started = start_on_double(&script, 1, &[("DOUBLE_LAUNCH_SECONDS", "600")], |_| ());
    assert_eq!(started.ranks.await_silent_exit(0).code(), Some(1));
}

/// candle turns off the events by which cudarc orders a buffer's uses on different streams.
pub(super) fn a_buffer_s_own_stream_is_ordered_around_the_call(place: Place) {
    place.succeeds(&[2], |group| {
        let caller = Caller::new(&group)?;
        let gpus = DeviceGroup::new(&group)?.without_waiting();
        let context = CudaContext::new(gpus.ordinal()).unwrap();
        // SAFETY: the only use on another stream is the call, whose ordering is under test.
        unsafe { context.disable_event_tracking() };
        let owner = Caller::with_stream(&group, context.new_stream().unwrap())?;
        for late in [&owner, &caller] {
            let mut data = owner.upload(&values(group.rank(), 9));
            owner.stream.synchronize().unwrap();
            late.delay(Duration::from_millis(300));
            owner.stream.memset_zeros(&mut data.slice_mut(..4)).unwrap();
            gpus.all_reduce(&mut data, Sum, &caller.stream)?;
            let mut expected = sums(0..2, 9);
            expected[..4].fill(0);
            assert_same("the sum", &owner.stream.clone_dtoh(&data).unwrap(), &expected);
        }
        gpus.synchronize()
    });
}
