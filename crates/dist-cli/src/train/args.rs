//! The options of `distkit train`. Each has the name of its key in a configuration file, and the
//! library holds their defaults and checks their values.

use std::path::PathBuf;

use serde::{Serialize, Serializer};
use serde_with::skip_serializing_none;

#[skip_serializing_none]
#[derive(clap::Args, Serialize)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Args {
    /// A TOML file of options, which those given here override.
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,
    /// End with one line of JSON instead of the report.
    #[arg(long)]
    #[serde(skip)]
    pub(super) json: bool,

    /// Files or folders of text, JSON, CSV or parquet, or a folder of IDX images
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Model and data")]
    data: Option<Vec<PathBuf>>,
    /// The data to validate on [default: a text's last tenth, and none for conversations]
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Model and data")]
    val_data: Option<Vec<PathBuf>>,
    /// Hold out this share of the conversations to validate on, such as 0.05
    #[arg(long, value_name = "SHARE", help_heading = "Model and data")]
    val_share: Option<f64>,
    /// The records' fields, such as prompt=question,completion=answer [default: the usual names]
    #[arg(long, value_name = "PART=FIELD,…", help_heading = "Model and data")]
    fields: Option<String>,
    /// A file of Jinja in place of the model's chat template, or none
    #[arg(long, value_name = "FILE", help_heading = "Model and data")]
    chat_template: Option<PathBuf>,
    /// gpt-tiny, mlp or cnn [default: gpt-tiny]
    #[arg(long, value_name = "NAME", help_heading = "Model and data")]
    model: Option<String>,
    /// Fine-tune this model or PEFT adapter: a folder, or a name on the Hugging Face hub
    #[arg(long, value_name = "MODEL", help_heading = "Model and data")]
    init: Option<PathBuf>,
    /// The GPT's number of blocks [default: 4]
    #[arg(long, value_name = "N", help_heading = "Model and data")]
    layers: Option<usize>,
    /// The GPT's width [default: 128]
    #[arg(long, value_name = "N", help_heading = "Model and data")]
    width: Option<usize>,
    /// The GPT's attention heads [default: 4]
    #[arg(long, value_name = "N", help_heading = "Model and data")]
    heads: Option<usize>,
    /// The most tokens of a sample [default: 64; with --init up to 512 of a text and 2048 of a
    /// conversation, and for GPT-2 its longest]
    #[arg(long, value_name = "N", help_heading = "Model and data")]
    context: Option<usize>,
    /// The language model's dropout [default: 0, or with --init the model's own]
    #[arg(long, value_name = "P", help_heading = "Model and data")]
    dropout: Option<f64>,

    /// Train only low-rank adapters of this rank
    #[arg(long, value_name = "RANK", help_heading = "LoRA")]
    lora: Option<usize>,
    /// An adapter's output is multiplied by this ÷ the rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", help_heading = "LoRA")]
    lora_alpha: Option<f64>,
    /// The linear layers to adapt, such as q_proj,v_proj [default: all but the head]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "LoRA")]
    lora_targets: Option<Vec<String>>,
    /// Dropout on the adapters' inputs [default: 0]
    #[arg(long, value_name = "P", help_heading = "LoRA")]
    lora_dropout: Option<f64>,

    /// Passes through the data, in place of --steps [default with --init: 3 for conversations,
    /// and 1 for a text but on GPT-2]
    #[arg(long, value_name = "N", help_heading = "Training")]
    epochs: Option<f64>,
    /// The step to end at, those before a resume counted [default: 500]
    #[arg(long, value_name = "N", help_heading = "Training")]
    steps: Option<u64>,
    /// Seeds the weights, the order of the samples and dropout [default: 0]
    #[arg(long, value_name = "N", help_heading = "Training")]
    seed: Option<u64>,
    /// Samples per step, over all ranks [default: 32; with --init 16, but for GPT-2 on a text]
    #[arg(long, value_name = "N", help_heading = "Training")]
    batch: Option<usize>,
    /// Samples per forward pass [default: 4; with --init fewer if they are long]
    #[arg(long, value_name = "N", help_heading = "Training")]
    micro_batch: Option<usize>,
    /// adamw, sgd or muon [default: adamw]
    #[arg(long, value_name = "NAME", help_heading = "Training")]
    optimizer: Option<String>,
    /// The peak learning rate [default: 0.001; 0.00005 with --init, and 0.0003 with LoRA]
    #[arg(long, value_name = "RATE", help_heading = "Training")]
    lr: Option<f64>,
    /// Updates over which the learning rate rises [default: 0]
    #[arg(long, value_name = "N", help_heading = "Training")]
    warmup_steps: Option<u64>,
    /// What it does afterwards: constant, cosine, linear or wsd [default: constant]
    #[arg(long, value_name = "NAME", help_heading = "Training")]
    decay: Option<String>,
    /// The update at which the decay ends [default: --steps]
    #[arg(long, value_name = "N", help_heading = "Training")]
    decay_steps: Option<u64>,
    /// The learning rate at which the decay ends, and stays [default: 0]
    #[arg(long, value_name = "RATE", help_heading = "Training")]
    min_lr: Option<f64>,
    /// The last updates, over which wsd falls [default: a fifth of those after the warm-up]
    #[arg(long, value_name = "N", help_heading = "Training")]
    cooldown_steps: Option<u64>,
    /// Train only the parameters under these paths, such as h.5,ln_f or '*.bias'
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', help_heading = "Training")]
    train_only: Option<Vec<String>>,
    /// Freeze the parameters under these paths
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', help_heading = "Training")]
    freeze: Option<Vec<String>>,
    /// The weight decay of matrices [default: 0]
    #[arg(long, value_name = "RATE", help_heading = "Training")]
    weight_decay: Option<f64>,
    /// The gradient norm to clip at, or 0 for none [default: 1]
    #[arg(long, value_name = "NORM", help_heading = "Training")]
    clip: Option<f64>,
    /// f32, bf16 or f16 [default: f32]
    #[arg(long, value_name = "TYPE", help_heading = "Training")]
    precision: Option<String>,

    /// All ranks, servers too. It starts them unless a launcher did [default: 1]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    ranks: Option<usize>,
    /// Compute threads per rank [default: cores ÷ ranks]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    threads: Option<usize>,
    /// Ranks per pipeline [default: 1]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    stages: Option<usize>,
    /// 1f1b, gpipe, interleaved, zero-bubble or zero-bubble-v [default: 1f1b]
    #[arg(long, value_name = "NAME", help_heading = "Layout")]
    schedule: Option<String>,
    /// Parts of the model per rank when interleaved [default: 2]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    chunks: Option<usize>,
    /// Keep only each layer's input, and run it again in the backward pass
    #[arg(long, help_heading = "Layout")]
    #[serde(skip_serializing_if = "is_off")]
    recompute: bool,
    /// Ranks that split each layer [default: 1]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    tensor: Option<usize>,
    /// Shard the optimizer (1), also the gradients (2), also the weights (3) [default: 0]
    #[arg(long, value_name = "LEVEL", help_heading = "Layout")]
    zero: Option<u8>,

    /// auto, memory, shm, tcp, mpi, gloo or nccl [default: auto]
    #[arg(long, value_name = "NAME", help_heading = "Communication")]
    backend: Option<String>,
    /// auto, ring, tree, hierarchical or server. Only auto and server keep the same bits [default: auto]
    #[arg(long, value_name = "NAME", help_heading = "Communication")]
    sync: Option<String>,
    /// Parameter servers, with --sync server [default: 1]
    #[arg(long, value_name = "N", help_heading = "Communication")]
    servers: Option<usize>,
    /// Steps that a worker may run ahead of the servers [default: 0]
    #[arg(long, value_name = "N", help_heading = "Communication")]
    staleness: Option<usize>,
    /// none, f16, bf16, topk:0.01, randk:0.01, quant:8 or powersgd:4 [default: none]
    #[arg(long, value_name = "METHOD", help_heading = "Communication")]
    compress: Option<String>,
    /// How much gradient is reduced together [default: 25]
    #[arg(long, value_name = "MIB", help_heading = "Communication")]
    bucket_mb: Option<f64>,
    /// Reduce only after the backward pass
    #[arg(long, help_heading = "Communication")]
    #[serde(rename = "overlap", skip_serializing_if = "is_off", serialize_with = "negated")]
    no_overlap: bool,
    /// Save the ordered sum's buffers, and give up the same bits
    #[arg(long, help_heading = "Communication")]
    #[serde(skip_serializing_if = "is_off")]
    unordered_sum: bool,
    /// How long an operation may go without progress [default: 300]
    #[arg(long, value_name = "SECONDS", help_heading = "Communication")]
    timeout: Option<f64>,
    /// How long a rank may go without a heartbeat [default: 30]
    #[arg(long, value_name = "SECONDS", help_heading = "Communication")]
    heartbeat: Option<f64>,

    /// Save here at the end and on a signal, and resume from here: a folder or s3://BUCKET/PATH
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    ckpt: Option<PathBuf>,
    /// Also save every N steps
    #[arg(long, value_name = "N", help_heading = "Checkpoints")]
    ckpt_every: Option<u64>,
    /// Checkpoints to keep [default: 2]
    #[arg(long, value_name = "N", help_heading = "Checkpoints")]
    ckpt_keep: Option<usize>,
    /// Also keep the step with the lowest validation loss in DIR/best, and end with its weights
    #[arg(long, help_heading = "Checkpoints")]
    #[serde(skip_serializing_if = "is_off")]
    keep_best: bool,
    /// Replace a rank that dies or is stopped, this often; the others go on [default: 0]
    #[arg(long, value_name = "N", help_heading = "Checkpoints")]
    max_restarts: Option<usize>,

    /// Also validate every N steps [default with --keep-best or --patience: 4 times an epoch]
    #[arg(long, value_name = "N", help_heading = "Output")]
    eval_every: Option<u64>,
    /// Stop once N validations in a row have not lowered the loss
    #[arg(long, value_name = "N", help_heading = "Output")]
    patience: Option<u64>,
    /// Tokens that the model writes at the end [default: 240 for a GPT on a text without --json, or 0]
    #[arg(long, value_name = "N", help_heading = "Output")]
    sample_tokens: Option<usize>,
    /// Write a line of JSON per step
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    log: Option<PathBuf>,
    /// Write curves for TensorBoard
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    tensorboard: Option<PathBuf>,
    /// Write a Perfetto trace of all ranks
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    trace: Option<PathBuf>,
    /// Write the trained model here: a folder that transformers loads, or with LoRA one that PEFT loads. It may be s3://BUCKET/PATH
    #[arg(long, value_name = "FOLDER", help_heading = "Output")]
    export: Option<PathBuf>,
    /// Export a whole model, with the adapters merged into it
    #[arg(long, help_heading = "Output")]
    #[serde(skip_serializing_if = "is_off")]
    merge: bool,
    /// The type of the exported weights: f32 or bf16 [default: f32]
    #[arg(long, value_name = "TYPE", help_heading = "Output")]
    export_precision: Option<String>,
}

fn is_off(flag: &bool) -> bool {
    !flag
}

fn negated<S: Serializer>(flag: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(!flag)
}
