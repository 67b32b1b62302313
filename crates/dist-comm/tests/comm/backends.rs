//! The conformance suite on each built-in back end and algorithm, and on a user's back end.

use std::time::Duration;

use dist_comm::backend::{Collective, Envelope, Payload, Request, Topology};
use dist_comm::{
    Algorithm, Backend, Error, Group, Options, ProcessGroup, ReduceOp, Result, run_ranks,
};

use crate::{conformance, options, post_office};

fn conforms(options: Options) {
    for size in [1, 2, 3, 5, 7] {
        run_ranks(size, &options, |group| conformance::run(&group)).unwrap();
        for &algorithm in Algorithm::ALL {
            let mut options = options.clone();
            options.algorithm = algorithm;
            // No multiple of an element, and short enough that the long buffers take several rounds.
            options.chunk_bytes = Some(30_001);
            let suite = if algorithm == Algorithm::Auto {
                conformance::run
            } else {
                conformance::run_reductions
            };
            run_ranks(size, &options, |group| suite(&group)).unwrap();
        }
    }
}

#[test]
fn memory_conforms() {
    conforms(options(Backend::Memory));
}

/// Short enough to run under a sanitizer.
#[test]
fn three_threads_conform() {
    run_ranks(3, &options(Backend::Memory), |group| conformance::run(&group)).unwrap();
}

#[test]
fn shm_conforms() {
    conforms(options(Backend::Shm));
}

#[test]
fn tcp_conforms() {
    conforms(options(Backend::Tcp));
}

#[cfg(feature = "gloo")]
#[test]
#[ignore = "system: needs Gloo"]
fn gloo_conforms() {
    // Gloo's steps are slow, so a named algorithm and short chunks get one size.
    let mut options = options(Backend::Gloo);
    for size in [1, 2, 3, 5, 7] {
        run_ranks(size, &options, |group| conformance::run(&group)).unwrap();
    }
    (options.algorithm, options.chunk_bytes) = (Algorithm::Ring, Some(30_001));
    run_ranks(3, &options, |group| conformance::run(&group)).unwrap();
}

/// Seven ranks are hosts of 3, 3 and 1; five are hosts of 3 and 2.
#[test]
fn auto_conforms_across_uneven_hosts() {
    let mut options = options(Backend::Auto);
    options.ranks_per_host = Some(3);
    conforms(options);
}

fn on_post_office<R: Send>(size: usize, work: fn(&Group) -> R) -> Vec<R> {
    let groups = post_office::groups(size, Duration::from_secs(60)).unwrap();
    std::thread::scope(|scope| {
        let threads: Vec<_> = groups.iter().map(|group| scope.spawn(move || work(group))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_back_end_that_only_moves_messages_conforms() {
    for size in [1, 2, 5] {
        on_post_office(size, conformance::run).into_iter().collect::<Result<()>>().unwrap();
    }
}

#[test]
fn a_back_end_that_only_moves_messages_matches_calls() {
    let call = |group: &Group| {
        group.all_reduce(
            &mut [1.0f32],
            if group.rank() == 3 { ReduceOp::Max } else { ReduceOp::Sum },
        )
    };
    for result in on_post_office(5, call) {
        let Err(Error::Mismatch { ranks, calls }) = result else { panic!("{result:?}") };
        let odd = ranks.iter().position(|&rank| rank == 3).unwrap();
        assert_eq!(calls[odd], "all_reduce(f32 x 1, max)");
        assert_eq!(calls[1 - odd], "all_reduce(f32 x 1, sum)");
    }
}

/// Passes its calls to a group that has fewer ranks than it claims.
struct Boaster(Topology, Group);

impl ProcessGroup for Boaster {
    fn topology(&self) -> &Topology {
        &self.0
    }
    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.1.process_group().start_send(to, data)
    }
    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.1.process_group().start_recv(from, data)
    }
    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        self.1.process_group().split(members)
    }
    fn fail(&self, error: Error) {
        self.1.process_group().fail(error);
    }
    fn collective(&self, call: Collective<'_>) -> Result<()> {
        self.1.process_group().collective(call)
    }
}

#[test]
fn a_call_that_was_checked_for_another_group_is_refused() {
    let calls: [fn(&Group) -> Result<()>; 3] = [
        |group| group.broadcast(&mut [1u8], 2),
        |group| group.all_gather(&[1u8], &mut [0; 3]),
        |group| group.all_to_all(&[1u8; 3], &mut [0; 3]),
    ];
    for call in calls {
        let result = run_ranks(2, &options(Backend::Shm), |group| {
            call(&Group::new(Boaster(Topology::new(group.rank(), [(); 3], None)?, group)))
        });
        let error = result.unwrap_err().to_string();
        assert!(error.contains("it was made for another group"), "{error}");
    }
}

#[test]
fn a_group_reports_where_its_ranks_are() {
    let mut two_per_host = options(Backend::Auto);
    two_per_host.ranks_per_host = Some(2);
    let place =
        |group: &Group| (group.rank(), group.node(), group.local_rank(), group.local_size());
    let places = run_ranks(5, &two_per_host, |group| -> Result<_> {
        assert_eq!(group.backend(), Backend::Auto);
        assert!(group.master_address().unwrap().starts_with("127.0.0.1:"));
        assert!(!group.alloc::<f32>(9)?.is_shared());
        let host = group.split(group.node(), 0)?;
        assert_eq!(host.alloc::<f32>(9)?.is_shared(), host.size() > 1);
        assert!(group.share(&[1.5f32; 9])?.is_none());
        assert_eq!(host.share(&[1.5f32; 9])?.is_some(), host.size() > 1);
        Ok((place(&group), place(&group.split(0, 5 - group.rank())?)))
    });
    let (whole, backwards): (Vec<_>, Vec<_>) = places.unwrap().into_iter().unzip();
    assert_eq!(whole, [(0, 0, 0, 2), (1, 0, 1, 2), (2, 1, 0, 2), (3, 1, 1, 2), (4, 2, 0, 1)]);
    assert_eq!(backwards, [(4, 2, 1, 2), (3, 2, 0, 2), (2, 1, 1, 2), (1, 1, 0, 2), (0, 0, 0, 1)]);
}
