//! Fine-tuning, exporting and sampling Hugging Face's GPT-2.

mod fine_tuning;
mod folder;
mod refusals;
mod sampling;
mod stopping;
mod tokens;
mod transformers;

use std::path::Path;

use dist_recipes::{Generator, Sampling};

fn greedy(tokens: usize) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.tokens, sampling.temperature) = (tokens, 0.0);
    sampling
}

fn written(path: &Path, prompt: &str, sampling: Sampling) -> String {
    let mut text = String::new();
    let mut append = |piece: &str| {
        text += piece;
        Ok(())
    };
    Generator::open(path).unwrap().write(prompt, &sampling, &mut append).unwrap();
    text
}
