//! An in-place f32 sum on two processes, beside Open MPI and PyTorch's Gloo.
//!
//! Every side takes the same `BYTES:CALLS:SAMPLES` arguments and times them the same way.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dist_benches::{
    BEST_ALLOCATOR, Rounds, Section, median, output, peers_folder, rounds, torchrun,
};
use dist_comm::{Backend, Group, Options, ReduceOp};

/// A size's name and bytes, the calls in one sample, and the samples.
const CASES: [(&str, usize, usize, usize); 6] = [
    ("4 B", 4, 200, 21),
    ("4 KiB", 4 << 10, 200, 21),
    ("256 KiB", 256 << 10, 20, 21),
    ("4 MiB", 4 << 20, 1, 21),
    ("25 MiB", 25 << 20, 1, 11),
    ("256 MiB", 256 << 20, 1, 3),
];
const WARM_UP_SAMPLES: usize = 2;
/// Gloo takes about a millisecond for the shortest call.
const MOST_GLOO_CALLS: usize = 10;

/// Each of our sides, and the peers that it is held against.
const CONTESTS: [(&str, &str); 4] =
    [("shm", "MPI shm"), ("buffers", "MPI shm"), ("tcp", "MPI TCP"), ("tcp", "Gloo")];

/// Open MPI's settings. Each size is held against the one that is fastest there.
const MPI_SETTINGS: [(&str, &str); 6] = [
    ("MPI shm, default", "btl=self,vader"),
    ("MPI shm, staged", "btl=self,vader btl_vader_single_copy_mechanism=none"),
    ("MPI shm, ring", "btl=self,vader coll_tuned_allreduce_algorithm=4"),
    (
        "MPI shm, segmented ring",
        "btl=self,vader coll_tuned_allreduce_algorithm=5 coll_tuned_allreduce_algorithm_segmentsize=262144",
    ),
    ("MPI TCP, default", "btl=self,tcp"),
    (
        "MPI TCP, segmented ring",
        "btl=self,tcp coll_tuned_allreduce_algorithm=5 coll_tuned_allreduce_algorithm_segmentsize=1048576",
    ),
];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [side, cases @ ..] = &arguments[..] {
        return be_a_rank(side, cases);
    }
    let mpi = MPI_SETTINGS.map(|(name, _)| name);
    let sides = [&mpi[..2], &["shm", "buffers"], &mpi[2..5], &["tcp", mpi[5], "Gloo"]].concat();
    let (mut figures, rounds) = (Rounds::default(), rounds(15));
    for _ in 0..rounds {
        for side in &sides {
            for line in run(side)?.lines() {
                let (name, figure) =
                    line.split_once(' ').with_context(|| format!("{side}: {line}"))?;
                figures.record(format!("{side} {name}"), figure.parse()?);
            }
        }
    }
    report(&figures, &sides, Section::new(rounds))
}

fn report(figures: &Rounds, sides: &[&str], mut section: Section) -> Result<()> {
    let best = |side: &str, bytes: usize| {
        let settings = sides.iter().filter(|setting| setting.starts_with(side));
        let names = settings.map(|setting| format!("{setting} {bytes}"));
        names.min_by(|a, b| figures.median(a).total_cmp(&figures.median(b))).unwrap_or_default()
    };
    let sizes = CASES.map(|(name, ..)| name).join(" | ");
    section.table(format!("times as fast | {sizes}"));
    for (ours, peer) in CONTESTS {
        let ratios = CASES.map(|(size, bytes, ..)| {
            let ratio = figures.ratio(&best(peer, bytes), &best(ours, bytes));
            if peer != "Gloo" {
                section.bar(format!("{ours}, {size}"), ratio);
            }
            ratio.to_string()
        });
        section.row(format!("{ours} against {peer} | {}", ratios.join(" | ")));
    }
    section.table(format!("µs | {sizes}"));
    for side in sides {
        let cells = CASES.map(|(_, bytes, ..)| match figures.median(&format!("{side} {bytes}")) {
            micros if micros < 100.0 => format!("{micros:.2}"),
            micros => format!("{micros:.0}"),
        });
        section.row(format!("{side} | {}", cells.join(" | ")));
    }
    let [shm, tcp] = ["shm", "tcp"].map(|side| figures.median(&format!("{side} memory")));
    section.paragraph(format!(
        "Peak memory beyond the buffer, whole process: shm {shm:.1} MiB, tcp {tcp:.1} MiB."
    ));
    section.plot_bars("times as fast as Open MPI")?;
    section.publish()
}

/// The lines that rank 0 of `side` prints.
fn run(side: &str) -> Result<String> {
    let most_calls = if side == "Gloo" { MOST_GLOO_CALLS } else { usize::MAX };
    let cases = CASES
        .map(|(_, bytes, calls, samples)| format!("{bytes}:{}:{samples}", calls.min(most_calls)));
    match MPI_SETTINGS.iter().find(|(name, _)| *name == side) {
        Some((_, settings)) => output(mpirun(settings)?.args(cases)),
        None if side == "Gloo" => {
            output(torchrun(2, "allreduce_gloo.py")?.envs(BEST_ALLOCATOR).args(cases))
        }
        None => run_ours(side, &cases),
    }
}

fn mpirun(settings: &str) -> Result<Command> {
    let mut command = Command::new("mpirun");
    command.envs(BEST_ALLOCATOR).args(["--allow-run-as-root", "-np", "2"]);
    let settings =
        format!("pml=ob1 btl_tcp_if_include=lo coll_tuned_use_dynamic_rules=1 {settings}");
    for setting in settings.split(' ') {
        command.arg("--mca").args(setting.split('='));
    }
    command.arg(peers_folder()?.join("allreduce_mpi"));
    Ok(command)
}

fn run_ours(side: &str, cases: &[String]) -> Result<String> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let program = std::env::current_exe()?;
    let rank = |rank| {
        let mut command = Command::new(&program);
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
        command.env("MASTER_PORT", &port).env("DISTKIT_TIMEOUT", "60").arg(side).args(cases);
        command
    };
    let mut second = rank("1").stdout(Stdio::null()).spawn()?;
    let lines = output(&mut rank("0"));
    let status = second.wait()?;
    lines.and_then(|lines| {
        ensure!(status.success(), "rank 1 ended with {status}");
        Ok(lines)
    })
}

fn be_a_rank(side: &str, cases: &[String]) -> Result<()> {
    let backend = if side == "buffers" { Backend::Shm } else { side.parse()? };
    let group = Group::from_env(&Options::from(backend))?;
    let mut largest = 0;
    for case in cases {
        let numbers: Vec<usize> = case.split(':').map(str::parse).collect::<Result<_, _>>()?;
        let [bytes, calls, samples] =
            numbers.try_into().ok().context("expected BYTES:CALLS:SAMPLES")?;
        let len = bytes / size_of::<f32>();
        let seconds = if side == "buffers" {
            let mut buffer = group.alloc(len)?;
            ensure!(buffer.is_shared(), "there is no room for {bytes} bytes of shared memory");
            time(&group, &mut buffer, calls, samples)?
        } else {
            time(&group, &mut vec![0.0; len], calls, samples)?
        };
        println!("{bytes} {:.3}", seconds * 1e6);
        largest = largest.max(bytes);
    }
    println!("memory {}", (peak_bytes()? - largest as f64) / f64::from(1 << 20));
    Ok(())
}

/// The median seconds per call. The first call, on values that differ, is checked instead.
fn time(group: &Group, data: &mut [f32], calls: usize, samples: usize) -> Result<f64> {
    let term = |rank: usize, index: usize| (index % 1_000 * (rank + 1) + rank) as f32;
    data.iter_mut().enumerate().for_each(|(index, value)| *value = term(group.rank(), index));
    group.all_reduce(data, ReduceOp::Sum)?;
    let is_right = |(index, &sum): (usize, &f32)| sum == term(0, index) + term(1, index);
    ensure!(data.iter().enumerate().all(is_right), "a wrong sum of {} values", data.len());

    data.fill(0.0);
    let mut times = Vec::new();
    for _ in 0..WARM_UP_SAMPLES + samples {
        group.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            group.all_reduce(data, ReduceOp::Sum)?;
        }
        times.push(start.elapsed().as_secs_f64() / calls as f64);
    }
    Ok(median(&times[WARM_UP_SAMPLES..]))
}

fn peak_bytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(kib.context("no VmHWM in /proc/self/status")?.parse::<f64>()? * 1024.0)
}
