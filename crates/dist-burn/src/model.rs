use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::prelude::Device;
use dist_core::device::{Accelerator, ArrayVisitor, DeviceModel, Elements};
use dist_core::{
    BoxError, BufferVisitor, Error, Init, LossSum, ParameterSpec, Parameters, RandomKey,
    Releasable, Result, Role, Visitor,
};
use dist_train::MicroBatch;

use crate::device::{Memory, is_accelerator};
use crate::lending::{self, Borrower};
use crate::table::{self, Known, Table};
use crate::{MeanLoss, buffers, weights};

const PRESENT: &str = "the module is away only during a visit, unless that panicked";

/// A burn module, as a trainer sees it. It dereferences to the module.
///
/// Its parameters are updated where they lie. If that is a GPU, the gradient's sums and the
/// optimizer's state are there too. Behind f16 and bf16 parameters the trainer keeps f32 values.
/// Integer, boolean and quantized ones are not trained: all ranks start with rank 0's, and a
/// checkpoint has them.
#[derive(Debug)]
pub struct Model<M> {
    /// `Module::map` takes the module, and a clone would make it copy every tensor.
    module: Option<M>,
    pub(crate) table: Table,
    pub(crate) device: Device,
    is_on_one_device: bool,
    has_state_on_host: bool,
}

impl<M: Module> Model<M> {
    /// Wraps `module` for a trainer, and names its parameters by their paths, as `blocks.0.weight`.
    /// Those that require no gradient are frozen, and each `RunningState` is a
    /// [statistic](Role::Statistic). It fails if no parameter requires a gradient, as when the
    /// module was not built on `device.autodiff()`.
    pub fn new(module: M) -> Result<Self> {
        let table = table::of(&module)?;
        let trained = table.values().any(|known| known.role == Role::Trained);
        let devices = module.devices();
        let Some(device) = devices.first().cloned().filter(|_| trained) else {
            let reason = "no parameter requires a gradient; build it on `device.autodiff()`";
            return Err(Error::invalid("the module", reason));
        };
        let plain = device.clone().without_autodiff();
        Ok(Self {
            module: Some(module),
            table,
            is_on_one_device: devices.into_iter().all(|it| it.without_autodiff() == plain),
            has_state_on_host: !is_accelerator(&device),
            device: device.autodiff(),
        })
    }

    /// Sets whether a trainer keeps the gradient's sums and the optimizer's state in the host's
    /// memory, as in CPU offloading. By default they are with the parameters, as burn's tensors,
    /// unless those are on the CPU. With parameters on several devices they are always on the host.
    ///
    /// On the host they take no GPU memory, and every gradient and weight crosses the bus instead.
    pub fn with_state_on_host(self, has_state_on_host: bool) -> Self {
        Self { has_state_on_host, ..self }
    }

    /// Gives `role` to the parameter `path`, or to all under it but the statistics:
    /// `with_role("experts", Role::Optional)`. It fails if there is no such parameter.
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
            let sink = &mut |name: &str, gradient: Elements<'_>| micro.add_elements(name, gradient);
            table::hand_over((&**self, &self.table), &mut gradients, sink)?;
        }
        Ok(sum)
    }

    /// Unwraps the model, and returns the burn module with its current weights.
    pub fn into_module(self) -> M {
        self.module.expect(PRESENT)
    }

    fn visit_if(&mut self, wanted: &dyn Fn(Role) -> bool, visitor: Visitor<'_>) -> Result<()> {
        if wanted(Role::Statistic) {
            // A running statistic holds its newest value back until this is called.
            drop(self.valid());
        }
        self.lend(&|known| wanted(known.role), Borrower::OnHost(visitor))
    }

    fn lend(&mut self, wanted: &dyn Fn(&Known) -> bool, borrower: Borrower<'_, '_>) -> Result<()> {
        let chosen = &|id| self.table.get(&id).filter(|known| wanted(known));
        let (module, outcome) = lending::lend(self.module.take().expect(PRESENT), chosen, borrower);
        self.module = Some(module);
        outcome
    }

    fn id_of(&self, name: &str) -> Result<ParamId> {
        let found = self.table.iter().find(|(_, known)| known.name == name);
        let unknown = || Error::invalid(format_args!("parameter `{name}`"), "the module has none");
        found.map(|(&id, _)| id).ok_or_else(unknown)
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

    fn on_device(&mut self) -> Option<&mut dyn DeviceModel> {
        (self.is_on_one_device && !self.has_state_on_host).then_some(self)
    }

    fn releasable(&mut self) -> Option<&mut dyn Releasable> {
        Some(self)
    }
}

impl<M: Module> DeviceModel for Model<M> {
    fn accelerator(&self) -> Arc<dyn Accelerator> {
        Arc::new(Memory(self.device.clone().without_autodiff()))
    }

    fn lend_arrays(
        &mut self,
        wanted: &dyn Fn(&str) -> bool,
        visitor: ArrayVisitor<'_>,
    ) -> Result<()> {
        self.lend(&|known| wanted(&known.name), Borrower::OnDevice(visitor))
    }
}

impl<M: Module> Releasable for Model<M> {
    /// In the order of a visit, which is that in which a whole model draws its first values.
    fn list(&self) -> Vec<ParameterSpec> {
        let mut unlisted = self.table.clone();
        let ordered = table::ids(&**self).into_iter().filter_map(|id| unlisted.remove(&id));
        let spec = |Known { name, shape, role, storage }| {
            let spec = ParameterSpec::new(name, &shape, Init::Constant(0.0));
            spec.with_role(role).with_frozen_storage(storage)
        };
        ordered.map(spec).collect()
    }

    fn take(&mut self, name: &str) -> Result<Vec<f32>> {
        let id = self.id_of(name)?;
        let listed = self.table[&id].storage;
        let mut values = Vec::new();
        let visitor: Visitor<'_> = &mut |parameter| {
            values = parameter.values.to_vec();
            if parameter.storage == listed {
                return Ok(());
            }
            let reason =
                "it took another type when burn initialized it; call its `val` before `Model::new`";
            Err(Error::invalid(format_args!("parameter `{name}`"), reason))
        };
        self.lend(&|known| known.name == name, Borrower::OnHost(visitor))?;
        self.module =
            self.module.take().map(|module| weights::release(module, |other| other == id));
        Ok(values)
    }

    fn put(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let given = HashMap::from([(self.id_of(name)?, Elements::Host(values))]);
        let (module, outcome) =
            weights::load(self.module.take().expect(PRESENT), &self.table, given);
        self.module = Some(module);
        outcome
    }

    fn release(&mut self) -> Result<()> {
        let is_weight = |id| self.table.get(&id).is_some_and(|it| it.role != Role::Statistic);
        self.module = self.module.take().map(|module| weights::release(module, is_weight));
        Ok(())
    }
}

impl<M> Deref for Model<M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.module.as_ref().expect(PRESENT)
    }
}
