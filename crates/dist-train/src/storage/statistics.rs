//! Running statistics, such as a batch norm's, which forward passes change.

use std::collections::BTreeMap;

use dist_comm::{Group, ReduceOp};
use dist_core::{Parameters, Real, Result};

use super::{STATISTICS, Storage};
use crate::config::{Config, refuse};
use crate::engine::Step;
use crate::mesh::Mesh;

impl<M: Parameters<T>, T: Real> Storage<M, T> {
    pub(super) fn check_statistics(&self, config: &Config) -> Result<()> {
        let has_some = self.entries(STATISTICS).next().is_some();
        refuse(&[
            (
                has_some && config.recompute,
                "recompute with running statistics",
                "the second forward pass would move them again",
            ),
            (
                has_some && config.staleness > 0,
                "staleness with running statistics",
                "all ranks average them after each step, so none could run ahead",
            ),
        ])
    }

    /// Notes the present statistics as those that all ranks have.
    pub(super) fn remember_statistics(&mut self) -> Result<()> {
        let mut agreed = BTreeMap::new();
        self.visit(STATISTICS, |number, _, values| {
            agreed.insert(number, values.to_vec());
            Ok(())
        })?;
        self.agreed = agreed;
        Ok(())
    }

    /// Collective: gives every rank the same statistics after a step, and passes its outcome on.
    /// One that failed or was skipped may have overflowed into them, so its changes are undone.
    pub(crate) fn after_step(&mut self, world: &Group, step: Result<Step>) -> Result<Step> {
        let agreed = self.agree(world, step.as_ref().is_ok_and(|step| step.applied));
        Mesh::or_abort(world, step.and_then(|step| agreed.map(|()| step)))
    }

    /// Undoes what an evaluation did to the statistics.
    pub(crate) fn after_evaluation(&mut self, world: &Group) -> Result<()> {
        Mesh::or_abort(world, self.agree(world, false))
    }

    fn agree(&mut self, world: &Group, applied: bool) -> Result<()> {
        if self.agreed.is_empty() {
            return Ok(());
        }
        let mut agreed = self.agreed.clone();
        if applied {
            self.average(world, &mut agreed)?;
        }
        self.visit(STATISTICS, |number, _, values| {
            values.copy_from_slice(&agreed[&number]);
            Ok(())
        })?;
        self.agreed = agreed;
        Ok(())
    }

    /// Only the ranks that changed a statistic count: not one that had no micro-batch, nor one
    /// whose pipeline stages lack that layer, nor one whose values are not all finite.
    fn average(&mut self, world: &Group, agreed: &mut BTreeMap<usize, Vec<T>>) -> Result<()> {
        // For each statistic, how many ranks changed it, and then the sum of their values.
        let mut records = BTreeMap::new();
        self.visit(STATISTICS, |number, _, values| {
            let changed = *values != agreed[&number] && values.iter().all(|it| it.is_finite());
            let record = std::iter::once(1.0).chain(values.iter().map(|value| value.as_f64()));
            records.insert(number, Vec::from_iter(record.map(|it| if changed { it } else { 0.0 })));
            Ok(())
        })?;
        let mut sums: Vec<f64> = records.into_values().flatten().collect();
        world.all_reduce(&mut sums, ReduceOp::Sum)?;
        let mut sums = sums.into_iter();
        for values in agreed.values_mut() {
            let ranks = sums.next().unwrap_or_default();
            for (value, sum) in values.iter_mut().zip(&mut sums) {
                *value = if ranks > 0.0 { T::of(sum / ranks) } else { *value };
            }
        }
        Ok(())
    }
}
