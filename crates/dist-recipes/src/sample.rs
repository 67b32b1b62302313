//! Writing text with a trained GPT.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use dist_ckpt::Checkpoint;
use dist_core::state::{Placement, Restore};
use dist_core::{Error, RandomKey, Result, ThreadPool};
use dist_nn::{Decoder, Gpt};

use crate::gpt2::{CONFIG, Description, Pretrained, Tokenizer, WEIGHTS_FILE};
use crate::paths::newest_step;
use crate::shapes::shapes;

/// Whole weights, by name.
pub(crate) type Weights = BTreeMap<String, Vec<f32>>;

/// How a [`Generator`] draws its tokens. The same settings give the same text.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to write: 240. The model's stop tokens and stop strings end the text sooner.
    pub tokens: usize,
    /// What the logits are divided by: 0.8. At 0 the likeliest token is always taken.
    pub temperature: f64,
    /// Draw from only this many of the likeliest tokens, or at 0 from all: 50.
    pub top_k: usize,
    /// Seeds the draws: 0.
    pub seed: u64,
    /// Compute threads, or 0 for one per core: 0.
    pub threads: usize,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { tokens: 240, temperature: 0.8, top_k: 50, seed: 0, threads: 0 }
    }
}

impl Sampling {
    /// Checks the settings.
    pub fn validate(&self) -> Result<()> {
        if !(self.temperature.is_finite() && self.temperature >= 0.0) {
            let expected = "a finite number of at least 0";
            return Err(Error::mismatch("temperature", expected, self.temperature));
        }
        if self.threads > crate::MAX_THREADS {
            let expected = format_args!("at most {}", crate::MAX_THREADS);
            return Err(Error::mismatch("threads", expected, self.threads));
        }
        Ok(())
    }

    /// Draws the token at `position` of the new text, from all but the `barred` ones.
    fn draw(&self, logits: &[f32], position: usize, barred: &[u32]) -> Result<u32> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::invalid("the model", "its logits are not finite"));
        }
        let mut candidates: Vec<_> = logits.iter().map(|&it| f64::from(it)).zip(0..).collect();
        candidates.retain(|(_, token)| !barred.contains(token));
        let likelier = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, likelier);
            candidates.truncate(self.top_k);
        }
        if self.temperature > 0.0 {
            // The largest of the logits plus Gumbel noise is a draw from their softmax.
            let key = RandomKey::new(self.seed).named("sample").at(position as u64);
            for (logit, token) in &mut candidates {
                *logit -= self.temperature * (-key.uniform((*token).into()).ln()).ln();
            }
        }
        Ok(candidates.into_iter().min_by(likelier).map_or(0, |(_, token)| token))
    }
}

/// A GPT with its tokenizer, in one process, to write text with.
///
/// ```no_run
/// use dist_recipes::{Generator, Sampling};
///
/// Generator::open("tuned")?.write("ROMEO:", &Sampling::default(), &mut |text| {
///     print!("{text}");
///     Ok(())
/// })?;
/// # Ok::<(), dist_core::Error>(())
/// ```
pub struct Generator {
    description: Description,
    weights: Weights,
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").finish_non_exhaustive()
    }
}

impl Generator {
    /// Loads a Hugging Face GPT-2 folder, an [export](crate::Config::export), the newest step in a
    /// run's [folder of checkpoints](crate::Config::ckpt), or one step of it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let has_model = [CONFIG, WEIGHTS_FILE].iter().any(|name| path.join(name).exists());
        // A run saves before it exports, so an export among its steps is never the newer.
        if has_model && newest_step(path)?.is_none() {
            let description = Description::read(path)?;
            let gpt = description.architecture.gpt;
            let weights = read_weights(&gpt, &Restore::new(&Pretrained::open(path, &gpt)?))?;
            return Ok(Self { description, weights });
        }
        let checkpoint = Checkpoint::open(path)?;
        let saved = Restore::new(&checkpoint);
        let description = Description::load(&saved)?.ok_or_else(|| {
            let reason =
                format_args!("it is neither a GPT's checkpoint nor a folder with a {CONFIG}");
            Error::invalid(path.display(), reason)
        })?;
        let weights = read_weights(&description.architecture.gpt, &saved.nest("model"))?;
        Ok(Self { description, weights })
    }

    /// Continues `prompt`, and passes the new text to `emit` as it comes, in whole characters. An
    /// error from `emit` ends it, and so do the stop tokens and stop strings of the model's
    /// `generation_config.json`, as in `transformers`.
    ///
    /// The model reads as much of the prompt's end as its context holds, and whenever that is
    /// full, it goes on from the newer half.
    pub fn write(
        &self,
        prompt: &str,
        sampling: &Sampling,
        emit: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        continue_tokens(&self.description, &self.weights, self.encode(prompt)?, sampling, emit)
    }

    /// How many tokens the model's `max_new_tokens` or `max_length` lets follow `prompt`, if it has
    /// either. With that as [`Sampling::tokens`], a text ends where `transformers`' does by default.
    pub fn token_limit(&self, prompt: &str) -> Result<Option<usize>> {
        Ok(self.description.generation.most_tokens(self.encode(prompt)?.len()))
    }

    fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let Description { tokenizer, generation, .. } = &self.description;
        let mut tokens = tokenizer.encode_prompt(prompt)?;
        if tokens.is_empty() {
            tokens = match generation.start.or(self.description.end_of_text) {
                Some(start) => vec![start],
                None => tokenizer.encode_prompt("\n")?,
            };
        }
        self.description.check_tokens(&tokens)?;
        if tokens.is_empty() {
            return Err(Error::invalid("the prompt", "the tokenizer makes no token of it"));
        }
        Ok(tokens)
    }
}

fn read_weights(gpt: &Gpt, from: &Restore<'_>) -> Result<Weights> {
    let read = |(name, shape): (String, Vec<usize>)| {
        let mut values = vec![0.0; shape.iter().product()];
        from.tensor(&name, &shape, &Placement::Replicated, &mut values)?;
        Ok((name, values))
    };
    shapes(&gpt.layers()?).into_iter().map(read).collect()
}

pub(crate) fn continue_tokens(
    Description { architecture, tokenizer, generation, .. }: &Description,
    weights: &Weights,
    mut tokens: Vec<u32>,
    sampling: &Sampling,
    emit: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    sampling.validate()?;
    let threads = if sampling.threads > 0 { sampling.threads } else { crate::cores() };
    let threads = ThreadPool::new(threads)?;
    let gpt = &architecture.gpt;
    let mut decoder = Decoder::new(gpt, weights)?;
    let mut unread = tokens.len().min(gpt.context);
    let mut speller = Speller { tokenizer, from: tokens.len() - unread, spelled: tokens.len() };
    let fewest = generation.fewest_tokens(tokens.len());
    // A stop string may begin in the prompt.
    let mut text = tokenizer.decode(&tokens)?;
    for position in 0..sampling.tokens {
        if decoder.room() == 0 {
            // Positions are absolute, so a window that slid by one would be computed anew each time.
            decoder = Decoder::new(gpt, weights)?;
            unread = gpt.context.div_ceil(2);
        }
        let logits = threads.run(|| decoder.feed(&threads, &tokens[tokens.len() - unread..]))?;
        let barred = if position < fewest { &generation.ends[..] } else { &[] };
        let token = sampling.draw(&logits, position, barred)?;
        if generation.ends.contains(&token) {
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

/// Turns a growing list of tokens into text. A token may be part of a character, and its text may
/// depend on the one before, so each is decoded with some that have been spelled already.
struct Speller<'a> {
    tokenizer: &'a Tokenizer,
    from: usize,
    spelled: usize,
}

impl Speller<'_> {
    fn rest(&self, tokens: &[u32]) -> Result<String> {
        let known = self.tokenizer.decode(&tokens[self.from..self.spelled])?;
        match self.tokenizer.decode(&tokens[self.from..])?.strip_prefix(&known) {
            Some(new) => Ok(new.to_owned()),
            None => self.tokenizer.decode(&tokens[self.spelled..]),
        }
    }

    fn whole_characters(&mut self, tokens: &[u32]) -> Result<String> {
        let text = self.rest(tokens)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.from = self.spelled;
        self.spelled = tokens.len();
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_softmax_of_the_top_k_at_the_temperature() {
        let sampling = Sampling { temperature: 0.5, top_k: 3, ..Sampling::default() };
        let logits = [1.0f32, 3.0, 2.0, 4.0].map(f32::ln);
        let mut shares = [0.0; 4];
        for position in 0..20_000 {
            shares[sampling.draw(&logits, position, &[]).unwrap() as usize] += 1.0 / 20_000.0;
        }
        assert_eq!(shares[0], 0.0);
        for (share, square) in shares[1..].iter().zip([9.0, 4.0, 16.0]) {
            assert!(f64::abs(share - square / 29.0) < 0.015, "{shares:?}");
        }
    }
}
