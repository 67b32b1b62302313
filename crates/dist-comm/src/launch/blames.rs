//! Collects what the ranks of one attempt say about whose fault a failure is.

use std::io::{self, Read};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use socket2::Type;

use super::{Bell, Blame, Listener, hashed_address};

/// More than the socket's queue holds, and an end to a sender that never stops.
const READS_AT_ONCE: usize = 4096;

pub(super) struct Blames {
    stop: Arc<Bell>,
    reader: Option<JoinHandle<Vec<Blame>>>,
}

impl Blames {
    /// Listens for the ranks that were given `token`, and keeps the first blame of each.
    pub(super) fn listen(token: &str, ranks: usize) -> io::Result<Self> {
        let socket = Listener::new(&hashed_address(token)?, Type::DGRAM)?;
        let stop = Arc::new(Bell::new()?);
        let bell = Arc::clone(&stop);
        let token = token.to_owned();
        let reader = thread::Builder::new().spawn(move || {
            let mut blames = Vec::<Blame>::new();
            let mut buffer = [0; 256];
            let mut goes_on = true;
            while goes_on {
                goes_on = bell.wait_for(&socket);
                for _ in 0..READS_AT_ONCE {
                    let Ok(len) = (&*socket).read(&mut buffer) else { break };
                    let is_new = |new: &Blame| blames.iter().all(|old| old.rank != new.rank);
                    let blame = Blame::parse(&token, &buffer[..len]).filter(is_new);
                    blames.extend(blame.filter(|_| blames.len() < ranks));
                }
            }
            blames
        })?;
        Ok(Self { stop, reader: Some(reader) })
    }

    /// Stops listening. What has been sent by now is included.
    pub(super) fn collect(&mut self) -> Vec<Blame> {
        self.stop.ring();
        self.reader.take().and_then(|reader| reader.join().ok()).unwrap_or_default()
    }
}

impl Drop for Blames {
    fn drop(&mut self) {
        self.collect();
    }
}
