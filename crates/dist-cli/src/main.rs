//! The `distkit` command: arguments, progress and reports over the library crates.
#![forbid(unsafe_code)]

mod bench;
mod ckpt;
mod data;
mod eval;
mod progress;
mod run;
mod sample;
mod schedule;
mod train;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{Parser, Subcommand};

/// Distributed training with the same bits on any layout.
#[derive(Parser)]
#[command(name = "distkit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Fine-tune a language model, or train a reference model on text or images.
    Train(Box<train::Args>),
    /// Write text with a language model, or chat with it.
    Sample(sample::Args),
    /// Measure a language model's loss over all of some data.
    Eval(eval::Args),
    /// Show what a run would train on: counts, lengths, and samples with their masks.
    Data(data::Args),
    /// Start a program on several ranks.
    Run(run::Args),
    /// Time and verify a collective.
    Bench(bench::Args),
    /// Inspect, verify or convert a checkpoint.
    Ckpt(ckpt::Args),
    /// Simulate a pipeline schedule and draw its timeline.
    Schedule(schedule::Args),
}

/// A mistake in the arguments, which exits with 2 where any other failure exits with 1.
#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn main() -> ExitCode {
    // Caught, a file that passes `ulimit -f` is a failed write, and not the end of the process.
    _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::<AtomicBool>::default());
    let result = match Cli::parse().command {
        Command::Train(args) => train::main(&args),
        Command::Sample(args) => sample::main(&args),
        Command::Eval(args) => eval::main(args),
        Command::Data(args) => data::main(args),
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Ckpt(args) => ckpt::main(args),
        Command::Schedule(args) => schedule::main(args),
    };
    result.unwrap_or_else(|error| {
        // In one write, so that the lines of ranks that fail together do not mix.
        let line = format!("error: {error}\n");
        _ = std::io::stderr().write_all(line.as_bytes());
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}
