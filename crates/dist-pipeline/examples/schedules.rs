//! Compares the built-in schedules for four ranks and eight micro-batches, before running any.

use dist_core::Result;
use dist_pipeline::{Schedule, ScheduleKind};

fn main() -> Result<()> {
    for &kind in ScheduleKind::ALL {
        let schedule = Schedule::generate(kind, 4, 2, 8)?;
        // The model is the same throughout, so more stages are smaller ones.
        let share = schedule.ranks() as f64 / schedule.stages() as f64;
        let simulation = schedule.simulate(|action| share * action.pass.unit_cost(), 0.0)?;
        println!(
            "{kind}: a step takes {}, with a bubble of {:.2} and {} micro-batches held\n{}",
            simulation.duration,
            simulation.bubble,
            simulation.peak_activations,
            simulation.to_text(110)
        );
    }
    Ok(())
}
