//! dist-train through its public API, with ranks as threads.

mod harness;
mod layouts;
mod own_storage;
mod pytorch;
mod resume;
mod rules;
mod servers;
mod settings;
