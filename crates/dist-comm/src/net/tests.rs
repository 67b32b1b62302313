//! The handshake between two hosts, with a relay of the test's own in the middle.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use socket2::Socket;

use super::greeting::{Demand, GREETING_BYTES, Greeting, HOST};
use super::handshake::PROOF_BYTES;
use super::socket::Deadline;
use super::tls::{Role, Session};
use super::{Connection, Credentials};
use crate::{Options, Secret};

/// The two ends of a TCP connection on loopback.
fn wire() -> [Socket; 2] {
    let listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [near.into(), listener.accept().unwrap().0.into()]
}

fn on_host(host: usize) -> Credentials {
    let secret = Some(Secret::new("secret"));
    let options = Options { secret, ranks_per_host: Some(1), ..Options::default() };
    Credentials::of_rank(host, &options, "test".into())
}

fn in_a_minute() -> impl Fn() -> bool {
    let start = Instant::now();
    move || start.elapsed().as_secs() > 60
}

/// How the handshake ends for the dialler and for the acceptor. `relay` gets its connection to
/// each, and the two greetings once it has read them. The dialler's has passed through `change`.
fn through(
    change: impl Fn(&mut Greeting),
    relay: impl FnOnce([Connection; 2], [Greeting; 2]),
) -> [ErrorKind; 2] {
    let [dialler, facing_dialler] = wire();
    let [facing_acceptor, acceptor] = wire();
    thread::scope(|scope| {
        let ends = [
            scope.spawn(|| Connection::dial(dialler, &on_host(0), &in_a_minute())),
            scope.spawn(|| Connection::accept(acceptor, &on_host(1), &in_a_minute())),
        ];
        let sides = [facing_dialler, facing_acceptor].map(|it| Connection::new(it).unwrap());
        let give_up = &in_a_minute();
        let mut first = Greeting::read(&mut sides[0].until(give_up)).unwrap();
        change(&mut first);
        sides[1].until(give_up).write_all(&first.0).unwrap();
        let second = Greeting::read(&mut sides[1].until(give_up)).unwrap();
        relay(sides, [first, second]);
        ends.map(|end| end.join().unwrap().err().expect("the handshake must fail").kind())
    })
}

fn pass_on_proofs(sides: &[Connection; 2]) -> io::Result<()> {
    let give_up = &in_a_minute();
    for (from, to) in [(0, 1), (1, 0)] {
        let mut proof = [0; PROOF_BYTES];
        sides[from].until(give_up).read_exact(&mut proof)?;
        sides[to].until(give_up).write_all(&proof)?;
    }
    Ok(())
}

#[test]
fn a_relay_that_decrypts_cannot_pass_the_proofs_on() {
    let relay = |mut sides: [Connection; 2], [_, second]: [Greeting; 2]| {
        let give_up = &in_a_minute();
        sides[0].until(give_up).write_all(&second.0).unwrap();
        for (side, role) in sides.iter_mut().zip([Role::Acceptor, Role::Dialler]) {
            side.encrypt(Session::new(role).unwrap(), Deadline::When(give_up)).unwrap();
        }
        pass_on_proofs(&sides).unwrap();
    };
    assert_eq!(through(|_| (), relay), [ErrorKind::PermissionDenied; 2]);
}

/// Both ends see a loopback address here, so only the greetings tell them that the hosts differ.
#[test]
fn a_relay_that_makes_two_hosts_look_like_one_gets_no_connection() {
    let host_of = |host| {
        let [socket, _] = wire();
        Greeting::new(&Connection::new(socket).unwrap(), &on_host(host)).unwrap().0[HOST].to_vec()
    };
    let relay = |sides: [Connection; 2], [_, mut second]: [Greeting; 2]| {
        second.0[HOST].copy_from_slice(&host_of(0));
        sides[0].until(&in_a_minute()).write_all(&second.0).unwrap();
        pass_on_proofs(&sides).unwrap();
    };
    let change = |first: &mut Greeting| first.0[HOST].copy_from_slice(&host_of(1));
    assert_eq!(through(change, relay), [ErrorKind::PermissionDenied; 2]);
}

#[test]
fn no_greeting_talks_down_an_end_that_sees_another_hosts_address() {
    let greeting = |demand| {
        let mut bytes = [0; GREETING_BYTES];
        bytes[GREETING_BYTES - 1] = demand;
        Greeting(bytes)
    };
    let always = greeting(Demand::Always as u8);
    for other in (0..=u8::MAX).map(greeting) {
        assert!(always.leads_to_encryption(&other) && other.leads_to_encryption(&always));
    }
}

#[test]
fn a_handshake_that_stalls_inside_tls_keeps_its_deadline() {
    let [stranger, socket] = wire();
    let stranger = Connection::new(stranger).unwrap();
    let greeting = Greeting::new(&stranger, &on_host(0)).unwrap();
    let start_of_a_record = b"\x16\x03\x01\x01\x00";
    stranger.write(&greeting.0, start_of_a_record).unwrap();
    let start = Instant::now();
    let outcome = Connection::accept(socket, &on_host(1), &|| start.elapsed().as_millis() > 200);
    assert_eq!(outcome.err().unwrap().kind(), ErrorKind::TimedOut);
}
