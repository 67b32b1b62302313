use std::collections::BTreeMap;

use dist_comm::{Group, ReduceOp};
use dist_core::{Parameters, Real, Result};

use super::{Adopted, STATISTICS};

impl<M: Parameters<T>, T: Real> Adopted<M, T> {
    /// Collective: gives every rank the same running statistics after a step. One that was not
    /// `applied` may have overflowed into them, so it leaves them as they were before it.
    pub(crate) fn settle_statistics(&mut self, world: &Group, applied: bool) -> Result<()> {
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
    /// whose pipeline stages lack that layer.
    fn average(&mut self, world: &Group, agreed: &mut BTreeMap<usize, Vec<T>>) -> Result<()> {
        // For each statistic, how many ranks changed it, and then the sum of their values.
        let mut records = BTreeMap::new();
        self.visit(STATISTICS, |number, _, values| {
            let changed = *values != agreed[&number];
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
