use std::fmt::{Debug, Display};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A boxed error of any type. The closures that you pass to a trainer return it, so that `?` works
/// in them on any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The error of dist-core, and of the crates and models that implement its traits.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation was given an argument that it cannot work with.
    #[error("{operation}: {reason}")]
    Invalid {
        /// The operation that failed, or the thing that it refused.
        operation: String,
        /// The reason why the operation cannot be done.
        reason: String,
    },
    /// A shape, length, type or setting differs from the one required.
    #[error("{what}: expected {expected}, got {actual}")]
    Mismatch {
        /// The name of the value that is wrong, such as an argument of an operation.
        what: String,
        /// The value that was required, as text.
        expected: String,
        /// The value that was given, as text.
        actual: String,
    },
    /// Memory on the host could not be allocated.
    #[error("out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// The size of the allocation that failed, in bytes.
        bytes: u128,
    },
    /// An error from another crate, passed through one of this crate's traits.
    #[error(transparent)]
    External(BoxError),
}

impl Error {
    /// Creates an [`Error::Invalid`], which prints as `operation: reason`.
    pub fn invalid(operation: impl Display, reason: impl Display) -> Self {
        Self::Invalid { operation: operation.to_string(), reason: reason.to_string() }
    }

    /// Creates an [`Error::Mismatch`], which says what was `expected` of `what`, and what was
    /// given.
    pub fn mismatch(what: impl Display, expected: impl Display, actual: impl Display) -> Self {
        Self::Mismatch {
            what: what.to_string(),
            expected: expected.to_string(),
            actual: actual.to_string(),
        }
    }

    /// Wraps any error in an [`Error::External`]. One that is already an [`Error`] is returned as
    /// it is.
    pub fn external(error: impl Into<BoxError>) -> Self {
        error.into().downcast().map_or_else(Self::External, |own| *own)
    }

    /// Fails with an [`Error::Mismatch`] that names `what`, unless `actual` equals `expected`.
    pub fn expect_equal<T: PartialEq + Debug>(
        what: impl Display,
        expected: T,
        actual: T,
    ) -> Result<()> {
        if expected == actual {
            return Ok(());
        }
        Err(Self::mismatch(what, format_args!("{expected:?}"), format_args!("{actual:?}")))
    }
}
