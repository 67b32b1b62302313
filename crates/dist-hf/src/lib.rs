//! Hugging Face folders and the hub: configurations, tokenizers, weights and adapters.
#![forbid(unsafe_code)]

#[cfg(feature = "hub")]
pub mod hub;
