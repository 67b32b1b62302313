//! A call fails while another rank is writing to its group buffer.

use std::fs;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use dist_comm::ReduceOp::Mean;
use dist_comm::{Backend, Group, GroupBuffer, Result, run_ranks};
use rustix::process::{Pid, Signal, kill_process};

use super::harness::{Script, say};
use crate::options;

/// Short enough that a rank does its whole share without looking whether the job has failed.
const LEN: usize = 1 << 20;
/// Values on each side of the call's slice, which share a page with it.
const MARGIN: usize = 100;
/// In the margins, and in no term or mean.
const MARK: u8 = 200;
const INSIDE: &str = "rank 1 was stopped inside its share";

fn values(offset: usize) -> Vec<u8> {
    (0..LEN).map(|index| (index % 101 + offset) as u8).collect()
}

/// Returns at the first error. A mean of integers is slow, so the ranks are mostly inside it. On
/// rank 0, `fault` starts on another thread when one call has succeeded.
fn reduce_until_it_fails(group: &Group, data: &mut [u8], fault: impl FnOnce() + Send) {
    let term = values(10 * group.rank());
    let mean = values(5);
    let mut fault = (group.rank() == 0).then_some(fault);
    scope(|scope| {
        loop {
            data.copy_from_slice(&term);
            if group.all_reduce(data, Mean).is_err() {
                return;
            }
            assert!(*data == mean, "rank {}'s call succeeded with a wrong mean", group.rank());
            if let Some(fault) = fault.take() {
                scope.spawn(fault);
            }
        }
    });
}

/// `state` is a letter of proc(5): `T` for stopped, and `Z` for ended.
fn wait_for(process: Pid, state: char) {
    let start = Instant::now();
    let path = format!("/proc/{}/stat", process.as_raw_pid());
    while !fs::read_to_string(&path).unwrap().contains(&format!(") {state} ")) {
        assert!(start.elapsed() < Duration::from_secs(60), "rank 1 is not in state {state}");
        sleep(Duration::from_millis(2));
    }
}

/// Rank 0 stops rank 1, ends the job, and hands its buffer to `afterwards`, with a closure that
/// lets rank 1 run to its end.
fn fail_beside_a_stopped_rank(
    group: &Group,
    afterwards: impl Fn(GroupBuffer<u8>, &dyn Fn()),
) -> Result<()> {
    let mut buffer = group.alloc::<u8>(MARGIN + LEN + MARGIN)?;
    assert!(buffer.is_shared());
    buffer.fill(MARK);
    let data = &mut buffer[MARGIN..][..LEN];
    let mut peer = [std::process::id() as i32];
    group.broadcast(&mut peer, 1)?;
    let peer = Pid::from_raw(peer[0]).unwrap();
    reduce_until_it_fails(group, data, || {
        sleep(Duration::from_millis(50));
        kill_process(peer, Signal::STOP).unwrap();
        wait_for(peer, 'T');
        // Rank 0 finishes its own share, and tells rank 1 so.
        sleep(Duration::from_millis(100));
        group.abort("rank 1 is stopped");
    });
    if group.rank() == 1 {
        return Ok(());
    }
    let finished = data.iter().zip(values(5)).filter(|(value, mean)| *value == mean).count();
    let margins = [&buffer[..MARGIN], &buffer[MARGIN + LEN..]];
    assert_eq!(margins, [[MARK; MARGIN]; 2], "the call changed what it was not given");
    afterwards(buffer, &|| {
        kill_process(peer, Signal::CONT).unwrap();
        wait_for(peer, 'Z');
    });
    say(if LEN / 2 < finished && finished < LEN { INSIDE } else { "it was elsewhere" });
    Ok(())
}

fn run_until_the_stop_falls_inside(script: &Script) {
    let falls_inside = || {
        let ranks = script.start(2, Backend::Shm);
        let place = ranks.hear(0);
        ranks.expect(None, "ok");
        place == INSIDE
    };
    assert!((0..60).any(|_| falls_inside()), "no stop fell inside rank 1's share");
}

#[test]
fn no_rank_writes_to_a_buffer_after_its_call_has_failed() {
    run_until_the_stop_falls_inside(&Script::new(|group| {
        fail_beside_a_stopped_rank(&group, |mut buffer, let_the_peer_finish| {
            buffer.fill(MARK);
            let_the_peer_finish();
            let changed = buffer.iter().filter(|&&value| value != MARK).count();
            assert_eq!(changed, 0, "rank 1 wrote to rank 0's buffer after the call");
        })
    }));
}

#[test]
fn a_late_rank_gets_no_wrong_result_from_a_buffer_that_was_dropped() {
    run_until_the_stop_falls_inside(&Script::new(|group| {
        fail_beside_a_stopped_rank(&group, |buffer, let_the_peer_finish| {
            drop(buffer);
            let_the_peer_finish();
        })
    }));
}

/// Threads have the buffers at the same addresses, so ThreadSanitizer can judge this one.
#[test]
fn no_thread_writes_to_a_buffer_after_its_call_has_failed() {
    for millis in [5, 20, 50] {
        let buffers = run_ranks(2, &options(Backend::Memory), |group| -> Result<_> {
            let mut buffer = group.alloc::<u8>(LEN)?;
            reduce_until_it_fails(&group, &mut buffer, || {
                sleep(Duration::from_millis(millis));
                group.abort("it is time");
            });
            buffer.fill(MARK);
            Ok(buffer)
        });
        for buffer in buffers.unwrap() {
            assert!(buffer.is_shared() && buffer.iter().all(|&value| value == MARK));
        }
    }
}
