//! What can be read on the link between two hosts.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use dist_comm::{Backend, Error, ReduceOp, launch};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Protocol, Socket, Type};

use super::harness::Script;
use super::namespaces::{FIRST_ADDRESS, Hosts};
use crate::encryption::{KNOWN, contains, known_tensor};

const SECRET: (&str, &str) = ("DISTKIT_SECRET", "the secret of this test");
/// An empty variable counts as unset, so the first is the default.
const SETTINGS: [(&str, bool); 2] = [("", false), ("0", true)];

/// A socket that gets every packet of the test's own namespace `host`.
fn tap(host: &str) -> Socket {
    let open = || {
        let namespace = File::open(format!("/run/netns/{host}")).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)).unwrap()
    };
    // Only that thread moves, and the socket stays in the namespace where it was made.
    let socket = thread::scope(|scope| scope.spawn(open).join().unwrap());
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    socket
}

/// The packets that cross the link while `job` runs, end to end.
fn capture(hosts: &Hosts, job: impl FnOnce()) -> Vec<u8> {
    let socket = tap(&hosts.0[1]);
    job();
    // The socket's buffer has room for all of them.
    let mut traffic = Vec::new();
    let mut packet = vec![0; 1 << 17];
    while let Ok(len) = (&socket).read(&mut packet) {
        traffic.extend(&packet[..len]);
    }
    traffic
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_capture_shows_no_tensor_unless_encryption_is_off() {
    const REASON: &str = "a reason to abort";
    let script = Script::new(|group| {
        let other = 1 - group.rank();
        group.all_reduce(&mut known_tensor(), ReduceOp::Max)?;
        group.send_recv(&known_tensor(), other, &mut known_tensor(), other, 0)?;
        group.barrier()?;
        // This travels with the heartbeats.
        if group.rank() == 1 {
            group.abort(REASON);
        }
        group.barrier()
    });
    let hosts = Hosts::new("ranks");
    for (setting, is_readable) in SETTINGS {
        let variables = [("MASTER_ADDR", FIRST_ADDRESS), SECRET, ("DISTKIT_ENCRYPTION", setting)];
        let traffic = capture(&hosts, || {
            let on_host = |rank| Some((hosts.enter(rank), variables.into()));
            script.start_with(2, Backend::Auto, on_host).expect(None, "rank 1 aborted");
        });
        assert!(traffic.len() > 4 * known_tensor().len(), "only {} bytes", traffic.len());
        for text in [KNOWN, b"connect(2 ranks", REASON.as_bytes()] {
            assert_eq!(contains(&traffic, text), is_readable, "{}", text.escape_ascii());
        }
        assert!(!contains(&traffic, SECRET.1.as_bytes()));
    }
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_capture_shows_no_message_of_the_launchers_unless_encryption_is_off() {
    const PROGRAM: &str = "/no/such/program";
    // Each host runs a group of one, which is that host's launcher. The launchers tell each other
    // that they cannot start the program.
    let script = Script::new(|_| {
        let node = std::env::var("TEST_NODE").unwrap().parse().unwrap();
        let mut hosts = launch::Hosts::new(2..=2, node, format!("{FIRST_ADDRESS}:29500"));
        hosts.join_timeout = Duration::from_secs(60);
        let outcome = launch::Job::new(PROGRAM, 1).with_hosts(hosts).run();
        outcome.map_err(|error| Error::system("launching", error))
    });
    let hosts = Hosts::new("launchers");
    for (setting, is_readable) in SETTINGS {
        let traffic = capture(&hosts, || {
            let launchers = [(0, "0"), (1, "1")].map(|(host, node)| {
                let variables = [("TEST_NODE", node), SECRET, ("DISTKIT_ENCRYPTION", setting)];
                script.start_with(1, Backend::Auto, |_| Some((hosts.enter(host), variables.into())))
            });
            for launcher in launchers {
                launcher.expect(None, &format!("launching: cannot start {PROGRAM}"));
            }
        });
        assert!(contains(&traffic, b"distkit"), "the greetings were not captured");
        assert_eq!(contains(&traffic, PROGRAM.as_bytes()), is_readable);
    }
}
