//! Carries a decision out: the update, and the gather of the shards that other ranks updated.

use dist_core::Result;

use super::decision::Decision;
use super::unreached::PATIENCE;
use super::{Engine, Step};
use crate::block::{Block, Holding, Lent};
use crate::device::{DeviceBuffer, Transport};

impl<D: Transport> Engine<D> {
    /// Collective.
    pub(super) fn commit(
        &mut self,
        blocks: &mut [impl Block<D>],
        decision: Decision,
    ) -> Result<Step> {
        self.progress.steps += 1;
        self.record(&decision);
        if decision.step.applied {
            self.is_torn = true;
            match self.layout.blocks[0].holding {
                Holding::Owned => self.update_lent(&mut blocks[0], &decision)?,
                _ => self.update_held(&decision)?,
            }
            self.is_torn = false;
        }
        Ok(decision.step)
    }

    /// All that a decision changes but the weights and the update rules' tensors.
    pub(super) fn record(&mut self, decision: &Decision) {
        self.progress.updates += u64::from(decision.step.applied);
        self.optimizer.count(&decision.chosen);
        if decision.step.applied && self.progress.updates == PATIENCE {
            self.warn_of_never_updated();
        }
        self.scaler = decision.scaler.clone();
        self.health = decision.health;
        if let Some(buckets) = self.sums.buckets() {
            buckets.end_step(decision.step.applied);
        }
    }

    fn update_held(&mut self, decision: &Decision) -> Result<()> {
        let Self { mesh, device, threads, meter, layout, store, sums, optimizer, .. } = self;
        meter.compute("optimizer", || {
            layout.trained_flats().try_for_each(|(number, flat)| {
                let gradient = sums.sum(flat.uses[0])?;
                let mut parts =
                    layout.parts(flat, &flat.updated).filter(|part| decision.chosen[part.index]);
                parts.try_for_each(|part| {
                    let weights = Lent::OnDevice(
                        store.master(number, &flat.updated).slice(part.of_range.clone()),
                    );
                    optimizer.update(
                        threads,
                        decision.rates,
                        part.index,
                        weights,
                        gradient.slice(part.of_range),
                    )
                })
            })
        })?;
        for (number, flat) in layout.trained_flats() {
            if mesh.config.shards_updates() && mesh.config.zero < 3 {
                let all = store.master(number, &(0..flat.len));
                meter.wait("gather", || device.all_gather(&mesh.data, all, &flat.shards))?;
            }
            meter.compute("optimizer", || store.refresh(number))?;
        }
        Ok(())
    }

    /// The block may lend its weights in any order, so no collective can run while it does. Shards
    /// therefore travel in the sums' spare memory, and the block lends its weights again for them.
    fn update_lent(&mut self, block: &mut impl Block<D>, decision: &Decision) -> Result<()> {
        let Self { mesh, device, threads, meter, layout, sums, optimizer, .. } = self;
        let is_sharded = mesh.config.shards_updates();
        let slots = &layout.blocks[0].slots;
        meter.compute("optimizer", || {
            block.lend(&mut |number, mut values| {
                let Some(used) = slots[number].gradient else { return Ok(()) };
                let index = slots[number].parameter;
                let flat = layout.flat_of(used);
                let part = layout.parts(flat, &flat.updated).find(|part| part.index == index);
                let Some(part) = part else { return Ok(()) };
                if decision.chosen[index] {
                    let gradient = sums.sum(used)?.slice(part.of_range.clone());
                    optimizer.update(
                        threads,
                        decision.rates,
                        index,
                        values.slice(part.of_parameter.clone()),
                        gradient,
                    )?;
                }
                if is_sharded {
                    let place = sums.spare(used)?.slice(flat.updated.clone()).slice(part.of_range);
                    values.slice(part.of_parameter).copy_to(device, place)?;
                }
                Ok(())
            })
        })?;
        if !is_sharded {
            return Ok(());
        }
        for (_, flat) in layout.trained_flats() {
            let all = sums.spare(flat.uses[0])?;
            meter.wait("gather", || device.all_gather(&mesh.data, all, &flat.shards))?;
        }
        block.lend(&mut |number, values| {
            let Some(used) = slots[number].gradient else { return Ok(()) };
            let all = sums.spare(used)?;
            values.copy_from(device, all.view().slice(slots[number].range.clone()))
        })
    }

    /// Takes new values for the weights of every trained flat, in the order of those.
    pub(super) fn replace_weights(
        &mut self,
        blocks: &mut [impl Block<D>],
        new: &[D::Buffer],
    ) -> Result<()> {
        let Self { device, layout, store, .. } = self;
        if layout.blocks[0].holding == Holding::Owned {
            // In a model of one block, each trained flat has one use, and they are in one order.
            let slots = &layout.blocks[0].slots;
            return blocks[0].lend(&mut |number, values| {
                let Some(used) = slots[number].gradient else { return Ok(()) };
                values.copy_from(device, new[used].view().slice(slots[number].range.clone()))
            });
        }
        layout.trained_flats().zip(new).try_for_each(|((number, flat), new)| {
            device.copy(new.view(), store.master(number, &(0..flat.len)))?;
            store.refresh(number)
        })
    }
}
