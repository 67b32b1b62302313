//! Ranks that meet at an address, and what else may be there.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dist_comm::{Algorithm, Backend, Error, Group, Options, ReduceOp, Result, Secret};

use crate::{Port, options};

/// Joins and sums the ranks.
fn start(
    rank: usize,
    size: usize,
    master: SocketAddr,
    options: &Options,
) -> JoinHandle<Result<u64>> {
    let options = options.clone();
    thread::spawn(move || {
        let group = Group::connect(rank, size, &master.to_string(), &options)?;
        assert_eq!(group.master_address(), Some(&*master.to_string()));
        let mut sum = [rank as u64 + 1];
        group.all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum[0])
    })
}

fn outcomes<const N: usize>(ranks: [JoinHandle<Result<u64>>; N]) -> [Result<u64>; N] {
    ranks.map(|rank| rank.join().unwrap())
}

fn tcp(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = options(Backend::Tcp);
    change(&mut options);
    options
}

pub(crate) fn dial_when_listening(address: SocketAddr) -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect(address) {
            Ok(stream) => return stream,
            Err(error) => assert!(start.elapsed() < Duration::from_secs(30), "{error}"),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_timeout_lists_the_missing_ranks_to_all_who_came() {
    let (port, hasty) = (Port::new(), tcp(|it| it.timeout = Duration::from_secs(2)));
    for outcome in outcomes([0, 2].map(|rank| start(rank, 7, port.address, &hasty))) {
        let error = outcome.unwrap_err();
        assert!(error.to_string().ends_with("after 2s waiting for ranks 1, 3-6"), "{error}");
    }
}

#[test]
fn a_rank_with_no_master_times_out() {
    let (port, hasty) = (Port::new(), tcp(|it| it.timeout = Duration::from_millis(300)));
    let [outcome] = outcomes([start(1, 2, port.address, &hasty)]);
    let Err(Error::Timeout { operation, ranks, .. }) = outcome else { panic!("{outcome:?}") };
    assert!(operation.contains(&port.address.to_string()) && ranks == [0], "{operation}");
}

#[test]
fn another_program_on_the_port_is_a_clear_error() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let ranks = [0, 1].map(|rank| start(rank, 2, other.local_addr().unwrap(), &tcp(|_| ())));
    let (mut client, _) = other.accept().unwrap();
    client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    let [first, second] = outcomes(ranks).map(|outcome| outcome.unwrap_err().to_string());
    assert!(first.contains("another program or job has that port"), "{first}");
    assert!(second.contains("another program"), "{second}");
}

#[test]
fn strangers_are_dropped_and_the_job_goes_on() {
    // With a host for each rank, the secret is proved inside TLS.
    [None, Some(1)].into_iter().for_each(turn_strangers_away);
}

fn turn_strangers_away(ranks_per_host: Option<usize>) {
    let port = Port::new();
    let with_secret = |text: Option<&str>| {
        let mut options = options(Backend::Tcp);
        options.secret = text.map(Secret::new);
        options.ranks_per_host = ranks_per_host;
        options
    };
    let ours = with_secret(Some("ours"));
    let first = start(0, 2, port.address, &ours);
    let _silent = dial_when_listening(port.address);
    let right_start = [&b"distkit\x03"[..], &[0xff; 200]].concat();
    for nonsense in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 64], &right_start] {
        let mut stranger = dial_when_listening(port.address);
        stranger.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stranger.write_all(nonsense).unwrap();
        let end = stranger.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    for secret in [Some("theirs"), None] {
        let [outcome] = outcomes([start(1, 2, port.address, &with_secret(secret))]);
        assert!(outcome.unwrap_err().to_string().contains("another secret"));
    }
    assert_eq!(outcomes([first, start(1, 2, port.address, &ours)]), [Ok(3), Ok(3)]);
    assert!(!format!("{ours:?}").contains("ours"));
}

#[test]
fn a_restarted_rank_waits_for_its_own_generation() {
    let port = Port::new();
    let attempt = |generation, seconds| {
        tcp(|it| (it.generation, it.timeout) = (Some(generation), Duration::from_secs(seconds)))
    };
    let old_master = start(0, 2, port.address, &attempt(4, 1));
    let restarted = start(1, 2, port.address, &attempt(5, 60));
    let [old] = outcomes([old_master]);
    assert!(matches!(&old, Err(Error::Timeout { ranks, .. }) if *ranks == [1]), "{old:?}");
    assert_eq!(outcomes([start(0, 2, port.address, &attempt(5, 60)), restarted]), [Ok(3), Ok(3)]);
}

#[test]
fn one_port_serves_one_meeting_after_another() {
    let port = Port::new();
    let rank = |rank| {
        let meet = |_| Group::connect(rank, 3, &port.address.to_string(), &options(Backend::Auto));
        let groups = (0..3).map(meet).collect::<Result<Vec<_>>>().unwrap();
        assert!(groups.iter().all(|group| group.backend() == Backend::Shm));
        groups.iter().try_for_each(Group::barrier).unwrap();
    };
    thread::scope(|scope| [0, 1, 2].map(|number| scope.spawn(move || rank(number))).map(drop));
}

#[test]
fn ranks_that_disagree_on_the_job_are_told_how() {
    let (port, plain) = (Port::new(), tcp(|_| ()));
    let tree = tcp(|it| it.algorithm = Algorithm::Tree);
    for (size, options, text) in [(3, &plain, "3 ranks"), (2, &tree, "algorithm tree")] {
        for outcome in
            outcomes([start(0, 2, port.address, &plain), start(1, size, port.address, options)])
        {
            let Err(Error::Mismatch { ranks: [0, 1], calls }) = outcome else {
                panic!("{outcome:?}")
            };
            assert!(!calls[0].contains(text) && calls[1].contains(text), "{calls:?}");
        }
    }
    for outcome in outcomes([0, 1, 1].map(|rank| start(rank, 3, port.address, &plain))) {
        assert!(outcome.unwrap_err().to_string().contains("two processes claim to be rank 1"));
    }
}

#[test]
fn ranks_meet_at_an_ipv6_address() {
    let port = Port::on("[::1]:0").expect("this test needs IPv6 on loopback");
    assert_eq!(
        outcomes([0, 1, 2].map(|rank| start(rank, 3, port.address, &tcp(|_| ())))),
        [Ok(6), Ok(6), Ok(6)]
    );
}

#[test]
fn only_the_address_asked_for_is_bound() {
    let port = Port::on("127.0.1.1:0").unwrap();
    // Any listener on every interface would clash with this one.
    let _beside = TcpListener::bind(("127.0.0.1", port.address.port()));
    let elsewhere = tcp(|it| it.listen = "127.0.0.9".parse().ok());
    let ranks = [0, 1, 2].map(|rank| {
        start(rank, 3, port.address, &if rank == 1 { elsewhere.clone() } else { tcp(|_| ()) })
    });
    assert_eq!(outcomes(ranks), [Ok(6), Ok(6), Ok(6)]);
}

#[test]
fn the_advertised_address_is_the_one_dialled() {
    let port = Port::new();
    let wrong = tcp(|it| it.advertise = "127.0.0.77".parse().ok());
    for outcome in
        outcomes([start(0, 2, port.address, &tcp(|_| ())), start(1, 2, port.address, &wrong)])
    {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("connecting to rank 1 at 127.0.0.77:"), "{error}");
    }
}

#[test]
fn listening_beyond_loopback_takes_a_secret_or_the_opt_out() {
    // An address for documentation, which no host has: a rank that is let through fails to bind.
    let attempt = |change: fn(&mut Options)| {
        Group::connect(0, 2, "192.0.2.1:29500", &tcp(change)).unwrap_err()
    };
    assert!(attempt(|_| ()).to_string().contains("DISTKIT_SECRET"));
    assert!(matches!(attempt(|it| it.allow_no_secret = true), Error::System { .. }));
    assert!(matches!(attempt(|it| it.secret = Some(Secret::new("x"))), Error::System { .. }));
}
