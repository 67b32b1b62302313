//! `cargo xtask test --gpu`.

use std::process::Stdio;

use crate::{Outcome, cargo, command, run, target};

/// A part of the name of every test that needs a GPU.
pub(crate) const TESTS: &str = "on_a_gpu";

/// Builds the tests as one program, and runs it if this machine has a GPU.
pub(crate) fn test() -> Outcome {
    let build = "test -p dist-comm --features nccl --test comm --no-run \
                 --message-format json-render-diagnostics";
    let built = cargo(build).stderr(Stdio::inherit()).output().map_err(|it| it.to_string())?;
    let messages = String::from_utf8_lossy(&built.stdout);
    let path = messages.rsplit_once(r#""executable":""#).and_then(|(_, rest)| rest.split_once('"'));
    let (path, _) = path.filter(|_| built.status.success()).ok_or("the tests did not build")?;
    let program = target().join("gpu-tests");
    std::fs::copy(path, &program).map_err(|error| format!("{}: {error}", program.display()))?;

    // One at a time, since they share the GPU and one of them is timed.
    let arguments = format!("{TESTS} --ignored --nocapture --test-threads 1");
    if !command("nvidia-smi", "--list-gpus").status().is_ok_and(|status| status.success()) {
        return Err(format!(
            "no test ran, since nvidia-smi finds no GPU here. Copy {} to a machine that has one, \
             NCCL and PyTorch, and run `./gpu-tests {arguments}`",
            program.display(),
        ));
    }
    run(&mut command(program, &arguments))
}
