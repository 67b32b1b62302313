//! This host's place in a generation, as its ranks are told it.

use std::process::Command;

use sha2::{Digest, Sha256};

use super::protocol::Placement;
use super::{Invitation, Job, TICKET_VARIABLE, hex};
use crate::Secret;

pub(super) struct Post {
    pub(super) placement: Placement,
    master_host: String,
    master_port: u16,
    secret: String,
}

impl Post {
    /// Rank 0 listens at `master_host` and `master_port`.
    pub(super) fn new(
        placement: Placement,
        master_host: &str,
        master_port: u16,
        nonce: &str,
        hosts_secret: Option<&Secret>,
    ) -> Self {
        // With encryption off the nonce can be read on the network, but the hosts' secret cannot.
        let hosts_secret = hosts_secret.map(Secret::expose).unwrap_or_default();
        let secret = hex(&Sha256::digest(format!("{nonce}{hosts_secret}")));
        Self { placement, master_host: master_host.into(), master_port, secret }
    }

    pub(super) fn invitation(&self, local_rank: usize) -> Invitation {
        Invitation {
            generation: self.placement.generation.clone(),
            rank: self.placement.first_rank + local_rank,
            size: self.placement.size,
            spans_hosts: self.placement.nodes > 1,
            master_host: self.master_host.clone(),
            master_port: self.master_port,
            secret: self.secret.clone(),
        }
    }

    /// The command for a rank that goes by `ticket` with its launcher.
    pub(super) fn command(&self, job: &Job, local_rank: usize, ticket: usize) -> Command {
        let at = &self.placement;
        let mut command = Command::new(&job.program);
        command.args(&job.args).env_remove("DISTKIT_PORT").env_remove(TICKET_VARIABLE);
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
            ("MASTER_PORT", self.master_port.into()),
            ("TORCHELASTIC_RESTART_COUNT", at.generation.restarts),
            ("TORCHELASTIC_MAX_RESTARTS", at.max_restarts),
            ("DISTKIT_GENERATION", at.generation.restarts),
        ];
        let numbers =
            numbers.into_iter().chain(at.may_regroup.then_some((TICKET_VARIABLE, ticket)));
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([
            ("MASTER_ADDR", self.master_host.as_str()),
            ("ROLE_NAME", "default"),
            ("TORCHELASTIC_RUN_ID", "none"),
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
            ("DISTKIT_SECRET", &self.secret),
        ]);
        command
    }
}
