//! `VarBuilder`s that fill a `VarMap`: from pretrained weights, or from a seed.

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
    let variables = Variables { vars: vars.clone(), origin: Origin::Pretrained(source) };
    VarBuilder::from_backend(Box::new(variables), dtype, device)
}

/// `VarBuilder::from_varmap` whose first values follow from `seed` and each variable's name, so that
/// a run can be repeated. candle's own generator cannot be seeded on the CPU.
pub fn seeded_variables(
    vars: &VarMap,
    seed: u64,
    dtype: DType,
    device: &Device,
) -> VarBuilder<'static> {
    let origin = Origin::Seed(RandomKey::new(seed).named("weights"));
    let variables = Variables { vars: vars.clone(), origin };
    VarBuilder::from_backend(Box::new(variables), dtype, device.clone())
}

struct Variables<'a> {
    vars: VarMap,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Pretrained(VarBuilder<'a>),
    Seed(RandomKey),
}

impl Variables<'_> {
    fn get_or_make(&self, name: &str, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        let lock = || self.vars.data().lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = lock().get(name) {
            return Ok(known.as_tensor().clone());
        }
        let var = Var::from_tensor(&make()?)?;
        Ok(lock().entry(name.to_owned()).or_insert(var).as_tensor().clone())
    }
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
        let tensor = self.get_or_make(name, || match &self.origin {
            Origin::Pretrained(source) => {
                source.get_with_hints_dtype(&shape, name, init, dtype)?.to_device(device)
            }
            Origin::Seed(key) => {
                let values = draw(key.named(name), &shape, init);
                Tensor::from_vec(values, &shape, device)?.to_dtype(dtype)
            }
        })?;
        if *tensor.shape() != shape {
            bail!("`{name}` is asked for as {shape:?}, and has the shape {:?}", tensor.shape())
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.get_or_make(name, || match &self.origin {
            Origin::Pretrained(source) => {
                source.get_unchecked_dtype(name, dtype)?.to_device(device)
            }
            Origin::Seed(_) => bail!("`{name}` cannot be drawn without its shape"),
        })
    }

    fn contains_tensor(&self, name: &str) -> bool {
        match &self.origin {
            Origin::Pretrained(source) => source.contains_tensor(name),
            Origin::Seed(_) => {
                self.vars.data().lock().unwrap_or_else(PoisonError::into_inner).contains_key(name)
            }
        }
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
