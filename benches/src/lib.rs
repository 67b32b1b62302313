//! Runs distkit and its peers in turn, and writes the ratios into `docs/benchmarks.md`.
//!
//! Times drift between runs, so a claim is the median of ratios taken within a round. Each program
//! in `src/bin` measures one subject; `cargo xtask bench --peers` installs the peers and runs them.

mod bars;
mod conversation;
mod programs;
mod section;
mod timing;
mod tiny;

pub use conversation::Conversation;
pub use programs::*;
pub use section::Section;
pub use timing::*;
pub use tiny::TinyGpt;
