//! A peer that stays up, so that its turn can follow ours at once.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

/// A program that answers each line of its input with a line of numbers.
#[derive(Debug)]
pub struct Conversation(Child);

impl Conversation {
    /// Starts `command`, which must end when its input does.
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        Ok(Self(child.with_context(|| format!("{command:?}"))?))
    }

    /// Its `N` numbers for `question`.
    pub fn ask<const N: usize>(&mut self, question: &str) -> Result<[f64; N]> {
        writeln!(self.0.stdin.as_mut().context("no pipe")?, "{question}")?;
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let numbers: Vec<f64> =
            line.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        numbers.try_into().map_err(|_| anyhow!("the peer answered `{question}` with {line:?}"))
    }

    /// Closes its input, and waits for it to end well.
    pub fn finish(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.success(), "the peer ended with {status}");
        Ok(())
    }
}
