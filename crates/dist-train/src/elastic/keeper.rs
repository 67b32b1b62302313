//! Carries a trainer's state from one group to the next.

use std::fmt;

use dist_comm::Group;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Error, Result};

use super::exchange::exchange;
use super::held::{Catalogue, Held, Listing};
use super::plan::Plan;
use crate::engine::saved_steps;
use crate::mesh::Mesh;
use crate::warning::warn;

/// Carries a trainer's state over a change of ranks in an elastic job. It owns the trainer while
/// that trains, and a copy of its state between two groups. [`run_elastic`](super::run_elastic)
/// gives one to the program.
pub struct Keeper<S> {
    live: Option<S>,
    held: Option<Held>,
    /// Rises each time that the ranks start from nothing or from a checkpoint. What a rank holds of
    /// an earlier lineage, as one that was cut off for a while may, is never used. 0 is none.
    lineage: u64,
    /// Whether the state was left in the middle of an update.
    is_torn: bool,
    /// The steps that the state had when it was last put aside.
    steps: u64,
    /// The step that the live state was given, if the ranks had one.
    carried_step: Option<u64>,
    /// Whether this process has begun the training, or has finished one of its steps.
    has_trained: bool,
    /// How often in a row it was put aside with no other step than the last time.
    pub(super) idle_groups: usize,
}

impl<S> Default for Keeper<S> {
    fn default() -> Self {
        Self {
            live: None,
            held: None,
            lineage: 0,
            is_torn: false,
            steps: 0,
            carried_step: None,
            has_trained: false,
            idle_groups: 0,
        }
    }
}

impl<S> fmt::Debug for Keeper<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keeper").field("steps", &self.steps).finish_non_exhaustive()
    }
}

impl<S: State> Keeper<S> {
    /// Collective: takes a trainer that has just been built, or any state that holds one, and loads
    /// into it the newest step that the ranks of `group` have whole between them.
    ///
    /// If they have none, it is left as it is, at step 0: the job has just begun, or a shard was
    /// lost with its rank. Resume from a checkpoint then.
    ///
    /// What is saved [per rank](dist_core::state::Placement::PerRank), such as error feedback,
    /// stays with the process that has it. A new process starts with what it was built with.
    pub fn keep(&mut self, group: &Group, mut state: S) -> Result<&mut S> {
        if self.live.is_some() {
            self.put_aside();
        }
        Mesh::or_abort(group, self.restore(group, &mut state))?;
        self.held = None;
        self.is_torn = false;
        Ok(self.live.insert(state))
    }

    /// Copies the trainer's state to the host's memory and drops the trainer, and with it its
    /// groups.
    pub fn put_aside(&mut self) {
        if let Some(live) = self.live.take() {
            self.held = Snapshot::of(&live).ok().as_ref().and_then(Held::copy_of);
            self.is_torn = self.held.is_none();
            self.has_trained |= self.held.as_ref().map(|held| held.steps) != self.carried_step;
        }
        let steps = self.held.as_ref().map_or(self.steps, |held| held.steps);
        self.idle_groups = if steps == self.steps { self.idle_groups + 1 } else { 0 };
        self.steps = steps;
    }

    /// Whether this process has trained, in this group or in an earlier one.
    pub(super) fn has_trained(&self) -> bool {
        self.has_trained || !self.is_before_first_step()
    }

    /// Whether this group has done nothing yet that its predecessor had not.
    pub(super) fn is_before_first_step(&self) -> bool {
        let Some(live) = &self.live else { return true };
        let steps = Snapshot::of(live).ok().as_ref().and_then(saved_steps);
        steps.is_some() && steps == self.carried_step
    }

    fn restore(&mut self, group: &Group, state: &mut S) -> Result<()> {
        let steps = self.held.as_ref().map_or(0, |held| held.steps);
        let mut offers = vec![[0; 3]; group.size()];
        group.all_gather(&[self.lineage, steps, self.is_torn.into()], offers.as_flattened_mut())?;
        let lineage = offers.iter().map(|&[lineage, ..]| lineage).max().unwrap_or(0);
        let is_current = |offer: &[u64; 3]| offer[0] == lineage;
        let steps = Vec::from_iter(offers.iter().map(|it| if is_current(it) { it[1] } else { 0 }));
        let newest = steps.iter().copied().max().unwrap_or(0);

        self.carried_step =
            if newest > 0 { self.carry(group, state, &steps, newest)? } else { None };
        if self.carried_step.is_some() {
            self.lineage = lineage;
            return Ok(());
        }
        let was_torn = offers.iter().any(|offer| is_current(offer) && offer[2] == 1);
        if (newest > 0 || was_torn) && group.rank() == 0 {
            warn(
                "a part of the training's state was lost with a rank, so it goes back to its last \
                 checkpoint, or with none to its start",
            );
        }
        if group.generation().is_some() && saved_steps(&Snapshot::of(state)?).is_none() {
            return Err(Error::invalid("keeping a state", "it holds no trainer"));
        }
        self.lineage = group.generation().map_or(0, |it| it.number).max(lineage + 1);
        self.has_trained = true;
        Ok(())
    }

    /// Collective: loads the `newest` step or the one before it, and returns which, if either is
    /// whole. `steps` has what each rank holds. A failure leaves some ranks a step ahead of others.
    fn carry(
        &self,
        group: &Group,
        state: &mut S,
        steps: &[u64],
        newest: u64,
    ) -> Result<Option<u64>> {
        let fresh = Snapshot::of(state)?;
        let held = self.held.as_ref().map(|held| held.catalogue.clone());
        let own = Listing { held: held.unwrap_or_default(), wanted: Catalogue::of(&fresh) };
        let listings =
            group.all_gather_vecs(&serde_json::to_vec(&own).map_err(Error::external)?)?;
        let listings = listings.iter().map(|json| serde_json::from_slice(json));
        let listings: Vec<Listing> = listings.collect::<Result<_, _>>().map_err(Error::external)?;

        let candidates = [newest, newest - 1].into_iter().filter(|&step| step > 0);
        let mut plans = candidates.filter_map(|step| {
            let holders = Vec::from_iter((0..steps.len()).filter(|&rank| steps[rank] == step));
            Some((step, Plan::new(&listings, holders)?))
        });
        let Some((step, plan)) = plans.next() else { return Ok(None) };
        let gathered = exchange(group, &plan, self.held.as_ref(), &fresh)?;
        drop(fresh);
        state.load(&Restore::new(&gathered))?;
        // Until every rank has loaded its part, the old parts are the only whole copy.
        group.barrier()?;
        Ok(Some(step))
    }
}
