//! One host's launcher: does what the coordinator says, and answers to signals.

use std::io;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use libc::{SIGINT, SIGTSTP, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal};

use super::cause::Evidence;
use super::events::Event;
use super::link::Settings;
use super::post::Post;
use super::protocol::{Casualty, End, Message, State};
use super::seats::{News, Seat, Seats};
use super::workers::Workers;
use super::{Job, LaunchError, fresh_token};
use crate::Secret;

/// One Ctrl-C can arrive twice, from the terminal and from a parent that passes it on.
const SECOND_PRESS: Duration = Duration::from_millis(500);
const WHILE_ENDING: Duration = Duration::from_millis(20);
const WHILE_RUNNING: Duration = Duration::from_millis(250);
/// The port in the variables of ranks that come late. They are told the real one when they join.
const NO_PORT: u16 = 1;

pub(super) struct Agent<'a> {
    job: &'a Job,
    events: Sender<Event>,
    /// What the launchers prove to each other.
    hosts_secret: Option<Secret>,
    ranks: Option<Ranks<'a>>,
    /// How many processes it has started.
    tickets: usize,
    is_elastic: bool,
    /// How this host's ranks ended in the latest attempt.
    evidence: Evidence,
    signalled: Option<(i32, Instant)>,
    outcome: Option<Result<(), LaunchError>>,
    /// Whether it exits with its own ranks' outcome, unless it is told the job's.
    is_parting: bool,
    /// For the coordinator.
    outbox: Vec<Message>,
    /// What the coordinator takes this host's state to be, if that is known.
    reported: Option<State>,
    /// The address at which this host's ranks reach the leader's host.
    pub(super) master_host: String,
}

/// This host's ranks, from the start of an attempt until no process of it is left.
struct Ranks<'a> {
    workers: Workers<'a>,
    seats: Seats,
    post: Post,
}

impl<'a> Agent<'a> {
    pub(super) fn new(job: &'a Job, settings: &Settings) -> Self {
        Self {
            job,
            events: settings.events.clone(),
            hosts_secret: settings.secret.clone(),
            ranks: None,
            tickets: 0,
            is_elastic: false,
            evidence: Evidence::default(),
            signalled: None,
            outcome: None,
            is_parting: false,
            outbox: Vec::new(),
            reported: Some(State::Idle),
            master_host: "127.0.0.1".into(),
        }
    }

    /// Acts on a message from the coordinator.
    pub(super) fn obey(&mut self, message: Message) {
        let now = Instant::now();
        if matches!(
            message,
            Message::Disband | Message::Abort | Message::PassOn(_) | Message::Finish(_)
        ) {
            self.disband();
        }
        let post = |placement, port, nonce: &str| {
            Post::new(placement, &self.master_host, port, nonce, self.hosts_secret.as_ref())
        };
        match (message, &mut self.ranks) {
            (Message::Record(record), _) => self.is_elastic |= record.is_elastic,
            (Message::Start { placement, port, nonce }, _) => {
                self.outbox.push(Message::Accepted(placement.generation.number));
                self.start(post(placement, port, &nonce));
            }
            (Message::Prepare(placement), None) => {
                let post = post(placement, NO_PORT, &fresh_token().unwrap_or_default());
                self.reported = None;
                if let Err((rank, error)) = self.start_ranks(post, true) {
                    self.obey(Message::Finish(Err(self.cannot_start(rank, error))));
                }
            }
            (Message::Replace { restarts }, Some(_)) => self.replace(restarts),
            (Message::Yield, Some(ranks)) => ranks.seats.ask_to_yield(),
            (Message::Interrupt, Some(ranks)) => ranks.seats.interrupt(),
            (Message::Abort, Some(ranks)) => ranks.workers.abort(now),
            (Message::PassOn(signal @ (SIGUSR1 | SIGUSR2)), Some(ranks)) => {
                ranks.workers.end_on_warning(named(signal), now);
            }
            (Message::PassOn(signal), Some(ranks)) => ranks.workers.interrupt(named(signal), now),
            (Message::Part, _) => self.is_parting = true,
            (Message::Finish(outcome), ranks) => {
                ranks.iter_mut().for_each(|ranks| ranks.workers.abort(now));
                self.outcome.get_or_insert(outcome);
            }
            _ => {}
        }
    }

    pub(super) fn hear(&mut self, ticket: usize, news: News) {
        let Some(ranks) = &mut self.ranks else { return };
        if !std::mem::replace(&mut self.is_elastic, true) {
            self.outbox.push(Message::Elastic);
        }
        if ranks.seats.hear(ticket, news) {
            self.outbox.push(Message::Quit);
            self.disband();
        }
    }

    pub(super) fn exited(&mut self, pid: Pid, end: End) {
        let Some(ranks) = &mut self.ranks else { return };
        let Some((local_rank, end)) = ranks.workers.exited(pid, end) else { return };
        let rank = ranks.post.placement.first_rank + local_rank;
        if !(self.is_elastic && ranks.seats.hold(local_rank, rank, &end)) {
            self.report_end(rank, end);
            if self.is_elastic {
                self.disband();
            }
        }
    }

    pub(super) fn signal(&mut self, signal: i32) {
        let now = Instant::now();
        if self.signalled.is_none() && ![SIGUSR1, SIGUSR2, SIGTSTP].contains(&signal) {
            self.signalled = Some((signal, now));
            self.outbox.push(Message::Signalled(signal));
            self.disband();
            return self.ranks.iter_mut().for_each(|it| it.workers.interrupt(named(signal), now));
        }
        let workers = self.ranks.as_mut().map(|ranks| &mut ranks.workers);
        match (signal, self.signalled) {
            (SIGUSR1 | SIGUSR2, _) => {
                self.outbox.push(Message::Warned(signal));
                workers.into_iter().for_each(|workers| workers.warn(named(signal)));
            }
            (SIGTSTP, _) => {
                // The ranks have no terminal, and so would ignore SIGTSTP.
                workers.iter().for_each(|workers| workers.signal(Signal::STOP));
                let _ = signal_hook::low_level::raise(libc::SIGSTOP);
                workers.iter().for_each(|workers| workers.signal(Signal::CONT));
            }
            (SIGINT, Some((_, first))) if now - first >= SECOND_PRESS => {
                workers.into_iter().for_each(|workers| workers.kill(now));
            }
            _ => {}
        }
    }

    /// Lets time pass, and gives what there is to tell the coordinator.
    pub(super) fn advance(&mut self) -> Vec<Message> {
        let is_over = |Ranks { workers, seats, .. }: &mut Ranks<'_>| {
            workers.advance(Instant::now(), seats.has_casualties(), seats.is_interrupted)
        };
        if let Some(Ranks { workers, post, .. }) = self.ranks.take_if(is_over) {
            let (unkillable, blames) = workers.close();
            for local_rank in unkillable {
                self.report_end(post.placement.first_rank + local_rank, End::Cleared);
            }
            self.evidence.blames.clone_from(&blames);
            self.outbox.push(Message::Blames(blames));
        }
        let state = self.ranks.as_ref().map_or(State::Idle, |ranks| ranks.seats.state());
        if self.reported.replace(state.clone()).as_ref() != Some(&state) {
            self.outbox.push(Message::State(state));
        }
        std::mem::take(&mut self.outbox)
    }

    /// How long until [`Self::advance`] should be called again.
    pub(super) fn patience(&self) -> Duration {
        let is_ending = self.ranks.as_ref().is_some_and(|ranks| ranks.workers.is_ending());
        if is_ending { WHILE_ENDING } else { WHILE_RUNNING }
    }

    /// What the launcher should exit with, once that is known and no process is left.
    pub(super) fn outcome(&mut self) -> Option<Result<(), LaunchError>> {
        if self.ranks.is_some() || (self.outcome.is_none() && !self.is_parting) {
            return None;
        }
        self.evidence.signal = self.signalled.map(|(signal, _)| signal);
        self.outcome.take().or(Some(match self.evidence.signal {
            Some(signal) if self.evidence.ends.is_empty() => {
                Err(LaunchError::Interrupted { signal })
            }
            // An elastic job's ranks may be done while its rank 0 is not, so their success says nothing.
            Some(signal) if self.is_elastic => {
                self.evidence.verdict().and(Err(LaunchError::Interrupted { signal }))
            }
            _ => self.evidence.verdict(),
        }))
    }

    fn report_end(&mut self, rank: usize, end: End) {
        self.evidence.ends.push((rank, end.clone()));
        self.outbox.push(Message::Ended { rank, end });
    }

    /// Lets the ranks end instead of waiting for another group.
    fn disband(&mut self) {
        let Some(ranks) = &mut self.ranks else { return };
        if ranks.seats.are_spare() {
            // They have nothing to save, and nothing to say.
            ranks.workers.kill(Instant::now());
        }
        for Casualty { rank, end, .. } in ranks.seats.disband() {
            self.report_end(rank, end);
        }
    }

    fn start(&mut self, post: Post) {
        self.reported = None;
        match &mut self.ranks {
            Some(ranks) if post.placement.is_regroup => {
                ranks.workers.renumber(post.placement.first_rank);
                ranks.seats.regroup(|local_rank| post.invitation(local_rank));
                ranks.post = post;
            }
            None if !post.placement.is_regroup && self.signalled.is_none() => {
                if let Err((rank, error)) = self.start_ranks(post, false) {
                    self.report_end(rank, End::Unknown(self.cannot_start(rank, error)));
                }
            }
            _ => {}
        }
    }

    /// The error comes with the rank that could not be started.
    fn start_ranks(&mut self, post: Post, is_late: bool) -> Result<(), (usize, io::Error)> {
        self.evidence = Evidence::default();
        let first_rank = post.placement.first_rank;
        let workers = Workers::new(self.job, first_rank).map_err(|error| (first_rank, error))?;
        let token = post.placement.may_regroup.then_some(workers.token());
        let seats = Seats::new(token, &self.events).map_err(|error| (first_rank, error))?;
        self.ranks = Some(Ranks { workers, seats, post });
        (0..self.job.ranks).try_for_each(|local_rank| self.spawn(local_rank, is_late))
    }

    fn spawn(&mut self, local_rank: usize, is_late: bool) -> Result<(), (usize, io::Error)> {
        let Some(Ranks { workers, seats, post }) = &mut self.ranks else { return Ok(()) };
        self.tickets += 1;
        let invitation = (!is_late).then(|| post.invitation(local_rank));
        seats.seat(local_rank, Seat::new(self.tickets, invitation));
        let command = post.command(self.job, local_rank, self.tickets);
        let rank = post.placement.first_rank + local_rank;
        workers.spawn(local_rank, command, &self.events).map_err(|error| (rank, error))
    }

    fn replace(&mut self, restarts: usize) {
        self.reported = None;
        let Some(ranks) = &mut self.ranks else { return };
        let Some(local_rank) = ranks.seats.take_casualty() else { return };
        ranks.post.placement.generation.restarts = restarts;
        if let Err((rank, error)) = self.spawn(local_rank, true) {
            self.obey(Message::Finish(Err(self.cannot_start(rank, error))));
        }
    }

    fn cannot_start(&self, rank: usize, error: io::Error) -> LaunchError {
        let action = format_args!("start {} as rank {rank}", self.job.program.display());
        LaunchError::cannot(action, error)
    }
}

fn named(signal: i32) -> Signal {
    Signal::from_named_raw(signal).unwrap_or(Signal::TERM)
}
