//! A model that keeps its own storage, as a trainer holds it: its parameters numbered, checked on
//! every visit, and kept equal on all ranks.

mod buffers;
mod master;
mod parts;
mod start;
mod statistics;

use std::collections::BTreeMap;

use dist_amp::Precision;
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{DType, Error, Init, ParameterSpec, Parameters, Real, Result, Role, bf16, f16};

use self::master::Master;
use crate::block::{Borrower, Lent};
use crate::config::Config;
use crate::device::{DeviceBuffer, ModelBuffer, ModelDevice, rounded};
use crate::layout::{parameter_error, read_real};

pub(crate) const UPDATED: &[Role] = &[Role::Trained, Role::Optional];
pub(crate) const WEIGHTS: &[Role] = &[Role::Trained, Role::Optional, Role::Frozen];
pub(crate) const STATISTICS: &[Role] = &[Role::Statistic];
pub(crate) const ALL: &[Role] = &[Role::Trained, Role::Optional, Role::Frozen, Role::Statistic];

/// What is known of one parameter.
pub(crate) struct Entry {
    /// With the role that the model gives it.
    pub(crate) spec: ParameterSpec,
    /// Its role once the parameter groups have been applied.
    pub(crate) role: Role,
    /// The type in which the model stores it.
    pub(crate) dtype: DType,
    pub(crate) len: usize,
}

pub(crate) struct Storage<M, T> {
    pub(crate) model: M,
    pub(crate) device: ModelDevice<T>,
    /// The weights in name order, as a layout numbers them, and then the statistics.
    entries: Vec<Entry>,
    numbers: BTreeMap<String, usize>,
    /// By name, for the weights that are updated and that the model stores in 16 bits.
    masters: BTreeMap<String, Master>,
    /// The statistics, by number, as all ranks last had them.
    agreed: BTreeMap<usize, Vec<T>>,
    /// Whether this is rank 0, whose buffers are the ones that are saved.
    saves_buffers: bool,
}

/// The precision that a parameter is stored in, if that is less than `T`'s.
fn narrow_storage<T: Real>(
    name: &str,
    storage: DType,
    config: &Config,
) -> Result<Option<Precision>> {
    match storage {
        _ if storage == T::DTYPE => Ok(None),
        DType::BF16 => Ok(Some(Precision::BF16)),
        DType::F16 if config.precision == Precision::F16 => Ok(Some(Precision::F16)),
        DType::F16 => Err(parameter_error(
            name,
            "it is f16, whose gradients vanish without a loss scale: set the precision to f16",
        )),
        _ => Err(parameter_error(
            name,
            format_args!("it is {storage}, not {}, bf16 or f16", T::DTYPE),
        )),
    }
}

impl<M: Parameters<T>, T: Real> Storage<M, T> {
    /// For a model that keeps all its weights.
    pub(crate) fn new(mut model: M, config: &Config) -> Result<Self> {
        let device = ModelDevice::of(&mut model)?;
        let mut specs = Vec::new();
        let mut masters = BTreeMap::new();
        model.visit(&mut |it| {
            let narrow = narrow_storage::<T>(it.name, it.storage, config)?;
            let is_updated = UPDATED.contains(&config.role_of(it.name, it.role));
            if let Some(precision) = narrow.filter(|_| is_updated) {
                masters.insert(it.name.to_owned(), Master::new(&device, precision, it.values)?);
            }
            let spec = ParameterSpec::new(it.name, it.shape, Init::Constant(0.0));
            specs.push(spec.with_role(it.role).with_frozen_storage(it.storage));
            Ok(())
        })?;
        Ok(Self { masters, ..Self::of_listed(model, device, specs, config)? })
    }

    /// Each of the `specs` has the type in which the model stores it.
    fn of_listed(
        model: M,
        device: ModelDevice<T>,
        specs: Vec<ParameterSpec>,
        config: &Config,
    ) -> Result<Self> {
        if config.tensor > 1 {
            let reason = "each rank would have to compute a part of every layer, which only a model \
                          written for that can; that takes split layers and a Trainer";
            return Err(Error::invalid("tensor", reason));
        }
        let entries = specs.into_iter().map(|mut spec| {
            let dtype = spec.frozen_storage.take().unwrap_or(T::DTYPE);
            narrow_storage::<T>(&spec.name, dtype, config)?;
            let role = config.role_of(&spec.name, spec.role);
            Ok(Entry { role, dtype, len: dist_core::element_count(&spec.shape)?, spec })
        });
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        entries.sort_by_cached_key(|it| (it.role == Role::Statistic, it.spec.name.clone()));
        let mut numbers = BTreeMap::new();
        for (number, Entry { spec, .. }) in entries.iter().enumerate() {
            if numbers.insert(spec.name.clone(), number).is_some() {
                return Err(parameter_error(&spec.name, "the model lists it twice"));
            }
        }
        let storage = Self {
            model,
            device,
            entries,
            numbers,
            masters: BTreeMap::new(),
            agreed: BTreeMap::new(),
            saves_buffers: false,
        };
        storage.check_statistics(config).map(|()| storage)
    }

    /// The parameters that have one of these roles, in the order of their numbers.
    pub(crate) fn entries(&self, roles: &[Role]) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| roles.contains(&entry.role))
    }

    /// The model, and a way to find its weights with their numbers while it is borrowed.
    pub(crate) fn model_and_weights<'a>(
        &'a mut self,
    ) -> (&'a mut M, impl Fn(&str) -> Option<(usize, &'a Entry)>) {
        let Self { model, entries, numbers, .. } = self;
        let entries = &*entries;
        let find = move |name: &str| {
            let found = numbers.get(name).map(|&number| (number, &entries[number]));
            found.filter(|(_, entry)| entry.role != Role::Statistic)
        };
        (model, find)
    }

    /// Lends the full-precision values of each parameter that has one of these roles, with its
    /// number, and checks that the model is still the one it was at the start.
    pub(crate) fn visit(
        &mut self,
        roles: &[Role],
        mut visitor: impl FnMut(usize, &Entry, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        // The model knows its parameters by the roles that it gave them.
        let is_wanted = |role: &Role| self.entries(roles).any(|entry| entry.spec.role == *role);
        let declared: Vec<_> = ALL.iter().copied().filter(is_wanted).collect();
        if declared.is_empty() {
            return Ok(());
        }
        let Self { model, device, entries, numbers, masters, .. } = self;
        let mut seen = vec![false; entries.len()];
        model.visit_roles(&declared, &mut |parameter| {
            let name = parameter.name;
            let Some(&number) = numbers.get(name) else {
                return Err(parameter_error(name, "the model had none of this name at the start"));
            };
            if std::mem::replace(&mut seen[number], true) {
                return Err(parameter_error(name, "the model lists it twice"));
            }
            let entry = &entries[number];
            Error::expect_equal(
                format_args!("shape, role and elements of parameter `{name}`"),
                (&entry.spec.shape[..], entry.spec.role, entry.len),
                (parameter.shape, parameter.role, parameter.values.len()),
            )?;
            device.count_download(entry.len * entry.dtype.size());
            match masters.get_mut(name) {
                _ if !roles.contains(&entry.role) => Ok(()),
                Some(master) => master
                    .lend_on_host(device, parameter.values, |full| visitor(number, entry, full)),
                None => visitor(number, entry, parameter.values),
            }
        })?;
        let mut listed = entries.iter().zip(seen);
        match listed.find(|(entry, seen)| !seen && roles.contains(&entry.role)) {
            Some((gone, _)) => {
                Err(parameter_error(&gone.spec.name, "the model no longer lists it"))
            }
            None => Ok(()),
        }
    }

    /// [`Storage::visit`] for the weights that are updated, which stay on the model's device.
    pub(crate) fn lend(&mut self, borrower: Borrower<'_, ModelDevice<T>>) -> Result<()> {
        let Self { model, entries, numbers, masters, .. } = self;
        let Some(model) = model.on_device() else {
            return self.visit(UPDATED, |number, _, values| borrower(number, Lent::OnHost(values)));
        };
        let updated = |name: &str| {
            numbers.get(name).copied().filter(|&number| UPDATED.contains(&entries[number].role))
        };
        let mut lent = 0;
        model.lend_arrays(&|name| updated(name).is_some(), &mut |name, array| {
            let Some(number) = updated(name) else { return Ok(()) };
            let what = format_args!("type and elements of parameter `{name}`");
            let Entry { dtype, len, .. } = entries[number];
            Error::expect_equal(what, (dtype, len), (array.dtype(), array.len()))?;
            lent += 1;
            if let Some(master) = masters.get_mut(name) {
                return master.lend_on_device(array, |full| borrower(number, Lent::OnDevice(full)));
            }
            let mut buffer = ModelBuffer::of(array.share());
            borrower(number, Lent::OnDevice(buffer.view_mut()))?;
            buffer.array().into_iter().for_each(|changed| std::mem::swap(array, changed));
            Ok(())
        })?;
        Error::expect_equal("weights that the model lent", self.entries(UPDATED).count(), lent)
    }

    pub(crate) fn save(&mut self, roles: &[Role], to: &mut Snapshot<'_>) -> Result<()> {
        if self.saves_buffers {
            buffers::save(&mut self.model, to)?;
        }
        to.nest("model", |to| self.visit(roles, |_, entry, values| entry.save(to, values)))
    }

    /// `roles` must include the statistics.
    pub(crate) fn load(&mut self, roles: &[Role], from: &Restore<'_>) -> Result<()> {
        buffers::load(&mut self.model, from)?;
        let from = from.nest("model");
        self.visit(roles, |_, Entry { spec, .. }, values| {
            read_real(&from, &spec.name, &spec.shape, &Placement::Replicated, values)
        })?;
        self.remember_statistics()
    }
}

impl Entry {
    /// A frozen weight is saved in the model's own type, and everything else in full precision.
    fn save<T: Real>(&self, to: &mut Snapshot<'_>, values: &[T]) -> Result<()> {
        let ParameterSpec { name, shape, .. } = &self.spec;
        let whole = Placement::Replicated;
        if self.role != Role::Frozen {
            return to.tensor(name, shape, whole, values.to_vec());
        }
        to.constants(|to| match self.dtype {
            DType::BF16 => to.tensor(name, shape, whole, rounded::<T, bf16>(values)),
            DType::F16 => to.tensor(name, shape, whole, rounded::<T, f16>(values)),
            _ => to.tensor(name, shape, whole, values.to_vec()),
        })
    }
}
