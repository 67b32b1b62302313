//! One libFuzzer program for all the parsers, which `cargo xtask fuzz` builds and runs.
//!
//! `FUZZ_TARGET` names the parser, and the working directory takes the seeds and scratch files.
//! Beyond not crashing, each target checks what must hold of an input that is accepted.
#![cfg_attr(fuzzing, no_main)]

mod checkpoint;
mod images;
mod payload;
mod schedule;

struct Target {
    name: &'static str,
    #[cfg_attr(not(fuzzing), expect(dead_code))]
    parse: fn(&[u8]),
    /// Sound inputs to start from.
    #[cfg_attr(not(fuzzing), expect(dead_code))]
    seeds: fn() -> Vec<Vec<u8>>,
}

#[cfg(fuzzing)]
use {
    dist_comm::fuzzing as comm, dist_comm::launch::fuzzing as launcher, dist_data::fuzzing as data,
    dist_pipeline::fuzzing as stages,
};

const TARGETS: &[Target] = &[
    #[cfg(fuzzing)]
    Target { name: "wire", parse: comm::wire, seeds: comm::wire_seeds },
    #[cfg(fuzzing)]
    Target { name: "launcher", parse: launcher::message, seeds: launcher::message_seeds },
    #[cfg(fuzzing)]
    Target { name: "variables", parse: comm::variables, seeds: comm::variables_seeds },
    #[cfg(fuzzing)]
    Target { name: "stages", parse: stages::header, seeds: stages::header_seeds },
    #[cfg(fuzzing)]
    Target { name: "records", parse: data::records, seeds: data::records_seeds },
    #[cfg(fuzzing)]
    Target { name: "template", parse: data::template, seeds: data::template_seeds },
    #[cfg(fuzzing)]
    Target { name: "tokens", parse: data::store, seeds: data::store_seeds },
    Target { name: "checkpoint", parse: checkpoint::parse, seeds: checkpoint::seeds },
    Target { name: "payload", parse: payload::parse, seeds: payload::seeds },
    Target { name: "schedule", parse: schedule::parse, seeds: schedule::seeds },
    Target { name: "idx", parse: images::parse, seeds: images::seeds },
];

#[cfg(fuzzing)]
static TARGET: std::sync::LazyLock<&Target> = std::sync::LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names a target");
    TARGETS.iter().find(|target| target.name == name).expect("there is such a target")
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(
    init: for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("corpus/seed-{number}"), seed).expect("there is a corpus folder");
    },
    |bytes: &[u8]| (TARGET.parse)(bytes)
);

#[cfg(not(fuzzing))]
fn main() -> std::process::ExitCode {
    let names = Vec::from_iter(TARGETS.iter().map(|target| target.name)).join(", ");
    eprintln!("{names} and the rest need the instrumented build: run `cargo xtask fuzz`");
    std::process::ExitCode::from(2)
}
