//! `distkit eval`: a language model's loss over all of some data.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use dist_recipes::Evaluation;

use crate::data::{Reading, print};
use crate::progress;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A model's or an adapter's folder, a name on the hub, or a run's --ckpt folder or one step of it
    model: PathBuf,
    /// Files or folders of text, JSON, CSV or parquet
    #[arg(long, required = true, num_args = 1.., value_name = "PATH")]
    data: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
    /// The most tokens of a sample that the model reads [default: the model's longest for
    /// conversations, and for text as for train]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Compute threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let options = args.reading.options(args.data, args.context);
    let mut progress = progress::follow("{bar:24} {pos}/{len} samples  {eta} left");
    let evaluation =
        Evaluation::of(&args.model, &options, args.threads.unwrap_or(0), &mut progress)?;
    drop(progress);
    _ = writeln!(std::io::stderr(), "{}", evaluation.data);
    let Evaluation { loss, perplexity, tokens, .. } = &evaluation;
    print(&match args.json {
        true => serde_json::to_string(&evaluation)?,
        false => {
            format!("loss        {loss:.4}\nperplexity  {perplexity:.2}\ntokens      {tokens}")
        }
    })
}
