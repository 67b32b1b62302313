//! `distkit data`: shows what a run would train on.

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use dist_recipes::{DataOptions, Fields, Preview};

use crate::progress;
use crate::sample::printable;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Files or folders of text, JSON, CSV or parquet
    #[arg(required = true, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The model whose tokenizer and chat template to use: a folder, or a name on the hub
    /// [default: gpt-tiny]
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
    /// The most tokens of a sample that the model reads [default: as for train]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// How many samples to show
    #[arg(long, value_name = "N", default_value_t = 2)]
    show: usize,
    /// Print one line of JSON, with the samples' tokens and masks
    #[arg(long)]
    json: bool,
}

/// The options that say how records become tokens.
#[derive(clap::Args)]
pub(crate) struct Reading {
    /// The records' fields, such as prompt=question,completion=answer [default: the usual names]
    #[arg(long, value_name = "PART=FIELD,…")]
    fields: Option<Fields>,
    /// A file of Jinja in place of the model's chat template, or none
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl Reading {
    pub(crate) fn options(self, data: Vec<PathBuf>, context: Option<usize>) -> DataOptions {
        let mut options = DataOptions::default();
        options.data = data;
        options.fields = self.fields;
        options.chat_template = self.chat_template;
        options.context = context;
        options
    }
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let options = args.reading.options(args.data, args.context);
    let preview =
        Preview::of(args.init.as_deref(), &options, args.show, &mut progress::tokenizing())?;
    print(&if args.json { serde_json::to_string(&preview)? } else { prose(&preview) })
}

/// Prints a command's result. A reader such as `head` may leave once it has had all that it wants.
pub(crate) fn print(text: &str) -> Result<ExitCode> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            anyhow::bail!("writing the result: {error}")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn prose(preview: &Preview) -> String {
    let mut text = format!("{}\nthe context is {} tokens", preview.summary, preview.context);
    let (on, off) = match std::io::stdout().is_terminal() {
        true => ("\x1b[32m⟦", "⟧\x1b[0m"),
        false => ("⟦", "⟧"),
    };
    for (sample, number) in preview.shown.iter().zip(1..) {
        let with_loss = sample.has_loss.iter().filter(|&&has_loss| has_loss).count();
        let tokens = sample.tokens.len();
        text += &format!(
            "\n\nsample {number}: {tokens} tokens, with a loss on the {with_loss} in ⟦ ⟧\n"
        );
        for span in &sample.spans {
            let shown = printable(&span.text);
            text += &if span.has_loss { format!("{on}{shown}{off}") } else { shown };
        }
    }
    text
}
