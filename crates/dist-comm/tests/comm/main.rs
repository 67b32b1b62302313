//! The crate as a user sees it.

mod backends;
mod conformance;
mod costs;
mod encryption;
mod failures;
mod left_out;
mod messages;
mod mismatches;
#[cfg(feature = "mpi")]
mod mpi;
mod post_office;
mod processes;
mod rendezvous;

use std::net::SocketAddr;
use std::time::Duration;

use dist_comm::{Backend, Options};
use socket2::{Domain, Socket, Type};

const BACKENDS: [Backend; 3] = [Backend::Memory, Backend::Shm, Backend::Tcp];

/// A timeout that a loaded machine does not reach, and that ends a hung test.
fn options(backend: Backend) -> Options {
    let mut options = Options::from(backend);
    options.timeout = Duration::from_secs(60);
    options
}

/// Checks that `fault` is reported within a second. A loaded machine gets a few attempts.
#[track_caller]
fn promptly(fault: impl Fn() -> Duration) {
    let mut times = Vec::new();
    while times.last().is_none_or(|time| *time > Duration::from_secs(1)) {
        assert!(times.len() < 4, "the fault was reported after {times:?}");
        times.push(fault());
    }
}

/// A loopback port that no other test is given, and that a rank can still listen on.
struct Port {
    address: SocketAddr,
    _held: Socket,
}

impl Port {
    fn new() -> Self {
        Self::on("127.0.0.1:0").unwrap()
    }

    fn on(address: &str) -> std::io::Result<Self> {
        let address: SocketAddr = address.parse().unwrap();
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        Ok(Self { address: socket.local_addr()?.as_socket().unwrap(), _held: socket })
    }
}
