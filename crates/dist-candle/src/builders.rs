//! `VarBuilder`s that give a model its first values: from pretrained weights, or from a seed.

use std::sync::PoisonError;

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
use dist_core::RandomKey;

/// A builder that makes each weight which the model takes from `source` a variable of `vars`.
///
/// candle's builders for files give constants, which cannot be trained. A weight that `source`
/// lacks is an error, so build a new head with [`seeded_variables`].
pub fn pretrained_variables<'a>(vars: &VarMap, source: VarBuilder<'a>) -> VarBuilder<'a> {
    let dtype = source.dtype();
    let device = source.device().clone();
    let variables = Variables { vars: vars.clone(), source };
    VarBuilder::from_backend(Box::new(variables), dtype, device)
}

/// Returns a builder like `VarBuilder::from_varmap`, whose initial values follow from `seed` and
/// each variable's name, so that a run can be repeated. candle's own generator cannot be seeded on
/// the CPU.
pub fn seeded_variables(
    vars: &VarMap,
    seed: u64,
    dtype: DType,
    device: &Device,
) -> VarBuilder<'static> {
    pretrained_variables(vars, seeded_weights(seed, dtype, device))
}

/// A builder of constants that follow from `seed` and their names: the first values of a new model
/// that is built with [`Segments`](crate::Segments).
pub fn seeded_weights(seed: u64, dtype: DType, device: &Device) -> VarBuilder<'static> {
    let seeded = Seeded(RandomKey::new(seed).named("weights"));
    VarBuilder::from_backend(Box::new(seeded), dtype, device.clone())
}

struct Variables<'a> {
    vars: VarMap,
    source: VarBuilder<'a>,
}

impl Variables<'_> {
    fn known(&self, name: &str) -> Option<Tensor> {
        let vars = self.vars.data().lock().unwrap_or_else(PoisonError::into_inner);
        vars.get(name).map(|var| var.as_tensor().clone())
    }

    fn get_or_make(&self, name: &str, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        if let Some(known) = self.known(name) {
            return Ok(known);
        }
        let var = Var::from_tensor(&make()?)?;
        let mut vars = self.vars.data().lock().unwrap_or_else(PoisonError::into_inner);
        Ok(vars.entry(name.to_owned()).or_insert(var).as_tensor().clone())
    }
}

/// A name that is asked for twice must be asked for alike.
pub(crate) fn require_shape(name: &str, tensor: Tensor, shape: &Shape) -> Result<Tensor> {
    if tensor.shape() != shape {
        bail!("`{name}` is asked for as {shape:?}, and has the shape {:?}", tensor.shape())
    }
    Ok(tensor)
}

impl SimpleBackend for Variables<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let make =
            || self.source.get_with_hints_dtype(&shape, name, init, dtype)?.to_device(device);
        require_shape(name, self.get_or_make(name, make)?, &shape)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.get_or_make(name, || self.source.get_unchecked_dtype(name, dtype)?.to_device(device))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.known(name).is_some() || self.source.contains_tensor(name)
    }
}

struct Seeded(RandomKey);

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        Tensor::from_vec(draw(self.0.named(name), &shape, init), &shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("`{name}` cannot be drawn without its shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

fn draw(key: RandomKey, shape: &Shape, init: Init) -> Vec<f32> {
    let value = |index: u64| match init {
        Init::Const(constant) => constant,
        Init::Randn { mean, stdev } => mean + stdev * key.normal(index),
        Init::Uniform { lo, up } => lo + (up - lo) * key.uniform(index),
        Init::Kaiming { dist, fan, non_linearity } => {
            let deviation = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => deviation * key.normal(index),
                NormalOrUniform::Uniform => deviation * 12f64.sqrt() * (key.uniform(index) - 0.5),
            }
        }
    };
    (0..shape.elem_count() as u64).map(|index| value(index) as f32).collect()
}
