//! The CPU's forward and backward passes of the operations in [`nn`](crate::nn), on f32 slices.
//!
//! Work is cut by shape, and every sum has a fixed order, so no bit depends on the number of
//! threads.

pub(crate) mod attention;
pub(crate) mod cross_entropy;
pub(crate) mod linear;
mod math;
pub(crate) mod norm;
mod operation;
mod product;
pub(crate) mod rope;
pub(crate) mod rows;

pub(crate) use self::operation::{apply, can_run};
