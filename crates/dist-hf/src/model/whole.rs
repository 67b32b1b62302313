//! A model's whole weights in one process, and their export.

use std::collections::BTreeMap;
use std::path::Path;

use dist_core::ndarray::{Array2, ArrayViewMut2, Ix2};
use dist_core::{BufferPool, DType, Error, Float, Result, Tensor, ThreadPool, Weights, bf16, f16};
use dist_nn::{Lora, matmul};

use super::{Description, Network};
use crate::adapter::{Adapter, AdapterConfig, Base};
use crate::files::{CONFIG, WEIGHTS};
use crate::write::{replace, write_tensors};

/// A model's unsharded parameters in one process, by their names, like a PyTorch `state_dict`. Each
/// is in f32, bf16 or f16.
#[derive(Debug, Default)]
pub struct WholeWeights(BTreeMap<String, Tensor>);

fn as_weights(tensor: &Tensor) -> Result<Weights<'_>> {
    match tensor.dtype() {
        DType::BF16 => tensor.as_slice().map(Weights::BF16),
        DType::F16 => tensor.as_slice().map(Weights::F16),
        _ => tensor.as_slice().map(Weights::Full),
    }
}

fn widened(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = vec![0.0; tensor.len()];
    as_weights(tensor)?.widen_into(&mut values).map(|()| values)
}

fn narrowed<F: Float<Wide = f32>>(shape: &[usize], values: &[f32]) -> Result<Tensor> {
    let mut tensor = Tensor::scratch::<F>(&BufferPool::new(0), shape)?;
    Error::expect_equal(
        format_args!("elements of a parameter of shape {shape:?}"),
        tensor.len(),
        values.len(),
    )?;
    F::narrow(values, tensor.as_slice_mut()?);
    Ok(tensor)
}

impl WholeWeights {
    /// Adds the parameter `name`, or replaces it. The values are rounded to `dtype` if that is bf16
    /// or f16, and otherwise kept as f32. It fails if their number does not fit `shape`.
    pub fn insert(
        &mut self,
        name: &str,
        shape: &[usize],
        values: &[f32],
        dtype: DType,
    ) -> Result<()> {
        let tensor = match dtype {
            DType::BF16 => narrowed::<bf16>(shape, values),
            DType::F16 => narrowed::<f16>(shape, values),
            _ => narrowed::<f32>(shape, values),
        };
        self.0.insert(name.into(), tensor?);
        Ok(())
    }

    /// Returns the values of the parameter `name`, or `None` if there is no such parameter.
    pub fn get(&self, name: &str) -> Option<Weights<'_>> {
        as_weights(self.0.get(name)?).ok()
    }

    /// Iterates over every parameter and its name, in name order.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.0.iter()
    }

    /// Writes the model in `dtype` as a folder that `transformers` loads. With `lora`, the adapters
    /// are merged into their layers, and without it they are an error. The weights' file notes the
    /// training `step`.
    ///
    /// These weights become the exported ones, a tensor at a time, so that no second model is held.
    pub fn export(
        &mut self,
        folder: &Path,
        description: &Description,
        lora: Option<&Lora>,
        dtype: DType,
        step: u64,
    ) -> Result<()> {
        if let Some(name) = self.0.keys().find(|name| lora.is_none() && Lora::has(name)) {
            let reason = format_args!("`{name}` is an adapter, and no `Lora` says how to merge it");
            return Err(Error::invalid("exporting the model", reason));
        }
        let network = description.network();
        let threads = ThreadPool::new(1)?;
        for name in Vec::from_iter(self.0.keys().filter(|name| !Lora::has(name)).cloned()) {
            let mut take = |part: &str| {
                self.0.remove(&format!("{}.{part}.weight", name.strip_suffix(".weight")?))
            };
            let adapter = lora.zip(take("lora_A").zip(take("lora_B")));
            let tensor = &self.0[&name];
            if adapter.is_none() && tensor.dtype() == dtype {
                continue;
            }
            let shape = tensor.shape().to_vec();
            let mut values = widened(tensor)?;
            if let Some((lora, (a, b))) = adapter {
                let weight = ArrayViewMut2::from_shape((shape[0], shape[1]), &mut values);
                let weight = weight.map_err(Error::external)?;
                let is_transposed = matches!(network, Network::Gpt2(_));
                merge(
                    &threads,
                    if is_transposed { weight.reversed_axes() } else { weight },
                    (&a, &b),
                    lora,
                )?;
            }
            self.insert(&name, &shape, &values, dtype)?;
        }
        let exported = self.iter().map(|(name, tensor)| (network.exported_name(name), tensor));
        write_tensors(&folder.join(WEIGHTS), exported, step)?;
        description.write_side_files(folder)?;
        replace(&folder.join(CONFIG), Some(description.architecture().to_json(dtype).as_bytes()))
    }

    /// Writes the adapters alone in `dtype`, with the tokenizer, as a folder that PEFT loads onto
    /// `base`.
    pub fn export_adapter(
        &self,
        folder: &Path,
        description: &Description,
        (lora, base): (&Lora, &Base),
        dtype: DType,
        step: u64,
    ) -> Result<()> {
        let network = description.network();
        let mut own = Self::default();
        for (name, tensor) in self.iter().filter(|(name, _)| Lora::has(name)) {
            own.insert(&network.exported_name(name), tensor.shape(), &widened(tensor)?, dtype)?;
        }
        let matrices = Vec::from_iter(own.iter().map(|(name, tensor)| (name.clone(), tensor)));
        let parameters = network.shapes(&Default::default())?.into_keys();
        let layers = parameters
            .filter_map(|name| Some(network.exported_name(name.strip_suffix(".weight")?)));
        let mut config = AdapterConfig::new(base.clone(), lora.rank, lora.alpha);
        config.dropout = lora.dropout;
        config.is_transposed = matches!(network, Network::Gpt2(_));
        Adapter::write(folder, &config, &matrices, &Vec::from_iter(layers), step)?;
        description.write_side_files(folder)
    }
}

/// Adds `alpha ÷ rank × B × A` to `weight`, which is `[outputs, inputs]`.
fn merge(
    threads: &ThreadPool,
    mut weight: ArrayViewMut2<'_, f32>,
    (a, b): (&Tensor, &Tensor),
    lora: &Lora,
) -> Result<()> {
    let [a, b] = [a, b]
        .map(|matrix| matrix.view::<f32>()?.into_dimensionality::<Ix2>().map_err(Error::external));
    let mut product = Array2::zeros(weight.dim());
    matmul(threads, b?, a?, product.view_mut())?;
    weight.scaled_add((lora.alpha / lora.rank as f64) as f32, &product);
    Ok(())
}
