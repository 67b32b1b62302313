//! A model with its own storage and its own backward pass, as the one block of a step.

use std::fmt;
use std::ops::Range;

use dist_core::device::{Elements, Value};
use dist_core::{BoxError, Error, LossSum, Parameters, RandomKey, Real, Result, Stash, Tensor};

use super::lone_collective::Watch;
use crate::data::{Batch, read};
use crate::device::{ModelBuffer, ModelDevice};
use crate::engine::{Block, Borrower, Declaration, Gradients, Holding, Objective, Pass, View};
use crate::layout::parameter_error;
use crate::storage::{Storage, UPDATED, WEIGHTS};
use crate::warning::warn;

/// Takes a parameter's name and its gradient.
type Sink<'a, T> = &'a mut dyn FnMut(&str, Elements<'_, T>) -> Result<()>;

/// Takes the names of the trained parameters, and a function that runs the step's closure again.
type Check = Box<dyn FnOnce(&[&str], &mut dyn FnMut() -> Result<()>) -> Result<()>>;

/// One micro-batch for [`DataParallel::step`](super::DataParallel::step)'s closure to run forward
/// and backward.
pub struct MicroBatch<'a, T = f32, S = usize> {
    /// The samples of this micro-batch, which are a part of the global batch.
    pub samples: &'a [S],
    /// The positions of this micro-batch's samples in the global batch.
    pub positions: Range<usize>,
    /// What to multiply the *summed* loss by before the backward pass.
    pub loss_factor: T,
    /// The key for this micro-batch's random numbers, which does not depend on the rank.
    pub key: RandomKey,
    /// `None` in a trial.
    gradients: Option<Sink<'a, T>>,
    check: Option<Check>,
}

impl<T, S> MicroBatch<'_, T, S> {
    /// Hands over a parameter's gradient of [`MicroBatch::loss_factor`] × the summed loss,
    /// row-major. Several for one parameter add up, and one for a frozen parameter is dropped. It
    /// fails if the model has no weight called `name`, or if the length is wrong.
    pub fn add_gradient(&mut self, name: &str, gradient: &[T]) -> Result<()> {
        self.add_elements(name, Elements::Host(gradient))
    }

    /// Hands over a parameter's gradient as [`MicroBatch::add_gradient`] does, but one that may be
    /// on a framework's device.
    pub fn add_elements(&mut self, name: &str, gradient: Elements<'_, T>) -> Result<()> {
        self.gradients.as_mut().map_or(Ok(()), |sink| sink(name, gradient))
    }

    /// Whether a gradient check is running the closure again, with other weights. Nothing of a
    /// trial is kept, so a closure that counts or records something should skip that.
    pub fn is_trial(&self) -> bool {
        self.gradients.is_none()
    }

    /// Has `check` run once the closure has returned, and fails the step if it fails. It gets the
    /// names of the trained parameters, and a function that runs the closure on this micro-batch
    /// again as a [trial](MicroBatch::is_trial). It must leave the model as it found it.
    ///
    /// dist-candle checks its first gradient in this way. If the closure has made a collective
    /// call, no trial could match it, so `check` is left out with a warning.
    pub fn check_afterwards(
        &mut self,
        check: impl FnOnce(&[&str], &mut dyn FnMut() -> Result<()>) -> Result<()> + 'static,
    ) {
        self.check = Some(Box::new(check));
    }
}

impl<T, S: fmt::Debug> fmt::Debug for MicroBatch<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MicroBatch({:?})", self.samples)
    }
}

type Train<'a, M, T, S> =
    &'a mut dyn FnMut(&mut M, &mut MicroBatch<'_, T, S>) -> Result<LossSum, BoxError>;
type Measure<'a, M, S> = &'a mut dyn FnMut(&mut M, &[S], &mut [f64]) -> Result<(), BoxError>;

/// The user's closure for the call at hand.
pub(super) enum Closure<'a, M, T, S> {
    /// It runs both passes at once, so it takes the place of the block's backward pass.
    Train(Train<'a, M, T, S>, Watch),
    /// It takes the place of the forward pass, whose one output is this many sums.
    Measure(Measure<'a, M, S>, usize),
    /// The call runs no pass.
    None,
}

pub(super) struct WholeModel<'a, M, T, B: Batch + ?Sized> {
    pub(super) storage: &'a mut Storage<M, T>,
    pub(super) batch: &'a B,
    /// That of the step, from which each micro-batch's key is drawn.
    pub(super) key: RandomKey,
    pub(super) closure: Closure<'a, M, T, B::Sample>,
}

impl<'a, M, T> WholeModel<'a, M, T, [usize]> {
    /// For a call that runs no pass.
    pub(super) fn idle(storage: &'a mut Storage<M, T>) -> [Self; 1] {
        [Self { storage, batch: &[], key: RandomKey::new(0), closure: Closure::None }]
    }
}

impl<M: Parameters<T>, T: Real, B: Batch + ?Sized> Block<ModelDevice<T>>
    for WholeModel<'_, M, T, B>
{
    fn declare(&self) -> Declaration {
        let specs = self.storage.entries(WEIGHTS).map(|entry| entry.spec.clone());
        Declaration::new(specs.collect(), Holding::Owned)
    }

    fn lend(&mut self, borrower: Borrower<'_, ModelDevice<T>>) -> Result<()> {
        self.storage.lend(borrower)
    }

    fn forward(
        &mut self,
        pass: &Pass<'_>,
        _: &[View<'_, ModelBuffer>],
        _: Vec<Value>,
        _: &mut Stash,
    ) -> Result<Vec<Value>> {
        let Closure::Measure(measure, count) = &mut self.closure else { return Ok(Vec::new()) };
        let samples = read(self.batch, pass.positions.clone())?;
        let mut sums = Tensor::zeros::<f64>(pass.context.buffers, &[*count])?;
        self.storage.model.seed(self.key.at(pass.positions.start as u64));
        measure(&mut self.storage.model, &samples, sums.as_slice_mut()?)
            .map_err(Error::external)?;
        Ok(vec![Value::Host(sums)])
    }

    fn backward(
        &mut self,
        pass: &Pass<'_>,
        _: &[View<'_, ModelBuffer>],
        _: Vec<Value>,
        _: Stash,
        gradients: &mut Gradients<'_, ModelDevice<T>>,
    ) -> Result<Vec<Value>> {
        let Closure::Train(train, watch) = &mut self.closure else { return Ok(Vec::new()) };
        let (model, find) = self.storage.model_and_weights();
        let sink = &mut |name: &str, gradient: Elements<'_, T>| {
            let unknown = || parameter_error(name, "the model has no weight of this name");
            let (number, entry) = find(name).ok_or_else(unknown)?;
            let what = format_args!("elements of the gradient of `{name}`");
            Error::expect_equal(what, entry.len, gradient.len())?;
            gradients.add_elements(number, gradient)
        };
        let samples = read(self.batch, pass.positions.clone())?;
        let key = self.key.at(pass.positions.start as u64);
        let mut run = |model: &mut M, sink: Option<Sink<'_, T>>| {
            model.seed(key);
            let mut micro = MicroBatch {
                samples: &samples,
                positions: pass.positions.clone(),
                loss_factor: T::of(pass.loss_factor),
                key,
                gradients: sink.map(|sink| sink as _),
                check: None,
            };
            let loss = train(model, &mut micro).map_err(Error::external)?;
            Ok((loss, micro.check))
        };
        let calls = watch.calls();
        let (loss, check) = watch.run(|| run(model, Some(sink)))?;
        gradients.add_loss(loss);
        drop(find);
        match check {
            Some(_) if watch.calls() > calls => {
                warn(
                    "the gradient was not checked, because the step's closure makes collective calls",
                );
            }
            Some(check) => {
                let trained =
                    Vec::from_iter(self.storage.entries(UPDATED).map(|it| it.spec.name.clone()));
                let trained = Vec::from_iter(trained.iter().map(String::as_str));
                check(&trained, &mut || run(&mut self.storage.model, None).map(drop))?;
            }
            None => {}
        }
        Ok(Vec::new())
    }
}

/// The objective of a [`WholeModel`], which reads its own samples and computes its own loss.
pub(super) struct Outline {
    pub(super) size: usize,
    pub(super) fingerprint: u64,
    pub(super) nominal_weight: f64,
}

impl<T: Real> Objective<ModelDevice<T>> for Outline {
    fn size(&self) -> usize {
        self.size
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn nominal_weight(&self) -> f64 {
        self.nominal_weight
    }

    fn inputs(&mut self, _: &Pass<'_>) -> Result<Vec<Value>> {
        Ok(Vec::new())
    }

    fn loss(&mut self, _: &Pass<'_>, _: Vec<Value>) -> Result<(LossSum, Vec<Value>)> {
        Ok(Default::default())
    }

    fn measure(
        &mut self,
        pass: &Pass<'_>,
        mut outputs: Vec<Value>,
        sums: &mut [f64],
    ) -> Result<()> {
        sums.copy_from_slice(outputs.remove(0).into_host(pass.context.buffers)?.as_slice()?);
        Ok(())
    }
}
