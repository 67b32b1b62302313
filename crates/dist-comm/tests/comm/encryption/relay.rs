//! A relay on loopback that records what passes through it, and can change one byte.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::rendezvous::dial_when_listening;

/// Which byte to change, in the direction from the dialler.
#[derive(Clone, Copy)]
pub(super) enum Damage {
    /// The one at this offset, in each connection that gets so far.
    At(usize),
    /// The last of the next bytes to come. Control messages are short, so it is a message's last.
    Next,
}

#[derive(Default)]
struct Tap {
    damage: Mutex<Option<Damage>>,
    seen: Mutex<Vec<u8>>,
    stopping: AtomicBool,
}

/// Its connections end with those of the ranks, and it stops listening when it is dropped.
pub(super) struct Relay {
    pub(super) address: SocketAddr,
    tap: Arc<Tap>,
    listening: Option<JoinHandle<()>>,
}

impl Relay {
    pub(super) fn start(address: SocketAddr, target: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let tap = Arc::<Tap>::default();
        let shared = tap.clone();
        let listening = thread::spawn(move || {
            while !shared.stopping.load(Relaxed) {
                match listener.accept() {
                    Ok((dialler, _)) => join(dialler, dial_when_listening(target), &shared),
                    Err(_) => thread::sleep(Duration::from_millis(2)),
                }
            }
        });
        Self { address, tap, listening: Some(listening) }
    }

    pub(super) fn damage(&self, damage: Damage) {
        *self.tap.damage.lock().unwrap() = Some(damage);
    }

    /// All that has passed, in either direction.
    pub(super) fn seen(&self) -> Vec<u8> {
        self.tap.seen.lock().unwrap().clone()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.tap.stopping.store(true, Relaxed);
        _ = self.listening.take().map(JoinHandle::join);
    }
}

fn join(dialler: TcpStream, target: TcpStream, tap: &Arc<Tap>) {
    for (from, to, is_from_dialler) in [(&dialler, &target, true), (&target, &dialler, false)] {
        let from = from.try_clone().unwrap();
        let to = to.try_clone().unwrap();
        let tap = tap.clone();
        thread::spawn(move || copy(from, to, &tap, is_from_dialler));
    }
}

fn copy(mut from: TcpStream, mut to: TcpStream, tap: &Tap, is_from_dialler: bool) {
    _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    let mut passed = 0;
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let bytes = &mut buffer[..count];
        let mut damage = tap.damage.lock().unwrap();
        match damage.filter(|_| is_from_dialler) {
            Some(Damage::At(offset)) if (passed..passed + count).contains(&offset) => {
                bytes[offset - passed] ^= 1;
            }
            Some(Damage::Next) => {
                bytes[count - 1] ^= 1;
                *damage = None;
            }
            _ => {}
        }
        drop(damage);
        passed += count;
        tap.seen.lock().unwrap().extend(&*bytes);
        if to.write_all(bytes).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Write);
}
