//! What the same bits cost: `gpt-tiny` on two ranks with the ordered sum and without, a step each in turn.

use anyhow::Result;
use dist_benches::{Rounds, Section, TinyGpt, rounds};
use dist_comm::{Backend, Group, run_ranks};
use dist_train::Config;

const SIDES: [&str; 2] = ["ordered", "unordered"];

fn measure(group: &Group, turns: usize) -> Result<Rounds> {
    let mut sides = Vec::new();
    for name in SIDES {
        let mut config = Config::default();
        (config.threads, config.unordered_sum) = (1, name == "unordered");
        let mut model = TinyGpt::new(group, &config)?;
        model.step()?;
        sides.push((name, model));
    }
    let mut seconds = Rounds::default();
    for _ in 0..turns {
        sides.iter_mut().try_for_each(|(name, model)| seconds.time(name, || model.step()))?;
    }
    Ok(seconds)
}

fn main() -> Result<()> {
    let mut section = Section::new(rounds(60));
    section.table("back end | ordered, ms a step | unordered, ms a step | ordered ÷ unordered");
    for backend in [Backend::Shm, Backend::Tcp] {
        let seconds = &run_ranks(2, &backend.into(), |group| measure(&group, section.rounds()))?[0];
        let [ordered, unordered] = SIDES.map(|name| 1e3 * seconds.median(name));
        let ratio = seconds.ratio(SIDES[0], SIDES[1]);
        section.row(format!("`{backend}` | {ordered:.0} | {unordered:.0} | {ratio}"));
    }
    section.publish()
}
