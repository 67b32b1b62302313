//! `distkit run`.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use dist_comm::launch::{Job, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ranks to start on this host.
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// Start all ranks again, at most this often, after one dies or hangs.
    #[arg(long, value_name = "R", default_value_t = 0)]
    max_restarts: usize,
    /// How long the ranks have to save and exit after SIGTERM or Ctrl-C.
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    grace: Duration,
    /// How long a rank or a host may stay silent.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    heartbeat_limit: Option<Duration>,
    /// Let the ranks write to this terminal directly, with no `[rank N]` before each line.
    #[arg(long)]
    no_prefix: bool,
    /// The program and its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut job = Job::new(&args.command[0], args.ranks)
        .args(&args.command[1..])
        .max_restarts(args.max_restarts)
        .grace(args.grace)
        .output(if args.no_prefix { Output::Inherited } else { Output::Prefixed });
    if let Some(limit) = args.heartbeat_limit {
        job = job.heartbeat_limit(limit);
    }
    Ok(run_to_exit_code(&job))
}

/// A failed job exits with the code of its root cause.
pub(crate) fn run_to_exit_code(job: &Job) -> ExitCode {
    job.run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            error.exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let seconds = text.parse().ok().filter(|seconds| (0.0..=YEAR).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds, at most a year")
}
