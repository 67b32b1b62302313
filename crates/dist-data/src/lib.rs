//! Files to samples, for training a language model with any framework.
//!
//! [`Corpus::prepare`] reads text, JSON, CSV and parquet, tokenizes it once, and keeps the tokens
//! on disk. [`Samples`] then gives any sample by its number, with the tokens that have a loss.
//! A [`Sampler`] shuffles those numbers by epoch, and gives each step the same batch on every rank
//! and after any resume.
//!
//! ```
//! use dist_data::{Corpus, Sampler, Source};
//! use dist_hf::Tokenizer;
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("sums.csv");
//!
//! std::fs::write(&path, "question,answer\n1+1=,2\n9+3=,12\n")?;
//! let mut source = Source::new([path]);
//! source.fields = Some("prompt=question,completion=answer".parse()?);
//! # source.cache = Some(folder.path().join("cache"));
//!
//! // A model's own tokenizer comes from `Tokenizer::open(folder)`.
//! let tokenizer = Tokenizer::bytes();
//! let samples = Corpus::prepare(&source, &tokenizer)?.samples(64)?;
//! let sample = samples.get(1)?;
//! assert_eq!(tokenizer.decode(&sample.tokens)?, "9+3=12\n");
//! assert_eq!(sample.has_loss, [false, false, false, false, true, true, true]);
//!
//! let mut first_batch = Sampler::new(samples.len(), 2, 0)?.batch(0);
//! first_batch.sort();
//! assert_eq!(first_batch, [0, 1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | word | meaning |
//! |---|---|
//! | record | a row of a table, or an object in a JSON file |
//! | text | documents, which are files or `text` records, joined into one stream of tokens |
//! | example | a record with a loss on a part of it: a conversation, or a prompt and its completion |
//! | sample | what a model is given at once: an example, or a window of a text |
#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod chat;
mod conversation;
mod corpus;
mod errors;
mod fields;
pub mod files;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod records;
mod remarks;
mod sample;
mod source;
mod store;
mod summary;
mod survey;
mod tokenize;

pub use chat::{Chat, TemplateChoice};
pub use conversation::Conversation;
pub use corpus::{Corpus, Samples, Text};
pub use dist_core::Sampler;
pub use fields::Fields;
pub use files::{Exclusions, LeftOut};
pub use sample::{Sample, Span};
pub use source::Source;
pub use store::fingerprint;
pub use summary::{DataSummary, Dropped, SampleCounts};
