use std::fmt::{Debug, Display};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error at all: what a closure of yours may fail with, so that `?` works in it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What can go wrong in this crate and in implementations of its traits.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument that the operation cannot work with.
    #[error("{operation}: {reason}")]
    Invalid {
        /// What was being done.
        operation: String,
        /// Why it cannot be done.
        reason: String,
    },
    /// A shape, length or type that differs from the one required.
    #[error("{what}: expected {expected}, got {actual}")]
    Mismatch {
        /// The operation and the argument.
        what: String,
        /// What was required.
        expected: String,
        /// What was given.
        actual: String,
    },
    /// The allocator refused.
    #[error("out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// The size asked for.
        bytes: u128,
    },
    /// An error from another crate, passed through one of this crate's traits.
    #[error(transparent)]
    External(BoxError),
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(operation: impl Display, reason: impl Display) -> Self {
        Self::Invalid { operation: operation.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::Mismatch`].
    pub fn mismatch(what: impl Display, expected: impl Display, actual: impl Display) -> Self {
        Self::Mismatch {
            what: what.to_string(),
            expected: expected.to_string(),
            actual: actual.to_string(),
        }
    }

    /// An [`Error::External`], unless `error` is one of this type already.
    pub fn external(error: impl Into<BoxError>) -> Self {
        error.into().downcast().map_or_else(Self::External, |own| *own)
    }

    /// Fails with an [`Error::Mismatch`] unless the two are equal.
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
