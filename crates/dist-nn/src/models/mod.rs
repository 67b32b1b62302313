mod classifiers;
mod decoder;
mod gpt;

pub use classifiers::{cnn, mlp};
pub use decoder::Decoder;
pub use gpt::{Activation, Gpt};
