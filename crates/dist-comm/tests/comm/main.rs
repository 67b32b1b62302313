//! The crate as a user sees it.

mod backends;
mod conformance;
