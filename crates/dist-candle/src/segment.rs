use std::collections::BTreeSet;
use std::marker::PhantomData;

use candle_core::Device;
use dist_core::{Context, Error, Mode, Result, Role, Tensor};
use dist_train::{Backward, Segment};

use crate::boundary::{Floats, enter, leave};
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

    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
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
        let (input, inputs) = enter(&inputs, &self.device, train && context.needs_input_gradients)?;
        let (tensors, outputs) = leave((self.forward)(input, train).external()?, context.buffers)?;
        if train && !std::mem::replace(&mut self.is_checked, true) {
            self.refuse_other_weights(&outputs)?;
        }
        Ok((tensors, Box::new(Graph { model: self.model.clone(), inputs, outputs })))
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
