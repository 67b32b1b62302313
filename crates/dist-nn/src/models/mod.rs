mod classifiers;
mod decoder;
mod gpt;
mod llama;
mod options;

use dist_core::{Error, Init, Result};

pub use self::classifiers::{cnn, mlp};
pub use self::decoder::Decoder;
pub use self::gpt::{Activation, Gpt};
pub use self::llama::Llama;
pub use self::options::ModelOptions;

/// At a deviation of 0, nothing need be drawn.
fn normal(std: f64) -> Init {
    if std == 0.0 { Init::Constant(0.0) } else { Init::Normal { std } }
}

/// Each is a name, a size, and the most that it may be.
fn require_sizes(sizes: &[(&str, usize, usize)]) -> Result<()> {
    match sizes.iter().find(|(_, size, most)| !(1..=*most).contains(size)) {
        Some((name, size, most)) => Err(Error::mismatch(name, format_args!("1 to {most}"), size)),
        None => Ok(()),
    }
}

fn require_split(sizes: &[(&str, usize)], ranks: usize) -> Result<()> {
    let expected = format!("a multiple of the {ranks} tensor-parallel ranks");
    match sizes.iter().find(|(_, size)| !size.is_multiple_of(ranks)) {
        Some((name, size)) => Err(Error::mismatch(name, expected, size)),
        None => Ok(()),
    }
}
