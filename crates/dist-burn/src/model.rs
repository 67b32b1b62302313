use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::ops::Deref;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::prelude::{Device, Tensor};
use dist_core::{
    BoxError, BufferVisitor, Error, LossSum, Parameter, Parameters, RandomKey, Result, Role,
    Visitor,
};
use dist_train::MicroBatch;

use crate::table::{self, Known, Table};
use crate::{MeanLoss, buffers, host};

const PRESENT: &str = "the module is away only during a visit, unless that panicked";

/// A burn module, as a trainer sees it. It dereferences to the module.
///
/// f32 parameters on the CPU are updated where they lie, unless you hold a clone of them. Those on
/// another device go through the host, and so do f16 and bf16 ones, behind which the trainer keeps
/// f32 values. Integer, boolean and quantized parameters are not trained: all ranks start with
/// rank 0's, and a checkpoint has them.
#[derive(Debug)]
pub struct Model<M> {
    /// `Module::map` takes the module, and a clone would make it copy every tensor.
    module: Option<M>,
    pub(crate) table: Table,
    pub(crate) device: Device,
}

impl<M: Module> Model<M> {
    /// Names the parameters by their paths, as `blocks.0.weight`. Those that require no gradient
    /// are frozen, and each `RunningState` is a [statistic](Role::Statistic).
    pub fn new(module: M) -> Result<Self> {
        let table = table::of(&module)?;
        let trained = table.values().any(|known| known.role == Role::Trained);
        let Some(device) = module.devices().into_iter().next().filter(|_| trained) else {
            let reason = "no parameter requires a gradient; build it on `device.autodiff()`";
            return Err(Error::invalid("the module", reason));
        };
        Ok(Self { module: Some(module), table, device: device.autodiff() })
    }

    /// Gives `role` to the parameter `path`, or to all under it but the statistics:
    /// `with_role("experts", Role::Optional)`.
    pub fn with_role(mut self, path: &str, role: Role) -> Result<Self> {
        let (folder, mut found) = (format!("{path}."), false);
        for known in self.table.values_mut() {
            let within = path.is_empty() || known.name.starts_with(&folder);
            if known.name == path || within && known.role != Role::Statistic {
                (known.role, found) = (role, true);
            }
        }
        match found {
            true => Ok(self),
            false => Err(Error::invalid(
                format_args!("path `{path}`"),
                "the module has no parameter there",
            )),
        }
    }

    /// Runs the backward pass of a micro-batch's mean loss and hands the gradients over: the last
    /// line of the closure of [`DataParallel::step`](crate::DataParallel::step).
    pub fn backward<S>(
        &self,
        micro: &mut MicroBatch<'_, f32, S>,
        loss: impl Into<MeanLoss>,
    ) -> Result<LossSum, BoxError> {
        let (sum, gradients) = loss.into().backward(micro.samples.len(), micro.loss_factor)?;
        if let Some(mut gradients) = gradients {
            let sink = &mut |name: &str, gradient: &[f32]| micro.add_gradient(name, gradient);
            table::hand_over((&**self, &self.table), &mut gradients, sink)?;
        }
        Ok(sum)
    }

    /// Gives the module back.
    pub fn into_module(self) -> M {
        self.module.expect(PRESENT)
    }

    fn visit_if(&mut self, wanted: &dyn Fn(Role) -> bool, visitor: Visitor<'_>) -> Result<()> {
        if wanted(Role::Statistic) {
            // A running statistic holds its newest value back until this is called.
            drop(self.valid());
        }
        let chosen = &|id| self.table.get(&id).filter(|known| wanted(known.role));
        let mut untie = Untie { chosen, seen: HashSet::new() };
        let mut lender = Lender { chosen, visitor, done: HashMap::new(), outcome: Ok(()) };
        self.module = self.module.take().map(|module| module.map(&mut untie).map(&mut lender));
        lender.outcome
    }
}

impl<M: Module> Parameters for Model<M> {
    fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
        self.visit_if(&|_| true, visitor)
    }

    fn visit_roles(&mut self, roles: &[Role], visitor: Visitor<'_>) -> Result<()> {
        self.visit_if(&|role| roles.contains(&role), visitor)
    }

    fn visit_buffers(&mut self, visitor: BufferVisitor<'_>) -> Result<()> {
        let (module, outcome) = buffers::visit(self.module.take().expect(PRESENT), visitor);
        self.module = Some(module);
        outcome
    }

    fn seed(&mut self, key: RandomKey) {
        self.device.seed(key.bits(0));
    }
}

impl<M> Deref for Model<M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.module.as_ref().expect(PRESENT)
    }
}

/// What is known of a parameter, if this visit is for it.
type Chosen<'a> = &'a dyn Fn(ParamId) -> Option<&'a Known>;

/// Takes a tied weight's tensor from all its uses but the first, so that lending it needs no copy.
struct Untie<'a> {
    chosen: Chosen<'a>,
    seen: HashSet<ParamId>,
}

impl ModuleMapper for Untie<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // The clones of a running statistic are one cell.
        let is_weight = (self.chosen)(param.id).is_some_and(|it| it.role != Role::Statistic);
        match is_weight && !self.seen.insert(param.id) {
            true => param.map(|tensor| host::stand_in(&tensor.device())),
            false => param,
        }
    }
}

struct Lender<'a, 'b> {
    chosen: Chosen<'a>,
    visitor: Visitor<'b>,
    /// The new tensor of each parameter so far, which its other uses get too if it is tied.
    done: HashMap<ParamId, Box<dyn Any>>,
    outcome: Result<()>,
}

impl ModuleMapper for Lender<'_, '_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if let Some(tied) = self.done.get(&id).and_then(|done| done.downcast_ref::<Tensor<D>>()) {
            return param.map(|_| tied.clone());
        }
        let Some(known) = (self.chosen)(id) else { return param };
        param.map(|mut tensor| {
            let shape = tensor.dims();
            if self.outcome.is_ok() {
                (tensor, self.outcome) = host::lend(tensor, &mut |values| {
                    let parameter = Parameter::new(&known.name, &shape, values);
                    (self.visitor)(parameter.with_role(known.role).with_storage(known.storage))
                });
            }
            self.done.insert(id, Box::new(tensor.clone()));
            tensor
        })
    }
}
