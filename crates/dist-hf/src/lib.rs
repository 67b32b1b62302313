//! Hugging Face folders and the hub: configurations, tokenizers, weights and adapters.
#![forbid(unsafe_code)]

pub mod files;
mod keys;
mod tokenizer;

pub use tokenizer::{Cutter, Encoded, Piece, Tokenizer};
