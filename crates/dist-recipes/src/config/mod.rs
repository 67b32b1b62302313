mod checks;

use std::path::PathBuf;
use std::time::Duration;

use dist_comm::{Algorithm, Backend, Options};
use dist_core::{Error, Result};
use dist_data::Fields;
use dist_hf::Network;
use dist_nn::{Gpt, Lora};
use dist_train::{Optimizer, ParameterGroup, Precision};
use serde::{Deserialize, Serialize};

/// The learning rate that suits new weights would undo much of what trained ones know.
pub(crate) const FINE_TUNING_LR: f64 = 5e-5;

/// The reference model that a run trains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Model {
    /// A small GPT-2 over the bytes of a text. This is the default, and also the value to keep when
    /// [`Config::init`] names a model to fine-tune.
    #[default]
    GptTiny,
    /// A multilayer perceptron with two hidden layers, which classifies images.
    Mlp,
    /// A convolutional network, which classifies images.
    Cnn,
}

/// How replicas add up their gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Synchronization {
    /// Gradients are added in a fixed order, so the sum has the same bits on any layout of ranks.
    /// This is the default.
    #[default]
    Auto,
    /// Gradients are added by a ring all-reduce.
    Ring,
    /// Gradients are added by a tree all-reduce.
    Tree,
    /// Gradients are added by an all-reduce within each host, and then between hosts.
    Hierarchical,
    /// Gradients are added in a fixed order on parameter servers.
    Server,
}

/// The configuration of a whole training run. With serde it is one flat table, whose keys are
/// `distkit train`'s options.
///
/// The defaults given here are those of `Config::default()`. When [`Settings`](crate::Settings)
/// builds a configuration with `init`, the learning rate, the batch sizes, the run's length,
/// `recompute` and `sample_tokens` get defaults that suit the model and its data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Config {
    /// The training data, which is required: a file or a folder of text, of conversations or of
    /// other records, or a folder of IDX images.
    pub data: PathBuf,
    /// Further files and folders of training data, which are read after `data`.
    /// [`Settings`](crate::Settings) puts them here when its key `data` has a list.
    pub more_data: Vec<PathBuf>,
    /// The files and folders to validate a language model on. With none, a text holds out its last
    /// tenth.
    pub val_data: Vec<PathBuf>,
    /// The fraction of the conversations or other examples to hold out for validation, above 0 and
    /// below 1. By default none are held out. It cannot be combined with `val_data`.
    pub val_share: Option<f64>,
    /// Which fields of the data's records to read. By default the usual names are looked for.
    pub fields: Option<Fields>,
    /// A Jinja file that replaces the model's chat template, or `none` to use no template. By
    /// default the model's own is used.
    pub chat_template: Option<PathBuf>,
    /// The reference model to train. The default is `gpt-tiny`, which `init` may replace.
    pub model: Model,
    /// A model to fine-tune in place of `gpt-tiny`: a Hugging Face folder, a PEFT adapter's folder,
    /// or a name on the hub.
    pub init: Option<PathBuf>,
    /// The rank of the LoRA adapters, which are then all that is trained. It needs `init`. By
    /// default no adapters are added.
    pub lora: Option<usize>,
    /// LoRA's alpha: an adapter's output is multiplied by alpha ÷ rank. The default is twice the
    /// rank.
    pub lora_alpha: Option<f64>,
    /// The probability of dropout on the LoRA adapters' inputs. The default is 0, or that of the
    /// adapter in `init`.
    pub lora_dropout: Option<f64>,
    /// The [linear layers that get LoRA adapters](Lora::targets). By default every one but the head
    /// does.
    pub lora_targets: Vec<String>,
    /// The number of transformer blocks in `gpt-tiny`. The default is 4.
    pub layers: Option<usize>,
    /// The width of `gpt-tiny`'s residual stream. The default is 128.
    pub width: Option<usize>,
    /// The number of attention heads in each block of `gpt-tiny`. The default is 4.
    pub heads: Option<usize>,
    /// The most tokens of a sample that the model reads. By default it is 64 for `gpt-tiny`, all of
    /// a GPT-2's positions, and for any other model up to 512 of a text and 2,048 of an example.
    pub context: Option<usize>,
    /// The probability of dropout in a language model. The default is 0, or with `init` the model's
    /// own.
    pub dropout: Option<f64>,
    /// The step at which the run ends, counting those before a resume. The default is 500.
    pub steps: u64,
    /// The number of passes through the data, which may be fractional and replaces `steps`. A text
    /// is then cut into windows that do not overlap.
    pub epochs: Option<f64>,
    /// The global batch size: the samples per step, over all ranks. The default is 32.
    pub batch: usize,
    /// [Patterns](ParameterGroup::paths) that match the only parameters to train. With none, as by
    /// default, all are trained.
    pub train_only: Vec<String>,
    /// [Patterns](ParameterGroup::paths) that match parameters to freeze, even if `train_only`
    /// matches them too.
    pub freeze: Vec<String>,
    /// The number of steps between validations. By default a run validates only at its end, or four
    /// times an epoch if it has `epochs` and either `keep_best` or `patience`.
    pub eval_every: Option<u64>,
    /// Whether to keep the checkpoint with the lowest validation loss in the subfolder `best` of
    /// `ckpt`, and to end with its weights. It is off by default, and needs `eval_every` or
    /// `epochs`.
    pub keep_best: bool,
    /// Early stopping: the run ends once this many validations in a row have not lowered the loss.
    /// It is off by default, and needs `eval_every` or `epochs`.
    pub patience: Option<u64>,
    /// The most tokens that a language model generates as a sample at the end of the run. The
    /// default is 240, and 0 means no sample.
    pub sample_tokens: usize,
    /// The number of ranks that `distkit train` starts: by default 1, or as many as a launcher has
    /// started. [`Recipe::run`](crate::Recipe::run) uses the group that it is given instead.
    pub ranks: Option<usize>,
    /// The communication backend that carries data between the ranks. The default is `auto`.
    pub backend: Backend,
    /// How replicas add up their gradients. The default is [`Synchronization::Auto`].
    pub sync: Synchronization,
    /// The seconds that a communication operation may go without progress before it fails. The
    /// default is 300.
    pub timeout: f64,
    /// The seconds that a rank may go without a heartbeat before it counts as lost. The default
    /// is 30.
    pub heartbeat: f64,
    /// The folder to save checkpoints in, and to resume from if it holds one. By default none are
    /// saved.
    pub ckpt: Option<PathBuf>,
    /// The number of steps between checkpoints, which needs `ckpt`. By default one is saved only at
    /// the end or at an interruption.
    pub ckpt_every: Option<u64>,
    /// How many of the newest checkpoints to keep. The default is 2, and it must be at least 1.
    pub ckpt_keep: usize,
    /// How many times `distkit train` replaces a rank that dies or hangs. The default is 0.
    pub max_restarts: usize,
    /// The file to write a Perfetto trace of all ranks to.
    pub trace: Option<PathBuf>,
    /// The file to append each step's [`Progress`](crate::Progress) to, as a line of JSON. A resume
    /// first removes the lines of the steps that it takes again.
    pub log: Option<PathBuf>,
    /// The folder to write curves for TensorBoard to.
    pub tensorboard: Option<PathBuf>,
    /// The folder to write the trained weights to, as `model.safetensors`. A language model also
    /// gets the files with which `transformers` loads it. With LoRA it is a folder that PEFT loads.
    pub export: Option<PathBuf>,
    /// Whether the export is a whole model, with the LoRA adapters merged into its weights. By
    /// default a run with LoRA exports the adapters alone.
    pub merge: bool,
    /// The type of the exported weights: f32, which is the default, or bf16.
    pub export_precision: Precision,
    /// The trainer's settings, such as the optimizer, the learning rate and the parallel layout.
    #[serde(flatten)]
    pub train: dist_train::Config,
    #[serde(skip)]
    pub(crate) unset: Unset,
}

/// The options that [`Settings`](crate::Settings) was not given, and whose best values depend on the
/// model and the data. [`Recipe::load`](crate::Recipe::load) chooses them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Unset {
    pub(crate) lr: bool,
    pub(crate) batch: bool,
    pub(crate) micro_batch: bool,
    pub(crate) steps: bool,
    pub(crate) recompute: bool,
    pub(crate) sample_tokens: bool,
}

impl Config {
    /// The options that are still to be chosen: a program may have set some since they were read.
    pub(crate) fn still_unset(&self) -> Unset {
        let unset = self.unset;
        let default = Self::default();
        Unset {
            lr: unset.lr && self.train.lr == FINE_TUNING_LR,
            batch: unset.batch && self.batch == default.batch,
            micro_batch: unset.micro_batch && self.train.micro_batch == default.train.micro_batch,
            steps: unset.steps && (self.steps == default.steps || self.epochs.is_some()),
            recompute: unset.recompute && self.train.recompute == default.train.recompute,
            sample_tokens: unset.sample_tokens && self.sample_tokens == default.sample_tokens,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        let options = Options::default();
        Self {
            data: PathBuf::new(),
            more_data: Vec::new(),
            val_data: Vec::new(),
            val_share: None,
            fields: None,
            chat_template: None,
            model: Model::default(),
            init: None,
            lora: None,
            lora_alpha: None,
            lora_dropout: None,
            lora_targets: Vec::new(),
            layers: None,
            width: None,
            heads: None,
            context: None,
            dropout: None,
            steps: 500,
            epochs: None,
            batch: 32,
            train_only: Vec::new(),
            freeze: Vec::new(),
            eval_every: None,
            keep_best: false,
            patience: None,
            sample_tokens: 240,
            ranks: None,
            backend: options.backend,
            sync: Synchronization::default(),
            timeout: options.timeout.as_secs_f64(),
            heartbeat: options.heartbeat.as_secs_f64(),
            ckpt: None,
            ckpt_every: None,
            ckpt_keep: 2,
            max_restarts: 0,
            trace: None,
            log: None,
            tensorboard: None,
            export: None,
            merge: false,
            export_precision: Precision::F32,
            train: dist_train::Config::default(),
            unset: Unset::default(),
        }
    }
}

impl Config {
    /// Returns the options with which to create the run's process group. It fails unless `timeout`
    /// and `heartbeat` are each 0.001 to 10⁸ seconds.
    pub fn options(&self) -> Result<Options> {
        let seconds = |option: &str, value: f64| match (1e-3..=1e8).contains(&value) {
            true => Ok(Duration::from_secs_f64(value)),
            false => Err(Error::mismatch(option, "0.001 to 100000000 seconds", value)),
        };
        let mut options = Options::from(self.backend);
        options.algorithm = self.algorithm();
        options.timeout = seconds("timeout", self.timeout)?;
        options.heartbeat = seconds("heartbeat", self.heartbeat)?;
        Ok(options)
    }

    fn algorithm(&self) -> Algorithm {
        match self.sync {
            Synchronization::Auto | Synchronization::Server => Algorithm::Auto,
            Synchronization::Ring => Algorithm::Ring,
            Synchronization::Tree => Algorithm::Tree,
            Synchronization::Hierarchical => Algorithm::Hierarchical,
        }
    }

    /// The trainer's configuration, with what the other options imply.
    pub(crate) fn resolved(&self) -> dist_train::Config {
        let mut train = self.train.clone();
        train.unordered_sum |= self.algorithm() != Algorithm::Auto;
        if self.sync == Synchronization::Server {
            train.servers = train.servers.max(1);
        }
        if train.decay_steps == 0 {
            train.decay_steps = self.steps;
        }
        // The classifiers' heads have names that Muon would take for those of hidden layers.
        let head = match self.model {
            Model::GptTiny => None,
            Model::Mlp => Some("fc3"),
            Model::Cnn => Some("fc2"),
        };
        if let Some(head) = head.filter(|_| train.optimizer == Optimizer::Muon) {
            train.groups.insert(0, ParameterGroup::new([head]).with_optimizer(Optimizer::AdamW));
        }
        if !self.train_only.is_empty() {
            train.groups.push(ParameterGroup::new(["*"]).with_frozen(true));
            train.groups.push(ParameterGroup::new(&self.train_only).with_frozen(false));
        }
        if !self.freeze.is_empty() {
            train.groups.push(ParameterGroup::new(&self.freeze).with_frozen(true));
        }
        // The run counts skipped steps itself, so that its error can name a sound checkpoint.
        train.scaler.max_consecutive_skips = u64::MAX;
        train
    }

    /// Every path of the training data.
    pub(crate) fn data_paths(&self) -> Vec<PathBuf> {
        std::iter::once(&self.data).chain(&self.more_data).cloned().collect()
    }

    /// The network that is trained, given the one that its `config.json` describes.
    pub(crate) fn trained_as(&self, described: &Network) -> Result<Network> {
        self.context.map_or(Ok(()), |context| require_context(context, described))?;
        let mut network = described.clone();
        match &mut network {
            _ if self.init.is_none() => {}
            Network::Gpt2(gpt) => {
                gpt.deviation = 0.0;
                if let Some(all) = self.dropout {
                    gpt.dropout = all;
                    gpt.embedding_dropout = None;
                    gpt.attention_dropout = all;
                }
            }
            Network::Llama(llama) => {
                llama.deviation = 0.0;
                llama.attention_dropout = self.dropout.unwrap_or(llama.attention_dropout);
            }
        }
        Ok(network)
    }

    /// The adapters that are trained, given those that the `init` folder has.
    pub(crate) fn adapters(&self, of_init: Option<&Lora>) -> Result<Option<Lora>> {
        let Some(mut lora) = of_init.cloned().or(self.lora.map(Lora::new)) else {
            let needs_lora = [
                (self.lora_alpha.is_some(), "lora-alpha"),
                (self.lora_dropout.is_some(), "lora-dropout"),
                (!self.lora_targets.is_empty(), "lora-targets"),
                (self.merge, "merge"),
            ];
            return match needs_lora.into_iter().find(|(is_given, _)| *is_given) {
                Some((_, option)) => {
                    Err(Error::invalid(option, "it needs lora, or an adapter as init"))
                }
                None => Ok(None),
            };
        };
        if of_init.is_some() {
            let differs = self.lora.is_some_and(|rank| rank != lora.rank)
                || self.lora_alpha.is_some_and(|alpha| alpha != lora.alpha)
                || !self.lora_targets.is_empty();
            if differs {
                let Lora { rank, alpha, .. } = lora;
                let reason = format_args!(
                    "the adapter in init sets them, to a rank of {rank} and an alpha of {alpha}; for \
                     a new adapter on top of it, first export it with merge"
                );
                return Err(Error::invalid("lora, lora-alpha and lora-targets", reason));
            }
        } else if self.lora_targets != ["all-linear"] {
            lora.targets = self.lora_targets.clone();
        }
        lora.alpha = self.lora_alpha.unwrap_or(lora.alpha);
        lora.dropout = self.lora_dropout.unwrap_or(lora.dropout);
        lora.validate().map(|()| Some(lora))
    }

    pub(crate) fn tiny_gpt(&self) -> Gpt {
        let mut gpt = Gpt::tiny();
        gpt.blocks = self.layers.unwrap_or(gpt.blocks);
        gpt.width = self.width.unwrap_or(gpt.width);
        gpt.heads = self.heads.unwrap_or(gpt.heads);
        gpt.context = self.context.unwrap_or(gpt.context);
        gpt.dropout = self.dropout.unwrap_or(gpt.dropout);
        gpt
    }
}

/// Fails unless the network has this many positions.
pub(crate) fn require_context(context: usize, network: &Network) -> Result<()> {
    let most = network.context();
    match (1..=most).contains(&context) {
        true => Ok(()),
        false => Err(Error::mismatch(
            "context",
            format_args!("1 to the model's {most} positions"),
            context,
        )),
    }
}
