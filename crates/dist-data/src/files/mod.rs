//! Listing and opening data files, for a reader of another format that is to follow the same rules.

pub(crate) mod encoding;
mod entries;
pub(crate) mod exclusions;
mod left_out;
mod packed;
mod paths;

pub use encoding::decode;
pub use entries::{admit, list};
pub use exclusions::{Exclusions, is_cache, is_hidden};
pub use left_out::LeftOut;
pub use packed::{Contents, open};
pub use paths::{holds_step, is_step_name, resolve};
