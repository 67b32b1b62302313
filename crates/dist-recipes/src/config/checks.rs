//! What can be said against a configuration before its data is read.

use dist_comm::Algorithm;
use dist_core::{Error, Layer, Result, Role};
use dist_data::files::resolve;
use dist_hf::Network;
use dist_nn::{Lora, ModelOptions};
use dist_train::{Precision, Trainer};

use super::{Config, Model, Synchronization};
use crate::paths::find_description;

const MAX_RANKS: usize = 1 << 16;
const MAX_BATCH: usize = 1 << 24;

impl Config {
    /// Fails if a setting is invalid, or conflicts with another, for a run on `ranks` ranks. What
    /// depends on the data, and faults of the `init` folder itself, are left to
    /// [`Recipe::load`](crate::Recipe::load).
    pub fn validate(&self, ranks: usize) -> Result<()> {
        let resized = [self.layers, self.width, self.heads].iter().any(Option::is_some);
        let [init, export] = [&self.init, &self.export].map(|it| it.as_ref()?.canonicalize().ok());
        let is_export_in_ckpt = self.ckpt.is_some()
            && self.ckpt.as_deref().map(resolve) == self.export.as_deref().map(resolve);
        let has_text_options = !self.more_data.is_empty()
            || !self.val_data.is_empty()
            || self.val_share.is_some()
            || self.fields.is_some()
            || self.chat_template.is_some();
        let counts_epochs = self.epochs.is_some() || self.still_unset().steps;
        let (gpt, named) = (self.model == Model::GptTiny, self.algorithm() != Algorithm::Auto);
        let served = self.sync == Synchronization::Server;
        let mistakes = [
            (
                self.data.as_os_str().is_empty(),
                "data",
                "name a text file, a file of conversations, or a folder of those or of IDX images",
            ),
            (
                !gpt && (resized || self.context.is_some() || self.dropout.is_some()),
                "layers, width, heads, context and dropout",
                "they apply to gpt-tiny alone",
            ),
            (
                self.init.is_some() && (!gpt || resized),
                "init with model, layers, width or heads",
                "the folder's config.json sets them",
            ),
            (
                init.is_some() && init == export,
                "export",
                "it would overwrite the init folder, so name another",
            ),
            (
                !gpt && self.train.tensor > 1,
                "tensor",
                "only language models have layers that split",
            ),
            (
                !served && (self.train.servers > 0 || self.train.staleness > 0),
                "servers and staleness",
                "they need sync = server",
            ),
            (
                named && self.train.zero > 0,
                "sync with zero",
                "sharded gradients are never all-reduced, so leave sync at auto",
            ),
            (
                self.ckpt.is_none() && self.ckpt_every.is_some(),
                "ckpt-every",
                "it needs a ckpt folder",
            ),
            (
                [self.ckpt_every, self.eval_every].contains(&Some(0)),
                "ckpt-every and eval-every",
                "they must be at least 1",
            ),
            (
                !gpt && has_text_options,
                "several data paths, val-data, val-share, fields and chat-template",
                "they apply to language models alone",
            ),
            (
                self.lora.is_some() && self.init.is_none(),
                "lora",
                "it needs a model to adapt, given as init",
            ),
            (
                self.epochs.is_some_and(|it| !(it > 0.0 && it <= 1e9)),
                "epochs",
                "it must be above 0 and at most 1000000000",
            ),
            (
                self.val_share.is_some_and(|it| !(it > 0.0 && it < 1.0)),
                "val-share",
                "it must be above 0 and below 1",
            ),
            (
                self.val_share.is_some() && !self.val_data.is_empty(),
                "val-data and val-share",
                "give only one of them",
            ),
            (self.patience == Some(0), "patience", "it must be at least 1"),
            (self.keep_best && self.ckpt.is_none(), "keep-best", "it needs a ckpt folder"),
            (
                self.keep_best && is_export_in_ckpt,
                "keep-best",
                "the export would be older than the checkpoints beside it, so give it a folder of its own",
            ),
            (
                (self.keep_best || self.patience.is_some())
                    && self.eval_every.is_none()
                    && !counts_epochs,
                "keep-best and patience",
                "they need eval-every or epochs",
            ),
            (
                self.export.is_none() && (self.merge || self.export_precision != Precision::F32),
                "merge and export-precision",
                "they need an export folder",
            ),
            (self.export_precision == Precision::F16, "export-precision", "it must be f32 or bf16"),
            (self.ckpt_keep == 0, "ckpt-keep", "it must be at least 1"),
        ];
        if let Some((_, option, reason)) = mistakes.iter().find(|(made, ..)| *made) {
            return Err(Error::invalid(option, reason));
        }
        for (option, value, most) in [("ranks", ranks, MAX_RANKS), ("batch", self.batch, MAX_BATCH)]
        {
            if !(1..=most).contains(&value) {
                return Err(Error::mismatch(option, format_args!("1 to {most}"), value));
            }
        }
        self.options()?;
        let mut train = self.resolved();
        if self.still_unset().steps && self.train.decay_steps == 0 {
            // The data will say how many steps there are.
            train.decay_steps = u32::MAX.into();
        }
        train.validate(ranks)?;
        // How many layers a model has does not depend on the data.
        let layers = match self.model {
            Model::GptTiny => match self.language_layers()? {
                Some(layers) => layers,
                None => return Ok(()),
            },
            Model::Mlp => dist_nn::mlp(1, 1),
            Model::Cnn => dist_nn::cnn([1, 4, 4], 1)?,
        };
        if self.model != Model::GptTiny {
            self.adapters(None)?;
        }
        Trainer::check(&train, &layers)?;
        require_only_adapters(&train, &layers)
    }

    /// `None` if `init` cannot be read, or is still to be fetched.
    fn language_layers(&self) -> Result<Option<Vec<Box<dyn Layer>>>> {
        let (network, adapter) = match &self.init {
            None => (Network::Gpt2(self.tiny_gpt()), None),
            Some(name) => match dist_hf::Model::peek(name, &find_description) {
                Ok((architecture, adapter)) => (self.trained_as(architecture.network())?, adapter),
                Err(_) => return Ok(None),
            },
        };
        network.validate(self.train.tensor)?;
        // Only its weights show which layers it adapts, and any will do for these checks.
        let of_init = adapter.map(|adapter| {
            let mut lora = Lora::new(adapter.rank);
            lora.alpha = adapter.alpha;
            lora
        });
        let lora = self.adapters(of_init.as_ref())?;
        network
            .layers(&lora.into_iter().fold(ModelOptions::default(), ModelOptions::with_lora))
            .map(Some)
    }
}

/// An adapter's export has no place for other weights, so training them would be lost.
fn require_only_adapters(train: &dist_train::Config, layers: &[Box<dyn Layer>]) -> Result<()> {
    let specs = Vec::from_iter(layers.iter().flat_map(|layer| layer.parameters()));
    let mut others = specs.iter().filter(|spec| !Lora::has(&spec.name));
    let thawed = others.find(|spec| train.role_of(&spec.name, spec.role) != Role::Frozen);
    match thawed.filter(|_| specs.iter().any(|spec| Lora::has(&spec.name))) {
        Some(spec) => {
            let reason = format_args!(
                "they would train `{}`, and with lora only adapters are; choose those with \
                 lora-targets, or with a pattern such as `model.layers.1.*.lora_?`",
                spec.name
            );
            Err(Error::invalid("train-only and groups", reason))
        }
        None => Ok(()),
    }
}
