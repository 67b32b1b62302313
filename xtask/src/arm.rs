//! `cargo xtask test --arm`: the kernels' tests and the pinned hashes on 64-bit Arm, under qemu.

use std::net::TcpListener;
use std::process::Command;

use crate::{FEATURES, Outcome, cargo, run, target, tests};

const PINNED: &str = "--test processors -- --exact runs_end_with_the_pinned_hashes";

/// `cargo test` for Arm. The standard library is built from the `rust-src` component, which the
/// sanitizers need too, so no second toolchain is needed. The crates that compute little here are
/// left unoptimised.
fn emulated_tests(words: &str) -> Command {
    let unoptimised = [r#""*""#, "dist-ckpt", "dist-comm", "dist-compress", "dist-pipeline"]
        .map(|package| format!("--config profile.dev.package.{package}.opt-level=0"))
        .join(" ");
    let mut command = cargo(&format!(
        "test --target aarch64-unknown-linux-gnu -Zbuild-std {unoptimised} \
         -p dist-core -p dist-nn -p dist-train {words}"
    ));
    command
        // Build scripts run again when `RUSTC_BOOTSTRAP` changes, so this shares the sanitizers'.
        .env("CARGO_TARGET_DIR", target().join("sanitizer"))
        .env("CARGO_INCREMENTAL", "0")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", "qemu-aarch64")
        .env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu");
    command
}

pub(crate) fn test() -> Outcome {
    run(&mut emulated_tests("--lib -- element::cast:: math:: matmul::"))?;
    run(&mut emulated_tests(PINNED))?;
    train_with_this_processor()
}

/// One job of two ranks, of which one is emulated. Both check the pinned hashes.
fn train_with_this_processor() -> Outcome {
    // Built first, so that neither rank waits for the other's compiler.
    run(&mut tests(FEATURES, "--test processors --no-run"))?;
    let address = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
    let port = address.map_err(|error| format!("no free port: {error}"))?.port().to_string();
    let as_rank = |rank: &str, mut command: Command| {
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
        run(command.env("MASTER_PORT", &port))
    };
    std::thread::scope(|scope| {
        let emulated = scope.spawn(|| as_rank("1", emulated_tests(PINNED)));
        let native = as_rank("0", tests(FEATURES, PINNED));
        native.and(emulated.join().unwrap_or(Err("the emulated rank's thread panicked".into())))
    })
}
