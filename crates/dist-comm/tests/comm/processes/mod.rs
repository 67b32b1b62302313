//! Faults that take real processes.

#[cfg(target_os = "linux")]
mod capture;
#[cfg(feature = "gloo")]
mod gloo;
#[cfg(target_os = "linux")]
mod group_buffers;
mod harness;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(feature = "nccl")]
mod nccl;
#[cfg(debug_assertions)]
mod portable;

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use dist_comm::ReduceOp::{Max, Sum};
use dist_comm::{Backend, Group, Result};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use self::harness::{Ranks, Script, say};
use crate::{conformance, promptly};

const BETWEEN_PROCESSES: [Backend; 2] = [Backend::Shm, Backend::Tcp];

/// Says "running" and reduces until it fails, and then checks that the next call fails alike.
fn reduce_for_ever(group: &Group) -> Result<()> {
    let (mut buffer, mut slice) = (group.alloc::<f32>(100_000)?, vec![0.0f32; 100_000]);
    let mut round =
        || group.all_reduce(&mut buffer, Sum).and_then(|()| group.all_reduce(&mut slice, Sum));
    round()?;
    say("running");
    let error = std::iter::repeat_with(round).find_map(Result::err).unwrap();
    assert_eq!(group.barrier().as_ref(), Err(&error));
    Err(error)
}

fn start_with_heartbeat(script: &Script, size: usize, backend: Backend) -> Ranks {
    script.start_with(size, backend, |_| Some((Vec::new(), vec![("DISTKIT_HEARTBEAT", "1.5")])))
}

#[test]
fn processes_conform_and_match_calls() {
    let script = Script::new(|group| {
        conformance::run(&group)?;
        group.barrier()?;
        say("conforms");
        group.all_reduce(&mut [0u8], if group.rank() == 1 { Max } else { Sum })
    });
    for backend in BETWEEN_PROCESSES {
        let ranks = script.start(2, backend);
        ranks.expect(None, "conforms");
        let both =
            "rank 0 called all_reduce(u8 x 1, sum), but rank 1 called all_reduce(u8 x 1, max)";
        ranks.expect(None, &format!("calls do not match: {both}"));
    }
}

#[test]
fn sixty_four_processes_start_and_all_reduce() {
    let script = Script::new(|group| {
        let term = |rank: usize, index: usize| (rank * index + 1) as u32;
        for len in [3, 3_000, 300_000] {
            let mut slice: Vec<_> = (0..len).map(|index| term(group.rank(), index)).collect();
            let mut buffer = group.alloc(len)?;
            buffer.copy_from_slice(&slice);
            for data in [&mut slice[..], &mut buffer] {
                group.all_reduce(data, Sum)?;
                assert!(data.iter().zip(0..).all(|(&sum, index)| sum == 63 * 32 * index + 64));
            }
        }
        Ok(())
    });
    for backend in BETWEEN_PROCESSES {
        script.start(64, backend).expect(None, "ok");
    }
}

fn a_killed_rank_is_named(script: &Script, backend: Backend) {
    for victim in [0, 3] {
        promptly(|| {
            let ranks = script.start(5, backend);
            ranks.expect(None, "running");
            let start = Instant::now();
            ranks.signal(victim, Signal::KILL);
            ranks.expect(Some(victim), &format!("lost rank {victim}:"));
            start.elapsed()
        });
    }
}

#[test]
fn every_survivor_names_a_rank_killed_inside_a_collective() {
    let script = Script::new(|group| reduce_for_ever(&group));
    BETWEEN_PROCESSES.into_iter().for_each(|backend| a_killed_rank_is_named(&script, backend));
}

#[test]
fn every_survivor_names_a_rank_that_panics_exits_or_returns() {
    an_early_ending_is_named(&Script::new(|group| rank_two_ends_early(&group)), Backend::Shm);
}

fn rank_two_ends_early(group: &Group) -> Result<()> {
    let ending = std::env::var("TEST_ENDING").unwrap();
    let barrier = group.barrier();
    match (group.rank(), &*ending) {
        (2, "panics") => std::panic::resume_unwind(Box::new("quietly")),
        (2, "exits") => std::process::exit(0),
        (2, _) => Ok(()),
        _ => {
            say("running");
            barrier.and_then(|()| group.barrier())
        }
    }
}

fn an_early_ending_is_named(script: &Script, backend: Backend) {
    for (ending, error) in [
        ("panics", "rank 2 aborted: it panicked"),
        ("exits", "lost rank 2: "),
        ("returns", "lost rank 2: it left the job"),
    ] {
        promptly(|| {
            let ranks = script
                .start_with(4, backend, |_| Some((Vec::new(), vec![("TEST_ENDING", ending)])));
            ranks.expect(Some(2), "running");
            let start = Instant::now();
            ranks.expect(Some(2), error);
            start.elapsed()
        });
    }
}

#[test]
fn a_rank_killed_while_others_wait_for_a_late_one_is_named() {
    let script = Script::new(|group| group.barrier());
    let sockets = |id: u32| {
        let files = fs::read_dir(format!("/proc/{id}/fd")).unwrap();
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    };
    for victim in [0, 2] {
        let ranks = script.start_with(4, Backend::Tcp, |rank| (rank < 3).then(Default::default));
        // A rank opens its two listeners after its handshake with rank 0, and just before it joins.
        let start = Instant::now();
        while (1..3).any(|rank| sockets(ranks.id(rank)) < 3) {
            assert!(start.elapsed() < Duration::from_secs(60), "the ranks did not start");
            sleep(Duration::from_millis(10));
        }
        sleep(Duration::from_millis(700));
        ranks.signal(victim, Signal::KILL);
        ranks.expect(Some(victim), &format!("lost rank {victim}: it ended during the rendezvous"));
    }
}

#[test]
fn a_stopped_rank_is_named_after_the_heartbeat_limit() {
    let script = Script::new(|group| reduce_for_ever(&group));
    for (backend, victim) in [(Backend::Shm, 2), (Backend::Tcp, 0)] {
        let ranks = start_with_heartbeat(&script, 3, backend);
        ranks.expect(None, "running");
        ranks.signal(victim, Signal::STOP);
        ranks.expect(Some(victim), &format!("rank {victim} has sent no heartbeat for 1.5s"));
        ranks.signal(victim, Signal::CONT);
        assert!(ranks.hear(victim).contains("rank"), "the stopped rank must fail too");
    }
}

#[test]
fn a_slow_rank_is_left_alone_and_so_is_a_job_that_is_suspended_whole() {
    let script = Script::new(|group| {
        say("running");
        if group.rank() == 1 {
            sleep(Duration::from_millis(4_500));
        }
        group.barrier()
    });
    let ranks = start_with_heartbeat(&script, 3, Backend::Tcp);
    ranks.expect(None, "running");
    (0..3).for_each(|rank| ranks.signal(rank, Signal::STOP));
    sleep(Duration::from_secs(2));
    (0..3).for_each(|rank| ranks.signal(rank, Signal::CONT));
    ranks.expect(None, "ok");
}

#[test]
fn the_others_go_on_and_watch_each_other_when_rank_zero_has_finished() {
    let script = Script::new(|group| {
        let rest = group.split(usize::from(group.rank() > 0), 0)?;
        if group.rank() == 0 {
            return Ok(());
        }
        sleep(Duration::from_secs(2));
        // These connections are made only now.
        rest.send_recv(&[0u8], (rest.rank() + 1) % 3, &mut [0], (rest.rank() + 2) % 3, 0)?;
        reduce_for_ever(&rest)
    });
    let ranks = start_with_heartbeat(&script, 4, Backend::Tcp);
    assert_eq!(ranks.hear(0), "ok");
    ranks.expect(Some(0), "running");
    ranks.signal(3, Signal::STOP);
    for rank in [1, 2] {
        assert!(ranks.hear(rank).starts_with("rank 3 has sent no heartbeat"));
    }
}

fn status_mib(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    kib.unwrap().parse::<usize>().unwrap() >> 10
}

#[test]
fn a_tensor_larger_than_shared_memory_is_reduced_in_bounded_memory_and_leaves_nothing() {
    let script = Script::new(|group| {
        // This caps each file in memory, as a small /dev/shm would.
        let limit = Some(64_000_000);
        setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
        let small = group.alloc::<u64>(1_000)?;
        assert_eq!(small.is_shared(), group.backend() == Backend::Shm);
        let mut tensor = group.alloc::<u64>((256 << 20) / 8)?;
        assert!(!tensor.is_shared());
        tensor.iter_mut().zip(0..).for_each(|(value, index)| *value = index << group.rank());
        group.all_reduce(&mut tensor, Sum)?;
        assert!(tensor.iter().zip(0..).all(|(&sum, index)| sum == 3 * index));
        match group.rank() {
            0 => group.send(&tensor, 1, 0)?,
            _ => group.recv(&mut tensor, 0, 0)?,
        }
        say(status_mib("VmHWM:") - 256);
        sleep(Duration::from_secs(90));
        Ok(())
    });
    for backend in BETWEEN_PROCESSES {
        let ranks = script.start(2, backend);
        for rank in 0..2 {
            let beyond = ranks.hear(rank);
            assert!(
                beyond.parse::<usize>().is_ok_and(|mib| mib < 32),
                "{beyond} MiB beyond the tensor"
            );
            // What has no name in any file system cannot outlive a SIGKILL.
            let maps = fs::read_to_string(format!("/proc/{}/maps", ranks.id(rank))).unwrap();
            let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
            assert!(shared.iter().all(|line| line.ends_with("/memfd:distkit (deleted)")), "{maps}");
            assert_eq!(shared.is_empty(), backend == Backend::Tcp);
        }
    }
}

#[test]
fn a_wrong_variable_is_named() {
    let script = Script::new(|group| group.barrier());
    for variable in [
        ("DISTKIT_TIMEOUT", "-1"),
        ("DISTKIT_LISTEN", "eth0"),
        ("DISTKIT_ALLOW_NO_SECRET", "y"),
        ("DISTKIT_ENCRYPTION", "off"),
    ] {
        let ranks = script.start_with(1, Backend::Auto, |_| Some((Vec::new(), vec![variable])));
        ranks.expect(
            None,
            &format!("environment variable {} is {:?}: expected", variable.0, variable.1),
        );
    }
}
