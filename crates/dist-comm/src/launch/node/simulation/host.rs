//! A launcher whose ranks are make-believe.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::launch::node::Node;
use crate::launch::protocol::{End, Message, State};

pub(super) struct Host {
    pub(super) node: Node,
    pub(super) node_rank: usize,
    pub(super) address: SocketAddr,
    pub(super) is_alive: bool,
    pub(super) is_frozen: bool,
    /// The proposal that it accepted last, by the number that the simulation gave it.
    pub(super) accepted: Option<usize>,
    pub(super) is_training: bool,
    pub(super) is_exiting: bool,
    is_elastic: bool,
    state: State,
    /// What its ranks will be doing next, and from when.
    next: Option<(Instant, State)>,
}

impl Host {
    pub(super) fn new(node: Node, node_rank: usize, address: SocketAddr, is_elastic: bool) -> Self {
        Self {
            node,
            node_rank,
            address,
            is_alive: true,
            is_frozen: false,
            accepted: None,
            is_training: false,
            is_exiting: false,
            is_elastic,
            state: State::Idle,
            next: None,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.is_alive && !self.is_frozen
    }

    /// Acts as an agent would, with ranks that take until `then` to do as they are told.
    pub(super) fn obey(&mut self, message: Message, then: Instant) {
        let waiting = State::Waiting { is_done: false };
        match message {
            Message::Start { placement, nonce, .. } => {
                self.node.report(Message::Accepted(placement.generation.number));
                if !self.is_exiting {
                    self.accepted = nonce.parse().ok();
                    self.is_training = true;
                    self.next = None;
                    self.set(State::Busy);
                }
                if self.is_elastic {
                    self.node.report(Message::Elastic);
                }
            }
            Message::Prepare(_) if !self.is_exiting => {
                self.set(State::Busy);
                self.next = Some((then + Duration::from_millis(200), waiting));
            }
            Message::Yield | Message::Interrupt if self.is_training => self.stop(then, waiting),
            Message::Abort | Message::Disband | Message::PassOn(_) => self.stop(then, State::Idle),
            Message::Part | Message::Finish(_) => {
                self.is_exiting = true;
                self.stop(then, State::Idle);
            }
            _ => {}
        }
    }

    /// SIGTERM to the launcher.
    pub(super) fn terminate(&mut self, then: Instant) {
        self.node.report(Message::Signalled(libc::SIGTERM));
        self.stop(then, State::Idle);
    }

    /// Has a rank fail if the ranks cannot regroup, since only a restart takes a host in then.
    pub(super) fn force_restart(&mut self, now: Instant) {
        if self.is_training && !self.is_elastic {
            self.node.report(Message::Ended { rank: self.node_rank, end: End::Exited(1) });
            self.stop(now, State::Idle);
        }
    }

    fn stop(&mut self, then: Instant, state: State) {
        self.is_training = false;
        self.next = Some((then, state));
    }

    fn set(&mut self, state: State) {
        self.state = state.clone();
        self.node.report(Message::State(state));
    }

    /// Lets time pass, and says whether the launcher exits.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        if let Some((_, state)) = self.next.take_if(|(at, _)| *at <= now)
            && state != self.state
        {
            self.set(state);
        }
        self.is_exiting && self.state == State::Idle
    }
}
