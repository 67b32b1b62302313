//! The half of a step that does not depend on who holds the weights: summing gradients, agreeing
//! on their norm and on whether to apply them, and the optimizer.

use std::sync::Arc;
use std::time::Instant;

use dist_amp::LossScaler;
use dist_core::state::{Placement, Restore, Snapshot, State};
use dist_core::{
    Buffer, BufferPool, Error, Health, LossSum, Real, Result, Role, ThreadPool, kernels,
};
use serde::{Deserialize, Serialize};

use crate::agreement::{Description, difference};
use crate::assignment::Assignment;
use crate::exact::ExactSum;
use crate::gradients::{Attempt, Gradients, add_tied_uses};
use crate::layout::{Layout, NORM_BLOCK, Part};
use crate::optimizer::Update;
use crate::stats::Meter;
use crate::tally::Tally;
use crate::{Mesh, Optimizer};

/// What a training step did. Every rank gets the same.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The loss of the global batch, before the update.
    pub loss: LossSum,
    /// The norm of the mean gradient, before clipping. It is not finite if the step was not applied.
    pub gradient_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// What the loss was multiplied by.
    pub loss_scale: f64,
    /// False if the gradient was not finite or the batch weighed nothing. The weights, the
    /// optimizer and the learning-rate schedule then stay as they were.
    pub applied: bool,
}

/// A step under way.
pub(crate) struct Work<T> {
    pub(crate) attempt: Attempt,
    pub(crate) tally: Tally,
    /// What the summed loss is multiplied by before the backward pass.
    pub(crate) seed: T,
}

impl<T: Real> Work<T> {
    /// What turns the summed gradient into the mean, once the tally is added up.
    fn to_mean(&self) -> f64 {
        (self.seed.as_f64() * self.tally.loss().weight).recip()
    }

    /// Not finite if the gradient is not, or if the batch weighed nothing.
    pub(crate) fn gradient_norm(&self) -> f64 {
        self.tally.squares.value().sqrt() * self.to_mean()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Attempts, which samples and dropout count.
    pub(crate) steps: u64,
    /// Applied steps, which the learning-rate schedule counts.
    pub(crate) updates: u64,
}

pub(crate) struct Engine<T: Real> {
    pub(crate) mesh: Mesh,
    pub(crate) layout: Arc<Layout>,
    pub(crate) pool: BufferPool,
    pub(crate) threads: ThreadPool,
    pub(crate) meter: Meter,
    pub(crate) gradients: Gradients<T>,
    pub(crate) progress: Progress,
    scaler: LossScaler,
    health: Health,
    /// Per segment, each moment of the range that this rank updates.
    moments: Vec<Vec<Buffer<T>>>,
    /// Per parameter, the updates that it has had. An optional one can lag.
    counts: Vec<u64>,
    /// The update that [`Engine::decide`] settled on, and which parameters it is for.
    decided: Option<(Update, Vec<bool>)>,
}

impl<T: Real> Engine<T> {
    /// Collective.
    pub(crate) fn new(mesh: Mesh, layout: Layout) -> Result<Self> {
        let (config, layout, pool) = (&mesh.config, Arc::new(layout), BufferPool::new(usize::MAX));
        // Every rank asks, since only some may have been given a number.
        let cores = mesh.world.resources()?.cores;
        let threads = if config.threads > 0 { config.threads } else { cores };
        let moments = layout.segments.iter().map(|segment| {
            let count = if segment.uses.is_empty() { 0 } else { config.optimizer.moments().len() };
            (0..count).map(|_| Buffer::zeros(segment.updated.len())).collect()
        });
        #[cfg_attr(not(feature = "compress"), expect(unused_mut))]
        let mut engine = Self {
            threads: ThreadPool::new(threads)?,
            meter: Meter::default(),
            gradients: Gradients::new(&mesh, &layout, &pool)?,
            progress: Progress::default(),
            scaler: config.loss_scaler()?,
            health: Health::default(),
            moments: moments.collect::<Result<_>>()?,
            counts: vec![0; layout.parameters.len()],
            decided: None,
            mesh,
            layout,
            pool,
        };
        #[cfg(feature = "compress")]
        if engine.mesh.config.compress != dist_compress::Compression::NONE {
            engine.compress(dist_compress::PayloadCodec::new(engine.mesh.config.compress))?;
        }
        Ok(engine)
    }

    #[cfg(feature = "compress")]
    pub(crate) fn compress(&mut self, codec: dist_compress::PayloadCodec<T>) -> Result<()> {
        self.mesh.config.allows_compression()?;
        self.gradients
            .buckets()
            .map_or(Ok(()), |buckets| buckets.compress(&self.mesh.config, codec))
    }

    pub(crate) fn begin(&mut self, batch: &[usize], nominal_weight: f64) -> Result<Work<T>> {
        if batch.is_empty() {
            return Err(Error::invalid("training", "the batch is empty"));
        }
        if !(nominal_weight.is_finite() && nominal_weight > 0.0) {
            return Err(Error::mismatch(
                "nominal weight of a sample",
                "a finite number above 0",
                nominal_weight,
            ));
        }
        let attempt = Attempt {
            assignment: Assignment::new(&self.mesh, batch.len()),
            step: self.progress.steps,
            loss_scale: self.scaler.scale().into(),
        };
        self.gradients.begin(attempt)?;
        self.progress.steps += 1;
        let seed = T::of(attempt.loss_scale / (nominal_weight * batch.len() as f64));
        Ok(Work { attempt, tally: Tally::new(attempt.step, batch, nominal_weight), seed })
    }

    /// Collective: finishes the sums, and settles whether and how they are applied.
    pub(crate) fn decide(&mut self, mut work: Work<T>) -> Result<Step> {
        let Self { mesh, layout, pool, meter, gradients, .. } = self;
        gradients.finish(meter)?;
        meter.wait("tied weights", || add_tied_uses(&mesh.ties, layout, pool, gradients))?;
        meter.compute("norm", || add_squares(layout, gradients, &mut work.tally.squares))?;
        meter.wait("agree", || work.tally.add_up(&mesh.world))?;
        self.conclude(&work)
    }

    /// What follows from a tally that has been added up.
    pub(crate) fn conclude(&mut self, work: &Work<T>) -> Result<Step> {
        let Self { mesh: Mesh { config, .. }, layout, gradients, .. } = self;
        let (loss, gradient_norm) = (work.tally.loss(), work.gradient_norm());
        let reached = |index: usize| work.tally.reached.get(index).is_none_or(|&count| count > 0);
        let mut parameters = layout.parameters.iter().enumerate();
        if let Some((_, missed)) = parameters.find(|(index, it)| {
            loss.weight > 0.0 && it.spec.role == Role::Trained && !reached(*index)
        }) {
            let reason = "it got no gradient on any rank; if that is intended, declare it frozen or optional";
            return Err(Error::invalid(format_args!("parameter `{}`", missed.name()), reason));
        }
        if let Some(mean) = loss.mean() {
            self.health.record(mean, !gradient_norm.is_finite() && work.attempt.loss_scale <= 1.0);
        }
        let applied = loss.weight > 0.0 && self.scaler.update(gradient_norm.is_finite())?;
        let lr = config.lr_after(self.progress.updates);
        self.decided = applied.then(|| {
            let clip = if config.clip > 0.0 { (config.clip / gradient_norm).min(1.0) } else { 1.0 };
            let chosen: Vec<_> = (0..self.counts.len())
                .map(|index| reached(index) && layout.parameters[index].is_trained())
                .collect();
            self.counts
                .iter_mut()
                .zip(&chosen)
                .for_each(|(count, &chosen)| *count += u64::from(chosen));
            (Update { lr, gradient_factor: work.to_mean() * clip }, chosen)
        });
        if let Some(buckets) = gradients.buckets() {
            buckets.settle(applied);
        }
        self.progress.updates += u64::from(applied);
        Ok(Step { loss, gradient_norm, lr, loss_scale: work.attempt.loss_scale, applied })
    }

    /// Applies the decided update to `weights`, which are `part` of the range of `segment` that
    /// this rank updates.
    pub(crate) fn update(
        &mut self,
        segment: usize,
        part: &Part<'_>,
        weights: &mut [T],
    ) -> Result<()> {
        let Some((update, _)) = self.decided.as_ref().filter(|(_, chosen)| chosen[part.index])
        else {
            return Ok(());
        };
        let gradient =
            &self.gradients.sum(self.layout.segments[segment].uses[0])?[part.of_range.clone()];
        let mut moments: Vec<_> = self.moments[segment]
            .iter_mut()
            .map(|moment| &mut moment[part.of_range.clone()])
            .collect();
        self.meter.compute("optimizer", || {
            update.apply(
                &self.mesh.config,
                &self.threads,
                self.counts[part.index],
                weights,
                gradient,
                &mut moments,
            );
        });
        Ok(())
    }

    /// Notes the counts at the start of a step, for [`Engine::end_metering`].
    pub(crate) fn start_metering(&self) -> (Instant, [dist_comm::Stats; 5]) {
        (Instant::now(), self.mesh.groups().map(dist_comm::Group::stats))
    }

    pub(crate) fn end_metering(&mut self, (start, before): (Instant, [dist_comm::Stats; 5])) {
        let (stats, after) =
            (&mut self.meter.stats, self.mesh.groups().map(dist_comm::Group::stats));
        before.into_iter().zip(after).for_each(|(before, after)| stats.add_traffic(before, after));
        // Split layers talk in the middle of their passes, which were timed as compute.
        let ([.., tensor_before], [.., tensor_after]) = (before, after);
        stats.compute_time =
            stats.compute_time.saturating_sub(tensor_after.time - tensor_before.time);
        stats.step_time += start.elapsed();
        stats.steps += 1;
    }

    fn shapes(&self) -> Description {
        let parameters = self.layout.parameters.iter();
        parameters
            .map(|it| (it.name().to_owned(), format!("{}{:?}", T::DTYPE, it.spec.shape)))
            .collect()
    }
}

/// Adds the squares of the gradient's elements that this rank speaks for.
fn add_squares<T: Real>(
    layout: &Layout,
    gradients: &mut Gradients<T>,
    squares: &mut ExactSum,
) -> Result<()> {
    for segment in &layout.segments {
        let Some(&used) = segment.uses.first() else { continue };
        let own = &gradients.sum(used)?[segment.own.start - segment.updated.start..];
        for part in layout.parts(segment, &segment.own).filter(|part| layout.counts(part.parameter))
        {
            own[part.of_range]
                .chunks(NORM_BLOCK)
                .for_each(|block| squares.add(kernels::sum_squares(block)));
        }
    }
    Ok(())
}

/// Everything but the weights.
impl<T: Real> State for Engine<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        let Self { layout, mesh: Mesh { config, .. }, .. } = self;
        to.value("parameters", &self.shapes())?;
        to.value("progress", &self.progress)?;
        to.value(Health::NAME, &self.health)?;
        to.value("precision", &config.precision)?;
        to.nest("scaler", |to| self.scaler.save(to))?;
        if let Gradients::Buckets(buckets) = &self.gradients {
            to.nest("compression", |to| buckets.save(to))?;
        }
        to.nest("optimizer", |to| {
            to.value("kind", &config.optimizer)?;
            to.tensor("counts", &[self.counts.len()], Placement::Replicated, &self.counts)?;
            for (segment, moments) in layout.segments.iter().zip(&self.moments) {
                for (name, moment) in config.optimizer.moments().iter().zip(moments) {
                    for part in layout.parts(segment, &segment.updated) {
                        to.nest(name, |to| {
                            part.parameter.save(to, part.of_parameter, &moment[part.of_range])
                        })?;
                    }
                }
            }
            Ok(())
        })
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let (saved, own) = (from.value("parameters")?, self.shapes());
        if let Some((name, [saved, own])) = difference(&saved, &own) {
            let reason = format_args!("`{name}` is {saved} there and {own} here");
            return Err(Error::invalid("the checkpoint is of another model", reason));
        }
        let Self { layout, mesh: Mesh { config, .. }, .. } = self;
        let optimizer = from.nest("optimizer");
        Error::expect_equal(
            "the checkpoint's optimizer",
            config.optimizer,
            optimizer.value::<Optimizer>("kind")?,
        )?;
        self.progress = from.value("progress")?;
        self.health = from.optional_value(Health::NAME)?.unwrap_or_default();
        // Another precision's loss scale says nothing about this one's.
        self.scaler = config.loss_scaler()?;
        if config.precision == from.value("precision")? {
            self.scaler.load(&from.nest("scaler"))?;
        }
        if let Some(buckets) = self.gradients.buckets() {
            buckets.load(&from.nest("compression"))?;
        }
        optimizer.tensor(
            "counts",
            &[self.counts.len()],
            &Placement::Replicated,
            &mut self.counts,
        )?;
        for (segment, moments) in layout.segments.iter().zip(&mut self.moments) {
            for (name, moment) in config.optimizer.moments().iter().zip(moments) {
                for part in layout.parts(segment, &segment.updated) {
                    part.parameter.load(
                        &optimizer.nest(name),
                        part.of_parameter,
                        &mut moment[part.of_range],
                    )?;
                }
            }
        }
        Ok(())
    }
}
