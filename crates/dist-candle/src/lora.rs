//! LoRA for any model whose linear layers are those of [`nn`](crate::nn).
//!
//! A layer has only its `VarBuilder` to learn of an adapter from. So it asks for a tensor named
//! [`SETTINGS`], which only [`Lora::builder`] has.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
use dist_core::{BufferPool, Error, Result};

use crate::{Model, host, seeded_variables};

/// The rank and the scale of a layer's adapter.
const SETTINGS: &str = "lora_settings";
const DOWN: &str = "lora_A.weight";
const UP: &str = "lora_B.weight";
/// The layers that PEFT's `all-linear` leaves out.
const HEADS: [&str; 3] = ["lm_head", "classifier", "score"];

/// Low-rank adapters on a model's linear layers, named and started as in PEFT. The model's own
/// weights stay constants, so they have no gradient and are in no checkpoint.
///
/// ```
/// use candle_core::{DType, Device};
/// use dist_candle::{Lora, nn};
///
/// let pretrained = nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let lora = Lora::new(8, 16.0)?.with_targets(["q_proj"]);
/// let builder = lora.builder(pretrained, 0);
/// let layer = nn::linear(64, 64, builder.pp("layers.0.q_proj"))?;
/// let model = lora.model()?;
/// assert_eq!(lora.matrices()?[0].0, "layers.0.q_proj.lora_A.weight");
/// # Ok::<(), dist_core::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    /// `None` for all layers but a head.
    targets: Option<Vec<String>>,
    vars: VarMap,
    /// Every linear layer that has been built, adapted or not.
    layers: Arc<Mutex<BTreeSet<String>>>,
}

impl Lora {
    /// Creates adapters of this `rank` for every linear layer but a head, which is one named
    /// `lm_head`, `classifier` or `score`. Their outputs are multiplied by `alpha` ÷ `rank`. It
    /// fails unless `rank` is at least 1, and `alpha` is finite and above 0.
    pub fn new(rank: usize, alpha: f64) -> Result<Self> {
        if rank == 0 {
            return Err(Error::mismatch("LoRA's rank", "at least 1", rank));
        }
        if !(alpha.is_finite() && alpha > 0.0) {
            return Err(Error::mismatch("LoRA's alpha", "a finite number above 0", alpha));
        }
        Ok(Self { rank, alpha, targets: None, vars: VarMap::new(), layers: Arc::default() })
    }

    /// Adapts only the layers whose paths end in one of `targets`, such as `q_proj` or
    /// `mlp.up_proj`, like PEFT's `target_modules`.
    pub fn with_targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(targets.into_iter().map(Into::into).collect()), ..self }
    }

    /// Returns the builder to build the model with. It gives the weights of `pretrained` as they
    /// are, and draws the adapters, which are f32, from `seed`.
    pub fn builder<'a>(&self, pretrained: VarBuilder<'a>, seed: u64) -> VarBuilder<'a> {
        let dtype = pretrained.dtype();
        let device = pretrained.device().clone();
        let adapters = seeded_variables(&self.vars, seed, DType::F32, &device);
        let backend = Adapted { lora: self.clone(), pretrained, adapters };
        VarBuilder::from_backend(Box::new(backend), dtype, device)
    }

    /// Returns the `VarMap` that holds the adapters. Add a new head's variables to it to train that
    /// too.
    pub fn vars(&self) -> &VarMap {
        &self.vars
    }

    /// Returns the adapters' variables as a model for a trainer. Call it once the layers have been
    /// built. It fails if a target named no layer, or if no layer has an adapter.
    pub fn model(&self) -> Result<Model> {
        let layers = self.layers();
        let mut targets = self.targets.iter().flatten();
        let unused = targets.find(|target| !layers.iter().any(|layer| ends_in(layer, target)));
        if unused.is_none() && layers.iter().any(|layer| self.adapts(layer)) {
            return Model::new(&self.vars);
        }
        let what = unused.map_or("LoRA".into(), |target| format!("LoRA's target `{target}`"));
        let known = BTreeSet::from_iter(layers.iter().filter_map(|layer| layer.rsplit('.').next()));
        let reason = format_args!(
            "it adapts no layer; the linear layers of dist_candle::nn that its builder made are {known:?}"
        );
        Err(Error::invalid(what, reason))
    }

    /// The paths of all the model's linear layers, adapted or not, for `dist_hf::Adapter::write`.
    pub fn layers(&self) -> Vec<String> {
        self.built().iter().cloned().collect()
    }

    /// A copy of each adapter's two matrices, in name order, for `dist_hf::Adapter::write`.
    pub fn matrices(&self) -> Result<Vec<(String, dist_core::Tensor)>> {
        let model = Model::new(&self.vars)?;
        let pool = BufferPool::default();
        let variables = model.variables.iter();
        let matrices = variables.filter(|it| ends_in(&it.name, DOWN) || ends_in(&it.name, UP));
        let copies = matrices.map(|it| {
            let copy = |values: &[f32]| dist_core::Tensor::from_slice(&pool, it.var.dims(), values);
            Ok((it.name.clone(), host::read(&it.var, copy)?))
        });
        copies.collect()
    }

    fn built(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.layers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn adapts(&self, layer: &str) -> bool {
        match &self.targets {
            Some(targets) => targets.iter().any(|target| ends_in(layer, target)),
            None => !HEADS.iter().any(|head| ends_in(layer, head)),
        }
    }
}

impl fmt::Debug for Lora {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Lora");
        fields.field("rank", &self.rank).field("alpha", &self.alpha).finish_non_exhaustive()
    }
}

/// What comes before the last parts of `path`, if those are `end`.
fn before<'a>(path: &'a str, end: &str) -> Option<&'a str> {
    let rest = path.strip_suffix(end)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_suffix('.') }
}

/// Whether a layer asks for its adapter's settings by this name, and not for a weight.
pub(crate) fn is_settings(name: &str) -> bool {
    ends_in(name, SETTINGS)
}

fn ends_in(path: &str, end: &str) -> bool {
    before(path, end).is_some()
}

struct Adapted<'a> {
    lora: Lora,
    pretrained: VarBuilder<'a>,
    adapters: VarBuilder<'static>,
}

impl SimpleBackend for Adapted<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let is_adapter = ends_in(name, DOWN) || ends_in(name, UP);
        let source = if is_adapter { &self.adapters } else { &self.pretrained };
        source.get_with_hints_dtype(shape, name, init, dtype)?.to_device(device)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        if !is_settings(name) {
            return self.pretrained.get_unchecked_dtype(name, dtype)?.to_device(device);
        }
        let rank = self.lora.rank as f64;
        Tensor::new(&[rank, self.lora.alpha / rank], &Device::Cpu)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let Some(layer) = before(name, SETTINGS) else {
            return self.pretrained.contains_tensor(name);
        };
        self.lora.built().insert(layer.to_owned());
        self.lora.adapts(layer)
    }
}

/// One layer's adapter, which adds `scale` × `up` × `down` to its weight.
#[derive(Clone, Debug)]
pub(crate) struct LowRank {
    pub(crate) down: Tensor,
    pub(crate) up: Tensor,
    pub(crate) scale: f64,
}

impl LowRank {
    /// The adapter of the layer that `builder` is at, if it is to have one.
    pub(crate) fn of_layer(
        inputs: usize,
        outputs: usize,
        builder: &VarBuilder<'_>,
    ) -> candle_core::Result<Option<Self>> {
        // `VarBuilder::zeros` claims to contain every name, and gives nothing without a shape.
        let settings = builder.contains_tensor(SETTINGS).then(|| builder.get_unchecked(SETTINGS));
        let Some(Ok(settings)) = settings else { return Ok(None) };
        let [rank, scale] = settings.to_vec1::<f64>()?[..] else { return Ok(None) };
        let rank = rank as usize;
        let bound = (inputs as f64).sqrt().recip();
        let matrix =
            |shape, name, init| builder.get_with_hints_dtype(shape, name, init, DType::F32);
        Ok(Some(Self {
            down: matrix((rank, inputs), DOWN, Init::Uniform { lo: -bound, up: bound })?,
            up: matrix((outputs, rank), UP, Init::Const(0.0))?,
            scale,
        }))
    }
}
