//! Two network namespaces joined by one link of limited rate.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;
use dist_benches::output;

pub(crate) const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

/// The namespaces, which are removed when it is dropped.
pub(crate) struct Link {
    hosts: Vec<String>,
}

fn run(line: &str) -> Result<()> {
    let words: Vec<&str> = line.split(' ').collect();
    output(Command::new(words[0]).args(&words[1..])).map(drop)
}

impl Link {
    /// Each direction is held to `rate`, as `tc` spells it.
    pub(crate) fn new(rate: &str) -> Result<Self> {
        let mut link = Self { hosts: Vec::new() };
        for node in 0..ADDRESSES.len() {
            let host = format!("distkit-link-{}-{node}", std::process::id());
            run(&format!("ip netns add {host}"))?;
            link.hosts.push(host);
        }
        let (first, second) = (&link.hosts[0], &link.hosts[1]);
        run(&format!("ip -n {first} link add name wire type veth peer name wire netns {second}"))?;
        for (host, address) in link.hosts.iter().zip(ADDRESSES) {
            run(&format!("ip -n {host} address add {address}/24 dev wire"))?;
            run(&format!("ip -n {host} link set dev wire up"))?;
            run(&format!("ip -n {host} link set dev lo up"))?;
            run(&format!(
                "tc -n {host} qdisc add dev wire root tbf rate {rate} burst 16kb latency 100ms"
            ))?;
        }
        Ok(link)
    }

    /// `program`, to be run on host 0 or 1.
    pub(crate) fn on_host(&self, node: usize, program: &OsStr) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.hosts[node]]).arg(program);
        command
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        for host in &self.hosts {
            if let Err(error) = run(&format!("ip netns delete {host}")) {
                eprintln!("warning: {error}");
            }
        }
    }
}
