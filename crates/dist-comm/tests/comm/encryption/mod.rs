//! What a relay between two ranks can read and change. `ranks_per_host` makes each rank a host.

mod relay;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use dist_comm::{Backend, Error, Group, Options, ReduceOp, Result, Secret, run_ranks};

use self::relay::{Damage, Relay};
use crate::{Port, options};

/// What the tensors of these tests are filled with.
pub(crate) const KNOWN: &[u8] = b"a known tensor. ";
/// Past the handshake, and within the first record of a tensor.
const IN_THE_TENSOR: Damage = Damage::At(5_000);

/// 256 KiB.
pub(crate) fn known_tensor() -> Vec<u8> {
    KNOWN.repeat(16 << 10)
}

pub(crate) fn contains(traffic: &[u8], text: &[u8]) -> bool {
    traffic.windows(text.len()).any(|window| window == text)
}

fn between_hosts(encryption: bool) -> Options {
    let mut options = options(Backend::Tcp);
    options.secret = Some(Secret::new("ours"));
    options.ranks_per_host = Some(1);
    options.encryption = encryption;
    options
}

/// The port of the first listener that this process opens on `ip`.
fn own_listener_on(ip: Ipv4Addr) -> u16 {
    let prefix = format!("{:08X}:", u32::from_ne_bytes(ip.octets()));
    let is_own = |inode: &str| {
        let files = fs::read_dir("/proc/self/fd").unwrap();
        let mut targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.any(|target| target.to_string_lossy() == format!("socket:[{inode}]"))
    };
    let start = Instant::now();
    loop {
        for line in fs::read_to_string("/proc/net/tcp").unwrap().lines() {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_listening = fields[3] == "0A";
            if let Some(port) = fields[1].strip_prefix(&prefix)
                && is_listening
                && is_own(fields[9])
            {
                return u16::from_str_radix(port, 16).unwrap();
            }
        }
        assert!(start.elapsed() < Duration::from_secs(60), "no rank listens on {ip}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The relays before rank 1: its line to rank 0, and the links that others dial to it.
struct Relays {
    control: Relay,
    data: Relay,
}

/// Three ranks. No two tests may have the same `subnet` of loopback.
fn connect_through_relays(subnet: u8, options: &Options) -> ([Group; 3], Relays) {
    let port = Port::new();
    let control = Relay::start((Ipv4Addr::LOCALHOST, 0).into(), port.address);
    let [listen, advertise] = [1, 2].map(|last| Ipv4Addr::new(127, 19, subnet, last));
    let mut hidden = options.clone();
    hidden.listen = Some(listen.into());
    hidden.advertise = Some(advertise.into());
    let (groups, data) = thread::scope(|scope| {
        let connect = |rank, master: SocketAddr, options: &Options| {
            let options = options.clone();
            scope.spawn(move || Group::connect(rank, 3, &master.to_string(), &options).unwrap())
        };
        let first = connect(0, port.address, options);
        let second = connect(1, control.address, &hidden);
        // Nobody dials rank 1 until rank 2 has come, which leaves time to put a relay before it.
        let own = own_listener_on(listen);
        let data = Relay::start((advertise, own).into(), (listen, own).into());
        let third = connect(2, port.address, options);
        ([first, second, third].map(|rank| rank.join().unwrap()), data)
    });
    (groups, Relays { control, data })
}

/// Runs `work` on each of those.
fn relayed<R: Send>(
    subnet: u8,
    options: &Options,
    work: impl Fn(&Group, &Relays) -> Result<R> + Sync,
) -> ([Result<R>; 3], Relays) {
    let (groups, relays) = connect_through_relays(subnet, options);
    let outcomes = thread::scope(|scope| {
        let ranks = groups.each_ref().map(|group| scope.spawn(|| work(group, &relays)));
        ranks.map(|rank| rank.join().unwrap())
    });
    (outcomes, relays)
}

/// What each rank ends with when rank 0 broadcasts the known tensor.
fn broadcast(group: &Group) -> Result<Vec<u8>> {
    let mut tensor = known_tensor();
    if group.rank() > 0 {
        tensor.fill(0);
    }
    group.broadcast(&mut tensor, 0).map(|()| tensor)
}

/// What each rank ends with when rank 0 sends the known tensor to rank 1.
fn send(group: &Group) -> Result<Vec<u8>> {
    let mut tensor = known_tensor();
    match group.rank() {
        0 => group.send(&tensor, 1, 0)?,
        1 => group.recv(&mut tensor, 0, 0)?,
        _ => {}
    }
    group.barrier().map(|()| tensor)
}

/// Whether the relays could read the tensor, and the settings that the rendezvous compares.
fn readable(subnet: u8, options: &Options) -> [bool; 2] {
    let (outcomes, relays) =
        relayed(subnet, options, |group, _| Ok([broadcast(group)?, send(group)?]));
    assert!(outcomes.into_iter().flat_map(Result::unwrap).all(|tensor| tensor == known_tensor()));
    let data = relays.data.seen();
    assert!(data.len() >= 2 * known_tensor().len(), "the tensors went round the relay");
    [contains(&data, KNOWN), contains(&relays.control.seen(), b"connect(3 ranks")]
}

#[test]
fn nothing_between_hosts_can_be_read_unless_encryption_is_off() {
    assert_eq!(readable(1, &between_hosts(true)), [false; 2]);
    assert_eq!(readable(2, &between_hosts(false)), [true; 2]);
}

#[test]
fn a_job_with_no_secret_is_encrypted_too() {
    let mut options = between_hosts(true);
    options.secret = None;
    assert_eq!(readable(3, &options), [false; 2]);
}

#[test]
fn one_host_does_not_encrypt() {
    let mut options = between_hosts(true);
    options.ranks_per_host = None;
    assert_eq!(readable(4, &options), [true; 2]);
}

/// Either end may be the first to fail the job, and then it names the other.
#[track_caller]
fn names_the_link<R>(outcome: Result<R>, sender: usize, receiver: usize) {
    let error = outcome.err().expect("the change went unnoticed").to_string();
    let says = |rank, direction| {
        error.starts_with(&format!("lost rank {rank}: data {direction} it was changed in transit"))
    };
    assert!(says(sender, "from") || says(receiver, "to"), "{error}");
}

#[test]
fn one_changed_byte_of_a_tensor_is_an_error_that_names_the_peer() {
    for (subnet, transfer) in [(5, broadcast as fn(&Group) -> _), (6, send)] {
        let damaged = |group: &Group, relays: &Relays| {
            relays.data.damage(IN_THE_TENSOR);
            let tensor = transfer(group)?;
            group.barrier().map(|()| tensor)
        };
        let (outcomes, _) = relayed(subnet, &between_hosts(true), damaged);
        outcomes.into_iter().for_each(|outcome| names_the_link(outcome, 0, 1));

        let ([_, received, _], _) = relayed(subnet + 10, &between_hosts(false), damaged);
        assert!(received.unwrap() != known_tensor(), "the relay changed nothing");
    }
}

#[test]
fn a_changed_message_is_named_although_its_sender_has_left() {
    let ([sender, receiver, _third], relays) = connect_through_relays(7, &between_hosts(true));
    relays.data.damage(IN_THE_TENSOR);
    let mut tensor = KNOWN.repeat(1_000);
    sender.send(&tensor, 1, 0).unwrap();
    drop(sender);
    names_the_link(receiver.recv(&mut tensor, 0, 0), 0, 1);
}

#[test]
fn one_changed_byte_of_a_heartbeat_is_an_error_that_names_the_peer() {
    let mut options = between_hosts(true);
    options.heartbeat = Duration::from_secs(4);
    let (outcomes, _) = relayed(8, &options, |group, relays| {
        if group.rank() == 1 {
            relays.control.damage(Damage::Next);
        }
        // No rank sends, so only the job's failure ends this.
        group.recv(&mut [0u8], (group.rank() + 1) % 3, 0)
    });
    outcomes.into_iter().for_each(|outcome| names_the_link(outcome, 1, 0));
}

#[test]
fn ranks_that_disagree_on_encryption_are_told_so_and_say_nothing_in_the_clear() {
    for plain_rank in [0, 1] {
        let port = Port::new();
        let relay = Relay::start((Ipv4Addr::LOCALHOST, 0).into(), port.address);
        let errors = thread::scope(|scope| {
            let ranks = [(0, port.address), (1, relay.address)].map(|(rank, master)| {
                let options = between_hosts(rank != plain_rank);
                scope.spawn(move || Group::connect(rank, 2, &master.to_string(), &options))
            });
            ranks.map(|rank| rank.join().unwrap().unwrap_err())
        });
        for error in errors {
            let Error::Mismatch { calls, .. } = error else { panic!("{error}") };
            assert!(calls[plain_rank].contains("encryption off"), "{calls:?}");
            assert!(!calls[1 - plain_rank].contains("encryption"), "{calls:?}");
        }
        assert!(!contains(&relay.seen(), b"connect(2 ranks"));
    }
}

/// These fill the sockets both ways at once, so that records wait inside TLS on both sides.
#[test]
fn long_transfers_that_face_each_other_arrive_whole() {
    let len = (24 << 20) / size_of::<u32>() + 1;
    run_ranks(2, &between_hosts(true), |group| -> Result<()> {
        let values = |rank: usize| (0..len).map(move |index| (index * (rank + 1)) as u32);
        let other = 1 - group.rank();
        let mut mine: Vec<_> = values(group.rank()).collect();
        let mut theirs = vec![0; len];
        group.send_recv(&mine, other, &mut theirs, other, 0)?;
        assert!(theirs.into_iter().eq(values(other)));
        group.all_reduce(&mut mine, ReduceOp::Sum)?;
        assert!(mine.into_iter().eq(values(2)));
        Ok(())
    })
    .unwrap();
}
