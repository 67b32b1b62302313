//! Ranks that disagree, die or lag.

use std::time::{Duration, Instant};

use dist_comm::ReduceOp::{Max, Mean, Sum};
use dist_comm::{Backend, Group, Result};
use rustix::process::Signal;

use super::buffers::{Caller, sum_on_device};
use super::{Place, reconnect};
use crate::conformance::{assert_same, values};
use crate::processes::harness::{Script, say};
use crate::processes::reduce_for_ever;
use crate::promptly;

type Call = fn(&Caller, &Group) -> Result<()>;

/// Longer than the harness listens, so that only an abort can end the other ranks' kernels.
const ENDLESS: Duration = Duration::from_secs(120);

fn sum(caller: &Caller, len: usize) -> Result<()> {
    caller.gpus.all_reduce(&mut caller.upload(&vec![1; len]), Sum, &caller.stream)
}

fn send(caller: &Caller, to: usize, tag: u32) -> Result<()> {
    caller.gpus.send(&caller.upload(&[1; 4]), to, tag, &caller.stream)
}

fn recv(caller: &Caller, len: usize, tag: u32) -> Result<()> {
    caller.gpus.recv(&mut caller.upload(&vec![0; len]), 0, tag, &caller.stream)
}

/// The calls of ranks 0 and 1, and a part of the error that both get.
const CASES: &[(Call, Call, &str)] = &[
    (
        |it, _| sum(it, 409_600),
        |it, _| sum(it, 409_598),
        "x 409600, sum, on the GPU), but rank 1 called all_reduce(u32 x 409598, sum, on the GPU)",
    ),
    (
        |it, _| it.gpus.all_reduce(&mut it.upload(&[1]), Max, &it.stream),
        |_, group| group.all_reduce(&mut [1u32], Max),
        "max, on the GPU), but rank 1 called all_reduce(u32 x 1, max)",
    ),
    (
        |it, _| send(it, 1, 7),
        |it, _| recv(it, 4, 8),
        "tag 7, on the GPU), but rank 1 called recv(u32 x 4, from rank 0, tag 8, on the GPU)",
    ),
    (
        |it, _| sum(it, 1),
        |it, _| it.gpus.without_waiting().all_reduce(&mut it.upload(&[1]), Sum, &it.stream),
        "rank 1 called all_reduce(u32 x 1, sum, without waiting, on the GPU)",
    ),
    (
        |it, _| it.gpus.without_waiting().send(&it.upload(&[1; 4]), 1, 7, &it.stream),
        |it, _| recv(it, 4, 7),
        "rank 0 called send(u32 x 4, to rank 1, tag 7, without waiting, on the GPU)",
    ),
    (|it, _| send(it, 1, 7), |it, _| recv(it, 3, 7), "rank 0 called send(u32 x 4, to rank 1,"),
    (|it, _| send(it, 1, 7), |it, _| send(it, 0, 7), "deadlock: ranks 0 and 1"),
    (
        |it, _| it.gpus.all_gather(&it.upload(&[1; 2]), &mut it.upload(&[0; 3]), &it.stream),
        |_, group| group.barrier(),
        "all_gather: expected `all` of length 4, got 3",
    ),
    (
        |it, _| it.gpus.all_reduce(&mut it.upload(&[1]), Mean, &it.stream),
        |_, group| group.barrier(),
        "the mean of u32 on a GPU: NCCL does not have it",
    ),
];

pub(super) fn calls_on_device_buffers_are_matched_and_checked(place: Place) {
    place.succeeds(&[2], |_| {
        for &(first, second, text) in CASES {
            let group = reconnect(|_| ())?;
            let caller = Caller::new(&group)?;
            // This may hear of the fault already.
            let called =
                group.barrier().and_then(|()| [first, second][group.rank()](&caller, &group));
            let error = called.unwrap_err().to_string();
            assert!(error.contains(text), "{error}");
            assert!(sum(&caller, 1).is_err() && caller.gpus.synchronize().is_err());
        }
        Ok(())
    });
}

pub(super) fn a_rank_that_finishes_early_is_no_fault(place: Place) {
    place.succeeds(&[3], |group| {
        let rest = group.split(usize::from(group.rank() > 0), 0)?;
        let caller = Caller::new(&group)?.without_waiting();
        let parting = values(0, 1_000);
        let mut data = caller.upload(&values(group.rank(), parting.len()));
        if group.rank() == 1 {
            caller.stream.synchronize().unwrap();
            caller.delay(Duration::from_secs(1));
        }
        caller.gpus.broadcast(&mut data, 0, &caller.stream)?;
        if group.rank() > 0 {
            caller.gpus.synchronize()?;
            let received = caller.stream.clone_dtoh(&data).unwrap();
            assert_same("what rank 0 sent as it left", &received, &parting);
            std::thread::sleep(Duration::from_secs(1));
            assert_eq!(sum_on_device(&rest, &[group.rank() as u32])?, [3]);
        }
        Ok(())
    });
}

/// Starts kernels in two groups that wait for rank 1. Says "running", the error, and "drained".
fn wait_for_rank_one(group: &Group) -> Result<()> {
    // With its ranks in another order, it has a communicator of its own.
    let twin = group.split(0, group.size() - group.rank())?;
    let callers = [Caller::new(group)?, Caller::new(&twin)?].map(Caller::without_waiting);
    let mut buffers = callers.each_ref().map(|caller| caller.upload(&[1; 1_000]));
    for is_late in [false, group.rank() == 1] {
        callers[0].gpus.synchronize()?;
        if is_late {
            callers[0].delay(ENDLESS);
        }
        for (caller, data) in callers.iter().zip(&mut buffers) {
            caller.gpus.all_reduce(data, Sum, &caller.stream)?;
        }
    }
    say("running");
    say(callers[0].gpus.synchronize().unwrap_err());
    callers.iter().for_each(|caller| caller.stream.synchronize().unwrap());
    say("drained");
    Ok(())
}

pub(super) fn a_rank_killed_inside_a_kernel_is_named_and_the_kernels_end(place: Place) {
    let script = Script::of_test(place.test, |group| wait_for_rank_one(&group));
    promptly(|| {
        let started = place.start(&script, 3);
        started.ranks.expect(None, "running");
        let start = Instant::now();
        started.ranks.signal(1, Signal::KILL);
        started.ranks.expect(Some(1), "lost rank 1:");
        let named = start.elapsed();
        started.ranks.expect(Some(1), "drained");
        println!("named after {named:?}; the kernels ended after {:?}", start.elapsed());
        started.ranks.expect(Some(1), "ok");
        named
    });
}

pub(super) fn a_call_that_is_aborted_returns_the_failure(place: Place) {
    let script = Script::of_test(place.test, |group| {
        let caller = Caller::new(&group)?;
        let mut data = caller.upload(&[1; 1_000]);
        caller.gpus.all_reduce(&mut data, Sum, &caller.stream)?;
        caller.gpus.synchronize()?;
        if group.rank() == 1 {
            caller.delay(ENDLESS);
        }
        say("running");
        let result = caller.gpus.all_reduce(&mut data, Sum, &caller.stream);
        say(result.map_or_else(|error| error.to_string(), |()| "it has a result".into()));
        Ok(())
    });
    let started = place.start(&script, 2);
    started.ranks.expect(None, "running");
    // Time enough for both to put the call on their streams.
    std::thread::sleep(Duration::from_secs(1));
    started.ranks.signal(1, Signal::KILL);
    started.ranks.expect(Some(1), "lost rank 1:");
}

pub(super) fn a_rank_killed_while_slices_are_reduced_is_named(place: Place) {
    let script = Script::of_test(place.test, |group| {
        assert_eq!(group.backend(), Backend::Nccl);
        // Said before the group is dropped, which waits for NCCL to close.
        reduce_for_ever(&group).inspect_err(|error| say(error))
    });
    promptly(|| {
        let started = place.start(&script, 3);
        started.ranks.expect(None, "running");
        let start = Instant::now();
        started.ranks.signal(0, Signal::KILL);
        started.ranks.expect(Some(0), "lost rank 0:");
        let named = start.elapsed();
        started.ranks.expect(Some(0), "lost rank 0:");
        println!("named after {named:?}; closed after {:?}", start.elapsed());
        named
    });
}

pub(super) fn a_timeout_names_the_rank_whose_stream_is_late_and_the_kernels_end(place: Place) {
    let script = Script::of_test(place.test, |_| {
        // By now the libraries are loaded, which can take longer than this.
        wait_for_rank_one(&reconnect(|options| options.timeout = Duration::from_secs(4))?)
    });
    let started = place.start(&script, 3);
    started.ranks.expect(None, "running");
    let call = "all_reduce(u32 x 1000, sum, without waiting, on the GPU)";
    let call = format!("{call}, behind other work on its stream,");
    started.ranks.expect(None, &format!("{call} timed out after 4s waiting for rank 1"));
    started.ranks.expect(Some(1), "drained");
}
