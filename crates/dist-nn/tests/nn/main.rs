//! dist-nn against plain references and finite differences.

mod gradients;
mod harness;
mod llama;
mod references;
mod refusals;
