//! Two hosts on one machine: network namespaces joined by a veth pair.

use std::process::Command;

use dist_comm::{Backend, Group, Result};

use super::harness::Script;
use super::reduce_for_ever;
use crate::conformance;

pub(super) const FIRST_ADDRESS: &str = "10.99.0.1";

/// The names of the namespaces.
pub(super) struct Hosts(pub(super) [String; 2]);

fn ip(arguments: &str) -> bool {
    Command::new("ip").args(arguments.split(' ')).status().is_ok_and(|status| status.success())
}

impl Hosts {
    /// No two tests may have the same `label`.
    pub(super) fn new(label: impl std::fmt::Display) -> Self {
        let hosts =
            Self([0, 1].map(|host| format!("dist-comm-{}-{label}-{host}", std::process::id())));
        let [first, second] = &hosts.0;
        let mut commands = vec![
            format!("netns add {first}"),
            format!("netns add {second}"),
            format!("-n {first} link add wire type veth peer name wire netns {second}"),
        ];
        for (name, number) in hosts.0.iter().zip(1..) {
            commands.push(format!("-n {name} address add 10.99.0.{number}/24 dev wire"));
            commands.extend(["wire", "lo"].map(|link| format!("-n {name} link set {link} up")));
        }
        commands.iter().for_each(|command| assert!(ip(command), "ip {command}"));
        hosts
    }

    /// The words before a command that make it run on `host`.
    pub(super) fn enter(&self, host: usize) -> Vec<String> {
        ["ip", "netns", "exec", &self.0[host]].map(String::from).into()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| _ = ip(&format!("netns delete {name}")));
    }
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn two_hosts_conform_and_a_cut_link_is_named_on_both() {
    cut_the_link(&Script::new(|group| conform_and_go_on(&group, Backend::Auto)), Backend::Auto);
}

#[cfg(feature = "gloo")]
#[test]
#[ignore = "system: needs root, iproute2 and Gloo"]
fn two_hosts_conform_on_gloo_and_a_cut_link_is_named_on_both() {
    cut_the_link(&Script::new(|group| conform_and_go_on(&group, Backend::Gloo)), Backend::Gloo);
}

fn conform_and_go_on(group: &Group, backend: Backend) -> Result<()> {
    // Ranks alternate between the hosts, which share a name, a boot and a file system.
    assert_eq!((group.node(), group.local_rank()), (group.rank() % 2, group.rank() / 2));
    assert_eq!((group.local_size(), group.backend()), (2, backend));
    conformance::run(group)?;
    reduce_for_ever(group)
}

fn cut_the_link(script: &Script, backend: Backend) {
    let hosts = Hosts::new(backend);
    let ranks = script.start_with(4, backend, |rank| {
        let wrapper = hosts.enter(rank % 2);
        let variables = [
            ("MASTER_ADDR", FIRST_ADDRESS),
            ("DISTKIT_SECRET", "test"),
            ("DISTKIT_HEARTBEAT", "2"),
        ];
        Some((wrapper, variables.into()))
    });
    ranks.expect(None, "running");
    assert!(ip(&format!("-n {} link set wire down", hosts.0[1])));
    for rank in 0..4 {
        let error = ranks.hear(rank);
        let names =
            |other| error.starts_with(&format!("rank {other} has sent no heartbeat for 2s"));
        assert!((0..4).any(|other| other % 2 != rank % 2 && names(other)), "rank {rank}: {error}");
    }
}
