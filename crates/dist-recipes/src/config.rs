use std::path::PathBuf;
use std::time::Duration;

use dist_comm::{Algorithm, Backend, Options};
use dist_core::{Error, Result};
use dist_nn::Gpt;
use dist_train::{Optimizer, ParameterGroup, Trainer};
use serde::{Deserialize, Serialize};

use crate::gpt2::read_architecture;

/// A reference model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Model {
    /// GPT-2 over the bytes of a text.
    #[default]
    GptTiny,
    /// A classifier of images with two hidden layers.
    Mlp,
    /// A convolutional classifier of images.
    Cnn,
}

/// How replicas add up their gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Synchronization {
    /// The ordered sum, whose bits are the same on any layout.
    #[default]
    Auto,
    /// A ring all-reduce.
    Ring,
    /// A tree all-reduce.
    Tree,
    /// An all-reduce within each host, and then between hosts.
    Hierarchical,
    /// The ordered sum, on parameter servers.
    Server,
}

/// A whole run. With serde it is one flat table, whose keys are `distkit train`'s options.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Config {
    /// A text file, a folder of them, or a folder of IDX images.
    pub data: PathBuf,
    /// The model.
    pub model: Model,
    /// A Hugging Face GPT-2 folder to fine-tune, in place of `gpt-tiny`.
    pub init: Option<PathBuf>,
    /// The GPT's number of blocks, if not 4.
    pub layers: Option<usize>,
    /// The GPT's width, if not 128.
    pub width: Option<usize>,
    /// The GPT's attention heads, if not 4.
    pub heads: Option<usize>,
    /// The GPT's sequence length, if not 64, or with `init` the model's longest.
    pub context: Option<usize>,
    /// The GPT's dropout, if not 0, or with `init` the model's own.
    pub dropout: Option<f64>,
    /// The step to end at, those before a resume counted: 500.
    pub steps: u64,
    /// Sequences or images per step, over all ranks: 32.
    pub batch: usize,
    /// [Patterns](ParameterGroup::paths) of the only parameters that are trained. With none, all are.
    pub train_only: Vec<String>,
    /// Patterns of parameters that are frozen, even if `train_only` matches them.
    pub freeze: Vec<String>,
    /// Steps between validations, besides the one at the end.
    pub eval_every: Option<u64>,
    /// Tokens that a GPT writes at the end: 240.
    pub sample_tokens: usize,
    /// The number of ranks to start. By default 1, or as many as a launcher has started.
    pub ranks: Option<usize>,
    /// What carries the data.
    pub backend: Backend,
    /// How replicas add up their gradients.
    pub sync: Synchronization,
    /// Seconds that an operation may go without progress: 300.
    pub timeout: f64,
    /// Seconds that a rank may go without a heartbeat: 30.
    pub heartbeat: f64,
    /// The folder to save checkpoints in, and to resume from if it holds one.
    pub ckpt: Option<PathBuf>,
    /// Steps between checkpoints, besides the one at the end or at an interruption.
    pub ckpt_every: Option<u64>,
    /// How many checkpoints to keep: 2.
    pub ckpt_keep: usize,
    /// How often the ranks are started again after one dies or hangs: 0.
    pub max_restarts: usize,
    /// The file to write a Perfetto trace of all ranks to.
    pub trace: Option<PathBuf>,
    /// The file to append each step's [`Progress`](crate::Progress) to, as a line of JSON. A resume
    /// first removes the lines of the steps that it takes again.
    pub log: Option<PathBuf>,
    /// The folder to write the trained weights to, as `model.safetensors`. A GPT also gets the
    /// files with which `transformers` loads it.
    pub export: Option<PathBuf>,
    /// The optimizer and the layout.
    #[serde(flatten)]
    pub train: dist_train::Config,
}

impl Default for Config {
    fn default() -> Self {
        let options = Options::default();
        Self {
            data: PathBuf::new(),
            model: Model::default(),
            init: None,
            layers: None,
            width: None,
            heads: None,
            context: None,
            dropout: None,
            steps: 500,
            batch: 32,
            train_only: Vec::new(),
            freeze: Vec::new(),
            eval_every: None,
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
            export: None,
            train: dist_train::Config::default(),
        }
    }
}

const MAX_RANKS: usize = 1 << 16;
const MAX_BATCH: usize = 1 << 24;

impl Config {
    /// Checks everything that does not depend on the data, for a run on this many ranks. What
    /// is wrong with the `init` folder itself is left to [`Recipe::load`](crate::Recipe::load).
    pub fn validate(&self, ranks: usize) -> Result<()> {
        let resized = [self.layers, self.width, self.heads].iter().any(Option::is_some);
        let [init, export] = [&self.init, &self.export].map(|it| it.as_ref()?.canonicalize().ok());
        let (gpt, named) = (self.model == Model::GptTiny, self.algorithm() != Algorithm::Auto);
        let served = self.sync == Synchronization::Server;
        let mistakes = [
            (
                self.data.as_os_str().is_empty(),
                "data",
                "name a text file, or a folder of text or of IDX images",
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
            (!gpt && self.train.tensor > 1, "tensor", "only gpt-tiny has layers that split"),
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
        let train = self.resolved();
        train.validate(ranks)?;
        // How many layers a model has does not depend on the data.
        let layers = match self.model {
            Model::GptTiny => {
                let gpt = match self.init.as_deref().map(read_architecture) {
                    None => self.tiny_gpt(),
                    Some(Ok(architecture)) => self.trained_as(architecture.gpt)?,
                    Some(Err(_)) => return Ok(()),
                };
                gpt.validate(train.tensor).and_then(|()| gpt.layers::<f32>())?
            }
            Model::Mlp => dist_nn::mlp(1, 1),
            Model::Cnn => dist_nn::cnn([1, 4, 4], 1)?,
        };
        Trainer::check(&train, &layers)
    }

    /// The options for the run's group.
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

    /// The GPT that is trained, given the one that its `config.json` describes.
    pub(crate) fn trained_as(&self, mut gpt: Gpt) -> Result<Gpt> {
        if let Some(context) = self.context.filter(|it| !(1..=gpt.context).contains(it)) {
            let expected = format_args!("1 to the model's {} positions", gpt.context);
            return Err(Error::mismatch("context", expected, context));
        }
        if self.init.is_some() {
            gpt.deviation = 0.0;
            if let Some(all) = self.dropout {
                (gpt.dropout, gpt.embedding_dropout, gpt.attention_dropout) = (all, None, all);
            }
        }
        Ok(gpt)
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
