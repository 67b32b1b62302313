//! One rank's part of the model, and a synchronous step on it.

use dist_core::{Context, Error, Layer, LossSum, Mode, RandomKey, Real, Result, Role};

use super::passes::{Batch, Passes, Training, Waiting};
use super::stages::{self, Cuts};
use super::weights::Store;
use crate::assignment::Assignment;
use crate::engine::{Engine, Work};
use crate::gradients::Attempt;
use crate::layout::Layout;
use crate::tally::Tally;
use crate::{Mesh, Step};

pub(super) struct Replica<T: Real> {
    layers: Vec<Box<dyn Layer<T>>>,
    cuts: Cuts,
    pub(super) engine: Engine<T>,
    pub(super) store: Store<T>,
}

impl<T: Real> Replica<T> {
    pub(super) fn new(mesh: Mesh, layers: Vec<Box<dyn Layer<T>>>) -> Result<Self> {
        let cuts = stages::cut(&mesh.config, &layers)?;
        let layer_ranks =
            cuts.iter().flat_map(|(layers, rank)| layers.clone().map(|_| *rank)).collect();
        let declared: Vec<_> = layers.iter().map(|layer| layer.parameters()).collect();
        if let Some(spec) = declared.iter().flatten().find(|spec| spec.role == Role::Statistic) {
            let reason = "a layer cannot change what it borrows, so it can have no statistic";
            return Err(Error::invalid(format_args!("parameter `{}`", spec.name), reason));
        }
        let layout = Layout::new::<T>(&mesh, &declared, layer_ranks)?;
        let engine = Engine::new(mesh, layout)?;
        Ok(Self { store: Store::new(&engine)?, layers, cuts, engine })
    }

    pub(super) fn step(&mut self, batch: Batch<'_, T>) -> Result<Step> {
        let work = self.compute_gradients(batch)?;
        let step = self.engine.decide(work)?;
        if step.applied {
            self.store.update(&mut self.engine)?;
        }
        Ok(step)
    }

    pub(super) fn compute_gradients(&mut self, batch: Batch<'_, T>) -> Result<Work<T>> {
        let mut work = self.engine.begin(batch.samples, batch.data.nominal_weight())?;
        self.run_passes(batch, &mut work.tally, Some((work.attempt, work.seed)))?;
        Ok(work)
    }

    pub(super) fn evaluate(&mut self, batch: Batch<'_, T>) -> Result<LossSum> {
        let mut tally =
            Tally::new(self.engine.progress.steps, batch.samples, batch.data.nominal_weight());
        // Evaluation is no part of what the steps cost.
        let meter = std::mem::take(&mut self.engine.meter);
        let result = meter.wait("evaluate", || self.run_passes(batch, &mut tally, None));
        self.engine.meter = meter;
        result?;
        tally.add_up(&self.engine.mesh.world)?;
        Ok(tally.loss())
    }

    /// Runs this rank's micro-batches. `training` has the step and the seed of its backward passes.
    fn run_passes(
        &mut self,
        batch: Batch<'_, T>,
        tally: &mut Tally,
        training: Option<(Attempt, T)>,
    ) -> Result<()> {
        let Engine { mesh, layout, pool, threads, meter, gradients, progress, .. } =
            &mut self.engine;
        let (mode, step) =
            training.map_or((Mode::Evaluate, progress.steps), |(it, _)| (Mode::Train, it.step));
        let mut context = Context::new(mode, pool, threads);
        context.key = RandomKey::new(mesh.config.seed).named("layers").at(step);
        context.needs_input_gradients = false;
        let mut passes = Passes {
            mesh,
            layout,
            layers: &self.layers,
            cuts: &self.cuts,
            store: &mut self.store,
            meter,
            context,
            batch,
            assignment: Assignment::new(mesh, batch.samples.len()),
            tally,
            training: training.map(|(attempt, seed)| Training { gradients, attempt, seed }),
            waiting: Waiting::default(),
        };
        // From inside the pool, a kernel's first task runs at once instead of after a wake-up.
        match threads.threads() {
            1 => stages::run(mesh, &mut passes),
            _ => threads.run(|| stages::run(mesh, &mut passes)),
        }
    }
}
