use std::cell::RefCell;
use std::ops::Range;

use dist_core::state::{Placement, Restore, Snapshot, State};
use dist_core::{
    Error, Init, LossSum, Parameter, ParameterSpec, Parameters, Profiler, RandomKey, Real, Result,
};

use crate::config::refuse;
use crate::engine::{Engine, Work};
use crate::layout::Layout;
use crate::{Mesh, Stats, Step};

/// One micro-batch for [`DataParallel::step`]'s closure to run forward and backward.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MicroBatch<'a, T = f32> {
    /// Its part of the global batch.
    pub samples: &'a [usize],
    /// What to multiply the *summed* loss by before the backward pass.
    pub seed: T,
    /// A key for its random numbers, which does not depend on the rank.
    pub key: RandomKey,
}

/// Data-parallel training of a model that keeps its own weights and runs its own backward pass:
/// accumulation, clipping, loss scaling, compression, ZeRO-1, synchronous servers and checkpoints.
///
/// ```
/// use dist_comm::{Options, run_ranks};
/// use dist_core::{LossSum, Parameter, Parameters, Result};
/// use dist_train::{Config, DataParallel, Mesh};
///
/// struct Mean { value: [f32; 1], gradient: [f32; 1] }
///
/// impl Parameters for Mean {
///     fn visit(&mut self, visitor: &mut dyn FnMut(Parameter<'_, f32>) -> Result<()>) -> Result<()> {
///         visitor(Parameter::new("value", &[1], &mut self.value, Some(&self.gradient)))
///     }
/// }
///
/// let fitted = run_ranks(2, &Options::default(), |group| -> Result<f32> {
///     let mut config = Config::default();
///     config.lr = 0.1;
///     let mut model = Mean { value: [0.0], gradient: [0.0] };
///     let mut parallel = DataParallel::new(Mesh::new(&group, &config)?, &mut model)?;
///     for _ in 0..200 {
///         parallel.step(&mut model, &[1, 2, 3, 4, 5, 6, 7], |model, micro| {
///             let errors = micro.samples.iter().map(|&sample| model.value[0] - sample as f32);
///             let sum = errors.clone().map(|error| f64::from(error * error)).sum();
///             model.gradient = [micro.seed * 2.0 * errors.sum::<f32>()];
///             Ok(LossSum { sum, weight: micro.samples.len() as f64 })
///         })?;
///     }
///     Ok(model.value[0])
/// })?;
/// assert!((fitted[0] - 4.0).abs() < 0.05 && fitted[0] == fitted[1]);
/// # Ok::<(), dist_core::Error>(())
/// ```
pub struct DataParallel<T: Real = f32> {
    engine: Engine<T>,
    nominal_weight: f64,
}

/// Visits `model` with each parameter's number, and checks that it is still the model laid out.
fn visit<T: Real>(
    layout: &Layout,
    model: &mut (impl Parameters<T> + ?Sized),
    mut visitor: impl FnMut(usize, Parameter<'_, T>) -> Result<()>,
) -> Result<()> {
    let changed = |name: &str, how| Error::invalid(format_args!("parameter `{name}`"), how);
    let mut seen = vec![false; layout.parameters.len()];
    model.visit(&mut |parameter| {
        let name = parameter.name;
        let index = layout
            .find(name)
            .ok_or_else(|| changed(name, "the model had none of this name at the start"))?;
        if std::mem::replace(&mut seen[index], true) {
            return Err(changed(name, "the model lists it twice"));
        }
        let known = &layout.parameters[index];
        let what = format_args!("shape and role of parameter `{name}`");
        Error::expect_equal(
            what,
            (&known.spec.shape[..], known.spec.role),
            (parameter.shape, parameter.role),
        )?;
        for len in std::iter::once(parameter.values.len()).chain(parameter.gradient.map(<[T]>::len))
        {
            Error::expect_equal(format_args!("elements of parameter `{name}`"), known.len, len)?;
        }
        visitor(index, parameter)
    })?;
    match seen.iter().position(|seen| !seen) {
        Some(index) => {
            Err(changed(layout.parameters[index].name(), "the model no longer lists it"))
        }
        None => Ok(()),
    }
}

impl<T: Real> DataParallel<T> {
    /// Collective: checks that every rank has the same model, and gives them all rank 0's weights.
    pub fn new(mesh: Mesh, model: &mut (impl Parameters<T> + ?Sized)) -> Result<Self> {
        let world = mesh.world.clone();
        Mesh::or_abort(&world, Self::set_up(mesh, model))
    }

    fn set_up(mesh: Mesh, model: &mut (impl Parameters<T> + ?Sized)) -> Result<Self> {
        let (config, needs_layers) =
            (&mesh.config, "that takes a model made of layers, and a Trainer");
        refuse(&[
            (config.zero >= 2, "zero 2 or 3", needs_layers),
            (config.stages > 1 || config.tensor > 1, "stages or tensor", needs_layers),
            (config.recompute, "recompute", needs_layers),
            (config.staleness > 0, "staleness", needs_layers),
        ])?;
        let mut specs = Vec::new();
        model.visit(&mut |it| {
            specs.push(
                ParameterSpec::new(it.name, it.shape, Init::Constant(0.0)).with_role(it.role),
            );
            Ok(())
        })?;
        // In name order, a parameter's number is also its slot in the one layer.
        specs.sort_by(|a, b| a.name.cmp(&b.name));
        specs.dedup_by(|a, b| a.name == b.name);
        let layout = Layout::new::<T>(&mesh, &[specs], vec![0])?;

        // Ranks may visit in different orders, so no collective can run inside a visit.
        let mut weights = vec![Vec::new(); layout.parameters.len()];
        visit(&layout, model, |index, parameter| {
            weights[index] = parameter.values.to_vec();
            Ok(())
        })?;
        weights.iter_mut().try_for_each(|values| mesh.data.broadcast(values, 0))?;
        visit(&layout, model, |index, parameter| {
            parameter.values.copy_from_slice(&std::mem::take(&mut weights[index]));
            Ok(())
        })?;
        Ok(Self { engine: Engine::new(mesh, layout)?, nominal_weight: 1.0 })
    }

    /// The same with another [nominal weight](crate::Dataset::nominal_weight) of a sample than 1.
    pub fn with_nominal_weight(self, nominal_weight: f64) -> Self {
        Self { nominal_weight, ..self }
    }

    /// Collective: compresses gradients with a codec of your own, in place of the configured one.
    #[cfg(feature = "compress")]
    pub fn with_codec(mut self, codec: dist_compress::Codec<T>) -> Result<Self> {
        let result = self.engine.compress(codec);
        Mesh::or_abort(&self.engine.mesh.world, result).map(|()| self)
    }

    /// Collective: one step on the global `batch`, which every rank passes whole.
    ///
    /// `pass` is called for each of this rank's micro-batches. It returns the loss, and leaves in
    /// `model` that micro-batch's gradients alone, of [`MicroBatch::seed`] × the summed loss.
    pub fn step<M: Parameters<T> + ?Sized>(
        &mut self,
        model: &mut M,
        batch: &[usize],
        pass: impl FnMut(&mut M, MicroBatch<'_, T>) -> Result<LossSum>,
    ) -> Result<Step> {
        let metering = self.engine.start_metering();
        let result = self.gather_gradients(model, batch, pass).and_then(|work| {
            let step = self.engine.decide(work)?;
            if step.applied {
                self.update(model)?;
            }
            Ok(step)
        });
        self.engine.end_metering(metering);
        Mesh::or_abort(&self.engine.mesh.world, result)
    }

    fn gather_gradients<M: Parameters<T> + ?Sized>(
        &mut self,
        model: &mut M,
        batch: &[usize],
        mut pass: impl FnMut(&mut M, MicroBatch<'_, T>) -> Result<LossSum>,
    ) -> Result<Work<T>> {
        let mut work = self.engine.begin(batch, self.nominal_weight)?;
        let Engine { mesh, layout, meter, gradients, .. } = &mut self.engine;
        let key = RandomKey::new(mesh.config.seed).named("micro-batches").at(work.attempt.step);
        work.tally.reached = vec![0; layout.parameters.len()];
        let assignment = work.attempt.assignment;
        for (round, positions) in
            (0..assignment.rounds()).filter_map(|round| Some((round, assignment.positions(round)?)))
        {
            let micro = MicroBatch {
                key: key.at(positions.start as u64),
                samples: &batch[positions],
                seed: work.seed,
            };
            work.tally.add_loss(meter.compute("model", || pass(model, micro))?)?;
            let fill = &mut |uses: &mut [&mut [T]]| {
                visit(layout, model, |index, parameter| {
                    let slot = &layout.layers[0].slots[index];
                    let Some(used) = slot.gradient else { return Ok(()) };
                    let target = &mut uses[used][slot.range.clone()];
                    match parameter.gradient {
                        Some(gradient) => target.copy_from_slice(gradient),
                        None => target.fill(T::zero()),
                    }
                    work.tally.reached[index] += i64::from(parameter.gradient.is_some());
                    Ok(())
                })
            };
            gradients.record(meter, &work.attempt, (0, round), Some(fill))?;
        }
        Ok(work)
    }

    fn update(&mut self, model: &mut (impl Parameters<T> + ?Sized)) -> Result<()> {
        let (layout, engine) = (self.engine.layout.clone(), &mut self.engine);
        let sharded = engine.mesh.config.shards_updates();
        visit(&layout, model, |index, parameter| {
            let number = layout.layers[0].slots[index].segment;
            let segment = &layout.segments[number];
            let part = layout.parts(segment, &segment.updated).find(|part| part.index == index);
            let (Some(part), Some(&used)) = (part, segment.uses.first()) else { return Ok(()) };
            let weights = &mut parameter.values[part.of_parameter.clone()];
            engine.update(number, &part, weights)?;
            if sharded {
                // The gradient has been spent, so its buffer can carry the new weights round.
                engine.gradients.sum(used)?[part.of_range].copy_from_slice(weights);
            }
            Ok(())
        })?;
        let Some(buckets) = engine.gradients.buckets().filter(|_| sharded) else { return Ok(()) };
        let all: Range<usize> = 0..layout.uses.len();
        let mut carried = buckets.level(0, all.clone());
        engine.meter.wait("gather", || {
            all.zip(&mut carried).try_for_each(|(used, weights)| {
                engine.mesh.data.all_gather_in_place(weights, &layout.segment_of(used).shares)
            })
        })?;
        visit(&layout, model, |index, parameter| {
            let slot = &layout.layers[0].slots[index];
            if let Some(used) = slot.gradient {
                parameter.values.copy_from_slice(&carried[used][slot.range.clone()]);
            }
            Ok(())
        })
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

    /// The timers of a step's parts. They start switched off.
    pub fn profiler(&self) -> &Profiler {
        &self.engine.meter.profiler
    }

    /// The state of the run and of `model` together, to save or to load on any number of ranks.
    pub fn state<'a, M: Parameters<T> + ?Sized>(&'a mut self, model: &'a mut M) -> impl State + 'a {
        WithModel { engine: &mut self.engine, model: RefCell::new(model) }
    }
}

struct WithModel<'a, T: Real, M: ?Sized> {
    engine: &'a mut Engine<T>,
    /// Visiting takes `&mut`, and saving has only `&`.
    model: RefCell<&'a mut M>,
}

impl<T: Real, M: Parameters<T> + ?Sized> State for WithModel<'_, T, M> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.engine.save(to)?;
        to.nest("model", |to| {
            visit(&self.engine.layout, *self.model.borrow_mut(), |_, parameter| {
                to.tensor(
                    parameter.name,
                    parameter.shape,
                    Placement::Replicated,
                    parameter.values.to_vec(),
                )
            })
        })
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.engine.load(from)?;
        let from = from.nest("model");
        visit(&self.engine.layout, *self.model.get_mut(), |_, parameter| {
            from.tensor(parameter.name, parameter.shape, &Placement::Replicated, parameter.values)
        })
    }
}
