//! `distkit run`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::time::Duration;

use dist_comm::launch::{Hosts, Job, LaunchError, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ranks to start on this host.
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// The number of hosts, each of which runs this command; with MIN:MAX, the job goes on when
    /// hosts are lost, and takes in new ones. Give all of them the same DISTKIT_SECRET. By default, each process that
    /// Kubeflow, srun or mpirun started is a host.
    #[arg(long, value_name = "K|MIN:MAX", value_parser = host_count)]
    nodes: Option<RangeInclusive<usize>>,
    /// This host's number, from 0.
    #[arg(long, value_name = "I", requires = "nodes", default_value_t = 0)]
    node_rank: usize,
    /// Where node 0 listens and the other hosts connect. More hosts may follow after commas, for a
    /// host that comes when node 0 is gone.
    #[arg(long, value_name = "HOST:PORT", requires = "nodes", default_value = "127.0.0.1:29500")]
    master: String,
    /// Allow a master beyond loopback with no DISTKIT_SECRET: anyone who reaches it can join.
    #[arg(long)]
    allow_no_secret: bool,
    /// Send everything between hosts unencrypted: whoever can read or change packets there can
    /// read or change the data. Give it on every host.
    #[arg(long)]
    no_encryption: bool,
    /// How long to wait for the least number of hosts.
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    join_timeout: Duration,
    /// With MIN:MAX, how long the first attempt then waits for more.
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    last_call: Duration,
    /// Start a rank again, at most this often, after it dies or hangs. All ranks start again with it
    /// after a hang, and unless the program is elastic, as `distkit train` is.
    #[arg(long, value_name = "R", default_value_t = 0)]
    max_restarts: usize,
    /// How long the ranks have to save and exit after a signal, such as SIGTERM or Ctrl-C.
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    grace: Duration,
    /// How long a rank or a host may stay silent [default: DISTKIT_HEARTBEAT, or 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    heartbeat: Option<Duration>,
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
        .with_max_restarts(args.max_restarts)
        .with_grace(args.grace)
        .with_output(if args.no_prefix { Output::Inherited } else { Output::Prefixed });
    if let Some(limit) = args.heartbeat {
        job = job.with_heartbeat(limit);
    }
    if args.no_encryption {
        job = job.with_encryption(false);
    }
    let hosts = match args.nodes {
        Some(count) => Some(Hosts::new(count, args.node_rank, args.master)),
        None => match Hosts::from_env(args.join_timeout) {
            Ok(hosts) => hosts,
            Err(error) => return Ok(report(&error)),
        },
    };
    if let Some(mut hosts) = hosts {
        hosts.allow_no_secret |= args.allow_no_secret;
        hosts.join_timeout = args.join_timeout;
        hosts.last_call = args.last_call;
        job = job.with_hosts(hosts);
    }
    Ok(run_to_exit_code(&job))
}

/// A failed job exits with the code of its root cause.
pub(crate) fn run_to_exit_code(job: &Job) -> ExitCode {
    job.run().map_or_else(|error| report(&error), |()| ExitCode::SUCCESS)
}

fn report(error: &LaunchError) -> ExitCode {
    // After a hang-up there is no terminal, and the exit code still matters.
    _ = writeln!(io::stderr(), "error: {error}");
    error.exit_code().into()
}

fn host_count(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    let number = |text: &str| text.parse().map_err(|_| "expected a number, or two as in 1:4");
    Ok(number(min)?..=number(max)?)
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let seconds = text.parse().ok().filter(|seconds| (0.0..=YEAR).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds, at most a year")
}
