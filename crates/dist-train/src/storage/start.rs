//! Gives every rank rank 0's first values.

use dist_comm::scheduler::{Limits, Operation, Scheduler};
use dist_comm::{Group, ReduceOp};
use dist_core::{Parameters, Real, Result, Role};

use super::{STATISTICS, Storage, buffers};
use crate::agreement::same_everywhere;

impl<M: Parameters<T>, T: Real> Storage<M, T> {
    /// Collective: for the buffers, and the parameters with these `roles`, which must include the
    /// statistics. The ranks must be known to list the same weights.
    pub(crate) fn start_equal(&mut self, world: &Group, roles: &[Role]) -> Result<()> {
        let statistics = self
            .entries(STATISTICS)
            .map(|it| (it.spec.name.clone(), format!("{:?}", it.spec.shape)));
        same_everywhere(world, "running statistics", &statistics.collect())?;
        buffers::start_equal(&mut self.model, world)?;
        self.saves_buffers = world.rank() == 0;
        if world.size() > 1 {
            let differs = self.find_differences(world, roles)?;
            self.broadcast(world, roles, &differs)?;
        }
        self.remember_statistics()
    }

    /// Collective: for each parameter, whether any rank's values differ from rank 0's. Weights
    /// that every rank has read from one file do not, and so need not travel.
    fn find_differences(&mut self, world: &Group, roles: &[Role]) -> Result<Vec<bool>> {
        let mut hashes = vec![[0; blake3::OUT_LEN]; self.entries.len()];
        self.visit(roles, |number, _, values| {
            hashes[number] = blake3::hash(bytemuck::cast_slice(values)).into();
            Ok(())
        })?;
        let mut first = hashes.clone();
        world.broadcast(first.as_flattened_mut(), 0)?;
        let mut differs =
            Vec::from_iter(hashes.iter().zip(&first).map(|(own, first)| u8::from(own != first)));
        world.all_reduce(&mut differs, ReduceOp::Max)?;
        Ok(differs.into_iter().map(|flag| flag == 1).collect())
    }

    fn broadcast(&mut self, world: &Group, roles: &[Role], chosen: &[bool]) -> Result<()> {
        // Ranks may visit in different orders, so no collective can run inside a visit.
        let mut copies = vec![None; chosen.len()];
        self.visit(roles, |number, _, values| {
            copies[number] = chosen[number].then(|| values.to_vec());
            Ok(())
        })?;
        // A model has many small tensors, which the scheduler sends together.
        let mut scheduler = Scheduler::new(world, Limits::default());
        let queue =
            |copy: Option<_>| Some(scheduler.queue(0, Operation::Broadcast { root: 0 }, copy?));
        let tickets: Vec<_> = copies.into_iter().map(queue).collect();
        let wait = |ticket: Option<_>| ticket.map(|ticket| scheduler.wait(ticket)).transpose();
        let received = tickets.into_iter().map(wait).collect::<Result<Vec<_>, _>>()?;
        self.visit(roles, |number, _, values| {
            received[number].iter().for_each(|first| values.copy_from_slice(first));
            Ok(())
        })
    }
}
