//! `distkit bench`.

mod benchmark;
mod operation;
#[cfg(test)]
mod tests;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use dist_comm::launch::{Job, Output};
use dist_comm::{Algorithm, Backend, Environment, Group, Options, run_ranks};
use serde_json::{Value, json};

use self::benchmark::{Benchmark, Measurement};
use self::operation::Operation;
use crate::Usage;

const SWEEP: [usize; 8] = [4, 256, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20, 25 << 20];
const DEFAULT_RANKS: usize = 2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// allreduce, orderedsum, reduce, broadcast, allgather, reducescatter, gather, scatter,
    /// alltoall, sendrecv or barrier.
    #[arg(default_value = "allreduce")]
    collective: Operation,
    /// Ranks to start, over all pods of a Kubeflow job, unless a launcher has started them [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    ranks: Option<u16>,
    /// auto, memory, shm, tcp, mpi, gloo or nccl.
    #[arg(long, value_name = "B", default_value = "auto")]
    backend: Backend,
    /// For allreduce: auto, ring, tree or hierarchical.
    #[arg(long, value_name = "A", default_value = "auto")]
    algorithm: Algorithm,
    /// Sizes, such as 4096,256KiB,25MiB [default: 4 B to 25 MiB]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = byte_count)]
    bytes: Vec<usize>,
    /// Calls to time at each size [default: as many as take a quarter of a second]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    iterations: Option<u32>,
    /// Use buffers that the group allocates, which shared memory reduces with no copy.
    #[arg(long)]
    group_buffers: bool,
    /// Print one JSON object per size instead of a table.
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    let environment = Environment::detect()?;
    args.backend.check_built_in().map_err(|error| Usage(error.to_string()))?;
    let mut options = Options::from(args.backend);
    options.algorithm = args.algorithm;
    let (asked, launched) = (args.ranks.map(usize::from), environment.size());
    let ranks = asked.unwrap_or(DEFAULT_RANKS);
    let usage = |text: String| Err(Usage(text).into());
    let to_start = match asked {
        Some(ranks) => environment.ranks_to_start(ranks),
        None => environment.launcher().is_none().then_some(ranks),
    };
    let is_alone = environment.launcher().is_none();
    match (to_start, args.backend) {
        (Some(_), Backend::Memory) if is_alone => {
            _ = run_ranks(ranks, &options, |group| sweep(&args, &group))?
        }
        (Some(_), Backend::Mpi) if ranks > 1 => {
            return usage(format!("start the mpi back end's ranks with `mpirun -n {ranks}`"));
        }
        (Some(local_ranks), _) if ranks > 1 => {
            let job = Job::this_program(local_ranks)?.with_output(Output::Inherited);
            return Ok(crate::run::run_to_exit_code(&job));
        }
        (None, _) if asked.is_some_and(|asked| asked != launched) => {
            return usage(format!("--ranks is {ranks}, but the launcher started {launched}"));
        }
        _ => sweep(&args, &Group::from_env(&options)?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn sweep(args: &Args, group: &Group) -> anyhow::Result<()> {
    let print = |line: String| match group.rank() {
        0 => writeln!(io::stdout(), "{line}").inspect_err(|error| group.abort(error)),
        _ => Ok(()),
    };
    let sizes = match (args.collective, &args.bytes[..]) {
        (Operation::Barrier, _) => &[0],
        (_, []) => &SWEEP[..],
        (_, given) => given,
    };
    if !args.json {
        let (ranks, backend) = (group.size(), group.backend());
        print(format!("{} of f32, ranks: {ranks}, back end: {backend}", args.collective))?;
        print(row(["bytes", "calls", "median µs", "algbw GB/s", "busbw GB/s"].map(String::from)))?;
    }
    for &bytes in sizes {
        let mut benchmark = Benchmark::new(args.collective, bytes);
        benchmark.iterations = args.iterations.map(|count| count as usize);
        benchmark.group_buffers = args.group_buffers;
        let measured = benchmark.run(group)?;
        let line = match args.json {
            true => json_object(args.collective, group, &measured).to_string(),
            false => row(table_cells(&measured)),
        };
        print(line)?;
    }
    if !args.json {
        print("The results were verified on every rank.".into())?;
    }
    Ok(())
}

fn json_object(collective: Operation, group: &Group, measured: &Measurement) -> Value {
    json!({
        "collective": collective.to_string(),
        "backend": group.backend().to_string(),
        "ranks": group.size(),
        "bytes": measured.bytes,
        "iterations": measured.iterations,
        "median_us": measured.median.as_nanos() as f64 / 1e3,
        "algbw_gbs": measured.algorithm_bandwidth / 1e9,
        "busbw_gbs": measured.bus_bandwidth / 1e9,
    })
}

fn table_cells(measured: &Measurement) -> [String; 5] {
    [
        measured.bytes.to_string(),
        measured.iterations.to_string(),
        format!("{:.2}", measured.median.as_secs_f64() * 1e6),
        format!("{:.3}", measured.algorithm_bandwidth / 1e9),
        format!("{:.3}", measured.bus_bandwidth / 1e9),
    ]
}

fn row(cells: [String; 5]) -> String {
    cells.map(|cell| format!("{cell:>12}")).concat()
}

fn byte_count(text: &str) -> Result<usize, &'static str> {
    let expected = "expected a number of bytes, such as 4096, 256KiB, 25MiB or 1GiB";
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        _ => return Err(expected),
    };
    digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit)).ok_or(expected)
}
