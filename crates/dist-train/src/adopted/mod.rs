//! A model that keeps its own storage, as a trainer holds it: its parameters numbered, checked on
//! every visit, and kept equal on all ranks.

mod buffers;
mod master;
mod statistics;

use std::collections::BTreeMap;

use dist_amp::Precision;
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{DType, Error, Init, ParameterSpec, Parameters, Real, Result, Role, kernels};

use self::master::Master;
use crate::agreement::same_everywhere;
use crate::{Config, Mesh};

pub(crate) const UPDATED: &[Role] = &[Role::Trained, Role::Optional];
pub(crate) const WEIGHTS: &[Role] = &[Role::Trained, Role::Optional, Role::Frozen];
pub(crate) const STATISTICS: &[Role] = &[Role::Statistic];
pub(crate) const ALL: &[Role] = &[Role::Trained, Role::Optional, Role::Frozen, Role::Statistic];

struct Entry<T> {
    spec: ParameterSpec,
    len: usize,
    /// Of a weight that is updated and that the model stores in 16 bits.
    master: Option<Master<T>>,
}

pub(crate) struct Adopted<M, T> {
    pub(crate) model: M,
    /// The weights in name order, as a layout numbers them, and then the statistics.
    entries: Vec<Entry<T>>,
    numbers: BTreeMap<String, usize>,
    /// The statistics, by number, as all ranks last had them.
    agreed: BTreeMap<usize, Vec<T>>,
    /// Whether this is rank 0, whose buffers are the ones that are saved.
    saves_buffers: bool,
}

pub(crate) fn parameter_error(name: &str, reason: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("parameter `{name}`"), reason)
}

/// Puts one more gradient of a parameter in `sum`, which is arbitrary until it has been `reached`.
pub(crate) fn add_gradient<T: Real>(
    name: &str,
    (sum, reached): (&mut [T], &mut bool),
    gradient: &[T],
) -> Result<()> {
    let what = format_args!("elements of the gradient of `{name}`");
    Error::expect_equal(what, sum.len(), gradient.len())?;
    match std::mem::replace(reached, true) {
        true => kernels::add(sum, gradient),
        false => sum.copy_from_slice(gradient),
    }
    Ok(())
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

impl<M: Parameters<T>, T: Real> Adopted<M, T> {
    pub(crate) fn new(mut model: M, config: &Config) -> Result<Self> {
        let mut entries = Vec::new();
        model.visit(&mut |it| {
            let narrow = narrow_storage::<T>(it.name, it.storage, config)?;
            let narrow = narrow.filter(|_| UPDATED.contains(&it.role));
            entries.push(Entry {
                spec: ParameterSpec::new(it.name, it.shape, Init::Constant(0.0)).with_role(it.role),
                len: dist_core::element_count(it.shape)?,
                master: narrow.map(|precision| Master::new(precision, it.values)).transpose()?,
            });
            Ok(())
        })?;
        entries.sort_by_cached_key(|it| (it.spec.role == Role::Statistic, it.spec.name.clone()));
        let mut numbers = BTreeMap::new();
        for (number, Entry { spec, .. }) in entries.iter().enumerate() {
            if numbers.insert(spec.name.clone(), number).is_some() {
                return Err(parameter_error(&spec.name, "the model lists it twice"));
            }
        }
        Ok(Self { model, entries, numbers, agreed: BTreeMap::new(), saves_buffers: false })
    }

    /// The parameters that have one of these roles, in the order of their numbers.
    pub(crate) fn specs(&self, roles: &[Role]) -> impl Iterator<Item = &ParameterSpec> {
        self.entries.iter().map(|entry| &entry.spec).filter(|spec| roles.contains(&spec.role))
    }

    /// Collective: gives every rank rank 0's values, and returns the weights' by number. The ranks
    /// must be known to list the same weights.
    pub(crate) fn start_equal(&mut self, mesh: &Mesh) -> Result<Vec<Vec<T>>> {
        let shapes = self.specs(STATISTICS).map(|it| (it.name.clone(), format!("{:?}", it.shape)));
        same_everywhere(&mesh.world, "running statistics", &shapes.collect())?;
        buffers::start_equal(&mut self.model, &mesh.world)?;
        self.saves_buffers = mesh.world.rank() == 0;
        // Ranks may visit in different orders, so no collective can run inside a visit.
        let mut all = vec![Vec::new(); self.entries.len()];
        self.visit(ALL, |number, _, values| {
            all[number] = values.to_vec();
            Ok(())
        })?;
        all.iter_mut().try_for_each(|values| mesh.world.broadcast(values, 0))?;
        self.visit(ALL, |number, _, values| {
            values.copy_from_slice(&all[number]);
            Ok(())
        })?;
        let weights = self.specs(WEIGHTS).count();
        self.agreed = (weights..).zip(all.split_off(weights)).collect();
        Ok(all)
    }

    /// Lends the full-precision values of each parameter that has one of these roles, with its
    /// number, and checks that the model is still the one it was at the start.
    pub(crate) fn visit(
        &mut self,
        roles: &[Role],
        mut visitor: impl FnMut(usize, &ParameterSpec, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        let Self { model, entries, numbers, .. } = self;
        let mut seen = vec![false; entries.len()];
        model.visit_roles(roles, &mut |parameter| {
            let name = parameter.name;
            let Some(&number) = numbers.get(name) else {
                return Err(parameter_error(name, "the model had none of this name at the start"));
            };
            if std::mem::replace(&mut seen[number], true) {
                return Err(parameter_error(name, "the model lists it twice"));
            }
            let Entry { spec, len, master } = &mut entries[number];
            Error::expect_equal(
                format_args!("shape, role and elements of parameter `{name}`"),
                (&spec.shape[..], spec.role, *len),
                (parameter.shape, parameter.role, parameter.values.len()),
            )?;
            match master {
                _ if !roles.contains(&spec.role) => Ok(()),
                Some(master) => master.lend(parameter.values, |full| visitor(number, spec, full)),
                None => visitor(number, spec, parameter.values),
            }
        })?;
        let mut listed = entries.iter().zip(seen);
        match listed.find(|(entry, seen)| !seen && roles.contains(&entry.spec.role)) {
            Some((gone, _)) => {
                Err(parameter_error(&gone.spec.name, "the model no longer lists it"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn save(&mut self, roles: &[Role], to: &mut Snapshot<'_>) -> Result<()> {
        if self.saves_buffers {
            buffers::save(&mut self.model, to)?;
        }
        to.nest("model", |to| {
            self.visit(roles, |_, spec, values| {
                to.tensor(&spec.name, &spec.shape, Placement::Replicated, values.to_vec())
            })
        })
    }

    /// `roles` must include the statistics.
    pub(crate) fn load(&mut self, roles: &[Role], from: &Restore<'_>) -> Result<()> {
        buffers::load(&mut self.model, from)?;
        let from = from.nest("model");
        let mut agreed = BTreeMap::new();
        self.visit(roles, |number, spec, values| {
            from.tensor(&spec.name, &spec.shape, &Placement::Replicated, values)?;
            agreed.extend((spec.role == Role::Statistic).then(|| (number, values.to_vec())));
            Ok(())
        })?;
        self.agreed = agreed;
        Ok(())
    }
}
