use std::fmt;

use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Layer, Loss, LossSum, Real, Result, Tensor};

use super::engine_methods;
use super::layers::{DatasetObjective, Judge, LayerBlock};
use crate::config::Config;
use crate::data::{Batch, Batches, Dataset};
use crate::engine::{Cpu, Engine, Step, cut_into_stages};
use crate::mesh::Mesh;
use crate::totals::{LOSS_SUMS, read_loss};

/// Trains a sequence of [`Layer`]s on a [`Mesh`]. It allocates the weights, gradients and optimizer
/// state of this rank's part of the model alone. The [crate's page](crate) has an example.
///
/// As a [`State`] it saves everything that later steps depend on, and loads on any layout.
pub struct Trainer<T: Real = f32> {
    engine: Engine<Cpu<T>>,
    blocks: Vec<LayerBlock<T>>,
}

impl<T: Real> fmt::Debug for Trainer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trainer").field(&self.engine).finish()
    }
}

impl<T: Real> Trainer<T> {
    /// Collective: creates a trainer for `layers`. It checks that every rank has the same model,
    /// and draws the initial weights. Every rank passes all the layers, which hold no storage.
    pub fn new(mesh: Mesh, layers: Vec<Box<dyn Layer<T>>>) -> Result<Self> {
        let blocks = layers.into_iter().map(|layer| LayerBlock::new(layer, mesh.config.precision));
        let blocks: Vec<_> = Mesh::or_abort(&mesh.world, blocks.collect())?;
        Ok(Self { engine: Engine::new(mesh, Cpu::default(), &blocks)?, blocks })
    }

    /// Checks that `layers` can be cut as `config` asks, and that each pattern of its groups
    /// matches a parameter, without any rank or storage.
    pub fn check(config: &Config, layers: &[Box<dyn Layer<T>>]) -> Result<()> {
        let specs: Vec<_> = layers.iter().flat_map(|layer| layer.parameters()).collect();
        config.check_patterns(&Vec::from_iter(specs.iter().map(|spec| spec.name.as_str())))?;
        cut_into_stages(config, &Vec::from_iter(layers.iter().map(|layer| layer.cost()))).map(drop)
    }

    /// Collective: takes one optimizer step on the global `batch` of sample numbers of `data`,
    /// which every rank passes whole. An empty batch is an error.
    ///
    /// With a [staleness](Config::staleness), a worker may return before its gradient has been
    /// applied. It then gets the newest step that the servers have reported.
    pub fn step(
        &mut self,
        data: &dyn Dataset,
        batch: &[usize],
        loss: &dyn Loss<T>,
    ) -> Result<Step> {
        self.step_on(data, batch, loss)
    }

    /// Collective: takes one optimizer step on the next batch of `batches`, as [`Trainer::step`]
    /// does on a list of sample numbers.
    pub fn step_from<B: Batches>(
        &mut self,
        data: &dyn Dataset<B::Sample>,
        batches: &mut B,
        loss: &dyn Loss<T>,
    ) -> Result<Step> {
        self.engine.or_abort(batches.prepare(self.steps()))?;
        self.step_on(data, batches, loss)
    }

    fn step_on<B: Batch + ?Sized>(
        &mut self,
        data: &dyn Dataset<B::Sample>,
        batch: &B,
        loss: &dyn Loss<T>,
    ) -> Result<Step> {
        let precision = self.engine.config().precision;
        self.engine.on_threads(|engine| {
            let objective =
                &mut DatasetObjective { data, batch, judge: Judge::Loss(loss), precision };
            engine.step(&mut self.blocks, objective)
        })
    }

    /// Collective: returns the loss of all `samples`, with dropout off. The ranks share the work.
    pub fn evaluate(
        &mut self,
        data: &dyn Dataset,
        samples: &[usize],
        loss: &dyn Loss<T>,
    ) -> Result<LossSum> {
        let precision = self.engine.config().precision;
        let sums = self.engine.on_threads(|engine| {
            let objective =
                &mut DatasetObjective { data, batch: samples, judge: Judge::Loss(loss), precision };
            engine.evaluate(&mut self.blocks, objective, LOSS_SUMS)
        });
        sums.map(read_loss)
    }

    /// Collective: the totals over `samples` of `count` sums of your own, such as the cells of a
    /// confusion matrix, [the same on any layout](Engine::evaluate). Dropout is off.
    ///
    /// `measure` takes a micro-batch's outputs, targets and samples, and adds their terms to the
    /// sums.
    pub fn evaluate_sums<B: Batch + ?Sized>(
        &mut self,
        data: &dyn Dataset<B::Sample>,
        samples: &B,
        count: usize,
        mut measure: impl FnMut(&[Tensor], &[Tensor], &[B::Sample], &mut [f64]) -> Result<()> + Send,
    ) -> Result<Vec<f64>> {
        let precision = self.engine.config().precision;
        self.engine.on_threads(|engine| {
            let judge = Judge::<T, _>::Measure(&mut measure);
            engine.evaluate(
                &mut self.blocks,
                &mut DatasetObjective { data, batch: samples, judge, precision },
                count,
            )
        })
    }

    /// Collective: shows every rank the name, shape and values of each whole parameter, in name
    /// order. Only one is in memory at a time.
    pub fn visit_weights(
        &mut self,
        visitor: impl FnMut(&str, &[usize], &[T]) -> Result<()>,
    ) -> Result<()> {
        self.settle()?;
        self.engine.visit_weights(visitor)
    }

    /// Replaces the weights with the tensors of their names in `from`, and changes nothing else.
    pub fn load_weights(&mut self, from: &Restore<'_>) -> Result<()> {
        self.settle()?;
        self.engine.load_weights(from)
    }

    /// Collective: replaces the weights whose names are `chosen`, such as all but a new adapter's,
    /// with the tensors of those names in `from`. The ranks of a host then hold one copy of the
    /// frozen weights.
    pub fn load_pretrained(
        &mut self,
        from: &Restore<'_>,
        chosen: impl Fn(&str) -> bool,
    ) -> Result<()> {
        self.settle()?;
        self.engine.load_pretrained(from, chosen)
    }

    /// Waits until the parameter servers have applied all of this worker's steps. It returns the
    /// last of them, or `None` if none was outstanding. Only a run with a
    /// [staleness](Config::staleness) needs it, before it is saved.
    pub fn settle(&mut self) -> Result<Option<Step>> {
        self.engine.settle(&mut self.blocks)
    }

    engine_methods!(T);
}

impl<T: Real> State for Trainer<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.engine.save(to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.settle()?;
        self.engine.load(from)
    }
}
