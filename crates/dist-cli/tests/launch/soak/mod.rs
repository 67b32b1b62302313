//! Random faults on random layouts, with real processes. `cargo xtask soak` sets how many.

mod draw;
mod processes;
mod regroup;
mod steady;

use std::path::Path;
use std::time::{Duration, Instant};

use dist_ckpt::{Checkpoint, Directory};
use rustix::process::Signal;

use self::draw::{Draws, Fault};
pub(crate) use self::processes::MARK;
use self::processes::Processes;
use crate::harness::{DISTKIT, Running, distkit, finish, wait_until};
use crate::network::{ADDRESSES, Network};
use crate::training::write_text;

const MODEL: &str = "train --data text --layers 2 --width 16 --heads 2 --context 8 --batch 12 \
    --micro-batch 2 --dropout 0.1 --json";
const FAULTS_PER_RUN: u64 = 10;
const LIMIT: Duration = Duration::from_secs(3600);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

/// One training run, which is interrupted again and again.
struct Run<'a> {
    network: &'a Network,
    folder: &'a Path,
    train: String,
}

impl Run<'_> {
    /// The step of each whole line of the log.
    fn logged(&self) -> Vec<u64> {
        let log = std::fs::read_to_string(self.folder.join("log")).unwrap_or_default();
        let lines =
            log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        lines.filter_map(|line| line["step"].as_u64()).collect()
    }

    /// The newest checkpoint's step, once all of it has been read back.
    fn saved(&self) -> Option<u64> {
        let directory = Directory::new(self.folder.join("run"));
        let step = directory.steps().unwrap().pop()?;
        Checkpoint::open(directory.step_path(step)).unwrap().verify(|_| ()).unwrap();
        Some(step)
    }

    /// The launchers of a job that would never end by itself.
    fn start(&self, fault: Fault, ranks: usize, options: &str) -> Vec<Running> {
        let train =
            format!("{} --steps 1000000 --ckpt run --log log --heartbeat 1 {options}", self.train);
        let commands = match fault {
            Fault::Cut => Vec::from_iter((0..2).map(|host| {
                let place = format!("--nodes 2 --node-rank {host} --master {}:29500", ADDRESSES[0]);
                let words =
                    format!("run -n {} {place} --heartbeat 2 -- {DISTKIT} {train}", ranks / 2);
                self.network.on(host, &distkit(&words))
            })),
            _ => vec![distkit(&format!("{train} --ranks {ranks}"))],
        };
        let start = |mut command: std::process::Command| {
            Running::start(command.current_dir(self.folder).env(MARK, self.folder))
        };
        commands.into_iter().map(start).collect()
    }

    fn interrupt(&self, draws: &mut Draws) {
        let (fault, every) = (draws.fault(), 1 + draws.below(3));
        let (ranks, layout) = draws.layout(fault);
        let (before, lines) = (self.saved(), self.logged().len());
        // A third of the faults come while the ranks still meet and resume. A link is cut only
        // between hosts that have met, for a host that never arrives is given minutes.
        let steps = draws.pick(&[0, 1, 5]).max(usize::from(fault == Fault::Cut));
        let delay = Duration::from_micros(draws.below(if steps == 0 { 40_000 } else { 10_000 }));
        eprintln!(
            "{fault:?} {delay:?} after {steps} steps on {ranks} ranks: {layout} --ckpt-every {every}"
        );

        let launchers = self.start(fault, ranks, &format!("{layout} --ckpt-every {every}"));
        let (processes, output) = (Processes::of(self.folder), || launchers[0].output());
        wait_until(output, || {
            processes.ranks().len() == ranks && self.logged().len() >= lines + steps
        });
        std::thread::sleep(delay);
        let victim = draws.pick(&processes.ranks());
        match fault {
            Fault::KillRank => processes.signal(victim, Signal::KILL),
            Fault::StopRank => processes.signal(victim, Signal::STOP),
            Fault::KillLauncher => processes.signal(launchers[0].pid(), Signal::KILL),
            Fault::Terminate => processes.signal(launchers[0].pid(), Signal::TERM),
            Fault::KillAll => {
                processes.all().into_iter().for_each(|it| processes.signal(it, Signal::KILL))
            }
            Fault::Cut => self.network.cut(),
        }
        for ended in launchers.into_iter().map(Running::finish) {
            assert!(ended.code != Some(0) && !ended.stderr.contains("panicked"), "{ended:#?}");
        }
        wait_until(
            || format!("the orphans {:?} to end", processes.all()),
            || processes.all().is_empty(),
        );
        self.network.mend();

        // A save starts only once the one before it is on the disk.
        let (after, reached) = (self.saved(), self.logged().split_off(lines).pop());
        assert!(after >= before, "step {before:?} was saved, and now {after:?} is");
        if let Some(reached) = reached {
            assert!(
                after.is_some_and(|it| it + 2 * every >= reached),
                "{after:?} is saved of {reached}"
            );
        }
    }

    fn hash(&self, options: &str) -> serde_json::Value {
        let mut command = distkit(&format!("{} {options}", self.train));
        finish(command.current_dir(self.folder)).succeeded().json()["weights_hash"].take()
    }
}

#[test]
#[ignore = "soak: needs root and iproute2"]
fn faults_change_no_bit_and_leave_nothing_behind() {
    let (faults, mut draws) = (setting("SOAK_FAULTS", 12), Draws::new(setting("SOAK_SEED", 0)));
    let (network, start, shared_before) =
        (Network::new(), Instant::now(), processes::shared_memory());
    for first in (0..faults).step_by(FAULTS_PER_RUN as usize) {
        assert!(start.elapsed() < LIMIT, "only {first} faults were run in {LIMIT:?}");
        let folder = tempfile::tempdir().unwrap();
        write_text(folder.path());
        let train = format!("{MODEL} --precision {}", draws.pick(&["f32", "bf16", "f16"]));
        let run = Run { network: &network, folder: folder.path(), train };
        for _ in first..faults.min(first + FAULTS_PER_RUN) {
            run.interrupt(&mut draws);
        }
        let (steps, (ranks, layout)) = (run.saved().unwrap_or(0) + 3, draws.layout(Fault::KillAll));
        let resumed = run.hash(&format!("--steps {steps} --ckpt run --ranks {ranks} {layout}"));
        assert!(resumed.is_string());
        assert_eq!(resumed, run.hash(&format!("--steps {steps}")), "{}", run.train);
        assert_eq!(processes::shared_memory(), shared_before);
    }
    eprintln!(
        "{faults} faults in {:.0?}, and every run ended on the undisturbed hash",
        start.elapsed()
    );
}
