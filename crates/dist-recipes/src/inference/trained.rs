//! A language model with its whole weights.

use std::path::Path;

use dist_ckpt::Checkpoint;
use dist_core::state::{Placement, Restore};
use dist_core::{DType, Error, Float, Result, ThreadPool, bf16, f16};
use dist_hf::files::{ADAPTER_CONFIG, CONFIG, WEIGHTS};
use dist_hf::{Description, Model, Network, WholeWeights};
use dist_nn::{Lora, ModelOptions};

use super::sampling::Sampling;
use super::speller::Speller;
use crate::language::saved_lora;
use crate::paths::{fetch, is_on_store, newest_step};

pub(crate) struct Trained {
    pub(crate) description: Description,
    pub(crate) lora: Option<Lora>,
    pub(crate) weights: WholeWeights,
}

/// A pool of this many threads, or with 0 of one per core.
pub(super) fn thread_pool(threads: usize) -> Result<ThreadPool> {
    ThreadPool::new(if threads > 0 { threads } else { crate::cores() })
}

impl Trained {
    /// `path` is a model, an adapter, a name on the hub, a folder of checkpoints or one step of it.
    /// The last two may be on an object store.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let has_model =
            [CONFIG, WEIGHTS, ADAPTER_CONFIG].iter().any(|name| path.join(name).exists());
        // A run saves before it exports, so an export among its steps is never the newer.
        let is_model = !path.exists() || (has_model && newest_step(path)?.is_none());
        if is_model && !is_on_store(path) {
            let model = Model::open(path, &fetch)?;
            let storage = model.storage();
            let description = model.description().clone();
            return Self::read(description, model.lora().cloned(), &Restore::new(&model), |name| {
                storage.get(name).copied()
            });
        }
        let checkpoint = Checkpoint::open(path)?;
        let saved = Restore::new(&checkpoint);
        let description = Description::load(&saved)?.ok_or_else(|| {
            let reason = match is_on_store(path) {
                true => "it is no language model's checkpoint, and an export is read only from a folder on this host; copy it there".into(),
                false => format!("it is neither a language model's checkpoint nor a folder with a {CONFIG}"),
            };
            Error::invalid(path.display(), reason)
        })?;
        Self::read(description, saved_lora(&saved)?, &saved.nest("model"), |_| None)
    }

    /// `storage` gives the type that holds a parameter exactly, if that is not the one in `from`.
    fn read(
        description: Description,
        lora: Option<Lora>,
        from: &Restore<'_>,
        storage: impl Fn(&str) -> Option<DType>,
    ) -> Result<Self> {
        fn widened<F: Float<Wide = f32>>(
            from: &Restore<'_>,
            name: &str,
            shape: &[usize],
        ) -> Result<Vec<f32>> {
            let mut values = vec![F::default(); shape.iter().product()];
            from.tensor(name, shape, &Placement::Replicated, &mut values)?;
            Ok(values.into_iter().map(F::to_wide).collect())
        }
        let mut trained = Self { description, lora, weights: WholeWeights::default() };
        let network = trained.description.network();
        for (name, shape) in network.shapes(&trained.options())? {
            let saved = from.describe(&name)?.map_or(DType::F32, |saved| saved.dtype);
            let values = match saved {
                DType::BF16 => widened::<bf16>(from, &name, &shape)?,
                DType::F16 => widened::<f16>(from, &name, &shape)?,
                _ => widened::<f32>(from, &name, &shape)?,
            };
            let held = match network {
                Network::Gpt2(_) => DType::F32,
                Network::Llama(_) => storage(&name).unwrap_or(saved),
            };
            trained.weights.insert(&name, &shape, &values, held)?;
        }
        Ok(trained)
    }

    pub(super) fn options(&self) -> ModelOptions {
        self.lora.clone().into_iter().fold(ModelOptions::default(), ModelOptions::with_lora)
    }

    /// Goes on from `tokens` until one of the model's stop tokens, or one of `more_ends`.
    pub(crate) fn continue_tokens(
        &self,
        mut tokens: Vec<u32>,
        more_ends: &[u32],
        sampling: &Sampling,
        emit: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        sampling.validate()?;
        let threads = thread_pool(sampling.threads)?;
        let network = self.description.network();
        let tokenizer = self.description.tokenizer();
        let generation = self.description.generation();
        let ends = [&generation.ends, more_ends].concat();
        let new_decoder = || network.decoder(&self.options(), |name| self.weights.get(name));
        let mut decoder = new_decoder()?;
        let mut unread = tokens.len().min(network.context());
        let mut speller = Speller { tokenizer, from: tokens.len() - unread, spelled: tokens.len() };
        let fewest = generation.fewest_tokens(tokens.len());
        // A stop string may begin in the prompt.
        let mut text = tokenizer.decode(&tokens)?;
        for position in 0..sampling.tokens {
            if decoder.room() == 0 {
                // A window that slid by one would be computed anew each time.
                decoder = new_decoder()?;
                unread = network.context().div_ceil(2);
            }
            let logits =
                threads.run(|| decoder.feed(&threads, &tokens[tokens.len() - unread..]))?;
            let barred = if position < fewest { &ends[..] } else { &[] };
            let token = sampling.draw(&logits, position, barred)?;
            if ends.contains(&token) {
                break;
            }
            tokens.push(token);
            unread = 1;
            let piece = speller.whole_characters(&tokens)?;
            emit(&piece)?;
            text += &piece;
            if generation.completes_stop_string(&text, piece.len()) {
                break;
            }
        }
        emit(&speller.rest(&tokens)?)
    }
}
