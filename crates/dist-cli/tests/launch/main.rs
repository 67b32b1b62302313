//! Starts the real `distkit` on real processes.
#![allow(clippy::unwrap_used)]

mod bench;
mod containers;
mod elastic;
mod harness;
mod launchers;
mod left_out;
mod limits;
mod names;
mod network;
mod one_host;
#[cfg(all(target_os = "linux", debug_assertions))]
mod portable;
mod schedulers;
mod several_hosts;
mod signals;
mod soak;
mod training;
mod warnings;
