//! The data sets: text as tokens, and IDX images.

mod idx;
mod images;
mod text;

pub(crate) use images::Images;
pub(crate) use text::{Text, decode};
