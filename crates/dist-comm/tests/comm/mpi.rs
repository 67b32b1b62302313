//! The MPI back end under a real `mpirun`. Each test starts this binary again on every rank, and
//! runs its own body there.

mod ordering;
mod shared_back_end;

use std::process::{Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use dist_comm::{Algorithm, Backend, Error, Group, Options, ReduceOp, Result};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use rustix::process::{Signal, getpid, kill_process};

use crate::conformance;

/// In a rank, runs `body` and gives `None`. Otherwise gives the result of `mpirun`.
fn mpirun(size: usize, body: impl FnOnce() -> Result<()>) -> Option<(Output, String)> {
    if std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        body().unwrap();
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new("mpirun")
        .args("--allow-run-as-root --oversubscribe --bind-to none --timeout 240".split(' '))
        .args("--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo".split(' '))
        .args(["-n", &size.to_string()])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--ignored", "--nocapture"])
        .stdin(Stdio::null())
        .output()
        .expect("mpirun, from Debian's openmpi-bin");
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into();
    Some((output, text))
}

fn passes(sizes: &[usize], body: impl Fn() -> Result<()>) {
    for &size in sizes {
        let Some((output, text)) = mpirun(size, &body) else { return };
        assert!(output.status.success(), "with {size} ranks:\n{text}");
        assert_eq!(text.matches("1 passed").count(), size, "{text}");
    }
}

fn fails_with(size: usize, message: &str, body: impl FnOnce() -> Result<()>) {
    if let Some((output, text)) = mpirun(size, body) {
        assert!(!output.status.success() && text.contains(message), "{}:\n{text}", output.status);
        assert!(!text.contains("time limit for job execution"), "{text}");
    }
}

fn world(change: impl FnOnce(&mut Options)) -> Result<Group> {
    let mut options = Options::from(Backend::Mpi);
    options.timeout = Duration::from_secs(100);
    change(&mut options);
    Group::from_env(&options)
}

/// Runs `work` in a new group, and gives this rank's error.
#[track_caller]
fn error_of(work: impl FnOnce(&Group) -> Result<()>) -> Error {
    let group = world(|_| ()).unwrap();
    work(&group).and_then(|()| group.barrier()).unwrap_err()
}

#[test]
#[ignore = "system: needs Open MPI"]
fn conforms() {
    passes(&[1, 2, 3, 5, 7], || {
        let group = world(|_| ())?;
        assert_eq!((group.backend(), group.local_size()), (Backend::Mpi, group.size()));
        conformance::run(&group)?;
        for algorithm in [Algorithm::Ring, Algorithm::Tree, Algorithm::Hierarchical] {
            let change =
                |it: &mut Options| (it.algorithm, it.ranks_per_host) = (algorithm, Some(2));
            conformance::run_reductions(&world(change)?)?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "system: needs Open MPI"]
fn conforms_with_buffers_longer_than_one_call_may_be() {
    passes(&[1, 2, 3, 5, 7], || conformance::run(&world(|it| it.chunk_bytes = Some(30_001))?));
}

#[test]
#[ignore = "system: needs Open MPI"]
fn mistakes_are_named_on_every_rank() {
    passes(&[3], || {
        let error = error_of(|group| {
            let op = if group.rank() == 2 { ReduceOp::Product } else { ReduceOp::Sum };
            group.all_reduce(&mut [1.0f32; 5], op)
        });
        assert!(
            error.to_string().contains("rank 2 called all_reduce(f32 x 5, product)"),
            "{error}"
        );

        let error = error_of(|group| match group.rank() {
            0 => group.send(&[1u32; 2000], 1, 9),
            1 => group.recv(&mut [0f32; 2000], 0, 9),
            _ => Ok(()),
        });
        assert!(matches!(error, Error::Mismatch { ranks: [0, 1], .. }), "{error}");

        let error = error_of(|group| match group.rank() {
            2 => Ok(()),
            rank => group.send(&vec![0u8; 1 << 20], 1 - rank, 0),
        });
        assert_eq!(error, Error::Deadlock { ranks: [0, 1] });

        let error = error_of(|group| {
            let alone = group.split(group.rank(), 0)?;
            if group.rank() == 1 {
                alone.abort("the disk is full");
            }
            Ok(())
        });
        assert_eq!(error, Error::Aborted { rank: 1, reason: "the disk is full".into() });

        let group = world(|_| ())?;
        if group.rank() != 1 {
            assert!(matches!(group.barrier(), Err(Error::Lost { rank: 1, .. })));
        }
        Ok(())
    });
}

#[test]
#[ignore = "system: needs Open MPI"]
fn a_slow_rank_is_left_alone_until_the_timeout_and_then_named() {
    passes(&[5], || {
        // The first group starts MPI, which may take longer than the timeout below.
        world(|_| ())?.barrier()?;
        let (heartbeat, timeout) = (Duration::from_secs(2), Duration::from_secs(5));
        let group = world(|it| (it.heartbeat, it.timeout) = (heartbeat, timeout))?;
        let late_by = |seconds| {
            sleep(Duration::from_secs(if group.rank() == 3 { seconds } else { 0 }));
            group.broadcast(&mut [0u8; 4], 0)
        };
        late_by(3)?;
        let error = late_by(7).unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if *ranks == [3]), "{error}");
        Ok(())
    });
}

#[test]
#[ignore = "system: needs Open MPI"]
fn a_started_receive_goes_on_while_its_caller_does_something_else() {
    passes(&[2], || {
        let group = world(|_| ())?;
        // MPI's own barrier does nothing for the group's messages.
        let (elsewhere, tag) = (SimpleCommunicator::world(), u32::MAX - 1);
        let data: Vec<u32> = (0..4 << 20).collect();
        let receiving =
            (group.rank() == 0).then(|| group.start_recv(vec![0u32; data.len()], 1, tag));
        elsewhere.barrier();
        if receiving.is_none() {
            group.send(&data, 0, tag)?;
        }
        elsewhere.barrier();
        assert!(receiving.is_none_or(|receiving| receiving.wait().unwrap() == data));
        Ok(())
    });
}

fn reduce_until_rank_one(ends: impl Fn()) -> Result<()> {
    let group = world(|it| it.heartbeat = Duration::from_secs(3))?;
    let mut data = vec![1u32; 8 << 20];
    for round in 0.. {
        if group.rank() == 1 && round == 3 {
            ends();
        }
        let reduced = group.all_reduce(&mut data, ReduceOp::Sum);
        reduced.inspect_err(|error| eprintln!("{error}"))?;
    }
    Ok(())
}

#[test]
#[ignore = "system: needs Open MPI"]
fn a_killed_rank_ends_the_job() {
    let kill = || kill_process(getpid(), Signal::KILL).unwrap();
    fails_with(3, "rank 1 with PID", || reduce_until_rank_one(kill));
}

#[test]
#[ignore = "system: needs Open MPI"]
fn a_rank_that_exits_early_ends_the_job_even_with_code_zero() {
    fails_with(3, "rank 1 with PID", || reduce_until_rank_one(|| std::process::exit(0)));
}

#[test]
#[ignore = "system: needs Open MPI"]
fn a_stopped_rank_is_named_and_ends_the_job() {
    let stop = || kill_process(getpid(), Signal::STOP).unwrap();
    fails_with(3, "rank 1 has sent no heartbeat", || reduce_until_rank_one(stop));
}

/// Nearly all of the loop's time is spent inside `MPI_Allreduce`.
#[test]
#[ignore = "system: needs Open MPI"]
fn a_rank_that_stops_inside_a_collective_is_named_and_ends_the_job() {
    let stop_soon = || {
        std::thread::spawn(|| {
            sleep(Duration::from_millis(200));
            kill_process(getpid(), Signal::STOP).unwrap();
        });
    };
    fails_with(2, "rank 1 has sent no heartbeat", || reduce_until_rank_one(stop_soon));
}

#[test]
#[ignore = "system: needs Open MPI"]
fn an_applications_communicator_can_be_wrapped() {
    passes(&[3], || {
        let options = Options::default();
        let too_early = dist_comm::mpi::wrap(&SimpleCommunicator::world(), &options);
        assert!(too_early.unwrap_err().to_string().contains("has not been started"));

        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
        let rank = universe.world().rank();
        let color = mpi::topology::Color::with_value(rank % 2);
        let half = universe.world().split_by_color(color).unwrap();
        let group = dist_comm::mpi::wrap(&half, &options)?;
        let pending = group.start([rank + 10], |group, data| group.all_reduce(data, ReduceOp::Sum));
        half.barrier();
        assert_eq!(pending.wait()?, [if rank == 1 { 11 } else { 22 }]);
        Ok(())
    });
}

#[test]
#[ignore = "system: needs Open MPI"]
fn mpi_without_full_thread_support_is_refused() {
    passes(&[1], || {
        let universe = mpi::initialize().unwrap();
        let error = dist_comm::mpi::wrap(&universe.world(), &Options::default()).unwrap_err();
        assert!(error.to_string().contains("Threading::Multiple"), "{error}");
        Ok(())
    });
}
