//! `cargo xtask test --sanitizer`: the tests that reach our `unsafe` code, under AddressSanitizer
//! and ThreadSanitizer. Their runtimes come with the stable compiler, which `RUSTC_BOOTSTRAP` lets
//! use them.

use std::process::{Command, Stdio};

use crate::{Outcome, cargo, run, target};

/// Parts of the names of tests, for accesses out of bounds or after a free.
const ADDRESS_TESTS: &[&str] = &[
    // dist-core: the 16-bit casts.
    "element::cast::",
    // dist-nn: the tiles and their packing, on each instruction set that the processor has.
    "matmul::",
    // dist-ckpt: the casts behind serde, and the large allocations.
    "structs::any_",
    "structs::arrays_and_vectors_",
    "structs::every_kind_of_field_",
    "structs::a_large_tensor_",
    // dist-comm: rings, staging, group buffers, and the slices that messages borrow.
    "shared::allocation::",
    "processes::processes_conform_and_match_calls",
    "processes::group_buffers::",
    "costs::ranks_with_the_same_values_share_one_copy",
    "failures::a_rank_that_leaves_",
    "messages::sends_are_delivered_although_their_rank_has_finished",
];

/// The same for data races. These have ranks as threads that see shared memory at one address,
/// which AddressSanitizer takes for a single block.
const THREAD_TESTS: &[&str] = &[
    "backends::three_threads_conform",
    "processes::group_buffers::no_thread_",
    "costs::ranks_with_the_same_values_share_one_copy",
    "messages::threads_of_one_rank_exchange_messages_at_once",
];

/// One instrumented build.
struct Build {
    sanitizer: &'static str,
    /// Further arguments for rustc.
    flags: &'static str,
    /// The packages, and further arguments for cargo.
    arguments: &'static str,
}

/// Every crate that has `unsafe` code. Unoptimised, it builds in a third of the time, and no access
/// is removed before it is checked. The flag overrides what the profile says for single packages.
const ADDRESS: Build = Build {
    sanitizer: "address",
    flags: "-Copt-level=0",
    arguments: "--config profile.dev.opt-level=0 \
                -p dist-core -p dist-nn -p dist-ckpt -p dist-comm",
};

/// ThreadSanitizer must see the standard library's locks, so that is built too, from the `rust-src`
/// component. Its crates are named, or the examples' tests would choose others and build everything
/// again. Only our own crates are worth optimising.
const THREAD: Build = Build {
    sanitizer: "thread",
    flags: "",
    arguments: r#"-Zbuild-std=std,panic_unwind,proc_macro,test --config profile.dev.package."*".opt-level=0
                  -p dist-comm --features launch"#,
};

pub(crate) fn test() -> Outcome {
    ADDRESS.run_tests("--lib --test ckpt --test comm", ADDRESS_TESTS)?;
    THREAD.run_tests("--test comm", THREAD_TESTS)?;
    // The launcher takes over its process's signals, so in this crate only its example runs it.
    THREAD.run_tests("--doc", &["launch/mod.rs"])
}

impl Build {
    /// Runs the tests that match `filters`, and fails if any filter has come to match none.
    fn run_tests(&self, targets: &str, filters: &[&str]) -> Outcome {
        let list = self.cargo_test(targets).arg("--list").stderr(Stdio::inherit()).output();
        let list = list.map_err(|error| format!("cannot run cargo: {error}"))?;
        if !list.status.success() {
            return Err(format!("the tests did not build with the {} sanitizer", self.sanitizer));
        }
        let names = String::from_utf8_lossy(&list.stdout);
        if let Some(filter) = filters.iter().find(|filter| !names.contains(**filter)) {
            return Err(format!("no test's name has `{filter}`, which {} lists", file!()));
        }
        run(self.cargo_test(targets).args(filters))
    }

    /// `cargo test`, up to the `--` before the test programs' own arguments.
    fn cargo_test(&self, targets: &str) -> Command {
        let Self { sanitizer, flags, arguments } = self;
        // With a target named, build scripts and macros are left without the instrumentation.
        let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let mut command =
            cargo(&format!("test --no-fail-fast --target {host} {arguments} {targets} --"));
        let flags = format!("-Zsanitizer={sanitizer} {flags}");
        command
            // A folder of its own, because build scripts run again when `RUSTC_BOOTSTRAP` changes.
            .env("CARGO_TARGET_DIR", target().join("sanitizer"))
            .env("CARGO_INCREMENTAL", "0")
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTFLAGS", &flags)
            .env("RUSTDOCFLAGS", &flags)
            .env("ASAN_OPTIONS", "detect_stack_use_after_return=1:allow_addr2line=1")
            .env("TSAN_OPTIONS", "halt_on_error=1:allow_addr2line=1");
        command
    }
}
