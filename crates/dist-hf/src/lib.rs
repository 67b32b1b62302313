//! Models as Hugging Face keeps them: a folder of `config.json`, tokenizer files and safetensors.
//!
//! ```
//! use dist_hf::Tokenizer;
//!
//! // A model's own is `Tokenizer::open(folder)`.
//! let tokenizer = Tokenizer::bytes();
//! let tokens = tokenizer.encode_prompt("Hi")?;
//! assert_eq!(tokenizer.decode(&tokens)?, "Hi");
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! | feature | adds |
//! |---|---|
//! | none | [`Tokenizer`], which gives the ids that `transformers` gives, and the names of the [`files`] |
//! | `hub` | `hub::locate`, which fetches a model by name into the standard cache |
//! | `adapters` | `Adapter`, which reads and writes PEFT's LoRA folders for a model in any framework |
//! | `nn` | `Model`, which reads GPT-2, Llama, Mistral, Qwen2 and Qwen3 as `dist-nn`'s layers, and exports them |
#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

#[cfg(feature = "adapters")]
mod adapter;
pub mod files;
#[cfg(feature = "hub")]
pub mod hub;
mod keys;
#[cfg(feature = "nn")]
mod model;
#[cfg(feature = "adapters")]
mod tensors;
mod tokenizer;
#[cfg(feature = "adapters")]
mod write;

#[cfg(feature = "adapters")]
pub use adapter::{Adapter, AdapterConfig, Base};
#[cfg(feature = "nn")]
pub use model::{Architecture, Description, Generation, Model, Network, WholeWeights};
#[cfg(feature = "adapters")]
pub use tensors::exported_step;
pub use tokenizer::{Cutter, Encoded, Piece, Tokenizer};
#[cfg(feature = "adapters")]
pub use write::write_tensors;
