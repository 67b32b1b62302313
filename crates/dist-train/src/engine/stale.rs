//! A worker that runs ahead of its parameter servers.
//!
//! The servers take ordinary synchronous steps. The worker does its side of each in the
//! background (push the gradient, hear the totals, pull the weights), and meanwhile computes the
//! next gradients on the newest weights that have arrived. So a slow worker or link holds the
//! others up only when it falls more than the staleness behind.

use std::collections::VecDeque;
use std::sync::Arc;

use dist_comm::Group;
use dist_core::{Element, Error, Result};

use super::step::Work;
use super::{Engine, Objective, Step};
use crate::background::Background;
use crate::block::Block;
use crate::device::{DeviceBuffer, Transport};
use crate::gradients::{Sums, interrupted};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::stats::Meter;

/// One step on its way to the servers and back.
struct InFlight<D: Transport> {
    sums: Sums<D>,
    work: Work,
    /// The new weights of each trained flat.
    weights: Vec<D::Buffer>,
}

pub(super) struct Ahead<D: Transport> {
    spare_sums: Vec<Sums<D>>,
    in_flight: VecDeque<Background<InFlight<D>>>,
    /// The last step that has come back.
    newest: Step,
}

impl<D: Transport> Ahead<D> {
    /// Collective. `None` on a server, and in a synchronous run.
    pub(super) fn new(mesh: &Mesh, layout: &Arc<Layout>, device: &D) -> Result<Option<Self>> {
        if mesh.config.staleness == 0 {
            return Ok(None);
        }
        let spare_sums = (0..=mesh.config.staleness).map(|_| Sums::new(mesh, layout, device));
        let spare_sums = spare_sums.collect::<Result<_>>()?;
        let ahead = Self { spare_sums, in_flight: VecDeque::new(), newest: Step::default() };
        Ok((mesh.data.rank() < mesh.workers()).then_some(ahead))
    }
}

impl<D: Transport> Engine<D> {
    pub(super) fn step_ahead(
        &mut self,
        blocks: &mut [impl Block<D>],
        objective: &mut dyn Objective<D>,
    ) -> Result<Step> {
        self.receive(blocks, self.mesh.config.staleness)?;
        let work = self.compute_gradients(blocks, objective)?;
        let Self { mesh, device, layout, sums, ahead: Some(ahead), .. } = self else {
            return Err(interrupted());
        };
        let weights =
            layout.trained_flats().map(|(_, flat)| device.scratch(D::Real::DTYPE, flat.len));
        let weights = weights.collect::<Result<_>>()?;
        let spare = ahead.spare_sums.pop().ok_or_else(interrupted)?;
        let step = InFlight { sums: std::mem::replace(sums, spare), work, weights };
        let world = mesh.world.clone();
        let data = mesh.data.clone();
        let layout = layout.clone();
        // With servers there is no pipeline, so its group lends an idle background thread.
        let deliver = move |device: &D, _: &Group, step: &mut InFlight<D>| {
            step.deliver(device, &world, &data, &layout)
        };
        ahead.in_flight.push_back(Background::start(device, &mesh.pipeline, step, deliver));
        self.progress.steps += 1;
        Ok(ahead.newest)
    }

    /// Takes in the steps that have come back, and waits until at most `allowed` have not. Returns
    /// the last that it took in.
    fn receive(&mut self, blocks: &mut [impl Block<D>], allowed: usize) -> Result<Option<Step>> {
        let mut last = None;
        while let Some(ahead) = &mut self.ahead {
            ahead.newest = last.unwrap_or(ahead.newest);
            let is_overdue = ahead.in_flight.len() > allowed;
            let Some(oldest) =
                ahead.in_flight.pop_front_if(|oldest| is_overdue || oldest.is_done())
            else {
                break;
            };
            let InFlight { sums, work, weights } = self.meter.wait("servers", || oldest.wait())?;
            ahead.spare_sums.push(sums);
            let decision = self.decide(&work)?;
            self.record(&decision);
            if decision.step.applied {
                self.replace_weights(blocks, &weights)?;
            }
            last = Some(decision.step);
        }
        Ok(last)
    }

    /// Waits until the parameter servers have applied all of this worker's steps. It returns the
    /// last of them, or `None` if none was outstanding. Only a run with a
    /// [staleness](crate::Config::staleness) needs it, before its weights are saved, read or
    /// replaced.
    pub fn settle(&mut self, blocks: &mut [impl Block<D>]) -> Result<Option<Step>> {
        let result = self.receive(blocks, 0);
        self.is_torn |= result.is_err();
        self.or_abort(result)
    }

    pub(super) fn require_settled(&self) -> Result<()> {
        if self.ahead.as_ref().is_none_or(|ahead| ahead.in_flight.is_empty()) {
            return Ok(());
        }
        Err(Error::invalid(
            "the trainer's weights",
            "steps are still with the servers; call `settle` first",
        ))
    }
}

impl<D: Transport> InFlight<D> {
    /// The collectives that a synchronous worker makes after its passes.
    fn deliver(&mut self, device: &D, world: &Group, data: &Group, layout: &Layout) -> Result<()> {
        self.sums.finish(&mut Meter::default())?;
        self.work.totals.add_up(world)?;
        if !self.work.gradient_norm().is_finite() {
            return Ok(());
        }
        let mut flats = layout.trained_flats().zip(&mut self.weights);
        flats.try_for_each(|((_, flat), weights)| {
            device.all_gather(data, weights.view_mut(), &flat.shards)
        })
    }
}
