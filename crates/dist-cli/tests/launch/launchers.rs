//! Ranks find each other under the real torchrun, mpirun (of Open MPI and of MPICH) and srun.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::harness::{DISTKIT, Finished, Running, distkit, finish, send, wait_until};
use crate::network::{ADDRESSES, Network};
use crate::training::{TRAIN, undisturbed_hash};

pub(crate) const BENCH: &str = "bench --bytes 100KiB --iterations 3 --json";

fn command(program: impl Into<PathBuf>, options: &str, distkit_words: &str) -> Command {
    let mut command = Command::new(program.into());
    command.args(options.split_whitespace()).arg(DISTKIT).args(distkit_words.split_whitespace());
    command
}

pub(crate) fn mpirun(ranks: usize, distkit_words: &str) -> Command {
    let options = "--allow-run-as-root --oversubscribe --bind-to none \
        --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo";
    command("mpirun", &format!("{options} -n {ranks}"), distkit_words)
}

fn peers() -> PathBuf {
    std::env::var_os("DISTKIT_PEERS")
        .expect("DISTKIT_PEERS, the folder with PyTorch and MPICH")
        .into()
}

/// MPICH's `mpirun`.
pub(crate) fn hydra(options: &str) -> Command {
    let mut command = Command::new(peers().join("mpich/bin/mpiexec.hydra"));
    command.args(options.split_whitespace()).env("DISTKIT_TIMEOUT", "60");
    command
}

fn torchrun(options: &str) -> Command {
    let options = format!("-m torch.distributed.run --no-python {options}");
    command(peers().join("torch/bin/python"), &options, BENCH)
}

/// Checks that one group of `ranks` reported, and not each rank as a group of its own.
#[track_caller]
pub(crate) fn met(job: Finished, ranks: usize, backend: &str) {
    let job = job.succeeded();
    let report = job.json();
    assert_eq!((&report["ranks"], &report["backend"]), (&ranks.into(), &Value::from(backend)));
    assert_eq!(job.stdout.lines().count(), 1, "{job:#?}");
}

#[test]
#[ignore = "system: needs Open MPI"]
fn mpirun_needs_no_settings_on_one_host() {
    let jobs = [2, 3].map(|ranks| (Running::start(&mut mpirun(ranks, BENCH)), ranks));
    jobs.into_iter().for_each(|(job, ranks)| met(job.finish(), ranks, "shm"));
}

#[test]
#[ignore = "system: needs MPICH"]
fn jobs_of_hydra_stay_apart_also_when_a_script_starts_each_rank() {
    for script in [format!("exec $0 {BENCH}"), format!("$0 {BENCH} && true")] {
        let start = |ranks| {
            let mut command = hydra(&format!("-n {ranks} sh -c"));
            (Running::start(command.args([&script, DISTKIT])), ranks)
        };
        [2, 3].map(start).into_iter().for_each(|(job, ranks)| met(job.finish(), ranks, "shm"));
    }
}

#[test]
#[ignore = "system: needs MPICH"]
fn ranks_whose_number_hydra_keeps_to_itself_do_not_work_alone() {
    let job = finish(&mut hydra(&format!("-pmi-port -n 2 {DISTKIT} {BENCH}")));
    assert!(job.code != Some(0) && job.stderr.contains("-pmi-port"), "{job:#?}");
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "system: needs Open MPI"]
fn the_mpi_back_end_runs_under_mpirun_and_refuses_our_launcher() {
    met(finish(&mut mpirun(3, &format!("{BENCH} --backend mpi"))), 3, "mpi");
    let ours = finish(&mut distkit(&format!("run -n 2 -- {DISTKIT} {BENCH} --backend mpi")));
    assert!(ours.failed(1, "code 1").stderr.contains("MPI did not start these 2 ranks"));
}

#[test]
#[ignore = "system: needs root, iproute2 and PyTorch"]
fn torchrun_works_on_one_host_and_on_two() {
    let network = Network::new();
    let mut one_host = network.on(0, &torchrun("--nproc-per-node 3"));
    met(finish(one_host.env_remove("DISTKIT_SECRET")), 3, "shm");

    let [first, second] = [0, 1].map(|host| {
        let options = format!("--nproc-per-node 2 --nnodes 2 --node-rank {host} --master-addr n01");
        Running::start(&mut network.on(host, &torchrun(&options)))
    });
    met(first.finish(), 4, "auto");
    second.finish().succeeded();
}

#[test]
#[ignore = "system: needs root, iproute2 and Slurm"]
fn srun_works_on_one_node_and_on_two() {
    let network = Network::new();
    let folder = network.folder.path().display();
    let settings = format!(
        "ClusterName=test SlurmctldHost=n01 SlurmUser=root AuthType=auth/none CredType=cred/none \
        ProctrackType=proctrack/pgid TaskPlugin=task/none MpiDefault=none MailProg=/bin/true \
        SlurmdParameters=config_overrides ReturnToService=2 StateSaveLocation={folder}/state \
        SlurmdSpoolDir={folder}/%n SlurmctldPidFile={folder}/ctld.pid SlurmdPidFile={folder}/%n.pid"
    );
    let nodes = "NodeName=n[01-02] CPUs=4\nPartitionName=all Nodes=ALL Default=YES State=UP\n";
    std::fs::write(format!("{folder}/slurm.conf"), settings.replace(' ', "\n") + "\n" + nodes)
        .unwrap();
    // Naming the plugin keeps slurmd from looking for cgroups, which nothing here uses.
    std::fs::write(format!("{folder}/cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
    ["n01", "n02"].iter().for_each(|node| std::fs::create_dir(format!("{folder}/{node}")).unwrap());
    let slurm = |host, command: &Command| {
        let mut inside = network.on(host, command);
        inside.env("SLURM_CONF", format!("{folder}/slurm.conf"));
        inside
    };
    let daemons = [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")]
        .map(|(host, daemon)| Running::start(&mut slurm(host, Command::new(daemon).arg("-D"))));
    let mut idle = slurm(0, Command::new("sinfo").args(["-h", "-o", "%D %t"]));
    let logs = || format!("both nodes: {:#?}", daemons.each_ref().map(Running::output));
    wait_until(logs, || finish(&mut idle).stdout == "2 idle\n");

    let mut one_node = slurm(0, &command("srun", "-N 1 -n 3", BENCH));
    met(finish(one_node.env_remove("DISTKIT_SECRET")), 3, "shm");
    met(finish(&mut slurm(1, &command("srun", "-N 2 -n 5", BENCH))), 5, "auto");

    // A batch script is told of four tasks, but is not one of them.
    let script = format!("--wrap={DISTKIT} {BENCH} --ranks 2");
    let mut batch = Command::new("sbatch");
    batch.args(["--wait", "-n", "4", "-o", "batch.out", &script]);
    let mut job = finish(&mut slurm(0, &batch));
    job.stdout = std::fs::read_to_string(format!("{folder}/batch.out")).unwrap();
    met(job, 2, "shm");

    // Each task is the launcher of one host.
    let launchers = format!("run -n 2 --no-prefix -- {DISTKIT} {BENCH}");
    met(finish(&mut slurm(0, &command("srun", "-N 2 -n 2", &launchers))), 4, "auto");
    met(finish(&mut slurm(0, &command("srun", "-N 1 -n 2", &launchers))), 4, "shm");

    let own_ranks = format!("{DISTKIT} {BENCH} --ranks 2");
    let typed = |line: &str| format!("bash --norc -i -c '{line}; true'");
    for (line, ranks) in [
        (format!("srun -n 1 {own_ranks}"), 2),
        (format!("salloc -n 4 {own_ranks}"), 2),
        (format!("srun --pty {}", typed(&own_ranks)), 2),
        (format!("srun -n 3 --pty {}", typed(&format!("test -t 0 && {own_ranks}"))), 2),
        (format!("srun -n 3 --pty sh -c '{DISTKIT} {BENCH}; true'"), 3),
        (
            format!(
                "srun -n 3 --pty {}",
                typed(&format!("test -t 0 && srun --overlap timeout 99 {DISTKIT} {BENCH}"))
            ),
            3,
        ),
    ] {
        // `script` supplies the terminal.
        let job = finish(&mut slurm(0, Command::new("script").args(["-qec", &line, "/dev/null"])));
        let reports: Vec<_> = job.stdout.lines().filter(|it| it.contains("median_us")).collect();
        let has_met = matches!(reports[..], [only] if only.contains(&format!("\"ranks\":{ranks}")));
        assert!(has_met, "{line}: {job:#?}");
    }

    the_manuals_script_outlives_node_0(&network, |command| slurm(0, command));
}

fn the_manuals_script_outlives_node_0(network: &Network, slurm: impl Fn(&Command) -> Command) {
    let folder = network.folder.path();
    let manual = include_str!("../../../../docs/elastic.md");
    let script = manual.split("```bash\n").nth(1).unwrap().split("```").next().unwrap();
    std::fs::write(folder.join("elastic.sh"), script).unwrap();
    let expected = undisturbed_hash(folder, 600);

    let rank = format!("echo $PPID >launcher-$RANK; exec distkit {TRAIN} --steps 600 --log log");
    let mut batch = Command::new("sbatch");
    batch.args(["--wait", "-N", "2", "-o", "elastic.out", "elastic.sh", "sh", "-c", &rank]);
    let programs = std::path::Path::new(DISTKIT).parent().unwrap().display();
    let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
    let job = Running::start(slurm(&batch).env("PATH", path).env("RANKS_PER_NODE", "1"));
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap_or_default();
    wait_until(|| job.output() + &read("elastic.out"), || !read("log").is_empty());
    send(read("launcher-0").trim().parse().unwrap(), rustix::process::Signal::KILL);
    job.finish();

    let output = read("elastic.out");
    assert!(output.contains("regrouping on node 1"), "{output}");
    assert!(output.contains(&format!(r#""weights_hash":{expected}"#)), "{output}");
    assert_eq!(read("log").lines().count(), 600);
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_short_secret_gets_a_warning_beyond_loopback() {
    let network = Network::new();
    for (master, secret, warns) in [
        ("n01", "short", true),
        ("n01", "long enough not to be guessed", false),
        ("127.0.0.1", "short", false),
    ] {
        let line = format!("run -n 1 --nodes 1:2 --last-call 0 --master {master}:29500 -- true");
        let mut command = network.on(0, &distkit(&line));
        let job = finish(command.env("DISTKIT_SECRET", secret)).succeeded();
        assert_eq!(job.stderr.contains("short enough to be guessed"), warns, "{job:?}");
    }
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn going_beyond_loopback_takes_a_secret_or_an_opt_out() {
    let network = Network::new();
    let launcher = |host, master: &str, options| {
        let place =
            format!("-n 1 --no-prefix --nodes 2 --node-rank {host} --master {master}:29500");
        let mut command =
            network.on(host, &distkit(&format!("run {place} {options} -- {DISTKIT} {BENCH}")));
        Running::start(command.env_remove("DISTKIT_SECRET"))
    };
    for host in [0, 1] {
        launcher(host, ADDRESSES[0], "").finish().failed(2, "needs a secret");
    }
    // Node 0 may listen on all its addresses.
    let [first, second] =
        [(0, "0.0.0.0"), (1, "n01")].map(|(host, at)| launcher(host, at, "--allow-no-secret"));
    met(first.finish(), 2, "tcp");
    second.finish().succeeded();
}
