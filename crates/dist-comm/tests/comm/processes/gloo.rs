//! Faults on the Gloo back end.

use std::collections::HashMap;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};

use dist_comm::{Backend, Group, ReduceOp, Result};
use rustix::process::Signal;
use socket2::SockRef;

use super::harness::{Script, say};
use super::{
    a_killed_rank_is_named, an_early_ending_is_named, rank_two_ends_early, start_with_heartbeat,
};

/// Long enough that a fault mostly finds the ranks inside Gloo, halfway through a transfer.
fn reduce_inside_gloo(group: &Group) -> Result<()> {
    let mut data = vec![0.0f32; 4 << 20];
    group.all_reduce(&mut data, ReduceOp::Sum)?;
    say("running");
    loop {
        group.all_reduce(&mut data, ReduceOp::Sum)?;
    }
}

#[test]
#[ignore = "system: needs Gloo"]
fn every_survivor_names_a_rank_killed_inside_a_collective() {
    a_killed_rank_is_named(&Script::new(|group| reduce_inside_gloo(&group)), Backend::Gloo);
}

#[test]
#[ignore = "system: needs Gloo"]
fn every_survivor_names_a_rank_that_panics_exits_or_returns() {
    an_early_ending_is_named(&Script::new(|group| rank_two_ends_early(&group)), Backend::Gloo);
}

#[test]
#[ignore = "system: needs Gloo"]
fn a_rank_killed_while_the_others_connect_is_named() {
    let script = Script::new(|group| {
        say("running");
        loop {
            group.split(0, 0)?;
        }
    });
    a_killed_rank_is_named(&script, Backend::Gloo);
}

#[test]
#[ignore = "system: needs Gloo"]
fn a_stopped_rank_is_named_after_the_heartbeat_limit() {
    let script = Script::new(|group| reduce_inside_gloo(&group));
    let ranks = start_with_heartbeat(&script, 3, Backend::Gloo);
    ranks.expect(None, "running");
    ranks.signal(2, Signal::STOP);
    ranks.expect(Some(2), "rank 2 has sent no heartbeat for 1.5s");
}

/// This process's TCP connections, with their files.
fn connections() -> HashMap<[SocketAddr; 2], RawFd> {
    let connection = |file: std::fs::DirEntry| {
        let number = file.file_name().to_str()?.parse().ok()?;
        // SAFETY: it is open, and an idle group closes nothing.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&file);
        let [own, peer] = [socket.local_addr(), socket.peer_addr()].map(|it| it.ok()?.as_socket());
        Some(([own?, peer?], number))
    };
    std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(connection).collect()
}

#[test]
#[ignore = "system: needs Gloo"]
fn a_broken_connection_of_gloo_s_own_names_the_rank_at_its_end() {
    let script = Script::new(|group| {
        let older = connections();
        // Job ranks 2 and 1 are this group's 0 and 1.
        let pair = group.split(usize::from(group.rank() > 0), 2 - group.rank())?;
        if group.rank() == 2 {
            // On one host, a split makes no TCP connection but Gloo's.
            for (_, file) in connections().into_iter().filter(|(ends, _)| !older.contains_key(ends))
            {
                // SAFETY: it is open until the group is dropped.
                SockRef::from(&unsafe { BorrowedFd::borrow_raw(file) })
                    .shutdown(Shutdown::Both)
                    .unwrap();
            }
        }
        group.barrier()?;
        pair.all_reduce(&mut [1u8], ReduceOp::Sum).and_then(|()| group.barrier())
    });
    let ranks = script.start(3, Backend::Gloo);
    for error in [0, 1, 2].map(|rank| ranks.hear(rank)) {
        let symptom = "Gloo's connection to it broke in all_reduce(u8 x 1, sum)";
        let names = |rank| error.starts_with(&format!("lost rank {rank}: {symptom}"));
        assert!(names(1) || names(2), "{error}");
    }
}
