//! What the loss of a host costs an elastic job with no checkpoint, beside torchft.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dist_benches::{
    Rounds, Section, any_text, distkit, figure, json_output, peer_file, peers_folder, rounds,
};
use tempfile::{NamedTempFile, TempDir};

/// About 230,000 weights.
const MODEL: &str = "--layers 1 --width 128 --heads 4 --context 16 --batch 6 --micro-batch 2 \
    --threads 1 --backend tcp";
const HOSTS: usize = 3;
/// Long enough for a host to start and be taken in.
const SETTLING: Duration = Duration::from_secs(2);
const BETWEEN_KILLS: Duration = Duration::from_secs(15);

/// A launcher, which takes its rank with it when it is dropped.
struct Host(Child);

impl Drop for Host {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct Job {
    hosts: Vec<Option<Host>>,
    port: u16,
    text: NamedTempFile,
    folder: TempDir,
}

impl Job {
    fn start() -> Result<Self> {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let hosts = (0..HOSTS).map(|_| None).collect();
        let mut job = Self { hosts, port, text: any_text()?, folder: TempDir::new()? };
        (0..HOSTS).try_for_each(|node| job.launch(node))?;
        std::thread::sleep(SETTLING);
        job.watch(SETTLING).map(|_| job)
    }

    fn launch(&mut self, node: usize) -> Result<()> {
        let mut command = distkit()?;
        let program = command.get_program().to_owned();
        let launch = format!(
            "run -n 1 --no-prefix --nodes 2:{HOSTS} --node-rank {node} --master 127.0.0.1:{} --",
            self.port
        );
        command.args(launch.split(' ')).arg(program);
        command
            .args(format!("train {MODEL} --steps 100000000 --log log --data").split_whitespace());
        command.arg(self.text.path()).current_dir(self.folder.path());
        command.stdin(Stdio::null()).stdout(Stdio::null());
        let errors = self.folder.path().join("errors");
        command.stderr(File::options().create(true).append(true).open(errors)?);
        self.hosts[node] = Some(Host(command.spawn()?));
        Ok(())
    }

    /// The step of the log's last whole line.
    fn step(&self) -> Option<u64> {
        let mut log = File::open(self.folder.path().join("log")).ok()?;
        log.seek(SeekFrom::End(-1000)).ok()?;
        let mut tail = String::new();
        log.read_to_string(&mut tail).ok()?;
        let line = tail.rsplit('\n').nth(1)?;
        serde_json::from_str::<serde_json::Value>(line).ok()?["step"].as_u64()
    }

    /// The steps that the log gains from now on in `span`, and the longest pause between two.
    fn watch(&self, span: Duration) -> Result<(f64, f64)> {
        let start = Instant::now();
        let first = self.step().unwrap_or(0);
        let mut newest = (first, start);
        let mut longest = Duration::ZERO;
        while start.elapsed() < span {
            std::thread::sleep(Duration::from_millis(2));
            longest = longest.max(newest.1.elapsed());
            newest =
                self.step().filter(|&it| it > newest.0).map_or(newest, |it| (it, Instant::now()));
        }
        ensure!(newest.0 > first, "the job takes no steps:\n{}", self.errors()?);
        Ok(((newest.0 - first) as f64, longest.as_secs_f64()))
    }

    /// Sends SIGKILL, and does not wait, so that the pause is watched from its start.
    fn kill(&mut self, node: usize) -> Result<Option<Host>> {
        let mut host = self.hosts[node].take();
        host.iter_mut().try_for_each(|host| host.0.kill())?;
        Ok(host)
    }

    fn errors(&self) -> Result<String> {
        Ok(std::fs::read_to_string(self.folder.path().join("errors"))?)
    }

    /// Fails unless the job has regrouped this often, last on `ranks` ranks.
    fn check(&self, regroups: usize, ranks: usize) -> Result<()> {
        let errors = self.errors()?;
        let found =
            Vec::from_iter(errors.lines().filter(|line| line.starts_with("going on after")));
        let has_ranks =
            found.last().is_some_and(|line| line.contains(&format!("on {ranks} ranks")));
        ensure!(found.len() >= regroups && has_ranks, "it did not regroup as expected:\n{errors}");
        Ok(())
    }
}

fn torchft(settings: &str) -> Result<serde_json::Value> {
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    command.arg(peers_folder()?.join("torchft/bin/python"));
    command.arg(peer_file("survive_torchft.py")).arg(settings);
    json_output(command.env("OMP_NUM_THREADS", "1").env("GLOO_SOCKET_IFNAME", "lo"))
}

fn main() -> Result<()> {
    let mut section = Section::new(rounds(3));
    let mut figures = Rounds::default();
    let mut worst = 0.0f64;
    for _ in 0..section.rounds() {
        let mut job = Job::start()?;
        for (event, node, ranks) in [("kill", 1, 2), ("join", 1, 3), ("master", 0, 2)] {
            let _dying =
                if event == "join" { job.launch(node).map(|()| None)? } else { job.kill(node)? };
            let (_, pause) = job.watch(SETTLING)?;
            job.check(1, ranks)?;
            figures.record(event, pause);
            worst = worst.max(pause);
        }
        drop(job);
        for settings in ["default", "short"] {
            let pauses = torchft(settings)?;
            for event in ["kill", "join"] {
                figures.record(format!("{event} {settings}"), figure(&pauses, event)?);
            }
        }
    }
    section.table("longest pause, s | distkit | torchft | torchft with short timeouts");
    for (event, label) in [("kill", "a host is killed"), ("join", "a new one joins")] {
        let [ours, default, short] =
            ["", " default", " short"].map(|it| figures.median(&format!("{event}{it}")));
        section.row(format!("{label} | {ours:.3} | {default:.3} | {short:.3}"));
    }
    section
        .row(format!("the master is killed | {:.3} | not run | not run", figures.median("master")));
    section.paragraph(format!("distkit's longest pause in any round was {worst:.3} s."));

    let mut job = Job::start()?;
    for round in 0..section.rounds() {
        figures.record("undisturbed", job.watch(BETWEEN_KILLS)?.0);
        // Each in turn is the oldest host, and so has rank 0.
        let _dying = job.kill(round % HOSTS)?;
        job.launch(round % HOSTS)?;
        figures.record("disturbed", job.watch(BETWEEN_KILLS)?.0);
        job.check(round + 1, HOSTS)?;
    }
    let rate = |name| figures.median(name) / BETWEEN_KILLS.as_secs_f64();
    section.table(
        "steps per second, undisturbed | with rank 0's host killed and replaced every 15 s | ratio",
    );
    let ratio = figures.ratio("disturbed", "undisturbed");
    section.row(format!("{:.1} | {:.1} | {ratio}", rate("undisturbed"), rate("disturbed")));
    section.publish()
}
