//! The tests of `dist-hf`.

mod tokenizer;
mod tokenizer_peer;
