use std::collections::BTreeSet;
use std::marker::PhantomData;

use candle_core::{Device, Tensor};
use dist_core::device::{Elements, Value};
use dist_core::{Context, Error, Mode, RandomKey, Result, Role};
use dist_train::{DeviceBackward, DeviceSegment, Segment, WeightCopy};

use crate::boundary::{Floats, assemble, enter, floats_of, leave, track};
use crate::host::External;
use crate::{Boundary, Model};

struct Piece<F, I> {
    model: Model,
    /// The numbers of its weights among the model's variables.
    own: Vec<usize>,
    /// What the user named them by.
    paths: Vec<String>,
    device: Device,
    forward: F,
    /// Whether a forward pass has been checked for weights that are not its own.
    is_checked: bool,
    is_gradient_checked: bool,
    /// Those of its weights that are trained.
    trained: Vec<usize>,
    input: PhantomData<fn(I)>,
}

impl Model {
    /// Makes one piece of the model, for a [`Segmented`](crate::Segmented). `forward` takes the
    /// previous piece's output and whether this is training, and may use the variables under
    /// `paths`. It fails if a path has no variable. Every rank keeps all the variables; with
    /// [`Segments`](crate::Segments) it holds only its own.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Module, Tensor};
    /// # use candle_nn::{VarBuilder, VarMap, linear, loss::mse};
    /// # use dist_candle::{Config, Group, Mesh, Model, Options, Segmented};
    /// let vars = VarMap::new();
    /// let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    /// let hidden = linear(1, 8, builder.pp("hidden"))?;
    /// let head = linear(8, 1, builder.pp("head"))?;
    /// let model = Model::new(&vars)?;
    /// let segments = vec![
    ///     model.segment(&["hidden"], move |x: Tensor, _train| hidden.forward(&x)?.tanh())?,
    ///     model.segment(&["head"], move |x: Tensor, _train| head.forward(&x))?,
    /// ];
    /// let points = |samples: &[usize]| {
    ///     Tensor::from_iter(samples.iter().map(|&it| it as f32 / 8.0), &Device::Cpu)?.unsqueeze(1)
    /// };
    /// let task = model.task(points, |y: Tensor, samples| mse(&y, &points(samples)?.sin()?));
    ///
    /// // With `config.stages = 2` and two ranks, each would run one segment.
    /// let group = Group::from_env(&Options::default())?;
    /// let config = Config::default();
    /// let mut trainer = Segmented::new(Mesh::new(&group, &config)?, model, segments)?;
    /// let batch = [0, 1, 2, 3, 4, 5, 6, 7];
    /// let before = trainer.step(&batch, &task)?.loss;
    /// assert!(trainer.evaluate(&batch, &task)?.sum < before.sum);
    /// # Ok::<(), dist_core::BoxError>(())
    /// ```
    pub fn segment<I: Boundary + 'static, O: Boundary>(
        &self,
        paths: &[&str],
        forward: impl FnMut(I, bool) -> candle_core::Result<O> + Send + 'static,
    ) -> Result<Box<dyn Segment>> {
        let mut own = BTreeSet::new();
        for path in paths {
            own.extend(self.under(path)?);
        }
        let paths = paths.iter().map(|&path| path.to_owned()).collect();
        Ok(self.segment_of(own, paths, forward))
    }

    /// A segment with the variables of these numbers. Errors call it by `paths`.
    pub(crate) fn segment_of<I: Boundary + 'static, O: Boundary>(
        &self,
        numbers: impl IntoIterator<Item = usize>,
        paths: Vec<String>,
        forward: impl FnMut(I, bool) -> candle_core::Result<O> + Send + 'static,
    ) -> Box<dyn Segment> {
        let is_weight = |&number: &usize| self.variables[number].role != Role::Statistic;
        let own = Vec::from_iter(numbers.into_iter().filter(is_weight));
        let device =
            own.first().map_or(self.device(), |&it| self.variables[it].var.device().clone());
        let is_trained = |&number: &usize| self.variables[number].role != Role::Frozen;
        Box::new(Piece {
            model: self.clone(),
            trained: own.iter().copied().filter(is_trained).collect(),
            own,
            paths,
            device,
            forward,
            is_checked: false,
            is_gradient_checked: !self.checks_gradient,
            input: PhantomData,
        })
    }
}

impl<F, I> Piece<F, I> {
    /// The backward pass would show them too, but a segment before the first trained one has none.
    fn refuse_other_weights(&self, outputs: &Floats) -> Result<()> {
        let used = outputs.variables();
        let mut variables = self.model.variables.iter().enumerate();
        let other = variables.find(|(number, it)| {
            it.role != Role::Statistic && used.contains(&it.var.id()) && !self.own.contains(number)
        });
        other.map_or(Ok(()), |(_, other)| {
            let reason = format_args!("a segment uses it, and was given only {:?}", self.paths);
            Err(Error::invalid(format_args!("parameter `{}`", other.name), reason))
        })
    }
}

impl<F, I: Boundary, O: Boundary> Piece<F, I>
where
    F: FnMut(I, bool) -> candle_core::Result<O>,
{
    fn check_gradient(&mut self, inputs: &[Tensor], tracked: bool, key: RandomKey) -> Result<()> {
        // The check moves them, and the real pass still needs its own.
        let inputs = if tracked { track(inputs)? } else { inputs.to_vec() };
        let Self { model, forward, trained, paths, .. } = self;
        model.check(&format!("the segment of {paths:?}"), &inputs, trained, &mut || {
            model.prepare_pass(key)?;
            Ok(floats_of(forward(assemble(&inputs)?, true).external()?))
        })
    }
}

impl<F, I: Boundary, O: Boundary> DeviceSegment for Piece<F, I>
where
    F: FnMut(I, bool) -> candle_core::Result<O> + Send,
{
    fn weight_names(&self) -> Vec<String> {
        self.own.iter().map(|&number| self.model.variables[number].name.clone()).collect()
    }

    fn weight_copy(&self) -> WeightCopy {
        if self.model.is_releasable() { WeightCopy::Refillable } else { WeightCopy::InModel }
    }

    fn is_on_accelerator(&self) -> bool {
        !self.device.is_cpu()
    }

    fn set_trained(&mut self, trained: &[bool]) {
        let chosen = self.own.iter().zip(trained).filter(|(_, is_trained)| **is_trained);
        self.trained = chosen.map(|(&number, _)| number).collect();
    }

    fn load_elements(&mut self, weights: Vec<Option<Elements<'_>>>) -> Result<()> {
        self.own.iter().zip(weights).try_for_each(|(&number, weights)| {
            weights.map_or(Ok(()), |weights| self.model.variables[number].set(weights))
        })
    }

    fn release(&mut self) -> Result<()> {
        self.own.iter().try_for_each(|&number| self.model.variables[number].release())
    }

    fn forward_values(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Value>,
    ) -> Result<(Vec<Value>, DeviceBackward)> {
        let train = context.mode == Mode::Train;
        let tracked = train && context.needs_input_gradients;
        let key = context.key.at(context.first_sample as u64);
        let inputs = enter(inputs, &self.device, tracked, context.buffers)?;
        let statistics = self.model.prepare_pass(key)?;
        let (values, outputs) = leave((self.forward)(assemble(&inputs)?, train).external()?)?;
        statistics.put_back_if_not_finite()?;
        if train && !std::mem::replace(&mut self.is_checked, true) {
            self.refuse_other_weights(&outputs)?;
        }
        // A pass that will be computed again asks for no gradient, and leaves the check to that.
        let has_gradient = tracked || train && context.needs_weight_gradients;
        if has_gradient
            && context.first_sample == 0
            && !std::mem::replace(&mut self.is_gradient_checked, true)
        {
            self.check_gradient(&inputs, tracked, key)?;
        }
        let model = self.model.clone();
        let backward: DeviceBackward = Box::new(move |context, output_gradients, sink| {
            let store = outputs.backward(output_gradients, context.buffers)?;
            model.hand_over(&store, sink)?;
            Floats::among(inputs).gradients(&store)
        });
        Ok((values, backward))
    }
}
