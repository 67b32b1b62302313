mod passes;
mod replica;
mod segment;
mod segmented;
mod stages;
mod stale;
mod task;
mod weights;

use std::fmt;

use dist_comm::Group;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Layer, Loss, LossSum, Profiler, Real, Result};

use self::passes::Batch;
use self::replica::Replica;
pub use self::segment::{Backward, Segment};
pub use self::segmented::Segmented;
use self::stale::Ahead;
pub use self::task::Task;
use crate::{Config, Dataset, Mesh, Stats, Step};

/// Trains a sequence of [`Layer`]s on a [`Mesh`]. It allocates the weights, gradients and optimizer
/// state of this rank's part of the model alone. The [crate's page](crate) has an example.
///
/// As a [`State`] it saves everything that later steps depend on, and loads on any layout.
pub struct Trainer<T: Real = f32> {
    world: Group,
    replica: Replica<T>,
    /// On a worker that may run ahead of its servers.
    ahead: Option<Ahead<T>>,
}

impl<T: Real> fmt::Debug for Trainer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("steps", &self.steps()).finish_non_exhaustive()
    }
}

impl<T: Real> Trainer<T> {
    /// Collective: checks that every rank has the same model, and draws its first weights. Every
    /// rank passes all the layers, which hold no storage.
    pub fn new(mesh: Mesh, layers: Vec<Box<dyn Layer<T>>>) -> Result<Self> {
        let world = mesh.world.clone();
        let built = Replica::new(mesh, layers).and_then(|replica| {
            Ok(Self { world: world.clone(), ahead: Ahead::new(&replica.engine)?, replica })
        });
        Mesh::or_abort(&world, built)
    }

    /// Checks that `layers` can be cut as `config` asks, without any rank or storage.
    pub fn check(config: &Config, layers: &[Box<dyn Layer<T>>]) -> Result<()> {
        stages::cut(config, layers).map(drop)
    }

    /// Collective: compresses gradients with a codec of your own, in place of the configured one.
    #[cfg(feature = "compress")]
    pub fn with_codec(mut self, codec: dist_compress::PayloadCodec<T>) -> Result<Self> {
        let result = self.replica.engine.compress(codec);
        Mesh::or_abort(&self.world, result).map(|()| self)
    }

    /// Collective: one step on the global `batch` of samples of `data`, which every rank passes whole.
    ///
    /// With a [staleness](Config::staleness), a worker may return before its gradient has been
    /// applied. It then gets the newest step that the servers have reported.
    pub fn step(
        &mut self,
        data: &dyn Dataset,
        batch: &[usize],
        loss: &dyn Loss<T>,
    ) -> Result<Step> {
        let batch = Batch { data, samples: batch, loss };
        let metering = self.replica.engine.start_metering();
        let result = match &mut self.ahead {
            Some(ahead) => ahead.step(&mut self.replica, batch),
            None => self.replica.step(batch),
        };
        self.replica.engine.end_metering(metering);
        Mesh::or_abort(&self.world, result)
    }

    /// Collective: the loss of `samples`, with dropout off. The ranks share the work.
    pub fn evaluate(
        &mut self,
        data: &dyn Dataset,
        samples: &[usize],
        loss: &dyn Loss<T>,
    ) -> Result<LossSum> {
        let result =
            self.settle().and_then(|_| self.replica.evaluate(Batch { data, samples, loss }));
        Mesh::or_abort(&self.world, result)
    }

    /// Collective: shows every rank the name, shape and values of each whole parameter, in name
    /// order. Only one is in memory at a time.
    pub fn visit_weights(
        &mut self,
        mut visitor: impl FnMut(&str, &[usize], &[T]) -> Result<()>,
    ) -> Result<()> {
        let result = self.settle().and_then(|_| {
            let Replica { engine, store, .. } = &self.replica;
            engine.layout.parameters.iter().enumerate().try_for_each(|(index, parameter)| {
                visitor(
                    parameter.name(),
                    &parameter.spec.shape,
                    &store.assemble(&engine.mesh, index)?,
                )
            })
        });
        Mesh::or_abort(&self.world, result)
    }

    /// Replaces the weights with the tensors of their names in `from`, and changes nothing else.
    pub fn load_weights(&mut self, from: &Restore<'_>) -> Result<()> {
        self.settle()?;
        self.replica.store.load(from)
    }

    /// Waits until the servers have applied this worker's every step, and returns the last if it
    /// had to. Only a run with a [staleness](Config::staleness) needs it, before it is saved.
    pub fn settle(&mut self) -> Result<Option<Step>> {
        let result = self.ahead.as_mut().map_or(Ok(None), |ahead| ahead.settle(&mut self.replica));
        Mesh::or_abort(&self.world, result)
    }

    /// Steps so far, the skipped ones and those before a resume included.
    pub fn steps(&self) -> u64 {
        self.replica.engine.progress.steps
    }

    /// The steps that were applied.
    pub fn updates(&self) -> u64 {
        self.replica.engine.progress.updates
    }

    /// What this rank's steps have cost.
    pub fn stats(&self) -> Stats {
        self.replica.engine.meter.stats
    }

    /// The timers of a step's parts. They start switched off.
    pub fn profiler(&self) -> &Profiler {
        &self.replica.engine.meter.profiler
    }
}

impl<T: Real> State for Trainer<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.ahead.as_ref().map_or(Ok(()), Ahead::require_settled)?;
        self.replica.engine.save(to)?;
        to.nest("model", |to| self.replica.store.save(to))
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.settle()?;
        self.replica.engine.load(from)?;
        self.replica.store.load(&from.nest("model"))
    }
}
