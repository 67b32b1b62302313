//! Using a language model in one process: writing text, measuring its loss, and showing its data.

mod data;
mod evaluation;
mod generator;
mod sampling;
mod speller;
mod trained;

pub use self::data::{DataOptions, Preview, ShownSample};
pub use self::evaluation::Evaluation;
pub use self::generator::Generator;
pub use self::sampling::Sampling;
pub(crate) use self::trained::Trained;
