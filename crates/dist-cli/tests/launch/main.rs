//! Starts the real `distkit` on real processes.
#![allow(clippy::unwrap_used)]

mod harness;
mod one_host;
mod signals;
