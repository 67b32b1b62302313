//! A worker that runs ahead of its parameter servers.
//!
//! The servers take ordinary synchronous steps. The worker does its side of each in the
//! background (push the gradient, hear the verdict, pull the weights), and meanwhile computes the
//! next gradients on the newest weights that have arrived. So a slow worker or link holds the
//! others up only when it falls more than the staleness behind.

use std::collections::VecDeque;

use dist_comm::{Group, Pending};
use dist_core::{Buffer, Error, Real, Result};

use super::passes::Batch;
use super::replica::Replica;
use crate::Step;
use crate::engine::{Engine, Work};
use crate::gradients::Gradients;
use crate::layout::Layout;
use crate::stats::Meter;

/// One step on its way to the servers and back.
struct Parcel<T: Real> {
    gradients: Gradients<T>,
    work: Work<T>,
    /// Per segment, the new weights; nothing if it is frozen.
    weights: Vec<Buffer<T>>,
    outcome: Result<()>,
}

pub(super) struct Ahead<T: Real> {
    spare: Vec<Gradients<T>>,
    travelling: VecDeque<Pending<Parcel<T>>>,
    newest: Step,
}

impl<T: Real> Ahead<T> {
    /// Collective. `None` on a server, and in a synchronous run.
    pub(super) fn new(Engine { mesh, layout, pool, .. }: &Engine<T>) -> Result<Option<Self>> {
        if mesh.config.staleness == 0 {
            return Ok(None);
        }
        let spare = (0..=mesh.config.staleness).map(|_| Gradients::new(mesh, layout, pool));
        let ahead = Self {
            spare: spare.collect::<Result<_>>()?,
            travelling: VecDeque::new(),
            newest: Step::default(),
        };
        Ok((mesh.data.rank() < mesh.workers()).then_some(ahead))
    }

    pub(super) fn step(&mut self, replica: &mut Replica<T>, batch: Batch<'_, T>) -> Result<Step> {
        self.receive(replica, replica.engine.mesh.config.staleness)?;
        let work = replica.compute_gradients(batch)?;
        let Engine { mesh, layout, pool, gradients, .. } = &mut replica.engine;
        let spare = self.spare.pop().ok_or_else(crate::gradients::interrupted)?;
        let weights = layout
            .segments
            .iter()
            .map(|segment| pool.take(if segment.uses.is_empty() { 0 } else { segment.len }));
        let parcel = Parcel {
            gradients: std::mem::replace(gradients, spare),
            work,
            weights: weights.collect::<Result<_>>()?,
            outcome: Ok(()),
        };
        let (world, data, layout) = (mesh.world.clone(), mesh.data.clone(), layout.clone());
        // With servers there is no pipeline, so its group lends an idle background thread.
        self.travelling.push_back(mesh.pipeline.start(parcel, move |_, parcel| {
            parcel.outcome = parcel.deliver(&world, &data, &layout);
            Ok(())
        }));
        Ok(self.newest)
    }

    /// Takes in the steps that have come back, and waits until at most `allowed` have not.
    fn receive(
        &mut self,
        Replica { engine, store, .. }: &mut Replica<T>,
        allowed: usize,
    ) -> Result<()> {
        loop {
            let overdue = self.travelling.len() > allowed;
            let Some(pending) = self.travelling.pop_front_if(|oldest| overdue || oldest.is_done())
            else {
                return Ok(());
            };
            let Parcel { gradients, work, weights, outcome } =
                engine.meter.wait("servers", || pending.wait())?;
            outcome?;
            self.spare.push(gradients);
            self.newest = engine.conclude(&work)?;
            if self.newest.applied {
                store.overwrite(|segment, _, master| {
                    master[..weights[segment].len()].copy_from_slice(&weights[segment]);
                    Ok(())
                })?;
            }
        }
    }

    pub(super) fn settle(&mut self, replica: &mut Replica<T>) -> Result<Option<Step>> {
        let behind = !self.travelling.is_empty();
        self.receive(replica, 0)?;
        Ok(behind.then_some(self.newest))
    }

    pub(super) fn require_settled(&self) -> Result<()> {
        if self.travelling.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(
            "saving a trainer",
            "steps are still with the servers; call `settle` first",
        ))
    }
}

impl<T: Real> Parcel<T> {
    /// The calls that a synchronous worker makes in `Engine::decide` and `Store::update`.
    fn deliver(&mut self, world: &Group, data: &Group, layout: &Layout) -> Result<()> {
        self.gradients.finish(&mut Meter::default())?;
        self.work.tally.add_up(world)?;
        if self.work.gradient_norm().is_finite() {
            let trained = layout
                .segments
                .iter()
                .zip(&mut self.weights)
                .filter(|(segment, _)| !segment.uses.is_empty());
            for (segment, weights) in trained {
                data.all_gather_in_place(weights, &segment.shares)?;
            }
        }
        Ok(())
    }
}
