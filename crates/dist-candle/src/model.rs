use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, PoisonError};

use candle_core::backprop::GradStore;
use candle_core::{Device, Var};
use candle_nn::VarMap;
use dist_core::{
    BoxError, BufferVisitor, DType, Error, LossSum, Parameter, Parameters, Result, Role, Visitor,
};
use dist_train::MicroBatch;

use crate::{MeanLoss, host};

#[derive(Clone)]
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) var: Var,
    pub(crate) role: Role,
    storage: DType,
}

/// The variables of a candle model, as a trainer sees them.
///
/// f32 variables on the CPU are updated where they lie. Those on another device go through the
/// host, and so do f16 and bf16 ones, behind which the trainer keeps f32 values.
#[derive(Clone)]
pub struct Model {
    map: VarMap,
    listed: usize,
    /// In name order.
    pub(crate) variables: Arc<Vec<Variable>>,
}

impl Variable {
    fn is_under(&self, path: &str) -> bool {
        let rest = self.name.strip_prefix(path);
        rest.is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('.'))
    }
}

impl Model {
    /// Takes the floating-point variables of `vars`, once the model has been built. Those named
    /// `running_mean` and `running_var` are [statistics](Role::Statistic), and the rest are trained.
    /// Integer variables are not trained: all ranks start with rank 0's, and a checkpoint has them.
    pub fn new(vars: &VarMap) -> Result<Self> {
        let map = vars.data().lock().unwrap_or_else(PoisonError::into_inner);
        let mut floats: Vec<_> = map.iter().filter(|(_, var)| var.dtype().is_float()).collect();
        floats.sort_by_key(|(name, _)| *name);
        // A variable that stands under two names is one parameter, and takes the first.
        let mut seen = HashSet::new();
        let variables =
            floats.into_iter().filter(|(_, var)| seen.insert(var.id())).map(|(name, var)| {
                let storage = match var.dtype() {
                    candle_core::DType::F32 => DType::F32,
                    candle_core::DType::F16 => DType::F16,
                    candle_core::DType::BF16 => DType::BF16,
                    other => {
                        let what = format_args!("type of variable `{name}`");
                        return Err(Error::mismatch(what, "f32, bf16 or f16", other.as_str()));
                    }
                };
                let role = match name.rsplit('.').next() {
                    Some("running_mean" | "running_var") => Role::Statistic,
                    _ => Role::Trained,
                };
                Ok(Variable { name: name.clone(), var: var.clone(), role, storage })
            });
        let variables = Arc::new(variables.collect::<Result<_>>()?);
        Ok(Self { map: vars.clone(), listed: map.len(), variables })
    }

    /// Gives `role` to the variable `path`, or to all under it but the statistics:
    /// `with_role("encoder", Role::Frozen)`.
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
    pub fn backward<S>(
        &self,
        micro: &mut MicroBatch<'_, f32, S>,
        loss: impl Into<MeanLoss>,
    ) -> Result<LossSum, BoxError> {
        let loss = loss.into();
        let sum = loss.sum(micro.samples.len())?;
        let gradients = loss.backward(sum, micro.loss_factor)?;
        self.hand_over(&gradients, &mut |name, gradient| micro.add_gradient(name, gradient))?;
        Ok(sum)
    }

    pub(crate) fn hand_over(
        &self,
        gradients: &GradStore,
        sink: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut weights = self.variables.iter().filter(|variable| variable.role != Role::Statistic);
        weights.try_for_each(|Variable { name, var, .. }| {
            gradients.get(var).map_or(Ok(()), |it| host::read(it, |values| sink(name, values)))
        })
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

    fn visit_if(&self, wanted: impl Fn(Role) -> bool, visitor: Visitor<'_>) -> Result<()> {
        let now = self.map.data().lock().unwrap_or_else(PoisonError::into_inner).len();
        Error::expect_equal("variables in the VarMap since Model::new", self.listed, now)?;
        self.variables.iter().filter(|variable| wanted(variable.role)).try_for_each(|it| {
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
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.variables.iter().map(|it| (&it.name, it.role))).finish()
    }
}
