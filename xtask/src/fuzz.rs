//! `cargo xtask fuzz`: libFuzzer on the stable compiler, with no tool to install.

use std::fs;

use crate::{Outcome, cargo, command, root, run, target};

const TARGETS: [&str; 11] = [
    "wire",
    "launcher",
    "stages",
    "checkpoint",
    "payload",
    "schedule",
    "idx",
    "variables",
    "records",
    "template",
    "tokens",
];

const INSTRUMENTATION: &str = "--cfg fuzzing -Cdebug-assertions -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

/// An input that takes more than 2 s, 512 MiB of memory or 2 GiB of address space is a finding.
const LIMITS: &str = "-timeout=2 -rss_limit_mb=512 -max_len=8192";
const ADDRESS_SPACE: &str = "--as=2147483648";

/// Fuzzes one parser, or each in turn. Corpora and findings stay in `target/fuzz/NAME`.
pub(crate) fn fuzz(only: Option<&str>, seconds: &str) -> Outcome {
    if let Some(name) = only.filter(|name| !TARGETS.contains(name)) {
        return Err(format!("there is no fuzz target `{name}`; there are {}", TARGETS.join(", ")));
    }
    let seconds = seconds.parse::<std::num::NonZeroU32>();
    let seconds = seconds.map_err(|error| format!("the seconds to fuzz for: {error}"))?;
    // With a target named, build scripts and macros are left without the instrumentation.
    let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    run(cargo(&format!("build -p dist-fuzz --target {host}")).env("RUSTFLAGS", INSTRUMENTATION))?;
    for name in TARGETS.into_iter().filter(|name| only.is_none_or(|only| only == *name)) {
        let folder = target().join("fuzz").join(name);
        fs::create_dir_all(folder.join("corpus")).map_err(|error| error.to_string())?;
        let mut fuzzer = command("prlimit", ADDRESS_SPACE);
        fuzzer.arg(target().join(&host).join("debug/dist-fuzz")).args(LIMITS.split(' '));
        fuzzer.arg(format!("-dict={}", root().join("fuzz/numbers.dict").display()));
        fuzzer.args([&format!("-max_total_time={seconds}"), "-print_final_stats=1", "corpus"]);
        // Each of glibc's arenas reserves 64 MiB of address space.
        run(fuzzer.current_dir(&folder).env("FUZZ_TARGET", name).env("MALLOC_ARENA_MAX", "1"))
            .map_err(|error| format!("{error}; the input is in {}", folder.display()))?;
    }
    Ok(())
}
