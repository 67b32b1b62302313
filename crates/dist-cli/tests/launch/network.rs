//! Hosts on one machine: network namespaces that are joined to each other, and to nothing else.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tempfile::TempDir;

use crate::harness::finish;

/// From a range kept for documentation. The hosts' names are `n01` and `n02`.
pub(crate) const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

/// Two hosts, with a veth pair between them.
pub(crate) struct Network {
    namespaces: [String; 2],
    /// For the hosts' `/etc/hosts`, and for whatever the test writes.
    pub(crate) folder: TempDir,
}

fn ip(words: &str) {
    finish(Command::new("ip").args(words.split(' '))).succeeded();
}

fn unique_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("distkit-{}-{}", std::process::id(), COUNT.fetch_add(1, Relaxed))
}

impl Network {
    pub(crate) fn new() -> Self {
        let name = unique_name();
        let namespaces = [0, 1].map(|host| format!("{name}-{host}"));
        let network = Self { namespaces, folder: tempfile::tempdir().unwrap() };
        let [first, second] = &network.namespaces;
        network.namespaces.iter().for_each(|namespace| ip(&format!("netns add {namespace}")));
        ip(&format!("link add wire netns {first} type veth peer name wire netns {second}"));
        for (namespace, address) in network.namespaces.iter().zip(ADDRESSES) {
            ip(&format!("-n {namespace} address add {address}/24 dev wire"));
            ip(&format!("-n {namespace} link set wire up"));
            ip(&format!("-n {namespace} link set lo up"));
        }
        let hosts = format!("127.0.0.1 localhost\n{} n01\n{} n02\n", ADDRESSES[0], ADDRESSES[1]);
        (0..2).for_each(|host| std::fs::write(network.names(host), &hosts).unwrap());
        network
    }

    fn names(&self, host: usize) -> PathBuf {
        self.folder.path().join(format!("hosts-{host}"))
    }

    /// Adds `line` to the `/etc/hosts` of `host`, also for the processes that are running there.
    pub(crate) fn add_name(&self, host: usize, line: &str) {
        let mut names = File::options().append(true).open(self.names(host)).unwrap();
        names.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// `command` as it would run on `host`, with that host's name. The process id is the program's.
    pub(crate) fn on(&self, host: usize, command: &Command) -> Command {
        // The mount and the name are in namespaces of this process alone.
        let enter = "mount --bind \"$0\" /etc/hosts && hostname $1 && shift && exec \"$@\"";
        let mut inside = Command::new("ip");
        inside.args(["netns", "exec", &self.namespaces[host], "unshare", "--uts", "--mount"]);
        inside.args(["sh", "-c", enter]).arg(self.names(host));
        inside.arg(format!("n0{}", host + 1)).arg(command.get_program()).args(command.get_args());
        inside.env("DISTKIT_SECRET", "open sesame").current_dir(self.folder.path());
        inside
    }

    /// Packets vanish from now on, and neither side is told.
    pub(crate) fn cut(&self) {
        ip(&format!("-n {} link set wire down", self.namespaces[1]));
    }

    pub(crate) fn mend(&self) {
        ip(&format!("-n {} link set wire up", self.namespaces[1]));
    }

    pub(crate) fn bytes_to_second_host(&self) -> u64 {
        let mut read = Command::new("cat");
        read.arg("/sys/class/net/wire/statistics/rx_bytes");
        finish(&mut self.on(1, &read)).succeeded().stdout.trim().parse().unwrap()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for namespace in &self.namespaces {
            _ = Command::new("ip").args(["netns", "delete", namespace]).status();
        }
    }
}

/// Any number of hosts, on a bridge that lies in a namespace of its own.
pub(crate) struct Switch {
    name: String,
    hosts: usize,
}

impl Switch {
    pub(crate) fn new(hosts: usize) -> Self {
        let switch = Self { name: unique_name(), hosts };
        let name = &switch.name;
        ip(&format!("netns add {name}"));
        for bridge in ["joined", "apart"] {
            ip(&format!("-n {name} link add {bridge} up type bridge"));
        }
        for host in 0..hosts {
            ip(&format!("netns add {name}-{host}"));
            ip(&format!(
                "-n {name} link add port{host} type veth peer name wire netns {name}-{host}"
            ));
            ip(&format!("-n {name} link set port{host} master joined up"));
            ip(&format!("-n {name}-{host} address add 192.0.2.{}/24 dev wire", host + 1));
            ip(&format!("-n {name}-{host} link set wire up"));
            ip(&format!("-n {name}-{host} link set lo up"));
        }
        switch
    }

    /// Every host's address, as `--master` takes them.
    pub(crate) fn masters(&self) -> String {
        Vec::from_iter((1..=self.hosts).map(|host| format!("192.0.2.{host}:29500"))).join(",")
    }

    /// `command` as it would run on `host`. The process id is the program's.
    pub(crate) fn on(&self, host: usize, command: &Command) -> Command {
        let mut inside = Command::new("ip");
        inside.args(["netns", "exec", &format!("{}-{host}", self.name)]);
        inside.arg(command.get_program()).args(command.get_args());
        inside
    }

    /// From now on, `hosts` reach only each other. Nobody is told.
    pub(crate) fn separate(&self, hosts: &[usize]) {
        self.plug(hosts, "apart");
    }

    pub(crate) fn mend(&self, hosts: &[usize]) {
        self.plug(hosts, "joined");
    }

    fn plug(&self, hosts: &[usize], bridge: &str) {
        for host in hosts {
            ip(&format!("-n {} link set port{host} master {bridge}", self.name));
        }
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        let hosts = (0..self.hosts).map(|host| format!("{}-{host}", self.name));
        for namespace in hosts.chain([self.name.clone()]) {
            _ = Command::new("ip").args(["netns", "delete", &namespace]).status();
        }
    }
}
