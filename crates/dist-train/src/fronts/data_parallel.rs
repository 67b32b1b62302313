use std::fmt;

use dist_amp::Precision;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{BoxError, DType, Error, LossSum, Parameters, RandomKey, Real, Result};
use parking_lot::Mutex;

use super::lone_collective::Watch;
use super::whole_model::{Closure, MicroBatch, Outline, WholeModel};
use super::{engine_methods, gather};
use crate::assignment::Assignment;
use crate::data::{Batch, Batches, read};
use crate::device::ModelDevice;
use crate::engine::{Engine, Step};
use crate::mesh::Mesh;
use crate::storage::{ALL, Storage, WEIGHTS};
use crate::totals::{LOSS_SUMS, read_loss, write_loss};

/// The name of the random keys of a step's micro-batches.
const TRAINING: &str = "micro-batches";

/// Data-parallel training of a model that keeps its own weights and runs its own backward pass,
/// like PyTorch's `DistributedDataParallel` together with its optimizer. It has all of
/// [`Config`](crate::Config) but what needs a model in pieces: ZeRO-3, stages, recomputation and
/// tensor parallelism. If the model is [on a device](Parameters::on_device), the gradient's sums
/// and the optimizer's state are too.
///
/// As a [`State`] it saves the model and the optimizer, and loads on any number of ranks.
///
/// ```
/// use dist_comm::{Options, run_ranks};
/// use dist_core::{LossSum, Parameter, Parameters, Result, Visitor};
/// use dist_train::{Config, DataParallel, Mesh};
///
/// struct Mean([f32; 1]);
///
/// impl Parameters for Mean {
///     fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
///         visitor(Parameter::new("mean", &[1], &mut self.0))
///     }
/// }
///
/// let fitted = run_ranks(2, &Options::default(), |group| -> Result<f32> {
///     let mut config = Config::default();
///     config.lr = 0.1;
///     let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, Mean([0.0]))?;
///     for _ in 0..200 {
///         trainer.step(&[1, 2, 3, 4, 5, 6, 7], |model, micro| {
///             let errors = micro.samples.iter().map(|&sample| model.0[0] - sample as f32);
///             let sum = errors.clone().map(|error| f64::from(error * error)).sum();
///             micro.add_gradient("mean", &[micro.loss_factor * 2.0 * errors.sum::<f32>()])?;
///             Ok(LossSum { sum, weight: micro.samples.len() as f64 })
///         })?;
///     }
///     Ok(trainer.model().0[0])
/// })?;
/// assert!((fitted[0] - 4.0).abs() < 0.05 && fitted[0] == fitted[1]);
/// # Ok::<(), dist_core::Error>(())
/// ```
pub struct DataParallel<M, T: Real = f32> {
    engine: Engine<ModelDevice<T>>,
    /// Visiting takes `&mut`, and saving has only `&`.
    storage: Mutex<Storage<M, T>>,
    nominal_weight: f64,
}

impl<M, T: Real> fmt::Debug for DataParallel<M, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DataParallel").field(&self.engine).finish()
    }
}

impl<M: Parameters<T>, T: Real> DataParallel<M, T> {
    /// Collective: creates a trainer for `model`. It checks that every rank has the same model, and
    /// gives them all rank 0's weights. It fails if the config needs a model in pieces, as ZeRO-3
    /// does.
    pub fn new(mesh: Mesh, model: M) -> Result<Self> {
        let world = mesh.world.clone();
        Mesh::or_abort(&world, Self::set_up(mesh, model))
    }

    fn set_up(mesh: Mesh, model: M) -> Result<Self> {
        let mut storage = Storage::new(model, &mesh.config)?;
        let has_bf16 = storage.entries(WEIGHTS).any(|entry| entry.dtype == DType::BF16);
        if mesh.config.precision == Precision::BF16 && !has_bf16 {
            let reason = "a model in one piece computes in the type of its own weights, and none is \
                          bf16; build it in bf16, cut it into segments, or leave the precision at f32";
            return Err(Error::invalid("precision bf16", reason));
        }
        let engine = Engine::new(mesh, storage.device.clone(), &WholeModel::idle(&mut storage))?;
        storage.start_equal(engine.world(), ALL)?;
        Ok(Self { engine, storage: storage.into(), nominal_weight: 1.0 })
    }

    /// Sets the [nominal weight](crate::Dataset::nominal_weight) of a sample: roughly its weight in
    /// the loss, such as its number of tokens. That keeps 16-bit gradients in range. The default
    /// is 1.
    pub fn with_nominal_weight(self, nominal_weight: f64) -> Self {
        Self { nominal_weight, ..self }
    }

    /// Collective: takes one optimizer step on the global `batch` of sample numbers, which every
    /// rank passes whole. An empty batch is an error.
    ///
    /// `pass` is called for each of this rank's micro-batches. It hands that micro-batch's
    /// gradients to [`MicroBatch::add_gradient`], and returns its loss. The profiler counts it as
    /// "backward". A collective call in it is an error unless all ranks have equally many
    /// micro-batches: see [`DataParallel::gather_rows`].
    pub fn step(
        &mut self,
        batch: &[usize],
        pass: impl FnMut(&mut M, &mut MicroBatch<'_, T>) -> Result<LossSum, BoxError>,
    ) -> Result<Step> {
        self.step_on(batch, pass)
    }

    /// Collective: takes one optimizer step on the next batch of `batches`, as
    /// [`DataParallel::step`] does on a list of sample numbers.
    pub fn step_from<B: Batches>(
        &mut self,
        batches: &mut B,
        pass: impl FnMut(&mut M, &mut MicroBatch<'_, T, B::Sample>) -> Result<LossSum, BoxError>,
    ) -> Result<Step> {
        self.engine.or_abort(batches.prepare(self.steps()))?;
        self.step_on(batches, pass)
    }

    fn step_on<B: Batch + ?Sized>(
        &mut self,
        batch: &B,
        mut pass: impl FnMut(&mut M, &mut MicroBatch<'_, T, B::Sample>) -> Result<LossSum, BoxError>,
    ) -> Result<Step> {
        let (key, mut outline) = self.outline(TRAINING, batch);
        let storage = self.storage.get_mut();
        let downloaded = storage.device.downloaded_bytes();
        let watch = Watch::new(self.engine.mesh(), batch.size());
        let model = WholeModel { storage, batch, key, closure: Closure::Train(&mut pass, watch) };
        let step = self.engine.step(&mut [model], &mut outline);
        let storage = self.storage.get_mut();
        let step = storage.after_step(self.engine.world(), step);
        self.engine.count_downloads(storage.device.downloaded_bytes() - downloaded);
        step
    }

    /// Collective: runs `encode` on each of this rank's micro-batches of `batch`, and gives every
    /// rank all their results in the batch's order. Each sample must give a row of one length.
    ///
    /// It is the first half of a step whose loss needs the whole batch, as a contrastive one does.
    /// Compute that loss's gradient for the rows, and then take a [step](DataParallel::step) on the
    /// same batch, in which each micro-batch sends back the gradient at its
    /// [positions](MicroBatch::positions). The model is seeded as it will be in that step, and what
    /// `encode` does to the running statistics is undone.
    pub fn gather_rows<B: Batch + ?Sized>(
        &mut self,
        batch: &B,
        mut encode: impl FnMut(&mut M, &[B::Sample]) -> Result<Vec<T>, BoxError>,
    ) -> Result<Vec<T>> {
        self.settle()?;
        let (key, _) = self.outline(TRAINING, batch);
        let assignment = Assignment::new(self.engine.mesh(), batch.size());
        let mut watch = Watch::new(self.engine.mesh(), batch.size());
        let model = &mut self.storage.get_mut().model;
        let micro_batches = (0..assignment.rounds()).filter_map(|it| assignment.positions(it));
        let own = micro_batches.map(|positions| {
            let samples = read(batch, positions.clone())?;
            model.seed(key.at(positions.start as u64));
            Ok((positions, watch.run(|| encode(model, &samples).map_err(Error::external))?))
        });
        let own = own.collect::<Result<Vec<_>>>();
        let rows = own.and_then(|own| gather::rows(self.engine.world(), batch.size(), &own));
        let rows = self.engine.or_abort(rows)?;
        self.storage.get_mut().after_evaluation(self.engine.world()).map(|()| rows)
    }

    /// The random key and the objective of a call on `batch`.
    fn outline(&self, purpose: &str, batch: &(impl Batch + ?Sized)) -> (RandomKey, Outline) {
        let key = RandomKey::new(self.engine.config().seed).named(purpose).at(self.steps());
        let nominal_weight = self.nominal_weight;
        (key, Outline { size: batch.size(), fingerprint: batch.fingerprint(), nominal_weight })
    }

    /// Collective: returns the loss of all `samples`, without training. The ranks share the work:
    /// `loss` is called for each of this rank's micro-batches, and should run the model with
    /// dropout off.
    pub fn evaluate(
        &mut self,
        samples: &[usize],
        mut loss: impl FnMut(&mut M, &[usize]) -> Result<LossSum, BoxError>,
    ) -> Result<LossSum> {
        let measure = |model: &mut M, samples: &[usize], sums: &mut [f64]| {
            Ok(write_loss(loss(model, samples)?, sums)?)
        };
        self.evaluate_sums(samples, LOSS_SUMS, measure).map(read_loss)
    }

    /// Collective: the totals over `samples` of `count` sums of your own, such as the cells of a
    /// confusion matrix, [the same on any layout](Engine::evaluate).
    ///
    /// `measure` is called for each of this rank's micro-batches, and adds their terms to the sums.
    /// What it does to the running statistics is undone.
    pub fn evaluate_sums<B: Batch + ?Sized>(
        &mut self,
        samples: &B,
        count: usize,
        mut measure: impl FnMut(&mut M, &[B::Sample], &mut [f64]) -> Result<(), BoxError>,
    ) -> Result<Vec<f64>> {
        let (key, mut outline) = self.outline("evaluation", samples);
        let storage = self.storage.get_mut();
        let model = WholeModel {
            storage,
            batch: samples,
            key,
            closure: Closure::Measure(&mut measure, count),
        };
        let sums = self.engine.evaluate(&mut [model], &mut outline, count)?;
        self.storage.get_mut().after_evaluation(self.engine.world()).map(|()| sums)
    }

    /// Waits until the parameter servers have applied all of this worker's steps. It returns the
    /// last of them, or `None` if none was outstanding. Only a run with a
    /// [staleness](crate::Config::staleness) needs it, before it is saved or its model is read.
    pub fn settle(&mut self) -> Result<Option<Step>> {
        self.engine.settle(&mut WholeModel::idle(self.storage.get_mut()))
    }

    /// Returns the model, with the weights of the last step, or with parameter servers of the last
    /// step that has come back from them. Change the weights on all ranks alike or on none.
    pub fn model(&mut self) -> &mut M {
        &mut self.storage.get_mut().model
    }

    /// Ends training, and gives the model back. With a staleness, call [`DataParallel::settle`]
    /// first, to learn whether the last steps came back from the servers.
    pub fn into_model(mut self) -> M {
        // After a failure, the newest weights that have arrived are all that there is.
        self.settle().ok();
        self.storage.into_inner().model
    }

    engine_methods!(T);
}

impl<M: Parameters<T>, T: Real> State for DataParallel<M, T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.engine.save(to)?;
        self.storage.lock().save(ALL, to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.settle()?;
        self.engine.load(from)?;
        self.storage.get_mut().load(ALL, from)
    }
}
