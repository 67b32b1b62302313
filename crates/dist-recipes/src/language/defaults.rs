//! The options whose best values depend on the model and its data. None depends on the host or on
//! the number of ranks, so a command gives the same bits anywhere.

use dist_data::{Corpus, SampleCounts};
use dist_hf::Network;
use dist_nn::Llama;

use crate::config::Config;

/// Adapters start from nothing, and take a higher rate than the weights beside them would.
const LORA_LR: f64 = 3e-4;
const BATCH: usize = 16;
const MAX_TEXT_CONTEXT: usize = 512;
const MAX_EXAMPLE_CONTEXT: usize = 2048;
/// More tokens than this in a micro-batch take more memory, and make its products no faster.
const MICRO_BATCH_TOKENS: f64 = 512.0;
/// What a micro-batch may keep for its backward pass before that is computed again instead.
const MAX_ACTIVATION_BYTES: usize = 2 << 30;

/// The most tokens of a sample that `network` reads, unless the user says.
pub(crate) fn context(network: &Network, corpus: &Corpus) -> usize {
    let most = match (network, corpus.text()) {
        (Network::Gpt2(_), _) => usize::MAX,
        (_, Some(_)) => MAX_TEXT_CONTEXT,
        (_, None) => MAX_EXAMPLE_CONTEXT,
    };
    network.context().min(most)
}

/// The choices that come before the data is cut into samples.
pub(super) fn choose_schedule(
    config: &mut Config,
    network: &Network,
    has_lora: bool,
    corpus: &Corpus,
) {
    let unset = config.still_unset();
    if unset.lr && has_lora {
        config.train.lr = LORA_LR;
    }
    // A GPT-2 on a text keeps the defaults with which released checkpoints were written.
    if matches!(network, Network::Gpt2(_)) && corpus.text().is_some() {
        return;
    }
    if unset.steps && config.epochs.is_none() {
        config.epochs = Some(if corpus.text().is_some() { 1.0 } else { 3.0 });
    }
    if unset.batch {
        config.batch = BATCH;
    }
    if unset.sample_tokens {
        config.sample_tokens = 0;
    }
}

/// The choices that keep a micro-batch of these samples small.
pub(super) fn choose_sizes(config: &mut Config, network: &Network, counts: &SampleCounts) {
    let Network::Llama(llama) = network else { return };
    let unset = config.still_unset();
    if unset.micro_batch {
        let fitting = (MICRO_BATCH_TOKENS / counts.mean_length()) as usize;
        // A power of two divides the usual batches, and a quarter of one leaves work for four ranks.
        config.train.micro_batch = 1 << fitting.min(config.batch / 4).clamp(1, 4).ilog2();
    }
    if unset.recompute {
        let others =
            config.train.micro_batch.saturating_sub(1).saturating_mul(counts.percentile_95);
        let tokens = others.saturating_add(counts.longest);
        config.train.recompute = tokens.saturating_mul(values_per_token(llama) * size_of::<f32>())
            > MAX_ACTIVATION_BYTES;
    }
}

/// How many values all the blocks keep of one token.
pub(super) fn values_per_token(llama: &Llama) -> usize {
    let of_heads = 2 * (llama.heads + llama.key_value_heads) * llama.head_width;
    llama.blocks * (2 * llama.width + of_heads + 2 * llama.hidden)
}
