//! `distkit sample`: writes text with a language model, or chats with it.

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use dist_core::Error;
use dist_recipes::{Conversation, Generator, Sampling};

use crate::Usage;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Args {
    /// A model's or an adapter's folder, a name on the hub, or a run's --ckpt folder or one step of it
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    /// The text to continue, which is printed first; with --chat, the user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Answer as the assistant, through the model's chat template. With no --prompt, each line of
    /// standard input is the user's next message
    #[arg(long)]
    chat: bool,
    /// The system message that the chat begins with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    system: Option<String>,
    /// The most tokens to write. A stop token or stop string ends the text sooner [default: the
    /// model's max_new_tokens or max_length, or else 240]
    #[arg(long, value_name = "N")]
    tokens: Option<usize>,
    /// What the logits are divided by, or 0 to always take the likeliest token
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature)]
    temperature: f64,
    /// Draw from only this many of the likeliest tokens, or 0 for all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Seeds the draws
    #[arg(long, value_name = "N", default_value_t = Sampling::default().seed)]
    seed: u64,
    /// Compute threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    let mut sampling = Sampling::default();
    sampling.temperature = args.temperature;
    sampling.top_k = args.top_k;
    sampling.seed = args.seed;
    sampling.threads = args.threads.unwrap_or(sampling.threads);
    sampling.validate().map_err(|error| Usage(error.to_string()))?;
    let generator = Generator::open(&args.path)?;

    let mut stdout = std::io::stdout();
    let mut reader_left = false;
    let on_terminal = stdout.is_terminal();
    let mut print = |text: &str| {
        let text = if on_terminal { printable(text) } else { text.to_owned() };
        stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| {
            reader_left = error.kind() == ErrorKind::BrokenPipe;
            Error::invalid("writing the text", error)
        })
    };
    let result = match args.chat {
        true => chat(args, &generator, &sampling, &mut print),
        false => continue_text(args, &generator, &sampling, &mut print),
    };
    // A reader such as `head` has had all that it wants.
    if !reader_left {
        result?;
    }
    Ok(ExitCode::SUCCESS)
}

/// `sampling` with the length that was asked for, or else with the model's own `limit`.
fn limited(sampling: &Sampling, args: &Args, limit: Option<usize>) -> dist_core::Result<Sampling> {
    if args.tokens.is_none() && limit == Some(0) {
        let reason = "its length limit leaves no room after the prompt; give --tokens";
        return Err(Error::invalid("the model", reason));
    }
    let mut sampling = *sampling;
    sampling.tokens = args.tokens.or(limit).unwrap_or(sampling.tokens);
    Ok(sampling)
}

fn continue_text(
    args: &Args,
    generator: &Generator,
    sampling: &Sampling,
    print: &mut dyn FnMut(&str) -> dist_core::Result<()>,
) -> dist_core::Result<()> {
    let prompt = args.prompt.as_deref().unwrap_or_default();
    let sampling = limited(sampling, args, generator.token_limit(prompt)?)?;
    print(prompt)?;
    generator.write(prompt, &sampling, print)?;
    print("\n")
}

/// Answers the prompt, or else each line that is typed, with all the turns before it in view.
fn chat(
    args: &Args,
    generator: &Generator,
    sampling: &Sampling,
    print: &mut dyn FnMut(&str) -> dist_core::Result<()>,
) -> dist_core::Result<()> {
    let mut conversation = Conversation::default();
    args.system.iter().for_each(|text| conversation.push("system", text));
    let mut answer = |message: &str| {
        conversation.push("user", message);
        let sampling = limited(sampling, args, generator.reply_limit(&conversation)?)?;
        let mut reply = String::new();
        generator.reply(&conversation, &sampling, &mut |piece| {
            reply += piece;
            print(piece)
        })?;
        conversation.push("assistant", &reply);
        print("\n")
    };
    if let Some(prompt) = &args.prompt {
        return answer(prompt);
    }
    let invite = || {
        if std::io::stdin().is_terminal() {
            _ = write!(std::io::stderr(), "> ");
        }
    };
    invite();
    for line in std::io::stdin().lines() {
        let line = line.map_err(|error| Error::invalid("reading standard input", error))?;
        if !line.trim().is_empty() {
            answer(&line)?;
        }
        invite();
    }
    Ok(())
}

/// A young model writes any byte, escape sequences too.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
