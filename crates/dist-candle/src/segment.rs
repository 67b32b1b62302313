use std::collections::BTreeSet;
use std::marker::PhantomData;

use candle_core::Device;
use dist_core::{Context, Error, Mode, RandomKey, Result, Role, Tensor};
use dist_train::{Backward, Segment};

use crate::boundary::{Floats, assemble, copy_all_in, enter, floats_of, leave};
use crate::host::{External, lend};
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
    /// The weights that were loaded last. Before a step, those are the trained ones.
    loaded: Vec<usize>,
    input: PhantomData<fn(I)>,
}

struct Graph {
    model: Model,
    inputs: Floats,
    outputs: Floats,
}

impl Model {
    /// One piece of the model, for a [`Segmented`](crate::Segmented). `forward` takes the previous
    /// piece's output and whether this is training, and may use the variables under `paths`.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Module, Tensor};
    /// # use candle_nn::{VarBuilder, VarMap, linear, loss::mse};
    /// # use dist_candle::{Config, Group, Mesh, Model, Options, Segmented};
    /// let vars = VarMap::new();
    /// let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    /// let (hidden, head) = (linear(1, 8, builder.pp("hidden"))?, linear(8, 1, builder.pp("head"))?);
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
    /// let (group, config) = (Group::from_env(&Options::default())?, Config::default());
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
        let own: Vec<_> =
            own.into_iter().filter(|&it| self.variables[it].role != Role::Statistic).collect();
        let device =
            own.first().map_or(self.device(), |&it| self.variables[it].var.device().clone());
        let paths = paths.iter().map(|&path| path.to_owned()).collect();
        Ok(Box::new(Piece {
            model: self.clone(),
            own,
            paths,
            device,
            forward,
            is_checked: false,
            is_gradient_checked: !self.checks_gradient,
            loaded: Vec::new(),
            input: PhantomData,
        }))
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
        let inputs = copy_all_in(inputs, &self.device, tracked)?;
        let Self { model, forward, loaded, paths, .. } = self;
        let mut trained = loaded.clone();
        trained.retain(|&number| model.variables[number].role != Role::Frozen);
        model.check(&format!("the segment of {paths:?}"), &inputs, &trained, &mut || {
            model.prepare_pass(key)?;
            Ok(floats_of(forward(assemble(&inputs)?, true).external()?))
        })
    }
}

impl<F, I: Boundary, O: Boundary> Segment for Piece<F, I>
where
    F: FnMut(I, bool) -> candle_core::Result<O> + Send,
{
    fn weights(&self) -> Vec<String> {
        self.own.iter().map(|&number| self.model.variables[number].name.clone()).collect()
    }

    fn load(&mut self, weights: &[&[f32]]) -> Result<()> {
        self.load_changed(&Vec::from_iter(weights.iter().copied().map(Some)))
    }

    fn can_load_changed(&self) -> bool {
        true
    }

    fn computes_in_the_model(&self) -> bool {
        true
    }

    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
        let given = self.own.iter().zip(weights).filter(|(_, weights)| weights.is_some());
        self.loaded = given.map(|(&number, _)| number).collect();
        self.own.iter().zip(weights).try_for_each(|(&number, weights)| {
            let Some(weights) = weights else { return Ok(()) };
            lend(&self.model.variables[number].var, &mut |values| {
                values.copy_from_slice(weights);
                Ok(())
            })
        })
    }

    fn forward(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Tensor>,
    ) -> Result<(Vec<Tensor>, Box<dyn Backward>)> {
        let train = context.mode == Mode::Train;
        let tracked = train && context.needs_input_gradients;
        let key = context.key.at(context.first_sample as u64);
        let (input, floats) = enter(&inputs, &self.device, tracked)?;
        let statistics = self.model.prepare_pass(key)?;
        let (tensors, outputs) = leave((self.forward)(input, train).external()?, context.buffers)?;
        statistics.put_back_if_not_finite()?;
        if train && !std::mem::replace(&mut self.is_checked, true) {
            self.refuse_other_weights(&outputs)?;
        }
        if train
            && context.first_sample == 0
            && !std::mem::replace(&mut self.is_gradient_checked, true)
        {
            self.check_gradient(&inputs, tracked, key)?;
        }
        Ok((tensors, Box::new(Graph { model: self.model.clone(), inputs: floats, outputs })))
    }
}

impl Backward for Graph {
    fn run(
        self: Box<Self>,
        context: &Context<'_>,
        output_gradients: Vec<Tensor>,
        weights: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<Vec<Option<Tensor>>> {
        let store = self.outputs.backward(&output_gradients)?;
        self.model.hand_over(&store, weights)?;
        match context.needs_input_gradients {
            true => self.inputs.gradients(&store, context.buffers),
            false => Ok(Vec::new()),
        }
    }
}
