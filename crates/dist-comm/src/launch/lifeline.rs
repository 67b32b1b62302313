//! A second connection from a follower to its leader, on which nothing is ever said.
//!
//! When a process is killed, its kernel resets each connection that has unread data, and closes the
//! others in an orderly way. A reset proves nothing, since a firewall can send one to both sides.
//! A link is often reset, because followers write to it just when the leader's ranks die. Its
//! lifeline never is, unless the leader has given the link up.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Connection;

/// The lifelines of a launcher's links, each under a number that both ends of its link know.
#[derive(Clone, Default)]
pub(super) struct Lifelines(Arc<Mutex<HashMap<u64, Option<Connection>>>>);

impl Lifelines {
    /// Makes room for the lifeline of a link, for as long as the result is kept.
    pub(super) fn expect(&self, token: u64) -> Lifeline {
        self.0.lock().insert(token, None);
        Lifeline { token, all: self.clone() }
    }

    /// Keeps `connection`, or resets it if its link has already been given up.
    pub(super) fn attach(&self, token: u64, connection: Connection) {
        match self.0.lock().get_mut(&token) {
            Some(place @ None) => *place = Some(connection),
            _ => connection.reset_when_dropped(),
        }
    }
}

/// One link's hold on its lifeline. Dropping it resets that.
pub(super) struct Lifeline {
    pub(super) token: u64,
    all: Lifelines,
}

impl Lifeline {
    /// Whether the other end closes it in an orderly way within `limit`.
    pub(super) fn has_ended(&self, limit: Duration) -> bool {
        let connection = self.all.0.lock().get_mut(&self.token).and_then(Option::take);
        connection.is_some_and(|connection| {
            connection.reset_when_dropped();
            let read: io::Result<_> = connection.until_silent_for(limit).read(&mut [0]);
            read.is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof)
        })
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        let connection = self.all.0.lock().remove(&self.token).flatten();
        connection.iter().for_each(Connection::reset_when_dropped);
    }
}
