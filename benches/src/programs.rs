//! Starts the sides of a benchmark, and reads what they print.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// Has glibc ask for huge pages.
pub const HUGE_PAGES: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
/// What a peer is timed with. By default glibc maps each large block afresh, and the peer would
/// spend its time faulting pages in.
pub const BEST_ALLOCATOR: [(&str, &str); 3] =
    [HUGE_PAGES, ("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "17179869184")];

/// The folder that `peers/setup` installed into.
pub fn peers_folder() -> Result<PathBuf> {
    let folder = std::env::var_os("DISTKIT_PEERS");
    folder.map(PathBuf::from).context("DISTKIT_PEERS is not set: use `cargo xtask bench --peers`")
}

/// The text file to train on.
pub fn text() -> Result<PathBuf> {
    let text = std::env::var_os("DISTKIT_TEXT");
    text.map(PathBuf::from).context("set DISTKIT_TEXT to a text file, such as tinyshakespeare.txt")
}

/// A text for runs whose loss does not matter. It is short, and so is the validation at the end.
pub fn any_text() -> Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, &include_str!("../../LICENSE")[..8000])?;
    Ok(file)
}

/// A file of `benches/peers`.
pub fn peer_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(name)
}

/// The peers' Python, on one thread and the loopback interface.
pub fn python() -> Result<Command> {
    let mut command = Command::new(peers_folder()?.join("hf/bin/python"));
    command.env("OMP_NUM_THREADS", "1").env("GLOO_SOCKET_IFNAME", "lo");
    // These pin OpenBLAS to an old kernel, which would slow the peer.
    command.env_remove("OPENBLAS_CORETYPE").env_remove("OPENBLAS_L2_SIZE");
    Ok(command)
}

/// `script` of `benches/peers` on `ranks` processes under torchrun.
pub fn torchrun(ranks: usize, script: &str) -> Result<Command> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut command = python()?;
    command.args(["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]);
    command.args([format!("--master-port={port}"), format!("--nproc-per-node={ranks}")]);
    command.arg(peer_file(script));
    Ok(command)
}

/// Holds this thread, and the programs that it starts, to one core, whose speed they then share.
pub fn stay_on_one_core() -> Result<()> {
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    Ok(rustix::thread::sched_setaffinity(None, &core)?)
}

/// The `distkit` binary that was built beside the running benchmark.
pub fn distkit() -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?.with_file_name("distkit")))
}

/// Runs `command` and returns its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let result = command.stdin(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    let errors = String::from_utf8_lossy(&result.stderr);
    ensure!(result.status.success(), "{command:?} ended with {}:\n{errors}", result.status);
    Ok(String::from_utf8(result.stdout)?)
}

/// Runs `command` and parses the last line of its standard output as JSON.
pub fn json_output(command: &mut Command) -> Result<serde_json::Value> {
    let text = output(command)?;
    let line = text.lines().last().with_context(|| format!("{command:?} printed nothing"))?;
    serde_json::from_str(line).with_context(|| format!("{command:?} printed {line}"))
}

/// A number in such a line.
pub fn figure(report: &serde_json::Value, key: &str) -> Result<f64> {
    report[key].as_f64().with_context(|| format!("no {key} in {report}"))
}
