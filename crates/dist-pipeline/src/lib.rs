//! Pipeline schedules as data, their simulator and their executor.

mod balance;
mod executor;
mod links;
mod schedule;
mod simulator;

pub use balance::balance;
pub use executor::{Stages, Timings, execute};
pub use schedule::{Action, Pass, Schedule, ScheduleError, ScheduleKind};
pub use simulator::{Simulation, Span};
