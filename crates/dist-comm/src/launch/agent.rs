//! One host's launcher: does what the coordinator says, and answers to signals.

use std::process::Command;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use libc::{SIGINT, SIGTSTP, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal};
use sha2::{Digest, Sha256};

use super::cause::Evidence;
use super::events::Event;
use super::link::Settings;
use super::protocol::{End, Message, Placement};
use super::workers::Workers;
use super::{Job, LaunchError, hex};
use crate::Secret;

/// One Ctrl-C can arrive twice, from the terminal and from a parent that passes it on.
const SECOND_PRESS: Duration = Duration::from_millis(500);
const WHILE_ENDING: Duration = Duration::from_millis(20);
const WHILE_RUNNING: Duration = Duration::from_millis(250);

pub(super) struct Agent<'a> {
    job: &'a Job,
    events: Sender<Event>,
    /// What the launchers prove to each other.
    hosts_secret: Option<Secret>,
    workers: Option<Workers<'a>>,
    /// How this host's ranks ended in the latest attempt.
    evidence: Evidence,
    signalled: Option<(i32, Instant)>,
    outcome: Option<Result<(), LaunchError>>,
    /// For the coordinator.
    outbox: Vec<Message>,
    /// The address at which this host's ranks reach node 0.
    pub(super) master_host: String,
}

impl<'a> Agent<'a> {
    pub(super) fn new(job: &'a Job, settings: &Settings) -> Self {
        Self {
            job,
            events: settings.events.clone(),
            hosts_secret: settings.secret.clone(),
            workers: None,
            evidence: Evidence::default(),
            signalled: None,
            outcome: None,
            outbox: Vec::new(),
            master_host: "127.0.0.1".into(),
        }
    }

    /// Acts on a message from the coordinator.
    pub(super) fn obey(&mut self, message: Message) {
        let now = Instant::now();
        match (message, &mut self.workers) {
            (Message::Start { placement, port, nonce }, None) => {
                self.start(&placement, port, &nonce)
            }
            (Message::Abort, Some(workers)) => workers.abort(now),
            (Message::PassOn(signal @ (SIGUSR1 | SIGUSR2)), Some(workers)) => {
                workers.end_on_warning(named(signal), now);
            }
            (Message::PassOn(signal), Some(workers)) => workers.interrupt(named(signal), now),
            (Message::Finish(outcome), workers) => {
                workers.iter_mut().for_each(|workers| workers.abort(now));
                self.outcome.get_or_insert(outcome);
            }
            _ => {}
        }
    }

    pub(super) fn exited(&mut self, pid: Pid, end: End) {
        let report = self.workers.as_mut().and_then(|workers| workers.exited(pid, end));
        report.into_iter().for_each(|report| self.report(report));
    }

    pub(super) fn signal(&mut self, signal: i32) {
        let now = Instant::now();
        let pass_on = |signal| self.workers.iter().for_each(|workers| workers.signal(signal));
        match (signal, self.signalled) {
            (SIGUSR1 | SIGUSR2, _) => {
                self.outbox.push(Message::Warned(signal));
                self.workers.iter_mut().for_each(|workers| workers.warn(named(signal)));
            }
            (SIGTSTP, _) => {
                // The ranks have no terminal, and so would ignore SIGTSTP.
                pass_on(Signal::STOP);
                let _ = signal_hook::low_level::raise(libc::SIGSTOP);
                pass_on(Signal::CONT);
            }
            (_, None) => {
                self.signalled = Some((signal, now));
                self.outbox.push(Message::Signalled(signal));
                self.workers.iter_mut().for_each(|workers| workers.interrupt(named(signal), now));
            }
            (SIGINT, Some((_, first))) if now - first >= SECOND_PRESS => {
                self.workers.iter_mut().for_each(|workers| workers.kill(now));
            }
            _ => {}
        }
    }

    /// Lets time pass, and gives what there is to tell the coordinator.
    pub(super) fn advance(&mut self) -> Vec<Message> {
        if let Some(workers) = self.workers.take_if(|workers| workers.advance(Instant::now())) {
            workers.close().into_iter().for_each(|report| self.report(report));
        }
        std::mem::take(&mut self.outbox)
    }

    /// How long until [`Self::advance`] should be called again.
    pub(super) fn patience(&self) -> Duration {
        let is_ending = self.workers.as_ref().is_some_and(Workers::is_ending);
        if is_ending { WHILE_ENDING } else { WHILE_RUNNING }
    }

    /// The job's outcome, once it is known and no process is left.
    pub(super) fn outcome(&mut self) -> Option<Result<(), LaunchError>> {
        self.outcome.take_if(|_| self.workers.is_none())
    }

    /// The outcome for a host that got a signal and leaves on its own, once no process is left.
    pub(super) fn outcome_of_leaving(&mut self) -> Option<Result<(), LaunchError>> {
        let (signal, _) = self.signalled.filter(|_| self.workers.is_none())?;
        self.evidence.signal = Some(signal);
        let never_ran = self.evidence.ends.is_empty();
        Some(if never_ran {
            Err(LaunchError::Interrupted { signal })
        } else {
            self.evidence.verdict()
        })
    }

    fn report(&mut self, message: Message) {
        match &message {
            Message::Ended { rank, end } => self.evidence.ends.push((*rank, end.clone())),
            Message::Idle { blames } => self.evidence.blames.clone_from(blames),
            _ => {}
        }
        self.outbox.push(message);
    }

    fn start(&mut self, placement: &Placement, port: u16, nonce: &str) {
        self.evidence = Evidence::default();
        let mut rank = placement.first_rank;
        let started = Workers::new(self.job).and_then(|workers| {
            self.workers = Some(workers);
            for local_rank in 0..self.job.ranks {
                rank = placement.first_rank + local_rank;
                let command = self.command(placement, local_rank, port, nonce);
                if let Some(workers) = &mut self.workers {
                    workers.spawn(rank, command, &self.events)?;
                }
            }
            Ok(())
        });
        if let Err(error) = started {
            let action = format_args!("start {} as rank {rank}", self.job.program.display());
            let end = End::Unknown(LaunchError::cannot(action, error));
            self.report(Message::Ended { rank, end });
            if self.workers.is_none() {
                self.report(Message::Idle { blames: Vec::new() });
            }
        }
    }

    fn command(&self, at: &Placement, local_rank: usize, port: u16, nonce: &str) -> Command {
        let job = self.job;
        let mut command = Command::new(&job.program);
        command.args(&job.args).env_remove("DISTKIT_PORT");
        // Otherwise each rank's thread pools would take every core.
        let share = std::thread::available_parallelism().map_or(1, usize::from) / job.ranks.max(1);
        for (name, threads) in [("OMP_NUM_THREADS", 1), ("RAYON_NUM_THREADS", share.max(1))] {
            if job.ranks > 1 && std::env::var_os(name).is_none() {
                command.env(name, threads.to_string());
            }
        }
        command.envs(job.variables.iter().cloned());
        let numbers = [
            ("RANK", at.first_rank + local_rank),
            ("ROLE_RANK", at.first_rank + local_rank),
            ("WORLD_SIZE", at.size),
            ("ROLE_WORLD_SIZE", at.size),
            ("LOCAL_RANK", local_rank),
            ("LOCAL_WORLD_SIZE", job.ranks),
            ("GROUP_RANK", at.node),
            ("GROUP_WORLD_SIZE", at.nodes),
            ("MASTER_PORT", port.into()),
            ("TORCHELASTIC_RESTART_COUNT", at.restarts),
            ("TORCHELASTIC_MAX_RESTARTS", at.max_restarts),
            ("DISTKIT_GENERATION", at.restarts),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        // With encryption off the nonce can be read on the network, but the hosts' secret cannot.
        let hosts_secret = self.hosts_secret.as_ref().map(Secret::expose);
        let secret = hex(&Sha256::digest(format!("{nonce}{}", hosts_secret.unwrap_or_default())));
        command.envs([
            ("MASTER_ADDR", self.master_host.as_str()),
            ("ROLE_NAME", "default"),
            ("TORCHELASTIC_RUN_ID", "none"),
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
            ("DISTKIT_SECRET", &secret),
        ]);
        command
    }
}

fn named(signal: i32) -> Signal {
    Signal::from_named_raw(signal).unwrap_or(Signal::TERM)
}
