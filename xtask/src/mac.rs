//! Checks the code for a Mac, on any machine. Nothing is linked or run.

use std::path::Path;
use std::process::Command;

use crate::{Outcome, PRODUCT, cargo, command, prepend, run, target};

const TARGET: &str = "aarch64-apple-darwin";
/// conda-forge has no standard library for a Mac that fits Rust 1.95, so a compiler comes with it.
const TOOLCHAIN: &str = "rust=1.96.0 rust-std-aarch64-apple-darwin=1.96.0";

/// Every crate that users get.
pub(crate) fn lint_all() -> Outcome {
    clippy(&format!("{PRODUCT} --features dist-cli/s3"))
}

/// The crates that have most of the code for a Mac, and few dependencies.
pub(crate) fn lint_system_calls() -> Outcome {
    clippy("-p dist-comm -p dist-ckpt -p dist-log --features dist-comm/launch")
}

fn clippy(selection: &str) -> Outcome {
    let mut clippy =
        cargo_for_mac(&format!("clippy --target {TARGET} {selection} -- -D warnings"))?;
    // A check needs none of the C code in ring, zstd and blake3, so their tools do nothing.
    clippy.env(format!("CC_{TARGET}"), "true").env(format!("AR_{TARGET}"), "true");
    // A folder of its own keeps a real build from taking that for done.
    run(clippy.env("CARGO_TARGET_DIR", target().join("mac")))
}

/// The usual cargo if its compiler has the target, and otherwise one in `target/mac-rust`.
fn cargo_for_mac(words: &str) -> Result<Command, String> {
    let asked = command("rustc", &format!("--print target-libdir --target {TARGET}")).output();
    if asked.is_ok_and(|it| Path::new(String::from_utf8_lossy(&it.stdout).trim()).is_dir()) {
        return Ok(cargo(words));
    }
    let prefix = target().join("mac-rust");
    if !prefix.join("lib/rustlib").join(TARGET).exists() {
        let install = format!("create --yes --quiet --channel conda-forge {TOOLCHAIN} --prefix");
        run(command("micromamba", &install).arg(&prefix))
            .map_err(|error| format!("{error}; or else run `rustup target add {TARGET}`"))?;
    }
    let programs = prefix.join("bin");
    // Asked for `clippy`, cargo would prefer rustup's to the one beside it.
    let mut cargo = command(programs.join("cargo-clippy"), words);
    cargo.env("CARGO", programs.join("cargo"));
    prepend(&mut cargo, "PATH", &[programs])?;
    Ok(cargo)
}
