//! `cargo xtask test --gpu`, and what `cargo xtask lint` needs to check the code for CUDA.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::{Outcome, PRODUCT, cargo, command, prepend, root, run, target};

/// A part of the name of every test that needs a GPU.
pub(crate) const TESTS: &str = "on_a_gpu";

/// What candle needs of CUDA's toolkit, in conda-forge's packages.
const TOOLKIT: &str = "cuda-version=13.0 cuda-nvcc cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev \
                       libcublas-dev libcurand-dev";

fn succeeds(program: &str, words: &str) -> bool {
    command(program, words).output().is_ok_and(|output| output.status.success())
}

/// Gives `command` CUDA's toolkit. Where the machine has none, that is installed into `target/cuda`.
fn with_toolkit(mut command: Command) -> Result<Command, String> {
    // With no GPU to ask, the kernels are built for an H100.
    if std::env::var_os("CUDA_COMPUTE_CAP").is_none() && !succeeds("nvidia-smi", "--list-gpus") {
        command.env("CUDA_COMPUTE_CAP", "90");
    }
    if succeeds("nvcc", "--version") {
        return Ok(command);
    }
    let prefix = target().join("cuda");
    if !prefix.join("bin/nvcc").exists() {
        let install = format!("create --yes --quiet --channel conda-forge {TOOLKIT} --prefix");
        run(crate::command("micromamba", &install).arg(&prefix))?;
    }
    let home = prefix.join("targets/x86_64-linux");
    let libraries = home.join("lib");
    prepend(&mut command, "PATH", &[prefix.join("bin")])?;
    prepend(&mut command, "LIBRARY_PATH", &[libraries.clone(), libraries.join("stubs")])?;
    prepend(&mut command, "LD_LIBRARY_PATH", &[libraries])?;
    command.env("CUDA_HOME", home);
    Ok(command)
}

/// A cargo command that checks all features and builds nothing. candle's kernels take minutes to
/// compile and are of no use to it, so it gets a compiler that writes empty ones.
pub(crate) fn checking_cuda(words: &str) -> Command {
    let (subcommand, rest) = words.split_once(' ').unwrap_or((words, ""));
    // A profile of their own keeps those kernels apart from the ones of a real build.
    let apart = "--config profile.dev.package.candle-kernels.opt-level='z'";
    let mut command = cargo(&format!("{subcommand} {apart} {rest}"));
    command.env("NVCC", root().join("xtask/empty-nvcc"));
    command.env("CUDA_COMPUTE_CAP", "90").env("CUDARC_CUDA_VERSION", "13000");
    command
}

/// Builds the program `name`, and puts a copy without symbols in `folder`.
fn build(words: &str, name: &str, folder: &Path) -> Outcome {
    let words =
        format!("{words} --features dist-candle/cuda --message-format json-render-diagnostics");
    eprintln!("$ cargo {words}");
    let built = with_toolkit(cargo(&words))?.stderr(Stdio::inherit()).output();
    let built = built.map_err(|error| error.to_string())?;
    let messages = String::from_utf8_lossy(&built.stdout);
    let paths =
        messages.split(r#""executable":""#).skip(1).filter_map(|rest| rest.split('"').next());
    let is_it =
        |path: &&str| path.rsplit('/').next().and_then(|it| it.split('-').next()) == Some(name);
    let path = paths.into_iter().find(is_it).filter(|_| built.status.success());
    let path = path.ok_or(format!("`{name}` did not build"))?;
    run(command("strip", "-o").arg(folder.join(name)).arg(path))
}

/// Builds the tests and the benchmark into one folder, and runs them if this machine has a GPU.
pub(crate) fn test() -> Outcome {
    let folder = target().join("gpu");
    std::fs::create_dir_all(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    let tests = format!("test {PRODUCT} {} --test comm --test candle --no-run", crate::FEATURES);
    build(&tests, "comm", &folder)?;
    build(&tests, "candle", &folder)?;
    let benchmark = "build --release -p dist-benches -p dist-candle --features dist-benches/candle";
    build(&format!("{benchmark} --example candle_gpu"), "candle_gpu", &folder)?;

    // One at a time, since they share the GPU and some are timed.
    let arguments = format!("{TESTS} --ignored --nocapture --test-threads 1");
    let programs = [("comm", &arguments[..]), ("candle", &arguments), ("candle_gpu", "")];
    if !succeeds("nvidia-smi", "--list-gpus") {
        let archive = target().join("gpu.tar.gz");
        run(command("tar", "--create --gzip --file")
            .arg(&archive)
            .arg("-C")
            .arg(&folder)
            .arg("."))?;
        let lines = programs.map(|(name, arguments)| format!("\n    ./{name} {arguments}"));
        return Err(format!(
            "no test ran, since nvidia-smi finds no GPU here. Unpack {} on a machine that has one, with \
             CUDA 13's libraries, NCCL and PyTorch, and run there:{}",
            archive.display(),
            lines.concat(),
        ));
    }
    // One that fails must not cost the others their turn.
    let outcomes =
        programs.map(|(name, words)| run(&mut with_toolkit(command(folder.join(name), words))?));
    outcomes.into_iter().collect()
}
