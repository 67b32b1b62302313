//! Starts the real `distkit` on real processes.
#![allow(clippy::unwrap_used)]

mod bench;
mod harness;
mod launchers;
mod left_out;
mod network;
mod one_host;
mod several_hosts;
mod signals;
mod soak;
mod training;
