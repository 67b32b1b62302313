use std::fmt;

use dist_core::state::{Restore, Snapshot, State};
use dist_core::{BoxError, Error, LossSum, Parameters, Profiler, RandomKey, Real, Result};
use parking_lot::Mutex;

use crate::adopted::{ALL, Adopted, UPDATED, WEIGHTS, add_gradient, parameter_error};
use crate::config::refuse;
use crate::engine::{Engine, Work};
use crate::layout::Layout;
use crate::{Mesh, Stats, Step};

/// Takes a parameter's name and its gradient.
pub(crate) type Sink<'a, T> = &'a mut dyn FnMut(&str, &[T]) -> Result<()>;

/// One micro-batch for [`DataParallel::step`]'s closure to run forward and backward.
pub struct MicroBatch<'a, T = f32> {
    /// Its part of the global batch.
    pub samples: &'a [usize],
    /// What to multiply the *summed* loss by before the backward pass.
    pub loss_factor: T,
    /// A key for its random numbers, which does not depend on the rank.
    pub key: RandomKey,
    gradients: Sink<'a, T>,
}

impl<T> MicroBatch<'_, T> {
    /// Hands over a parameter's gradient of [`MicroBatch::loss_factor`] × the summed loss, row-major.
    /// Several for one parameter add up, and one for a frozen parameter is dropped.
    pub fn add_gradient(&mut self, name: &str, gradient: &[T]) -> Result<()> {
        (self.gradients)(name, gradient)
    }
}

impl<T> fmt::Debug for MicroBatch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MicroBatch({:?})", self.samples)
    }
}

/// Data-parallel training of a model that keeps its own weights and runs its own backward pass:
/// accumulation, clipping, loss scaling, compression, ZeRO-1, synchronous servers and checkpoints.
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
    engine: Engine<T>,
    /// Visiting takes `&mut`, and saving has only `&`.
    adopted: Mutex<Adopted<M, T>>,
    nominal_weight: f64,
}

impl<M, T: Real> fmt::Debug for DataParallel<M, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel").field("mesh", &self.engine.mesh).finish_non_exhaustive()
    }
}

impl<M: Parameters<T>, T: Real> DataParallel<M, T> {
    /// Collective: checks that every rank has the same model, and gives them all rank 0's weights.
    pub fn new(mesh: Mesh, model: M) -> Result<Self> {
        let world = mesh.world.clone();
        Mesh::or_abort(&world, Self::set_up(mesh, model))
    }

    fn set_up(mesh: Mesh, model: M) -> Result<Self> {
        let (config, needs_cuts) = (&mesh.config, "that takes a model cut into segments or layers");
        refuse(&[
            (config.zero >= 2, "zero 2 or 3", needs_cuts),
            (config.stages > 1, "stages", needs_cuts),
        ])?;
        config.allows_own_storage()?;
        let mut adopted = Adopted::new(model, config)?;
        // In name order, a parameter's number is also its slot in the one layer.
        let layout =
            Layout::new::<T>(&mesh, &[adopted.specs(WEIGHTS).cloned().collect()], vec![0])?;
        adopted.start_equal(&mesh)?;
        Ok(Self {
            engine: Engine::new(mesh, layout)?,
            adopted: adopted.into(),
            nominal_weight: 1.0,
        })
    }

    /// The same with another [nominal weight](crate::Dataset::nominal_weight) of a sample than 1.
    pub fn with_nominal_weight(self, nominal_weight: f64) -> Self {
        Self { nominal_weight, ..self }
    }

    /// Collective: compresses gradients with a codec of your own, in place of the configured one.
    #[cfg(feature = "compress")]
    pub fn with_codec(mut self, codec: dist_compress::PayloadCodec<T>) -> Result<Self> {
        let result = self.engine.compress(codec);
        Mesh::or_abort(&self.engine.mesh.world, result).map(|()| self)
    }

    /// Collective: one step on the global `batch`, which every rank passes whole.
    ///
    /// `pass` is called for each of this rank's micro-batches. It hands that micro-batch's
    /// gradients to [`MicroBatch::add_gradient`], and returns its loss.
    pub fn step(
        &mut self,
        batch: &[usize],
        pass: impl FnMut(&mut M, &mut MicroBatch<'_, T>) -> Result<LossSum, BoxError>,
    ) -> Result<Step> {
        let metering = self.engine.start_metering();
        let result = self.gather_gradients(batch, pass).and_then(|work| {
            let step = self.engine.decide(work)?;
            if step.applied {
                self.update()?;
            }
            self.adopted.get_mut().settle_statistics(&self.engine.mesh.world, step.applied)?;
            Ok(step)
        });
        self.engine.end_metering(metering);
        Mesh::or_abort(&self.engine.mesh.world, result)
    }

    fn gather_gradients(
        &mut self,
        batch: &[usize],
        mut pass: impl FnMut(&mut M, &mut MicroBatch<'_, T>) -> Result<LossSum, BoxError>,
    ) -> Result<Work<T>> {
        let mut work = self.engine.begin(batch, self.nominal_weight)?;
        let Engine { mesh, layout, meter, gradients, .. } = &mut self.engine;
        let (model, slots) = (&mut self.adopted.get_mut().model, &layout.layers[0].slots);
        let key = RandomKey::new(mesh.config.seed).named("micro-batches").at(work.attempt.step);
        work.tally.reached = vec![0; slots.len()];
        let assignment = work.attempt.assignment;
        for (round, positions) in
            (0..assignment.rounds()).filter_map(|round| Some((round, assignment.positions(round)?)))
        {
            let (key, samples) = (key.at(positions.start as u64), &batch[positions]);
            let fill = &mut |uses: &mut [&mut [T]]| {
                let mut reached = vec![false; slots.len()];
                let gradients = &mut |name: &str, gradient: &[T]| {
                    let unknown = || parameter_error(name, "the model has no weight of this name");
                    let number = layout.find(name).ok_or_else(unknown)?;
                    let Some(used) = slots[number].gradient else { return Ok(()) };
                    let sum = &mut uses[used][slots[number].range.clone()];
                    add_gradient(name, (sum, &mut reached[number]), gradient)
                };
                model.seed(key);
                let micro = &mut MicroBatch { samples, loss_factor: work.seed, key, gradients };
                work.tally.add_loss(pass(model, micro).map_err(Error::external)?)?;
                for ((slot, reached), count) in
                    slots.iter().zip(reached).zip(&mut work.tally.reached)
                {
                    *count += i64::from(reached);
                    if let Some(used) = slot.gradient.filter(|_| !reached) {
                        uses[used][slot.range.clone()].fill(T::zero());
                    }
                }
                Ok(())
            };
            gradients.record(meter, &work.attempt, (0, round), Some(fill))?;
        }
        Ok(work)
    }

    fn update(&mut self) -> Result<()> {
        let (layout, engine) = (self.engine.layout.clone(), &mut self.engine);
        let (adopted, sharded) = (self.adopted.get_mut(), engine.mesh.config.shards_updates());
        adopted.visit(UPDATED, |index, _, values| {
            let number = layout.layers[0].slots[index].segment;
            let segment = &layout.segments[number];
            let part = layout.parts(segment, &segment.updated).find(|part| part.index == index);
            let (Some(part), Some(&used)) = (part, segment.uses.first()) else { return Ok(()) };
            let weights = &mut values[part.of_parameter.clone()];
            engine.update(number, &part, weights)?;
            if sharded {
                // The gradient has been spent, so its buffer can carry the new weights round.
                engine.gradients.sum(used)?[part.of_range].copy_from_slice(weights);
            }
            Ok(())
        })?;
        let Some(buckets) = engine.gradients.buckets().filter(|_| sharded) else { return Ok(()) };
        let mut carried = buckets.level(0, 0..layout.uses.len());
        engine.meter.wait("gather", || {
            carried.iter_mut().enumerate().try_for_each(|(used, weights)| {
                engine.mesh.data.all_gather_in_place(weights, &layout.segment_of(used).shares)
            })
        })?;
        adopted.visit(UPDATED, |index, _, values| {
            let slot = &layout.layers[0].slots[index];
            if let Some(used) = slot.gradient {
                values.copy_from_slice(&carried[used][slot.range.clone()]);
            }
            Ok(())
        })
    }

    /// The model, with the weights of the last step. Change them on all ranks alike or on none.
    pub fn model(&mut self) -> &mut M {
        &mut self.adopted.get_mut().model
    }

    /// Ends training, and gives the model back.
    pub fn into_model(self) -> M {
        self.adopted.into_inner().model
    }

    /// Steps so far, the skipped ones and those before a resume included.
    pub fn steps(&self) -> u64 {
        self.engine.progress.steps
    }

    /// The steps that were applied.
    pub fn updates(&self) -> u64 {
        self.engine.progress.updates
    }

    /// What this rank's steps have cost.
    pub fn stats(&self) -> Stats {
        self.engine.meter.stats
    }

    /// The timers of a step's parts, among which `pass` counts as "backward". They start switched
    /// off.
    pub fn profiler(&self) -> &Profiler {
        &self.engine.meter.profiler
    }
}

impl<M: Parameters<T>, T: Real> State for DataParallel<M, T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.engine.save(to)?;
        self.adopted.lock().save(ALL, to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.engine.load(from)?;
        self.adopted.get_mut().load(ALL, from)
    }
}
