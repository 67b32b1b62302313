//! What a launcher knows of its elastic ranks, and how it tells them to enter and leave groups.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::events::Event;
use super::protocol::{Casualty, End, State};
use super::{Acceptor, Connection, Invitation, Order, Report, control, elastic, listen};

/// Orders are few and small, so only a broken connection takes no more.
const WRITE_LIMIT: Duration = Duration::from_millis(100);
/// A rank says nothing while it trains, and its end closes the connection.
const READ_LIMIT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// What comes from a rank's process.
pub(super) enum News {
    Connected(Arc<Connection>),
    Reported(Report),
}

/// The place of one of this host's ranks. A process that replaces another takes its seat.
pub(super) struct Seat {
    ticket: usize,
    connection: Option<Arc<Connection>>,
    /// Whether its work is done, while it waits for a group.
    waiting: Option<bool>,
    /// For a process that was started for a generation, until it asks for that.
    invitation: Option<Invitation>,
    /// Whether it was started after the attempt was.
    is_late: bool,
    /// Whether it has been given a group, and has not said that it failed there before its first step.
    has_joined: bool,
}

impl Seat {
    /// A process that comes late has no `invitation` yet.
    pub(super) fn new(ticket: usize, invitation: Option<Invitation>) -> Self {
        let is_late = invitation.is_none();
        Self { ticket, connection: None, waiting: None, invitation, is_late, has_joined: false }
    }

    /// If the process has ended, the launcher hears of that by itself.
    fn tell(&self, order: &Order) {
        if let Some(connection) = &self.connection {
            _ = control::write(&mut connection.until_silent_for(WRITE_LIMIT), order);
        }
    }

    fn enter(&mut self, invitation: Invitation) {
        self.waiting = None;
        self.has_joined = true;
        self.tell(&Order::Enter(invitation));
    }
}

/// This host's ranks during one attempt.
pub(super) struct Seats {
    /// By local rank.
    seats: Vec<Seat>,
    /// With their local ranks, the oldest first.
    casualties: Vec<(usize, Casualty)>,
    /// Whether the ranks' group has ended, and no other has been announced.
    pub(super) is_interrupted: bool,
    /// Whether they have been asked to leave their group at the end of a step.
    is_yielding: bool,
    /// Whether there will be no other group.
    is_disbanded: bool,
    _acceptor: Option<Acceptor>,
}

impl Seats {
    /// Listens for the ranks that were given `token`, if they may regroup.
    pub(super) fn new(token: Option<&str>, events: &Sender<Event>) -> io::Result<Self> {
        let events = events.clone();
        let welcome = move |connection: Connection, give_up: &dyn Fn() -> bool| {
            let ticket = control::read(&mut connection.until(give_up))?;
            let events = events.clone();
            thread::Builder::new().spawn(move || read(ticket, connection.into(), &events)).map(drop)
        };
        let acceptor = token.map(|token| {
            let listeners = vec![listen(&elastic::address(token)?)?];
            Acceptor::start(listeners, elastic::credentials(token), Box::new(welcome))
                .map_err(io::Error::other)
        });
        Ok(Self {
            seats: Vec::new(),
            casualties: Vec::new(),
            is_interrupted: false,
            is_yielding: false,
            is_disbanded: false,
            _acceptor: acceptor.transpose()?,
        })
    }

    /// Seats a new process. The first of each local rank must come in their order.
    pub(super) fn seat(&mut self, local_rank: usize, seat: Seat) {
        match self.seats.get_mut(local_rank) {
            Some(old) => *old = seat,
            None => self.seats.push(seat),
        }
    }

    /// Returns true if the rank has failed in a way that ends the attempt.
    pub(super) fn hear(&mut self, ticket: usize, news: News) -> bool {
        let Some(seat) = self.seats.iter_mut().find(|seat| seat.ticket == ticket) else {
            return false;
        };
        match news {
            // A process that asks a second time learns that there is no group for it.
            News::Connected(connection) if seat.connection.is_some() => {
                _ = control::write(&mut connection.until_silent_for(WRITE_LIMIT), &Order::End);
            }
            News::Connected(connection) => seat.connection = Some(connection),
            News::Reported(Report::Waiting { is_done }) => {
                if let Some(invitation) = seat.invitation.take() {
                    seat.enter(invitation);
                    if self.is_yielding {
                        seat.tell(&Order::Yield);
                    }
                } else if self.is_disbanded {
                    seat.tell(&Order::End);
                } else {
                    seat.waiting = Some(is_done);
                    // Its neighbours may be in a rendezvous that it has left.
                    if seat.has_joined && !is_done {
                        self.interrupt();
                    }
                }
            }
            News::Reported(Report::Quit { has_trained }) => {
                seat.has_joined &= has_trained;
                seat.tell(&Order::End);
                return seat.has_joined || !seat.is_late;
            }
        }
        false
    }

    /// Keeps the end of a rank for the leader to decide on, and returns true, unless it is the
    /// program's own doing.
    pub(super) fn hold(&mut self, local_rank: usize, rank: usize, end: &End) -> bool {
        let Some(seat) = self.seats.get(local_rank).filter(|_| !self.is_disbanded) else {
            return false;
        };
        // The last is how a wrapping shell reports SIGKILL.
        let was_killed = matches!(end, End::Killed(_) | End::Stopped | End::Exited(137));
        let is_unfit = !was_killed && seat.is_late && !seat.has_joined;
        if was_killed || is_unfit {
            self.casualties.push((local_rank, Casualty { rank, end: end.clone(), is_unfit }));
            self.interrupt();
        }
        was_killed || is_unfit
    }

    pub(super) fn has_casualties(&self) -> bool {
        !self.casualties.is_empty()
    }

    /// The local rank of the casualty that [`Self::state`] has reported.
    pub(super) fn take_casualty(&mut self) -> Option<usize> {
        self.has_casualties().then(|| self.casualties.remove(0).0)
    }

    /// Gives each rank its place in a new group.
    pub(super) fn regroup(&mut self, invitation: impl Fn(usize) -> Invitation) {
        self.is_interrupted = false;
        self.is_yielding = false;
        let waiting = self.seats.iter_mut().enumerate().filter(|(_, seat)| seat.waiting.is_some());
        waiting.for_each(|(local_rank, seat)| seat.enter(invitation(local_rank)));
    }

    pub(super) fn ask_to_yield(&mut self) {
        self.is_yielding = true;
        self.seats.iter().for_each(|seat| seat.tell(&Order::Yield));
    }

    pub(super) fn interrupt(&mut self) {
        self.is_interrupted = true;
        for seat in &mut self.seats {
            seat.invitation = None;
            seat.tell(&Order::Interrupt);
        }
    }

    /// Lets the ranks end, and gives the casualties that will now not be replaced.
    pub(super) fn disband(&mut self) -> Vec<Casualty> {
        self.is_disbanded = true;
        for seat in &mut self.seats {
            if seat.waiting.take().is_some() {
                seat.tell(&Order::End);
            }
        }
        self.casualties.drain(..).map(|(_, casualty)| casualty).collect()
    }

    /// Whether the host came late, and none of its ranks has been given a group.
    pub(super) fn are_spare(&self) -> bool {
        self.seats.iter().all(|seat| seat.is_late && !seat.has_joined)
    }

    pub(super) fn state(&self) -> State {
        let waiting: Option<Vec<bool>> = self.seats.iter().map(|seat| seat.waiting).collect();
        match (self.casualties.first(), waiting) {
            (Some((_, casualty)), _) => State::Damaged(casualty.clone()),
            (None, Some(done)) => State::Waiting { is_done: done.into_iter().all(|it| it) },
            (None, None) => State::Busy,
        }
    }
}

fn read(ticket: usize, connection: Arc<Connection>, events: &Sender<Event>) {
    _ = events.send(Event::Rank(ticket, News::Connected(connection.clone())));
    while let Ok(report) = control::read(&mut connection.until_silent_for(READ_LIMIT)) {
        _ = events.send(Event::Rank(ticket, News::Reported(report)));
    }
}
