use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::VarMap;
use dist_core::device::{Accelerator, ArrayVisitor, DeviceModel, Elements};
use dist_core::{
    BoxError, BufferVisitor, Error, Init, LossSum, Parameter, ParameterSpec, Parameters, RandomKey,
    Releasable, Result, Role, Visitor,
};
use dist_train::{GradientSink, MicroBatch};

use crate::check::{self, Forward, Leaf};
use crate::device::{Memory, Native};
use crate::host::External;
use crate::statistics::Statistics;
use crate::variable::Variable;
use crate::{MeanLoss, host, pass};

/// The variables of a candle model, as a trainer sees them.
///
/// They are updated where they lie. If that is a GPU, the gradient's sums and the optimizer's state
/// are there too. Behind f16 and bf16 variables the trainer keeps f32 values.
#[derive(Clone)]
pub struct Model {
    map: VarMap,
    listed: usize,
    /// In name order.
    pub(crate) variables: Arc<Vec<Variable>>,
    pub(crate) checks_gradient: bool,
    has_state_on_host: bool,
    passes: Arc<Mutex<Passes>>,
}

/// What the passes of a whole model leave for later calls. Clones of the model share it.
#[derive(Default)]
struct Passes {
    /// The running statistics before the present pass, or why that pass could not be prepared.
    before: Option<Result<Statistics>>,
    is_checked: bool,
    /// The loss of the gradient check's latest trial.
    trial: Option<Tensor>,
}

impl Model {
    /// Takes the floating-point variables of `vars`, once the model has been built. Those named
    /// `running_mean` and `running_var` are [statistics](Role::Statistic), and the rest are
    /// trained. Integer variables are not trained: all ranks start with rank 0's, and a checkpoint
    /// has them.
    pub fn new(vars: &VarMap) -> Result<Self> {
        let map = vars.data().lock().unwrap_or_else(PoisonError::into_inner);
        let mut floats: Vec<_> = map.iter().filter(|(_, var)| var.dtype().is_float()).collect();
        floats.sort_by_key(|(name, _)| *name);
        // A variable that stands under two names is one parameter, and takes the first.
        let mut seen = HashSet::new();
        let distinct = floats.into_iter().filter(|(_, var)| seen.insert(var.id()));
        let variables = distinct.map(|(name, var)| Variable::new(name, var));
        let variables = Arc::new(variables.collect::<Result<Vec<_>>>()?);
        Ok(Self {
            map: vars.clone(),
            listed: map.len(),
            has_state_on_host: variables.iter().all(|it| it.var.device().is_cpu()),
            variables,
            checks_gradient: true,
            passes: Arc::default(),
        })
    }

    /// Turns [the gradient check](crate#the-gradient-check) off, for this model and for the
    /// segments and tasks that are made from it afterwards.
    pub fn without_gradient_check(self) -> Self {
        Self { checks_gradient: false, ..self }
    }

    /// Sets whether a trainer keeps the gradient's sums and the optimizer's state in the host's
    /// memory, as in CPU offloading. By default they are with the variables, as candle's tensors,
    /// unless those are on the CPU. With variables on several devices they are always on the host.
    ///
    /// On the host they take no GPU memory, and every gradient and weight crosses the bus instead.
    pub fn with_state_on_host(self, has_state_on_host: bool) -> Self {
        Self { has_state_on_host, ..self }
    }

    /// Writes all the variables to a safetensors file, as `VarMap::save` does. It fails while a
    /// trainer has taken the values, as from a model built with `Segments`; save the model that
    /// `Segmented::model` returns.
    pub fn save(&self, path: impl AsRef<std::path::Path>) -> Result<()> {
        self.variables.iter().try_for_each(Variable::require_values)?;
        self.map.save(path).external()
    }

    /// Gives `role` to the variable `path`, or to all under it but the statistics:
    /// `with_role("encoder", Role::Frozen)`. It fails if there is no variable at or under `path`.
    pub fn with_role(mut self, path: &str, role: Role) -> Result<Self> {
        self.under(path)?;
        for variable in Arc::make_mut(&mut self.variables) {
            if variable.name == path || variable.is_under(path) && variable.role != Role::Statistic
            {
                variable.role = role;
            }
        }
        Ok(self)
    }

    /// Runs the backward pass of a micro-batch's mean loss and hands the gradients over: the last
    /// line of the closure of [`DataParallel::step`](crate::DataParallel::step).
    ///
    /// The first call also asks for [the gradient check](crate#the-gradient-check), which runs the
    /// closure a few more times once it has returned.
    pub fn backward<S>(
        &self,
        micro: &mut MicroBatch<'_, f32, S>,
        loss: impl Into<MeanLoss>,
    ) -> Result<LossSum, BoxError> {
        let loss = loss.into();
        let sum = loss.sum(micro.samples.len())?;
        let before = self.passes().before.take();
        before.transpose()?.unwrap_or_default().put_back_if_not_finite()?;
        if micro.is_trial() {
            if sum.weight > 0.0 {
                self.passes().trial.get_or_insert(loss.mean);
            }
            return Ok(sum);
        }
        let gradients = loss.backward(sum, micro.loss_factor)?;
        self.hand_over(&gradients, &mut |name, gradient| micro.add_elements(name, gradient))?;
        // The batch's first micro-batch is the same on any layout, and so is the verdict.
        if micro.positions.start == 0 && sum.weight > 0.0 && self.is_check_due() {
            self.passes().is_checked = true;
            let model = self.clone();
            micro.check_afterwards(move |trained, rerun| model.check_whole(trained, rerun));
        }
        Ok(sum)
    }

    fn passes(&self) -> MutexGuard<'_, Passes> {
        self.passes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_check_due(&self) -> bool {
        self.checks_gradient && !self.passes().is_checked
    }

    fn check_whole(&self, trained: &[&str], rerun: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let numbers = 0..self.variables.len();
        let trained =
            Vec::from_iter(numbers.filter(|&it| trained.contains(&&*self.variables[it].name)));
        self.check("the model", &[], &trained, &mut || {
            let outcome = rerun();
            let loss = self.passes().trial.take();
            outcome.map(|()| Vec::from_iter(loss))
        })
    }

    /// Checks the gradient of `forward` for those of its `inputs` that are tracked, and for the
    /// variables with these numbers. What it does to the running statistics is undone.
    pub(crate) fn check(
        &self,
        subject: &str,
        inputs: &[Tensor],
        weights: &[usize],
        forward: Forward<'_>,
    ) -> Result<()> {
        let mut leaves = Vec::new();
        for (number, input) in inputs.iter().enumerate().filter(|(_, it)| it.is_variable()) {
            let var = Var::from_tensor(input).external()?;
            leaves.push(Leaf { name: format!("input {number}"), var });
        }
        let weights = weights.iter().map(|&number| &self.variables[number]);
        leaves.extend(weights.map(|it| Leaf { name: it.name.clone(), var: it.var.clone() }));
        let statistics = self.statistics()?;
        let outcome = check::run(subject, &leaves, &mut || {
            statistics.put_back()?;
            forward()
        });
        statistics.put_back().and(outcome)
    }

    fn statistics(&self) -> Result<Statistics> {
        let statistics = self.variables.iter().filter(|variable| variable.role == Role::Statistic);
        Statistics::copy(statistics.map(|variable| &variable.var))
    }

    /// Seeds dropout for a forward pass, and returns the running statistics as they are before it.
    pub(crate) fn prepare_pass(&self, key: RandomKey) -> Result<Statistics> {
        pass::seed(key);
        // Every GPU's generator starts from one constant, and the CPU's cannot be seeded.
        let mut seeded: Vec<&Device> = Vec::new();
        for device in self.variables.iter().map(|variable| variable.var.device()) {
            if !device.is_cpu() && !seeded.iter().any(|other| other.same_device(device)) {
                device.set_seed(key.bits(seeded.len() as u64)).external()?;
                seeded.push(device);
            }
        }
        self.statistics()
    }

    pub(crate) fn hand_over(&self, gradients: &GradStore, sink: GradientSink<'_>) -> Result<()> {
        let mut weights = self.variables.iter().filter(|variable| variable.role != Role::Statistic);
        weights.try_for_each(|Variable { name, var, .. }| {
            let Some(gradient) = gradients.get(var) else { return Ok(()) };
            sink(name, Elements::Device(Native::array(gradient.clone())?))
        })
    }

    pub(crate) fn is_releasable(&self) -> bool {
        self.variables.iter().any(|variable| variable.tenancy.is_some())
    }

    fn variable(&self, name: &str) -> Result<&Variable> {
        let found = self.variables.binary_search_by(|variable| variable.name.as_str().cmp(name));
        let unknown = |_| Error::invalid(format_args!("variable `{name}`"), "the model has none");
        found.map(|number| &self.variables[number]).map_err(unknown)
    }

    /// The numbers of the variables at or under `path`, of which there must be one.
    pub(crate) fn under(&self, path: &str) -> Result<Vec<usize>> {
        let numbers = 0..self.variables.len();
        let found: Vec<_> = numbers.filter(|&it| self.variables[it].is_under(path)).collect();
        if found.is_empty() {
            return Err(Error::invalid(
                format_args!("path `{path}`"),
                "the model has no variable there",
            ));
        }
        Ok(found)
    }

    pub(crate) fn device(&self) -> Device {
        self.variables.first().map_or(Device::Cpu, |variable| variable.var.device().clone())
    }

    /// A variable that was added later would never be trained.
    fn refuse_new_variables(&self) -> Result<()> {
        let now = self.map.data().lock().unwrap_or_else(PoisonError::into_inner).len();
        Error::expect_equal("variables in the VarMap since Model::new", self.listed, now)
    }

    fn visit_if(&self, wanted: impl Fn(Role) -> bool, visitor: Visitor<'_>) -> Result<()> {
        self.refuse_new_variables()?;
        self.variables.iter().filter(|variable| wanted(variable.role)).try_for_each(|it| {
            it.require_values()?;
            host::lend(&it.var, &mut |values| {
                let parameter = Parameter::new(&it.name, it.var.dims(), values);
                visitor(parameter.with_role(it.role).with_storage(it.storage))
            })
        })
    }
}

impl Parameters for Model {
    fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
        self.visit_if(|_| true, visitor)
    }

    fn visit_roles(&mut self, roles: &[Role], visitor: Visitor<'_>) -> Result<()> {
        self.visit_if(|role| roles.contains(&role), visitor)
    }

    fn visit_buffers(&mut self, visitor: BufferVisitor<'_>) -> Result<()> {
        let map = self.map.data().lock().unwrap_or_else(PoisonError::into_inner);
        let mut integers = map.iter().filter(|(_, var)| var.dtype().is_int());
        integers.try_for_each(|(name, var)| host::lend_bytes(var, |bytes| visitor(name, bytes)))
    }

    fn seed(&mut self, key: RandomKey) {
        let before = self.prepare_pass(key);
        self.passes().before = Some(before);
    }

    fn on_device(&mut self) -> Option<&mut dyn DeviceModel> {
        let device = self.device();
        let is_on_one = self.variables.iter().all(|it| it.var.device().same_device(&device));
        (is_on_one && !self.has_state_on_host).then_some(self)
    }

    fn releasable(&mut self) -> Option<&mut dyn Releasable> {
        self.is_releasable().then_some(self)
    }
}

impl DeviceModel for Model {
    fn accelerator(&self) -> Arc<dyn Accelerator> {
        Arc::new(Memory(self.device()))
    }

    fn lend_arrays(
        &mut self,
        wanted: &dyn Fn(&str) -> bool,
        visitor: ArrayVisitor<'_>,
    ) -> Result<()> {
        self.refuse_new_variables()?;
        self.variables.iter().filter(|variable| wanted(&variable.name)).try_for_each(|it| {
            it.require_values()?;
            // A variable is contiguous, so this is a view of its own memory.
            visitor(&it.name, &mut Native::array(it.var.as_tensor().clone())?.flatten()?)
        })
    }
}

impl Releasable for Model {
    fn list(&self) -> Vec<ParameterSpec> {
        let spec = |it: &Variable| {
            let spec = ParameterSpec::new(&it.name, it.var.dims(), Init::Constant(0.0));
            spec.with_role(it.role).with_frozen_storage(it.storage)
        };
        self.variables.iter().map(spec).collect()
    }

    fn take(&mut self, name: &str) -> Result<Vec<f32>> {
        self.variable(name)?.take()
    }

    fn put(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.variable(name)?.put(values)
    }

    fn release(&mut self) -> Result<()> {
        let mut weights = self.variables.iter().filter(|it| it.role != Role::Statistic);
        weights.try_for_each(Variable::give_up)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.variables.iter().map(|it| (&it.name, it.role))).finish()
    }
}
