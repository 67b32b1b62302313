//! `cargo xtask`. It has no dependencies, so that it starts at once on a fresh machine.

mod arm;
mod fuzz;
mod gpu;
mod mac;
mod manual;
mod modules;
mod packages;
mod sanitizer;
mod tokens;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const USAGE: &str = "\
usage: cargo xtask test                   the tests that need only Rust and a C compiler
       cargo xtask test --system          those that need root, or what `.ci/run` installs
       cargo xtask test --sanitizer       those that reach `unsafe` code, under ASan and TSan
       cargo xtask test --arm             the kernels and the pinned hashes on 64-bit Arm, under qemu
       cargo xtask test --manual [PAGE]   the commands in the README and docs/, in a fresh clone
       cargo xtask test --gpu             those that need a GPU, as programs that can be carried
       cargo xtask test --packages        the last commit's crates, used from outside the checkout
       cargo xtask soak [FAULTS [SEED]]   random faults in elastic jobs (2000), in others, and a long run
       cargo xtask fuzz [NAME [SECONDS]]  each parser, or one, under a memory cap (600 s)
       cargo xtask lint                   rustfmt, module cycles, clippy, rustdoc, cargo-deny; ruff, mypy
       cargo xtask lint --mac             clippy for a Mac, on every crate that users get
       cargo xtask lint --mac --quick     the same on comm, ckpt and log, which CI runs
       cargo xtask bench [FILTER]         the criterion benchmarks
       cargo xtask bench --peers [NAME]   benches/src/bin/NAME, or all, into docs/benchmarks.md";

/// Every feature that needs no system library. The other crates' features come with dist-cli.
const FEATURES: &str = "--features=dist-amp/comm,dist-burn/wgpu";

/// The packages that users get.
const PRODUCT: &str = "--workspace --exclude dist-benches --exclude dist-fuzz --exclude xtask";

/// The benchmarks whose figures are losses on one text.
const NEED_TEXT: [&str; 2] = ["compression_link", "compression_training"];

type Outcome = Result<(), String>;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

fn peers() -> PathBuf {
    std::env::var_os("DISTKIT_PEERS").map_or_else(|| target().join("peers"), PathBuf::from)
}

fn command(program: impl AsRef<std::ffi::OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace()).current_dir(root()).env("DISTKIT_PEERS", peers());
    // `cargo run` describes xtask in these, and a build script that watches one would run again.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            command.env_remove(name);
        }
    }
    command
}

fn cargo(words: &str) -> Command {
    command(env!("CARGO"), words)
}

fn run(command: &mut Command) -> Outcome {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    eprintln!("$ {line}");
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("`{line}` ended with {status}")),
        Err(error) => Err(format!("cannot run `{line}`: {error}")),
    }
}

/// Puts `folders` first in a search path of `command`.
fn prepend(command: &mut Command, variable: &str, folders: &[PathBuf]) -> Outcome {
    let old = std::env::var_os(variable).unwrap_or_default();
    let old = std::env::split_paths(&old).filter(|folder| !folder.as_os_str().is_empty());
    let joined = std::env::join_paths(folders.iter().cloned().chain(old));
    command.env(variable, joined.map_err(|error| format!("{variable}: {error}"))?);
    Ok(())
}

/// Names `path` in the error of a call on it.
fn io<T>(path: &Path, result: std::io::Result<T>) -> Result<T, String> {
    result.map_err(|error| format!("{}: {error}", path.display()))
}

fn set_up_peers() -> Outcome {
    run(command(root().join("benches/peers/setup"), "").arg(peers()))
}

fn tests(features: &str, filter: &str) -> Command {
    cargo(&format!("test {PRODUCT} --no-fail-fast {features} {filter}"))
}

fn test(features: &str, filter: &str) -> Outcome {
    run(&mut tests(features, filter))
}

fn soak(faults: &str, seed: &str, steps: &str) -> Outcome {
    let count: u64 = faults.parse().map_err(|_| format!("`{faults}` is not a number of faults"))?;
    // Nothing runs beside it, since it compares the machine's shared memory before and after.
    let mut command =
        tests(FEATURES, "--test launch -- soak:: --ignored --nocapture --test-threads 1");
    // A job that cannot regroup must be started again after each fault, which takes longer.
    command.env("SOAK_REGROUP_FAULTS", faults).env("SOAK_FAULTS", count.div_ceil(4).to_string());
    run(command.env("SOAK_SEED", seed).env("SOAK_STEPS", steps))
}

/// Gloo's interface changed in 2025, so its tests run again on one that is newer than the system's.
fn recent_gloo() -> Outcome {
    let folder = peers().join("gloo");
    run(command(root().join("benches/peers/gloo"), "").arg(&folder))?;
    let features = format!("{FEATURES},dist-cli/gloo");
    run(tests(&features, "--test comm -- --ignored gloo").env("GLOO_ROOT", &folder))
}

fn system_tests() -> Outcome {
    set_up_peers()?;
    // The back ends rebuild everything above dist-comm, so only two test programs get them.
    test(
        &format!("{FEATURES},dist-cli/gloo,dist-cli/mpi,dist-cli/nccl"),
        &format!("--test comm --test launch -- --ignored --skip soak:: --skip {}", gpu::TESTS),
    )?;
    recent_gloo()?;
    eprintln!("The tests on a GPU were not run: see `cargo xtask test --gpu`");
    test(
        FEATURES,
        &format!(
            "--test ckpt --test recipes --test hf --test hub --test data --test tensorboard \
             --test candle --test burn --test train -- --ignored --skip {} --show-output",
            gpu::TESTS
        ),
    )?;
    soak("48", "0", "500")
}

fn deny() -> Outcome {
    run(&mut cargo("deny check bans licenses sources"))?;
    if run(&mut cargo("deny fetch db")).is_err() {
        eprintln!("Advisories were NOT checked: the RustSec database cannot be reached from here");
        return Ok(());
    }
    run(&mut cargo("deny check advisories"))
}

fn lint() -> Outcome {
    run(&mut cargo("fmt --all --check"))?;
    // `cargo xtask test` leaves this crate out, so the check's own tests run here.
    run(&mut cargo("test -p xtask"))?;
    modules::check()?;
    manual::check_links()?;
    run(&mut gpu::checking_cuda("clippy --workspace --all-targets --all-features -- -D warnings"))?;
    // The crates whose code changes shape without their features.
    let bare = "-p dist-amp -p dist-ckpt -p dist-comm -p dist-compress -p dist-hf -p dist-log -p dist-nn -p dist-train";
    run(&mut cargo(&format!("clippy {bare} -- -D warnings")))?;
    packages::check_dependencies()?;
    deny()?;
    // With the examples come the dependencies' features that clippy had, and so its work is reused.
    run(gpu::checking_cuda(
        "doc --workspace --lib --examples --all-features --no-deps --keep-going",
    )
    .env("RUSTDOCFLAGS", "-D warnings"))?;
    run(&mut command("ruff", "check ."))?;
    run(&mut command("ruff", "format --check ."))?;
    run(&mut command("mypy", "."))
}

fn criterion(filter: &str) -> Outcome {
    // The frameworks take minutes to build, so a filter for another crate leaves them out.
    let needs_frameworks =
        filter.is_empty() || filter.contains("candle") || filter.contains("burn");
    let features = if needs_frameworks { "--features=frameworks" } else { "" };
    run(cargo(&format!("bench -p dist-benches --bench kernels {features} --")).arg(filter))
}

fn bench_beside_peers(only: Option<&str>) -> Outcome {
    let sources = root().join("benches/src/bin").read_dir().map_err(|error| error.to_string())?;
    let stem = |path: PathBuf| Some(path.file_stem()?.to_str()?.to_owned());
    let mut names: Vec<_> = sources.flatten().filter_map(|entry| stem(entry.path())).collect();
    names.sort();
    if let Some(only) = only {
        if !names.iter().any(|name| name == only) {
            return Err(format!("there is no benchmark `{only}`; there are {}", names.join(", ")));
        }
        names = vec![only.to_owned()];
    }
    if std::env::var_os("DISTKIT_TEXT").is_none()
        && names.iter().any(|it| NEED_TEXT.contains(&&**it))
    {
        return Err(format!(
            "{} need DISTKIT_TEXT to name tinyshakespeare.txt",
            NEED_TEXT.join(" and ")
        ));
    }
    set_up_peers()?;
    let bins: String = names.iter().map(|name| format!(" --bin {name}")).collect();
    let needs_frameworks =
        names.iter().any(|name| ["adapters", "candle", "candle_ops"].contains(&&**name));
    let features = if needs_frameworks { "--features=dist-benches/frameworks" } else { "" };
    let build = "build --release -p dist-cli -p dist-benches --bin distkit";
    run(&mut cargo(&format!("{build}{bins} {features}")))?;
    // One that fails must not cost the others their turn.
    let measure = |name| run(&mut command(target().join("release").join(name), "")).err();
    let failures = Vec::from_iter(names.iter().filter_map(measure));
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => test(FEATURES, ""),
        ["test", "--system"] => system_tests(),
        ["test", "--sanitizer"] => sanitizer::test(),
        ["test", "--arm"] => arm::test(),
        ["test", "--manual"] => manual::test(None),
        ["test", "--manual", page] => manual::test(Some(page)),
        ["test", "--gpu"] => gpu::test(),
        ["test", "--packages"] => packages::check(),
        ["soak"] => soak("2000", "0", "20000"),
        ["soak", faults] => soak(faults, "0", "20000"),
        ["soak", faults, seed] => soak(faults, seed, "20000"),
        ["fuzz"] => fuzz::fuzz(None, "600"),
        ["fuzz", name] => fuzz::fuzz(Some(name), "600"),
        ["fuzz", name, seconds] => fuzz::fuzz(Some(name), seconds),
        ["lint"] => lint(),
        ["lint", "--mac"] => mac::lint_all(),
        ["lint", "--mac", "--quick"] => mac::lint_system_calls(),
        ["bench", "--peers"] => bench_beside_peers(None),
        ["bench", "--peers", name] => bench_beside_peers(Some(name)),
        ["bench"] => criterion(""),
        ["bench", filter] => criterion(filter),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
