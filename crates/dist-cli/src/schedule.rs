//! `distkit schedule`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn main(_: Args) -> anyhow::Result<ExitCode> {
    Err(crate::Usage("this build has no `schedule` command".into()).into())
}
