//! What changes a model's layers and is no part of its architecture.

use std::collections::BTreeMap;

use dist_core::{
    Context, DType, Error, Layer, NarrowLayer, ParameterSpec, Real, Result, Role, Stash, Tensor,
};

use crate::layers::{Linear, Lora};

/// Options for building the layers of a [`Gpt`](crate::Gpt) or a [`Llama`](crate::Llama): LoRA
/// adapters, and tensor parallelism. The default has neither.
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    lora: Option<Lora>,
    frozen_storage: BTreeMap<String, DType>,
    #[cfg(feature = "comm")]
    group: Option<dist_comm::Group>,
}

impl ModelOptions {
    /// Adds LoRA adapters to the linear layers that `lora` targets, and freezes every other
    /// parameter.
    pub fn with_lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Sets the [type in which each parameter is held](ParameterSpec::frozen_storage) while it is
    /// frozen, such as bf16. The keys of `types` are the parameters' whole names.
    pub fn with_frozen_storage(self, types: BTreeMap<String, DType>) -> Self {
        Self { frozen_storage: types, ..self }
    }

    /// Splits each block among the ranks of `group` for tensor parallelism: attention by heads, and
    /// the feed-forward layer by hidden units. The embedding, the norms and the head are
    /// replicated.
    #[cfg(feature = "comm")]
    pub fn with_tensor_group(self, group: &dist_comm::Group) -> Self {
        Self { group: Some(group.clone()).filter(|group| group.size() > 1), ..self }
    }

    /// This rank's place among those that split the blocks, and their number.
    pub(super) fn rank_and_ranks(&self) -> (usize, usize) {
        #[cfg(feature = "comm")]
        if let Some(group) = &self.group {
            return (group.rank(), group.size());
        }
        (0, 1)
    }

    fn adapted(&self, linear: Linear) -> Result<Linear> {
        let is_target = |lora: &&Lora| {
            lora.targets.is_empty() || lora.targets.iter().any(|it| Lora::names(it, linear.name()))
        };
        match self.lora.as_ref().filter(is_target) {
            Some(lora) => linear.with_lora(lora),
            None => Ok(linear),
        }
    }

    /// A linear layer that begins a block's branch, whose outputs come in `runs` equal runs.
    #[cfg_attr(not(feature = "comm"), expect(unused_variables))]
    pub(super) fn inward(&self, linear: Linear, runs: usize) -> Result<Linear> {
        #[cfg(feature = "comm")]
        if let Some(group) = &self.group {
            return self.adapted(linear.split_columns(group, runs)?);
        }
        self.adapted(linear)
    }

    /// The linear layer that ends a block's branch.
    pub(super) fn outward(&self, linear: Linear) -> Result<Linear> {
        #[cfg(feature = "comm")]
        if let Some(group) = &self.group {
            return self.adapted(linear.split_rows(group)?);
        }
        self.adapted(linear)
    }

    /// Gives the parameters of a whole model their roles and their storage.
    pub(super) fn finish<T: Real>(
        &self,
        layers: Vec<Box<dyn Layer<T>>>,
    ) -> Result<Vec<Box<dyn Layer<T>>>> {
        if self.lora.is_none() && self.frozen_storage.is_empty() {
            return Ok(layers);
        }
        let mut adapted = Vec::new();
        let mut redeclared: Vec<Box<dyn Layer<T>>> = Vec::new();
        for layer in layers {
            let mut parameters = layer.parameters();
            for spec in &mut parameters {
                let of_adapter = |part| spec.name.strip_suffix(part).map(str::to_owned);
                adapted.extend(of_adapter(".lora_A.weight"));
                if self.lora.is_some() && !Lora::has(&spec.name) {
                    spec.role = Role::Frozen;
                }
                spec.frozen_storage = self.frozen_storage.get(&spec.name).copied();
            }
            redeclared.push(Box::new(Redeclared { layer, parameters }));
        }
        let mut targets = self.lora.iter().flat_map(|lora| &lora.targets);
        match targets.find(|target| !adapted.iter().any(|layer| Lora::names(target, layer))) {
            Some(target) => Err(unmatched(target, &redeclared)),
            None => Ok(redeclared),
        }
    }
}

fn unmatched<T: Real>(target: &str, layers: &[Box<dyn Layer<T>>]) -> Error {
    // The first block follows the embedding, as two layers.
    let specs = layers.iter().skip(1).take(2).flat_map(|layer| layer.parameters());
    let matrices = specs.filter(|spec| spec.shape.len() == 2 && !Lora::has(&spec.name));
    let mut names =
        Vec::from_iter(matrices.filter_map(|it| Some(it.name.rsplit('.').nth(1)?.to_owned())));
    names.sort();
    names.dedup();
    let reason =
        format_args!("it names no linear layer of the blocks, which are {}", names.join(", "));
    Error::invalid(format_args!("LoRA's target `{target}`"), reason)
}

/// A layer with other declarations for the same parameters.
struct Redeclared<T> {
    layer: Box<dyn Layer<T>>,
    parameters: Vec<ParameterSpec>,
}

impl<T: Real> Layer<T> for Redeclared<T> {
    fn parameters(&self) -> Vec<ParameterSpec> {
        self.parameters.clone()
    }

    fn cost(&self) -> f64 {
        self.layer.cost()
    }

    fn skips_frozen_gradients(&self) -> bool {
        self.layer.skips_frozen_gradients()
    }

    fn as_narrow(&self) -> Option<&dyn NarrowLayer<T>> {
        self.layer.as_narrow()
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.layer.forward(context, weights, inputs, stash)
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.layer.backward_input(context, weights, output_gradients, stash)
    }

    fn backward_weights(
        &self,
        context: &Context<'_>,
        stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        self.layer.backward_weights(context, stash, gradients)
    }

    fn backward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<Vec<Tensor>> {
        self.layer.backward(context, weights, output_gradients, stash, gradients)
    }
}
