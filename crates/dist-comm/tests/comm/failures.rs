//! Ranks that give up, leave, lag or pass bad arguments, as threads.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use dist_comm::ReduceOp::Sum;
use dist_comm::{Algorithm, Backend, Error, Group, Options, ReduceOp, Result, SumPlan, run_ranks};

use crate::{BACKENDS, options, promptly};

#[test]
fn an_abort_reaches_every_group_and_every_kind_of_wait() {
    for backend in BACKENDS {
        promptly(|| {
            let ready = Barrier::new(4);
            let times = run_ranks(4, &options(backend), |group| {
                let twin = group.split(0, 0)?;
                let mut buffer = group.alloc::<f32>(10_000)?;
                ready.wait();
                let start = Instant::now();
                let result = match group.rank() {
                    0 => group
                        .start(buffer, |group, data| group.all_reduce(data, Sum))
                        .wait()
                        .map(drop),
                    1 => twin.all_reduce(&mut buffer, Sum),
                    2 => group.recv(&mut buffer, 0, 0),
                    _ => {
                        std::thread::sleep(Duration::from_millis(30));
                        twin.abort("the disk is full");
                        group.barrier()
                    }
                };
                assert_eq!(result.unwrap_err().to_string(), "rank 3 aborted: the disk is full");
                assert!(matches!(group.send(&[0u8], 0, 0), Err(Error::Aborted { rank: 3, .. })));
                Result::<_>::Ok(start.elapsed())
            });
            times.unwrap().into_iter().max().unwrap()
        });
    }
}

#[test]
fn the_first_error_of_any_type_is_what_run_ranks_returns() {
    let result = run_ranks(3, &options(Backend::Memory), |group| {
        if group.rank() == 2 {
            "seven".parse::<u8>()?;
        }
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(group.barrier()?)
    });
    assert!(result.unwrap_err().is::<std::num::ParseIntError>());
}

#[test]
#[should_panic(expected = "rank 1 is unwell")]
fn a_panic_on_one_rank_frees_the_rest_and_goes_on() {
    _ = run_ranks(3, &options(Backend::Tcp), |group| {
        group
            .start((), |group, ()| {
                assert!(group.rank() != 1, "rank 1 is unwell");
                group.barrier()
            })
            .wait()
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    let waits: [fn(&Group) -> Result<()>; 3] = [
        |group| group.all_reduce(&mut [0u8; 100_000], Sum),
        |group| group.recv(&mut [0u8], 2, 0),
        |group| group.send(&vec![0u8; 1 << 20], 2, 0),
    ];
    for backend in BACKENDS {
        for wait in waits {
            let results = run_ranks(5, &options(backend), |group| {
                Result::<_>::Ok((group.rank() != 2).then(|| wait(&group)))
            });
            for result in results.unwrap().into_iter().flatten() {
                assert!(
                    matches!(result, Err(Error::Lost { rank: 2, .. })),
                    "{backend}: {result:?}"
                );
            }
        }
    }
}

#[test]
fn a_rank_that_leaves_without_looking_at_a_message_is_named() {
    for backend in BACKENDS {
        let sent = Barrier::new(2);
        let results = run_ranks(2, &options(backend), |group| {
            let send = (group.rank() == 0).then(|| group.start_send(vec![0u8; 1 << 20], 1, 0));
            sent.wait();
            Result::<_>::Ok(send.map(|send| send.wait().map(drop)))
        });
        let result = results.unwrap().remove(0);
        assert!(matches!(result, Some(Err(Error::Lost { rank: 1, .. }))), "{backend}: {result:?}");
    }
}

#[test]
fn a_timeout_names_the_rank_that_all_are_waiting_for() {
    let mut options = options(Backend::Memory);
    (options.algorithm, options.timeout) = (Algorithm::Ring, Duration::from_secs(2));
    let (ready, done) = (Barrier::new(5), Barrier::new(5));
    let results = run_ranks(5, &options, |group| {
        ready.wait();
        let result = (group.rank() != 3).then(|| group.all_reduce(&mut [0u8; 9], Sum));
        done.wait();
        Result::<_>::Ok(result.unwrap_or_else(|| group.barrier()))
    });
    for result in results.unwrap() {
        let expected = "all_reduce(u8 x 9, sum) timed out after 2s waiting for rank 3";
        assert_eq!(result.unwrap_err().to_string(), expected);
    }
}

#[test]
fn a_bad_argument_is_explained_to_every_rank() {
    type Case = (fn(&Group) -> Result<()>, &'static str);
    let cases: [Case; 8] = [
        (|g| g.broadcast(&mut [0u8], 2), "broadcast: no rank 2 in a group of 2"),
        (|g| g.start_send(vec![0u8], 7, 0).wait().map(drop), "send: no rank 7"),
        (|g| g.recv(&mut [0u8], 1, u32::MAX), "reserved"),
        (|g| g.all_gather(&[0u8; 2], &mut [0; 3]), "`all` of length 4, got 3"),
        (|g| g.all_to_all(&[0u8; 3], &mut [0; 3]), "of length 4, got 3"),
        (|g| g.all_gather_in_place(&mut [0u32; 3], &[usize::MAX, 4]), "got 3"),
        (|g| g.scatter_uneven(&[0u8; 3], &mut [0], &[1], 0), "one per rank"),
        (|g| g.ordered_sum(&SumPlan::new(&[0..3, 3..4])?, &mut [0u8], &[]), "`rest`"),
    ];
    for (call, text) in cases {
        let results = run_ranks(2, &options(Backend::Memory), |group| {
            Result::<_>::Ok(
                if group.rank() == 0 { call(&group) } else { group.barrier() }.unwrap_err(),
            )
        });
        let [own, other] = &results.unwrap()[..] else { unreachable!() };
        assert!(matches!(own, Error::Invalid { .. }) && own.to_string().contains(text), "{own}");
        assert_eq!(*other, Error::Aborted { rank: 0, reason: own.to_string() });
    }
}

#[test]
fn an_impossible_allocation_is_an_error() {
    for len in [usize::MAX, 1 << 50] {
        let result = run_ranks(2, &options(Backend::Shm), |group| group.alloc::<f32>(len));
        assert!(result.unwrap_err().to_string().contains("out of memory"));
    }
}

#[test]
fn impossible_options_and_plans_are_refused() {
    let refusal =
        |size, options: &Options| run_ranks(size, options, |it| it.barrier()).unwrap_err();
    assert!(refusal(0, &Options::default()).to_string().contains("0 ranks"));
    let mut hasty = Options::default();
    hasty.timeout = Duration::ZERO;
    assert!(refusal(1, &hasty).to_string().contains("`timeout`"));
    assert!(refusal(2, &Backend::Mpi.into()).to_string().contains("mpi"));
    let threads_only = Group::connect(0, 2, "127.0.0.1:1", &Backend::Memory.into()).unwrap_err();
    assert!(threads_only.to_string().contains("threads"));

    for leaves in [&[][..], &[0..0, 0..0], &[0..2, 3..4], &[0..2, 1..3], &[1..2, 2..3]] {
        assert!(SumPlan::new(leaves).is_err(), "{leaves:?}");
    }

    let mut endless = options(Backend::Tcp);
    (endless.timeout, endless.heartbeat) = (Duration::MAX, Duration::MAX);
    run_ranks(2, &endless, |group| group.barrier()).unwrap();
}

#[test]
fn a_back_end_that_is_not_built_in_names_its_feature() {
    for (backend, is_built_in) in [
        (Backend::Mpi, cfg!(feature = "mpi")),
        (Backend::Gloo, cfg!(feature = "gloo")),
        (Backend::Nccl, cfg!(feature = "nccl")),
    ] {
        assert_eq!(backend.check_built_in().is_ok(), is_built_in);
        if !is_built_in {
            let remedy = format!("turn on the feature `{backend}`");
            let alone = Group::from_env(&backend.into()).unwrap_err();
            let threads = run_ranks(2, &backend.into(), |group| group.barrier()).unwrap_err();
            assert!([alone, threads].iter().all(|error| error.to_string().ends_with(&remedy)));
        }
    }
}

#[test]
fn names_are_read_in_any_letter_case() {
    assert_eq!(" SHM ".parse(), Ok(Backend::Shm));
    assert_eq!("Hierarchical".parse(), Ok(Algorithm::Hierarchical));
    assert!(ReduceOp::ALL.iter().all(|op| op.to_string().parse() == Ok(*op)));
    let unknown = "ucx".parse::<Backend>().unwrap_err().to_string();
    assert_eq!(
        unknown,
        "back end \"ucx\": expected one of auto, memory, shm, tcp, mpi, gloo, nccl"
    );
}
