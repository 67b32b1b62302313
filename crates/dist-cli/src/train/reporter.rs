//! Gives the display to whichever process is rank 0, which changes when that is lost.

use dist_comm::Group;
use dist_core::Result;
use dist_recipes::{Event, Recipe, Report};

use super::display::Display;

pub(super) struct Reporter<'a> {
    recipe: &'a Recipe,
    json: bool,
    /// That of the group of the last event, or 0 in a job that cannot regroup.
    generation: Option<u64>,
    /// On rank 0 of that group.
    display: Option<Display<'a>>,
    has_reported: bool,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(recipe: &'a Recipe, json: bool) -> Self {
        Self { recipe, json, generation: None, display: None, has_reported: false }
    }

    pub(super) fn is_rank_0(&self) -> bool {
        self.display.is_some()
    }

    pub(super) fn show(&mut self, group: &Group, event: &Event) -> Result<()> {
        let generation = group.generation().map_or(0, |generation| generation.number);
        if self.generation.replace(generation) != Some(generation) {
            self.display = (group.rank() == 0).then(|| Display::new(self.recipe, group, self.json));
        }
        match event {
            Event::Finished(report) => return self.finish(report),
            _ => self.display.iter_mut().for_each(|display| display.show(event)),
        }
        Ok(())
    }

    /// Shows the report on rank 0, unless this process has shown one.
    pub(super) fn finish(&mut self, report: &Report) -> Result<()> {
        let Some(display) = self.display.take().filter(|_| !self.has_reported) else {
            return Ok(());
        };
        self.has_reported = true;
        display.finish(report)
    }
}
