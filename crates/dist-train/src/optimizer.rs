//! The update rules' state for the weights that this rank updates, and the one place that applies
//! them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use dist_core::state::{Placement, Restore, Snapshot, State};
use dist_core::{Element, Error, Result, ThreadPool, element_count};

use crate::block::Lent;
use crate::device::{Device, DeviceBuffer, View, apply_rule, write_real};
use crate::layout::{Layout, Parameter, parameter_error};
use crate::rules::{StateSpec, Update};

/// What all parameters share in one step's update.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rates {
    pub(crate) lr: f64,
    /// Turns a summed gradient into the one to apply: unscaled, averaged and clipped.
    pub(crate) gradient_factor: f64,
}

/// A rule's state for the run of one parameter that this rank updates.
struct Shard<B> {
    /// The run, counted from the start of the parameter.
    range: Range<usize>,
    specs: Vec<StateSpec>,
    tensors: Vec<B>,
}

pub(crate) struct Optimizer<D: Device> {
    device: D,
    layout: Arc<Layout>,
    /// By the parameter's number, for the trained ones of this rank's blocks.
    shards: BTreeMap<usize, Shard<D::Buffer>>,
    /// Per parameter, the updates that it has had. An optional one can lag.
    counts: Vec<u64>,
}

impl<D: Device> Optimizer<D> {
    pub(crate) fn new(layout: &Arc<Layout>, device: &D) -> Result<Self> {
        let mut shards = BTreeMap::new();
        for part in layout.trained_flats().flat_map(|(_, flat)| layout.parts(flat, &flat.updated)) {
            let specs = state_of::<D>(part.parameter)?;
            let range = part.of_parameter;
            let zeros = |spec: &StateSpec| {
                let shape = spec.shape.as_ref().filter(|_| !range.is_empty());
                device.zeros(
                    D::Real::DTYPE,
                    shape.map_or(Ok(range.len()), |shape| element_count(shape))?,
                )
            };
            let tensors = specs.iter().map(zeros).collect::<Result<_>>()?;
            shards.insert(part.index, Shard { range, specs, tensors });
        }
        let counts = vec![0; layout.parameters.len()];
        Ok(Self { device: device.clone(), layout: layout.clone(), shards, counts })
    }

    /// Counts one more update for each parameter that is `chosen`, on this rank or on another.
    pub(crate) fn count(&mut self, chosen: &[bool]) {
        self.counts.iter_mut().zip(chosen).for_each(|(count, &chosen)| *count += u64::from(chosen));
    }

    /// Per parameter, the updates that it has had.
    pub(crate) fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Applies the update that was counted last to this rank's run of parameter `index`.
    pub(crate) fn update(
        &mut self,
        threads: &ThreadPool,
        rates: Rates,
        index: usize,
        weights: Lent<'_, D>,
        gradient: View<'_, D::Buffer>,
    ) -> Result<()> {
        let Some(shard) = self.shards.get_mut(&index).filter(|shard| !shard.range.is_empty())
        else {
            return Ok(());
        };
        let Parameter { spec, settings, .. } = &self.layout.parameters[index];
        let update = Update {
            name: &spec.name,
            shape: &spec.shape,
            count: self.counts[index],
            lr: rates.lr * settings.lr_factor,
            weight_decay: settings.weight_decay,
            threads,
        };
        let rule = settings.rule.typed()?;
        let factor = rates.gradient_factor;
        match weights {
            Lent::OnDevice(weights) => {
                self.device.update(rule, &update, weights, factor, gradient, &mut shard.tensors)
            }
            Lent::OnHost(weights) => apply_rule(
                &self.device,
                rule,
                &update,
                weights,
                factor,
                gradient,
                &mut shard.tensors,
            ),
        }
    }

    /// The rule of each parameter that was trained when `from` was saved.
    fn saved_rules(&self, from: &Restore<'_>) -> Result<BTreeMap<String, String>> {
        if let Some(rules) = from.optional_value("rules")? {
            return Ok(rules);
        }
        // Version 0.1.0 saved one rule for all, and no state for the parameters that were frozen.
        let rule: String = from.value("kind")?;
        let state = from.nest(if rule == "sgd" { "velocity" } else { "mean" });
        let mut rules = BTreeMap::new();
        for parameter in &self.layout.parameters {
            if state.describe(parameter.name())?.is_some() {
                rules.insert(parameter.name().to_owned(), rule.clone());
            }
        }
        Ok(rules)
    }
}

/// What a parameter's rule keeps for it, once that is known to fit a checkpoint and the shards.
fn state_of<D: Device>(parameter: &Parameter) -> Result<Vec<StateSpec>> {
    let rule = &parameter.settings.rule;
    let specs = rule.typed::<D::Real>()?.state(&parameter.spec.shape);
    for (number, StateSpec { name, shape }) in specs.iter().enumerate() {
        let reason = if name.is_empty() || name.contains('.') {
            "a name must not be empty or have a dot"
        } else if specs[..number].iter().any(|earlier| earlier.name == *name) {
            "it is declared twice"
        } else if shape.is_some() && !rule.needs_whole_tensors() {
            "only a rule that needs whole tensors can keep one of another shape than the weights'"
        } else {
            continue;
        };
        return Err(Error::invalid(
            format_args!("state `{name}` of update rule `{}`", rule.name()),
            reason,
        ));
    }
    Ok(specs)
}

impl<D: Device> State for Optimizer<D> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        let trained = self.layout.parameters.iter().filter(|parameter| parameter.is_trained());
        let rules = trained.map(|parameter| (parameter.name(), parameter.settings.rule.name()));
        to.value("rules", &BTreeMap::from_iter(rules))?;
        to.tensor("counts", &[self.counts.len()], Placement::Replicated, &self.counts)?;
        for (&index, Shard { range, specs, tensors }) in &self.shards {
            let parameter = &self.layout.parameters[index];
            for (spec, tensor) in specs.iter().zip(tensors) {
                let values = self.device.download::<D::Real>(tensor.view())?;
                to.nest(&spec.name, |to| match &spec.shape {
                    None => parameter.save(to, range.clone(), values),
                    Some(_) if range.is_empty() => Ok(()),
                    Some(shape) => {
                        to.tensor(parameter.name(), shape, Placement::Replicated, values)
                    }
                })?;
            }
        }
        Ok(())
    }

    /// A parameter that was frozen in the run that saved `from` starts with fresh state.
    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let saved_rules = self.saved_rules(from)?;
        for parameter in self.layout.parameters.iter().filter(|parameter| parameter.is_trained()) {
            let own = parameter.settings.rule.name();
            if let Some(saved) = saved_rules.get(parameter.name()).filter(|saved| *saved != own) {
                let reason = format_args!(
                    "the checkpoint's optimizer for it is {saved}, and this run's is {own}"
                );
                return Err(parameter_error(parameter.name(), reason));
            }
        }
        from.tensor("counts", &[self.counts.len()], &Placement::Replicated, &mut self.counts)?;
        for (index, parameter) in self.layout.parameters.iter().enumerate() {
            let is_fresh = !saved_rules.contains_key(parameter.name());
            if is_fresh {
                self.counts[index] = 0;
            }
            let Some(Shard { range, specs, tensors }) = self.shards.get_mut(&index) else {
                continue;
            };
            for (spec, tensor) in specs.iter().zip(tensors) {
                let from = from.nest(&spec.name);
                if is_fresh {
                    self.device.clear(tensor.view_mut())?;
                } else if !Range::is_empty(range) {
                    write_real(&self.device, tensor.view_mut(), |values| match &spec.shape {
                        None => parameter.load(&from, range.clone(), values),
                        Some(shape) => {
                            from.tensor(parameter.name(), shape, &Placement::Replicated, values)
                        }
                    })?;
                }
            }
        }
        Ok(())
    }
}
