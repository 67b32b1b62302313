//! dist-train through its public API, with ranks as threads.

mod device;
mod elastic;
mod fronts;
mod frozen;
mod harness;
mod layouts;
#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/lion.rs"]
mod lion;
mod own_storage;
mod pytorch;
mod resume;
mod rules;
mod seams;
mod servers;
mod settings;
mod table;
