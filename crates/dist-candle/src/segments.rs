//! A model that is built one segment at a time, and of which no rank holds more than its part.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
use dist_core::{Result, Role};
use dist_train::Segment;

use crate::host::External;
use crate::variable::{Draw, Tenancy, Variable};
use crate::{Boundary, Model};

/// Makes a segment of the finished model.
type Pending = Box<dyn FnOnce(&Model) -> Box<dyn Segment>>;

/// Builds a model one segment at a time, for a [`Segmented`](crate::Segmented) under which a rank
/// holds only the weights of its own stages, or under ZeRO-3 its shards and the segment at work.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use dist_candle::{Config, Group, Mesh, Options, Segmented, Segments, nn, seeded_weights};
///
/// let weights = seeded_weights(0, DType::F32, &Device::Cpu);
/// let mut segments = Segments::new();
/// for index in 0..4 {
///     segments.push(&weights, move |builder| {
///         let layer = nn::linear(8, 8, builder.pp("layers").pp(index))?;
///         Ok(move |x: Tensor, _train| layer.forward(&x)?.tanh())
///     })?;
/// }
/// let (model, segments) = segments.finish()?;
/// let task = model.task(
///     |samples| Tensor::ones((samples.len(), 8), DType::F32, &Device::Cpu),
///     |y: Tensor, _| y.sqr()?.mean_all(),
/// );
///
/// let group = Group::from_env(&Options::default())?;
/// let mut config = Config::default();
/// config.zero = 3;
/// let mut trainer = Segmented::new(Mesh::new(&group, &config)?, model, segments)?;
/// let before = trainer.step(&[0, 1], &task)?.loss;
/// assert!(trainer.evaluate(&[0, 1], &task)?.sum < before.sum);
/// # Ok::<(), dist_core::BoxError>(())
/// ```
pub struct Segments {
    built: Arc<Mutex<Built>>,
    pending: Vec<Pending>,
    checks_gradient: bool,
}

struct Built {
    vars: VarMap,
    /// The floating-point ones.
    variables: BTreeMap<String, Variable>,
    /// The names of those that the segment being built has asked for.
    asked: BTreeSet<String>,
}

fn lock(built: &Mutex<Built>) -> MutexGuard<'_, Built> {
    built.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Default for Segments {
    fn default() -> Self {
        let built =
            Built { vars: VarMap::new(), variables: BTreeMap::new(), asked: BTreeSet::new() };
        Self { built: Arc::new(built.into()), pending: Vec::new(), checks_gradient: true }
    }
}

impl Segments {
    /// Starts a model that has no segments yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Turns [the gradient check](crate#the-gradient-check) off for the model and all its segments.
    /// It is on by default.
    pub fn without_gradient_check(self) -> Self {
        Self { checks_gradient: false, ..self }
    }

    /// Adds a segment. `build` makes its layers, and returns its forward pass, which takes the
    /// previous segment's output and whether this is training.
    ///
    /// Each weight that `build` asks its builder for becomes a variable that starts with the values
    /// in `weights`: those of a file, or [`seeded_weights`](crate::seeded_weights). A name that
    /// several segments ask for is one tied weight. The variables have memory only while `build` or
    /// the forward pass runs, so neither may hand one to anything else.
    pub fn push<I: Boundary + 'static, O: Boundary, F>(
        &mut self,
        weights: &VarBuilder<'static>,
        build: impl FnOnce(VarBuilder<'static>) -> candle_core::Result<F> + 'static,
    ) -> Result<()>
    where
        F: FnMut(I, bool) -> candle_core::Result<O> + Send + 'static,
    {
        let recorder = Recorder { built: self.built.clone(), source: weights.clone() };
        let builder =
            VarBuilder::from_backend(Box::new(recorder), weights.dtype(), weights.device().clone());
        let forward = build(builder).external();
        let mut built = lock(&self.built);
        let names = std::mem::take(&mut built.asked);
        names.iter().try_for_each(|name| built.variables[name].release())?;
        let forward = forward?;
        self.pending.push(Box::new(move |model| {
            let numbers = 0..model.variables.len();
            let own = numbers.filter(|&number| names.contains(&model.variables[number].name));
            model.segment_of(own, modules(&names), forward)
        }));
        Ok(())
    }

    /// Finishes the model, and returns it with its segments for
    /// [`Segmented::new`](crate::Segmented::new).
    pub fn finish(self) -> Result<(Model, Vec<Box<dyn Segment>>)> {
        let built = lock(&self.built);
        let mut model = Model::new(&built.vars)?;
        model.variables = Arc::new(built.variables.values().cloned().collect());
        model.checks_gradient = self.checks_gradient;
        let segments = self.pending.into_iter().map(|make| make(&model)).collect();
        Ok((model, segments))
    }
}

impl fmt::Debug for Segments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segments({})", self.pending.len())
    }
}

/// What errors call a segment by: the modules of its first and its last weight.
fn modules(names: &BTreeSet<String>) -> Vec<String> {
    let ends = names.first().into_iter().chain(names.last());
    let modules = ends.map(|name| name.rsplit_once('.').map_or(&name[..], |(module, _)| module));
    BTreeSet::from_iter(modules).into_iter().map(str::to_owned).collect()
}

/// The builder of one segment.
struct Recorder {
    built: Arc<Mutex<Built>>,
    source: VarBuilder<'static>,
}

impl Recorder {
    fn get_or_draw(&self, name: &str, draw: Draw) -> candle_core::Result<Tensor> {
        let mut built = lock(&self.built);
        let known =
            built.vars.data().lock().unwrap_or_else(PoisonError::into_inner).get(name).cloned();
        let var = known.map_or_else(|| built.add(name, draw), Ok)?;
        if let Some(variable) = built.variables.get(name) {
            variable.redraw().map_err(candle_core::Error::wrap)?;
            built.asked.insert(name.to_owned());
        }
        Ok(var.into_inner())
    }
}

impl Built {
    fn add(&mut self, name: &str, draw: Draw) -> candle_core::Result<Var> {
        let first = draw()?;
        if first.is_variable() {
            bail!(
                "`{name}` is a variable already, which training would not reach; give `Segments` \
                 the builder of a file or `seeded_weights`, or cut a built model with `Model::segment`"
            )
        }
        let var = Var::from_tensor(&first)?;
        if var.dtype().is_float() {
            let mut variable = Variable::new(name, &var).map_err(candle_core::Error::wrap)?;
            let is_weight = variable.role != Role::Statistic;
            variable.tenancy = is_weight.then(|| Arc::new(Tenancy::new(draw)));
            self.variables.insert(name.to_owned(), variable);
        }
        let mut vars = self.vars.data().lock().unwrap_or_else(PoisonError::into_inner);
        vars.insert(name.to_owned(), var.clone());
        Ok(var)
    }
}

impl SimpleBackend for Recorder {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        _: &Device,
    ) -> candle_core::Result<Tensor> {
        let source = self.source.clone();
        let (own_shape, own_name) = (shape.clone(), name.to_owned());
        let draw = move || source.get_with_hints_dtype(&own_shape, &own_name, init, dtype);
        let tensor = self.get_or_draw(name, Box::new(draw))?;
        crate::builders::require_shape(name, tensor, &shape)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        let source = self.source.clone();
        let own_name = name.to_owned();
        if crate::lora::is_settings(name) {
            return source.get_unchecked_dtype(name, dtype);
        }
        self.get_or_draw(name, Box::new(move || source.get_unchecked_dtype(&own_name, dtype)))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source.contains_tensor(name)
    }
}
