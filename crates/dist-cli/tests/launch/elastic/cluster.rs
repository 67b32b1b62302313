//! The launchers of one elastic job, which share a folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Running, distkit, wait_until};
use crate::network::Switch;
use crate::several_hosts::Master;
use crate::soak::MARK;
use crate::training::write_text;

pub(crate) enum Place {
    Loopback(Master),
    Namespaces(Switch),
}

pub(crate) struct Cluster {
    pub(crate) place: Place,
    pub(crate) folder: TempDir,
    /// The options of `distkit run`.
    launch: String,
}

impl Cluster {
    pub(crate) fn new(place: Place, launch: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        write_text(folder.path());
        std::fs::write(folder.path().join("held-out"), "2001 squared is 4004001.\n").unwrap();
        Self { place, folder, launch: launch.into() }
    }

    pub(crate) fn on_loopback(launch: &str) -> Self {
        Self::new(Place::Loopback(Master::new()), launch)
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn switch(&self) -> &Switch {
        let Place::Namespaces(switch) = &self.place else { panic!("loopback cannot be cut") };
        switch
    }

    /// Starts the launcher of `node`, with `program` for its ranks.
    pub(crate) fn start(&self, node: usize, program: &Command) -> Running {
        let place = match &self.place {
            Place::Loopback(master) => master.options(node),
            Place::Namespaces(switch) => {
                format!("--node-rank {node} --master {}", switch.masters())
            }
        };
        let mut command =
            distkit(&format!("run --no-prefix --last-call 1000 {place} {} --", self.launch));
        command.arg(program.get_program()).args(program.get_args());
        if let Place::Namespaces(switch) = &self.place {
            command = switch.on(node, &command);
        }
        command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("DISTKIT_SECRET", "open sesame, and then some").env(MARK, self.folder.path());
        Running::start(command.current_dir(self.folder.path()))
    }

    /// The whole lines of a file of JSON lines.
    pub(crate) fn lines(&self, name: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(name)).unwrap_or_default();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits until the log has grown by a few steps.
    pub(crate) fn wait_for_steps(&self, hosts: &[&Running]) {
        let logged =
            || std::fs::read_to_string(self.path("log")).map_or(0, |it| it.lines().count());
        let goal = logged() + 3;
        let outputs = || hosts.iter().map(|host| host.output()).collect::<Vec<_>>().join("\n---\n");
        wait_until(outputs, || logged() >= goal);
    }

    /// Checks that the log has the steps of the log `straight`, each once and with the same losses.
    #[track_caller]
    pub(crate) fn assert_same_log(&self) {
        let [disturbed, straight] = ["log", "straight"].map(|name| {
            let keys = ["step", "loss", "val_loss"];
            Vec::from_iter(self.lines(name).iter().map(|line| keys.map(|key| line[key].clone())))
        });
        let difference = disturbed.iter().zip(&straight).find(|(one, other)| one != other);
        assert_eq!((difference, disturbed.len()), (None, straight.len()));
    }
}

/// The ranks that `launcher` has running.
pub(crate) fn ranks_of(launcher: &Running) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", launcher.pid())).unwrap().flatten();
    let children =
        threads.filter_map(|it| std::fs::read_to_string(it.path().join("children")).ok());
    let is_rank = |pid: &i32| {
        let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables.split(|&byte| byte == 0).any(|variable| variable.starts_with(b"LOCAL_RANK="))
    };
    let children: String = children.collect();
    children.split_whitespace().map(|pid| pid.parse().unwrap()).filter(is_rank).collect()
}
