//! The one engine under [`Trainer`](crate::Trainer), [`DataParallel`](crate::DataParallel) and
//! [`Segmented`](crate::Segmented), for those who bring a device or a kind of model of their own.
//!
//! | seam | it decides |
//! |---|---|
//! | [`Device`] | where weights, gradient sums and optimizer state live |
//! | [`Transport`] | how they travel between ranks |
//! | [`Block`] | what the model computes |
//! | [`Objective`] | what a step's inputs and its loss are |
//! | [`UpdateRule`](crate::UpdateRule) | how a gradient changes the weights |

mod commit;
mod decision;
mod objective;
mod passes;
mod stages;
mod stale;
mod state;
mod step;
mod unreached;

use std::fmt;
use std::sync::Arc;

use dist_amp::LossScaler;
use dist_comm::Group;
use dist_core::state::{Restore, State};
use dist_core::{Error, Health, Profiler, Result, ThreadPool};
use serde::{Deserialize, Serialize};

pub use self::decision::Step;
pub use self::objective::Objective;
use self::stages::Stage;
pub(crate) use self::stages::cut_into_stages;
use self::stale::Ahead;
pub(crate) use self::state::saved_steps;
pub use crate::block::{Block, Borrower, Declaration, Gradients, Holding, Lent, Pass};
use crate::config::{Config, refuse};
pub use crate::device::{Cpu, CpuBuffer, Device, DeviceBuffer, Transport, View, ViewMut};
use crate::gradients::Sums;
use crate::layout::{Layout, parameter_error};
use crate::mesh::Mesh;
use crate::optimizer::Optimizer;
use crate::stats::{Meter, Stats};
use crate::weights::Store;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Progress {
    /// Steps tried, skipped ones included. It seeds the sampler and dropout.
    steps: u64,
    /// Steps applied, which the learning-rate schedule counts.
    updates: u64,
}

/// Trains a sequence of [`Block`]s on a [`Mesh`]. It owns this rank's part of the weights, of the
/// gradient sums and of the optimizer's state, on the device `D`. The blocks stay the caller's,
/// who passes the same ones to every call.
///
/// An error from a collective call ends the job on every rank. A step that fails before it has
/// been decided on changes nothing, so an engine on a new mesh that loads this one's state can
/// take the step again, as [`run_elastic`](crate::run_elastic) has it do. One that fails while the
/// weights are being updated leaves a state that refuses to be saved.
///
/// As a [`State`] it saves all that later steps depend on, but for the weights that blocks hold.
pub struct Engine<D: Transport> {
    mesh: Mesh,
    device: D,
    threads: ThreadPool,
    meter: Meter,
    layout: Arc<Layout>,
    stages: Vec<Stage>,
    store: Store<D>,
    sums: Sums<D>,
    optimizer: Optimizer<D>,
    progress: Progress,
    scaler: LossScaler,
    health: Health,
    /// On a worker that may run ahead of its servers.
    ahead: Option<Ahead<D>>,
    /// Whether a failure has left the weights between two steps, so that they must not be saved.
    is_torn: bool,
    /// Whether the last step's totals said that ranks wait to join the job.
    must_regroup: bool,
}

impl<D: Transport> fmt::Debug for Engine<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Engine");
        fields.field("mesh", &self.mesh).field("steps", &self.steps()).finish_non_exhaustive()
    }
}

impl<D: Transport> Engine<D> {
    /// Collective: creates the engine. It checks that every rank has the same model, and draws the
    /// initial values of the weights that the engine holds. Every rank passes all the blocks.
    pub fn new(mesh: Mesh, device: D, blocks: &[impl Block<D>]) -> Result<Self> {
        let world = mesh.world.clone();
        let declared: Vec<_> = blocks.iter().map(Block::declare).collect();
        Mesh::or_abort(&world, Self::set_up(mesh, device, &declared))
    }

    fn set_up(mesh: Mesh, device: D, declared: &[Declaration]) -> Result<Self> {
        let config = &mesh.config;
        check_holding(config, declared)?;
        let stages =
            cut_into_stages(config, &Vec::from_iter(declared.iter().map(|block| block.cost)))?;
        let block_ranks = stages.iter().flat_map(|stage| stage.blocks.clone().map(|_| stage.rank));
        let layout =
            Arc::new(Layout::new::<D::Real>(&mesh, declared, &Vec::from_iter(block_ranks))?);
        // Every rank asks, since only some may have been given a number.
        let cores = mesh.world.resources()?.cores;
        #[cfg_attr(not(feature = "compress"), expect(unused_mut))]
        let mut engine = Self {
            threads: ThreadPool::new(if config.threads > 0 { config.threads } else { cores })?,
            meter: Meter::default(),
            store: Store::new(&mesh, &layout, &device)?,
            sums: Sums::new(&mesh, &layout, &device)?,
            optimizer: Optimizer::new(&layout, &device)?,
            progress: Progress::default(),
            scaler: config.loss_scaler()?,
            health: Health::default(),
            ahead: Ahead::new(&mesh, &layout, &device)?,
            is_torn: false,
            must_regroup: false,
            mesh,
            device,
            layout,
            stages,
        };
        #[cfg(feature = "compress")]
        if engine.mesh.config.compress != dist_compress::Compression::NONE {
            engine.set_codec(dist_compress::PayloadCodec::new(engine.mesh.config.compress))?;
        }
        Ok(engine)
    }

    /// Collective: compresses gradients with a codec of your own, in place of the configured one.
    /// It fails with ZeRO-2 or ZeRO-3, tensor parallelism or parameter servers.
    #[cfg(feature = "compress")]
    pub fn set_codec(&mut self, codec: dist_compress::PayloadCodec<D::Real>) -> Result<()> {
        let config = &self.mesh.config;
        let result = config.allows_compression().and_then(|()| {
            self.sums.buckets().map_or(Ok(()), |buckets| buckets.compress(config, codec))
        });
        self.or_abort(result)
    }

    /// Collective: shows every rank the name, shape and values of each whole parameter that the
    /// engine holds, in name order. Only one is in memory at a time.
    pub fn visit_weights(
        &self,
        mut visitor: impl FnMut(&str, &[usize], &[D::Real]) -> Result<()>,
    ) -> Result<()> {
        let mut held =
            self.layout.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_held);
        let result = self.require_settled().and_then(|()| {
            held.try_for_each(|(index, parameter)| {
                visitor(
                    parameter.name(),
                    &parameter.spec.shape,
                    &self.store.assemble(&self.mesh, index)?,
                )
            })
        });
        self.or_abort(result)
    }

    /// Replaces the weights that the engine holds with the tensors of their names in `from`, and
    /// changes nothing else.
    pub fn load_weights(&mut self, from: &Restore<'_>) -> Result<()> {
        self.require_settled()?;
        self.store.load(from)
    }

    /// Collective: replaces the weights whose names are `chosen` with the tensors of those names in
    /// `from`. The ranks of a host then hold one copy of the frozen weights between them, if the
    /// device can do that.
    pub fn load_pretrained(
        &mut self,
        from: &Restore<'_>,
        chosen: impl Fn(&str) -> bool,
    ) -> Result<()> {
        self.or_abort(self.require_settled())?;
        let Self { mesh, layout, store, .. } = self;
        let result = store.load_shared(mesh, from, |index| chosen(layout.parameters[index].name()));
        self.or_abort(result)
    }

    /// Replaces one parameter that the engine holds with `values`, which every rank passes whole.
    /// It fails if the engine holds no parameter called `name`, or if the number of values is
    /// wrong.
    pub fn set_weights(&mut self, name: &str, values: &[D::Real]) -> Result<()> {
        self.require_settled()?;
        let index = self.layout.find(name).filter(|&index| self.layout.parameters[index].is_held);
        let index =
            index.ok_or_else(|| parameter_error(name, "the engine holds none of this name"))?;
        let len = dist_core::element_count(&self.layout.parameters[index].spec.shape)?;
        Error::expect_equal(format_args!("elements of parameter `{name}`"), len, values.len())?;
        self.store.overwrite(
            |other| other == index,
            |part, held| {
                for run in part.parameter.runs(part.of_parameter.clone()) {
                    held[run.held.clone()]
                        .copy_from_slice(&values[run.logical_start..][..run.held.len()]);
                }
                Ok(())
            },
        )
    }

    /// Returns whether the block at this index is in one of this rank's pipeline stages. It panics
    /// if there is no such block.
    pub fn runs(&self, block: usize) -> bool {
        self.layout.runs(block)
    }

    /// Returns the number of steps so far, the skipped ones and those before a resume included.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// Returns the number of steps that updated the weights, which the learning-rate schedule
    /// counts. Skipped steps are left out.
    pub fn updates(&self) -> u64 {
        self.progress.updates
    }

    /// Returns the time, traffic and activation memory that this rank's steps have cost.
    pub fn stats(&self) -> Stats {
        self.meter.stats
    }

    /// Returns the profiler that times the parts of a step. It starts switched off.
    pub fn profiler(&self) -> &Profiler {
        &self.meter.profiler
    }

    /// Runs `work` on one of this rank's compute threads. There a kernel's first task runs at once
    /// instead of after a wake-up, and a framework that uses rayon keeps to those threads.
    pub fn on_threads<R: Send>(&mut self, work: impl FnOnce(&mut Self) -> R + Send) -> R {
        match self.threads.threads() {
            1 => work(self),
            _ => self.threads.clone().run(|| work(self)),
        }
    }

    /// Brings this rank's [copies](Holding::Copied) of the weights up to date now, and not at the
    /// start of the next pass. Under ZeRO-3 it is collective.
    pub(crate) fn load_copies(&mut self, blocks: &mut [impl Block<D>]) -> Result<()> {
        let own = Vec::from_iter((0..blocks.len()).filter(|&block| self.runs(block)));
        let result = own.iter().enumerate().try_for_each(|(place, &block)| {
            self.store.fetch(&self.meter, block, own.get(place + 1).copied())?;
            blocks[block].load(&Vec::from_iter(self.store.of(block)))
        });
        self.store.release();
        self.store.is_copied = result.is_ok();
        result
    }

    /// Has the next pass load the copies again, since something else has written to them.
    pub(crate) fn forget_copies(&mut self) {
        self.store.is_copied = false;
    }

    /// Adds to [`Stats::bytes_from_device`]. A front's step does more than the engine's.
    pub(crate) fn count_downloads(&mut self, bytes: u64) {
        self.meter.stats.bytes_from_device += bytes;
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    pub(crate) fn config(&self) -> &Config {
        &self.mesh.config
    }

    pub(crate) fn world(&self) -> &Group {
        &self.mesh.world
    }

    pub(crate) fn or_abort<R>(&self, result: Result<R>) -> Result<R> {
        Mesh::or_abort(&self.mesh.world, result)
    }
}

/// What a model cannot have if it is one block that holds its own weights.
fn check_holding(config: &Config, declared: &[Declaration]) -> Result<()> {
    let is_owned = declared.iter().any(|block| block.holding == Holding::Owned);
    refuse(&[
        (
            is_owned && declared.len() > 1,
            "the model",
            "a block that owns its weights must be the only one",
        ),
        (
            is_owned && config.zero == 3,
            "zero 3",
            "a model in one piece needs all its weights at once; cut it into segments or layers",
        ),
        (
            is_owned && config.stages > 1,
            "stages",
            "a model in one piece has no place to be cut; cut it into segments or layers",
        ),
        (
            is_owned && config.recompute,
            "recompute",
            "a model in one piece would compute all its activations again at once, which saves \
             nothing; cut it into segments or layers",
        ),
    ])
}
