//! Random faults in elastic jobs that are never started again, each host in a network namespace.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use dist_ckpt::{Checkpoint, Directory};
use rustix::process::{Pid, Signal, kill_process};

use super::draw::Draws;
use super::processes::Processes;
use super::{LIMIT, setting};
use crate::elastic::cluster::{Cluster, Place, ranks_of};
use crate::elastic::paced;
use crate::harness::{Running, wait_until};
use crate::network::Switch;

const FAULTS_PER_JOB: u64 = 50;
const HEARTBEAT: Duration = Duration::from_millis(700);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillHost,
    /// The host vanishes with no word to the others.
    PowerLoss,
    /// SIGTERM to a launcher.
    Terminate,
    KillRank,
    StopRank,
    /// A launcher and its ranks are stopped, and later continued.
    StopHost,
    /// Some hosts reach only each other for a while.
    Partition,
    KillHostInRegroup,
    KillRankInRegroup,
}

struct Job {
    cluster: Cluster,
    hosts: Vec<Running>,
    /// The settings that decide the weights, and then those that must not.
    numerics: String,
    layout: String,
    ranks: usize,
    draws: Draws,
    faults: Vec<Fault>,
}

impl Job {
    fn start(seed: u64) -> Self {
        let mut draws = Draws::new(seed);
        let hosts = draws.pick(&[3, 4, 5]);
        let saves = "ckpt=run ckpt-every=3";
        let (per_host, layout) = match draws.below(10) {
            0..=3 => (1, String::new()),
            4 => (2, saves.into()),
            5 => (2, format!("stages=2 {saves}")),
            6 => (1, format!("sync=server servers=1 {saves}")),
            zero => (1, format!("zero={} {saves}", zero - 6)),
        };
        let numerics = format!("precision={} eval-every=7", draws.pick(&["f32", "bf16", "f16"]));
        let launch = format!(
            "-n {per_host} --nodes 2:{hosts} --max-restarts 1000 --heartbeat {}",
            HEARTBEAT.as_secs_f64()
        );
        let cluster = Cluster::new(Place::Namespaces(Switch::new(hosts)), &launch);
        let ranks = hosts * per_host;
        let mut job =
            Self { cluster, hosts: Vec::new(), numerics, layout, ranks, draws, faults: Vec::new() };
        job.hosts = (0..hosts).map(|node| job.launch(node)).collect();
        job.recover();
        job
    }

    fn launch(&self, node: usize) -> Running {
        let words = format!("steps=1000000 {} {}", self.numerics, self.layout);
        self.cluster.start(node, &paced::program(&words))
    }

    fn describe(&self) -> String {
        let tail = |host: &Running| {
            let output = host.output();
            let lines = Vec::from_iter(output.lines());
            lines[lines.len().saturating_sub(15)..].join("\n")
        };
        let outputs = Vec::from_iter(self.hosts.iter().map(tail)).join("\n---\n");
        format!("{} {} after {:?}:\n{outputs}", self.numerics, self.layout, self.faults)
    }

    /// Waits for two more steps with every rank.
    fn recover(&self) {
        let read = || std::fs::read_to_string(self.cluster.path("witness")).unwrap_or_default();
        let known = read().len();
        let is_whole = |line: &str| line.split(',').nth(2) == Some(&self.ranks.to_string());
        wait_until(
            || self.describe(),
            || read()[known..].lines().rev().take_while(|it| is_whole(it)).count() >= 2,
        );
    }

    fn pause(&mut self, most: Duration) {
        sleep(Duration::from_micros(self.draws.below(most.as_micros() as u64)));
    }

    /// A rank may have been replaced just now, and its launcher then has none for a moment.
    fn signal_a_rank(&mut self, node: usize, signal: Signal) {
        let mut ranks = Vec::new();
        wait_until(
            || self.describe(),
            || {
                ranks = ranks_of(&self.hosts[node]);
                !ranks.is_empty()
            },
        );
        _ = kill_process(Pid::from_raw(self.draws.pick(&ranks)).unwrap(), signal);
    }

    fn signal_launcher(&self, node: usize, signal: Signal) {
        kill_process(Pid::from_raw(self.hosts[node].pid()).unwrap(), signal).unwrap();
    }

    fn regroups(&self) -> usize {
        self.hosts.iter().map(|host| host.output().matches("regrouping on").count()).sum()
    }

    /// Waits until a leader has begun a regroup since there were `before`, and a little longer.
    fn await_regroup(&mut self, before: usize) {
        let start = Instant::now();
        while self.regroups() <= before && start.elapsed() < 4 * HEARTBEAT {
            sleep(Duration::from_millis(2));
        }
        self.pause(Duration::from_millis(40));
    }

    fn suffer(&mut self) {
        use Fault::*;
        let count = self.hosts.len();
        let node = self.draws.below(count as u64) as usize;
        let other = (node + 1 + self.draws.below(count as u64 - 1) as usize) % count;
        let kinds = [KillHost, KillHost, PowerLoss, Terminate, KillRank, KillRank, StopRank];
        let fault = self.draws.pick(&[&kinds[..], &[StopHost, Partition, Partition]].concat());
        self.faults.push(fault);
        self.pause(Duration::from_millis(50));
        let before = self.regroups();
        let mut dead = Vec::new();
        match fault {
            KillHost | Terminate => {
                self.signal_launcher(
                    node,
                    if fault == KillHost { Signal::KILL } else { Signal::TERM },
                );
                dead.push(node);
            }
            PowerLoss => {
                self.cluster.switch().separate(&[node]);
                self.signal_launcher(node, Signal::KILL);
                self.pause(2 * HEARTBEAT);
                self.cluster.switch().mend(&[node]);
                dead.push(node);
            }
            KillRank => self.signal_a_rank(node, Signal::KILL),
            StopRank => self.signal_a_rank(node, Signal::STOP),
            StopHost => {
                let processes =
                    [vec![self.hosts[node].pid()], ranks_of(&self.hosts[node])].concat();
                let processes = Vec::from_iter(processes.into_iter().filter_map(Pid::from_raw));
                processes.iter().for_each(|&pid| _ = kill_process(pid, Signal::STOP));
                self.pause(3 * HEARTBEAT);
                processes.iter().for_each(|&pid| _ = kill_process(pid, Signal::CONT));
            }
            _ => {
                let side = &[node, other][..1 + self.draws.below(2) as usize];
                self.cluster.switch().separate(side);
                self.pause(3 * HEARTBEAT);
                self.cluster.switch().mend(side);
            }
        }
        if matches!(fault, KillHost | KillRank) && self.draws.below(3) > 0 {
            // The second fault falls in the regroup after the first, or in that for a newcomer.
            let mut before = before;
            if !dead.is_empty() && self.draws.below(2) == 0 {
                self.await_regroup(before);
                self.hosts[node] = self.launch(dead.remove(0));
                before = self.regroups();
            }
            self.await_regroup(before);
            // A majority must be left, or the job would rightly wait.
            if count == 5 || fault == KillRank {
                self.faults.push(KillHostInRegroup);
                self.signal_launcher(other, Signal::KILL);
                dead.push(other);
            } else {
                self.faults.push(KillRankInRegroup);
                self.signal_a_rank(other, Signal::KILL);
            }
        }
        for node in dead {
            self.hosts.remove(node).finish();
            self.hosts.insert(node, self.launch(node));
        }
        self.recover();
    }

    /// Stops the job, checks all that it left behind, and returns its faults.
    fn check(mut self) -> Vec<Fault> {
        let description = self.describe();
        let cluster = &self.cluster;
        std::fs::write(cluster.path("stop"), "").unwrap();
        let ended = Vec::from_iter(self.hosts.drain(..).map(|host| host.finish().succeeded()));
        assert!(!ended.iter().any(|host| host.stderr.contains("panicked")), "{description}");
        let report = ended[0].json();
        let words = format!("{} steps={}", self.numerics, report["steps"]);
        assert_eq!(
            report["weights_hash"],
            paced::undisturbed_hash(cluster, &words),
            "{description}"
        );
        // All ranks starting again would hide a lost state behind the same hash.
        let failed = ended.iter().find(|host| host.stderr.contains("exited with code"));
        assert!(failed.is_none(), "{description}\n{ended:#?}");
        cluster.assert_same_log();
        self.check_witness();
        let directory = Directory::new(cluster.path("run"));
        for step in directory.steps().unwrap_or_default() {
            Checkpoint::open(directory.step_path(step)).unwrap().verify(|_| ()).unwrap();
        }
        let processes = Processes::of(cluster.folder.path());
        wait_until(|| format!("the orphans {:?}", processes.all()), || processes.all().is_empty());
        self.faults
    }

    /// Each generation has one rank 0. One that was stopped may yet tell of the step that it had
    /// taken, but no generation takes a step once a later one has.
    fn check_witness(&self) {
        let mut writers = BTreeMap::new();
        let mut late = BTreeMap::new();
        let mut reached = 0;
        for line in self.cluster.lines("witness") {
            let [generation, step, _, pid] = [0, 1, 2, 3].map(|at| line[at].as_u64().unwrap());
            assert_eq!(*writers.entry(generation).or_insert(pid), pid, "two writers: {line}");
            if writers.keys().next_back() != Some(&generation) {
                assert_eq!(late.insert(generation, step), None, "a second job: {line}");
            } else if self.layout.is_empty() {
                // With every rank holding all, only a step whose commit the loss split is taken again.
                assert!(step >= reached, "step {reached} was lost: {line}");
                reached = step;
            }
        }
    }
}

#[test]
#[ignore = "soak: needs root and iproute2"]
fn elastic_jobs_outlive_their_faults_with_the_same_bits() {
    let faults = setting("SOAK_REGROUP_FAULTS", 48);
    let first_seed = 1000 * setting("SOAK_SEED", 0);
    let per_job = faults.div_ceil(3).clamp(1, FAULTS_PER_JOB);
    let jobs = Mutex::new((0..faults).step_by(per_job as usize).zip(first_seed..));
    let next_job = || jobs.lock().unwrap().next();
    let counts = Mutex::new(BTreeMap::<Fault, u64>::new());
    let start = Instant::now();
    let work = || {
        while let Some((first, seed)) = next_job() {
            assert!(start.elapsed() < LIMIT, "only {first} faults were run in {LIMIT:?}");
            let mut job = Job::start(seed);
            while (job.faults.len() as u64) < per_job.min(faults - first) {
                job.suffer();
            }
            let name = format!("job {seed}, {} ranks, {} {}", job.ranks, job.numerics, job.layout);
            for fault in job.check() {
                *counts.lock().unwrap().entry(fault).or_default() += 1;
            }
            eprintln!("{name}: sound after {:.0?}", start.elapsed());
        }
    };
    thread::scope(|scope| (0..setting("SOAK_JOBS", 3)).for_each(|_| _ = scope.spawn(work)));
    let counts = counts.into_inner().unwrap();
    eprintln!("{} faults in {:.0?}: {counts:?}", counts.values().sum::<u64>(), start.elapsed());
}
