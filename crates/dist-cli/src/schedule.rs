//! `distkit schedule`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::anyhow;
use dist_pipeline::{Action, Pass, Schedule, ScheduleError, ScheduleKind};
use serde_json::json;

use crate::Usage;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ranks in the pipeline. Each holds one stage, or one per chunk.
    #[arg(long, value_name = "P", required_unless_present = "file")]
    stages: Option<usize>,
    /// Micro-batches in a step.
    #[arg(long, value_name = "M", required_unless_present = "file")]
    micro_batches: Option<usize>,
    /// 1f1b, gpipe, interleaved, zero-bubble or zero-bubble-v.
    #[arg(long, value_name = "S", default_value_t)]
    schedule: ScheduleKind,
    /// Stages per rank, if the schedule is interleaved.
    #[arg(long, value_name = "V", default_value_t = 2)]
    chunks: usize,
    /// Validate and simulate a schedule of your own, in the form that --actions prints.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["stages", "micro_batches", "schedule", "chunks"])]
    file: Option<PathBuf>,
    /// A stage's time forward, backward to its inputs, and backward to its weights.
    #[arg(long, value_name = "F,I,W", default_value = "1,1,1", value_parser = costs)]
    costs: [f64; 3],
    /// The time that tensors take to another rank, in the unit of --costs.
    #[arg(long, value_name = "TIME", default_value_t = 0.0, allow_negative_numbers = true)]
    latency: f64,
    /// Also draw the timeline in this file.
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print each rank's actions in place of the timeline.
    #[arg(long, conflicts_with = "json")]
    actions: bool,
    /// Print one JSON object in place of the timeline.
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    let usage = |error: dist_core::Error| Usage(error.to_string());
    if let (Some(file), Some(svg)) = (&args.file, &args.svg)
        && is_same_regular_file(file, svg)
    {
        return Err(Usage(format!("--svg {} would replace --file", svg.display())).into());
    }
    let schedule = match (&args.file, args.stages, args.micro_batches) {
        (Some(path), ..) => read(path)?,
        (None, Some(ranks @ 1..), Some(micro_batches @ 1..)) => {
            Schedule::generate(args.schedule, ranks, args.chunks, micro_batches).map_err(usage)?
        }
        _ => return Err(Usage("--stages and --micro-batches must be at least 1".into()).into()),
    };
    let [forward, input, weights] = args.costs;
    let cost = |action: Action| match action.pass {
        Pass::Forward => forward,
        Pass::BackwardInput => input,
        Pass::BackwardWeights => weights,
        _ => input + weights,
    };
    let simulation = schedule.simulate(cost, args.latency).map_err(usage)?;
    if let Some(path) = &args.svg {
        dist_core::paths::require_local("--svg", path)?;
        fs::write(path, simulation.to_svg())
            .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))?;
    }
    let report = if args.json {
        let figures = json!({
            "bubble": simulation.bubble,
            "peak_activations": simulation.peak_activations,
            "duration": simulation.duration,
        });
        format!("{figures}\n")
    } else if args.actions {
        schedule.to_string()
    } else {
        let columns = std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
        format!(
            "{}\nF forward, B backward, I to the inputs, W to the weights, . idle\n\
             bubble {:.1}% of the busy time; peak activations {} micro-batches\n",
            simulation.to_text(columns.unwrap_or(120)),
            100.0 * simulation.bubble,
            (100.0 * simulation.peak_activations).round() / 100.0,
        )
    };
    match io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Whether both paths lead to one file, by any spelling or link. A terminal may be read and written.
fn is_same_regular_file(a: &Path, b: &Path) -> bool {
    let (Ok(a), Ok(b)) = (fs::metadata(a), fs::metadata(b)) else { return false };
    a.is_file() && a.dev() == b.dev() && a.ino() == b.ino()
}

fn read(path: &Path) -> anyhow::Result<Schedule> {
    dist_core::paths::require_local("--file", path)?;
    // One byte more than the limit, for the parser to refuse.
    let (mut bytes, limit) = (Vec::new(), Schedule::MAX_TEXT_BYTES as u64 + 1);
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    String::from_utf8_lossy(&bytes).parse().map_err(|error: ScheduleError| {
        // The error below still gives the exit code if nobody reads this.
        write!(io::stderr(), "{}", error.grid()).ok();
        anyhow!("{}: {error}", path.display())
    })
}

fn costs(text: &str) -> Result<[f64; 3], &'static str> {
    let costs = text.split(',').map(|cost| cost.trim().parse().ok().filter(|&cost| cost >= 0.0));
    let costs = costs.collect::<Option<Vec<f64>>>().and_then(|costs| costs.try_into().ok());
    costs.ok_or("expected three numbers, 0 or more, such as 1,1.2,0.8")
}
