//! The crate as a user sees it.

mod backends;
mod conformance;
#[cfg(feature = "mpi")]
mod mpi;
mod post_office;

use std::time::Duration;

use dist_comm::{Backend, Options};

/// A timeout that a loaded machine does not reach, and that ends a hung test.
fn options(backend: Backend) -> Options {
    let mut options = Options::from(backend);
    options.timeout = Duration::from_secs(60);
    options
}
