//! Collects what the ranks of one attempt say about whose fault a failure is.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::{Blame, abstract_address};

pub(super) struct Blames {
    socket: Arc<UnixDatagram>,
    reader: Option<JoinHandle<Vec<Blame>>>,
}

impl Blames {
    /// Listens for the ranks that were given `token`, and keeps the first blame of each.
    pub(super) fn listen(token: &str, ranks: usize) -> io::Result<Self> {
        let socket = Arc::new(UnixDatagram::bind_addr(&abstract_address(token)?)?);
        let (reading, token) = (Arc::clone(&socket), token.to_owned());
        let reader = thread::Builder::new().spawn(move || {
            let (mut blames, mut buffer) = (Vec::<Blame>::new(), [0; 256]);
            while let Ok(len @ 1..) = reading.recv(&mut buffer) {
                let is_new = |new: &Blame| blames.iter().all(|old| old.rank != new.rank);
                let blame = Blame::parse(&token, &buffer[..len]).filter(is_new);
                blames.extend(blame.filter(|_| blames.len() < ranks));
            }
            blames
        })?;
        Ok(Self { socket, reader: Some(reader) })
    }

    /// Stops listening. What has been sent by now is included.
    pub(super) fn collect(&mut self) -> Vec<Blame> {
        let reader = self.reader.take().filter(|_| self.socket.shutdown(Shutdown::Read).is_ok());
        reader.and_then(|reader| reader.join().ok()).unwrap_or_default()
    }
}

impl Drop for Blames {
    fn drop(&mut self) {
        self.collect();
    }
}
