//! dist-nn against plain references and finite differences.

mod gradients;
mod harness;
mod references;
mod refusals;
