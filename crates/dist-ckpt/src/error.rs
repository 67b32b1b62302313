use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong in saving or loading.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation on the file system or the object store failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The operation that failed, worded to follow "cannot".
        action: &'static str,
        /// The file or folder that the operation was on.
        path: PathBuf,
        /// The underlying I/O error.
        cause: io::Error,
    },
    /// A file fails a checksum, breaks the format's rules or is missing from its checkpoint.
    #[error("{} is damaged: {}{reason}", path.display(), in_tensor(tensor))]
    #[non_exhaustive]
    Damaged {
        /// The file that is damaged or missing.
        path: PathBuf,
        /// The name of the damaged tensor, if the damage is in one in particular.
        tensor: Option<String>,
        /// A description of the damage.
        reason: String,
    },
    /// A path leads to something other than a checkpoint or a safetensors file.
    #[error("{} is not a checkpoint: it is {what}", path.display())]
    #[non_exhaustive]
    NotACheckpoint {
        /// The file or folder that was to be opened.
        path: PathBuf,
        /// A description of what was found in place of a checkpoint.
        what: String,
    },
    /// A file is intact, but has a newer format version than this build reads.
    #[error("{} has format version {version}, which needs a later distkit", path.display())]
    #[non_exhaustive]
    Version {
        /// The file that is in the newer format.
        path: PathBuf,
        /// The format version that the file declares.
        version: u32,
    },
    /// A directory holds checkpoints, but none of them can be resumed from.
    #[error("no checkpoint in {} is sound: {}", path.display(), listed(skipped))]
    #[non_exhaustive]
    NoneSound {
        /// The directory of checkpoints.
        path: PathBuf,
        /// Each step with the reason that it was skipped, newest first.
        skipped: Vec<Skipped>,
    },
    /// A background save failed, and the save that reports this was tried all the same.
    #[error("an earlier save failed: {cause}; {}", this_one(again))]
    #[non_exhaustive]
    EarlierSave {
        /// Why the background save failed.
        cause: Box<Error>,
        /// Why this save failed too, or `None` if it is durable.
        again: Option<Box<Error>>,
    },
    /// An argument is invalid, the data does not fit what it is loaded into, or a
    /// [`State`](dist_core::State) returned an error of its own.
    #[error(transparent)]
    Invalid(dist_core::Error),
    /// A collective call failed on another rank.
    #[error("rank {rank}: {message}")]
    #[non_exhaustive]
    Rank {
        /// The lowest rank that failed.
        rank: usize,
        /// The text of that rank's error.
        message: String,
    },
    /// The ranks could not reach each other.
    #[cfg(feature = "comm")]
    #[error(transparent)]
    Comm(#[from] dist_comm::Error),
}

/// A saved step that a resume skipped, because it was damaged, unfinished or diverged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The number of the step that was skipped.
    pub step: u64,
    /// Why the step was skipped. For damage, it names the file and the tensor.
    pub reason: String,
}

impl Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: {}", self.step, self.reason)
    }
}

fn in_tensor(tensor: &Option<String>) -> String {
    tensor.as_ref().map_or_else(String::new, |name| format!("tensor `{name}`: "))
}

fn this_one(again: &Option<Box<Error>>) -> String {
    again.as_ref().map_or("this one was made".into(), |error| format!("so did this one: {error}"))
}

fn listed(skipped: &[Skipped]) -> String {
    skipped.iter().map(Skipped::to_string).collect::<Vec<_>>().join("; ")
}

impl Error {
    pub(crate) fn invalid(operation: impl Display, reason: impl Display) -> Self {
        Self::Invalid(dist_core::Error::invalid(operation, reason))
    }

    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn damaged(path: &Path, reason: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), tensor: None, reason: reason.to_string() }
    }

    pub(crate) fn foreign(path: &Path, what: impl Display) -> Self {
        Self::NotACheckpoint { path: path.to_owned(), what: what.to_string() }
    }

    /// Names the tensor that damage was found in.
    pub(crate) fn in_tensor(mut self, name: &str) -> Self {
        if let Self::Damaged { tensor, .. } = &mut self {
            *tensor = Some(name.to_owned());
        }
        self
    }

    /// Whether the stored bytes are at fault, as opposed to this process or its permissions.
    pub(crate) fn is_damage(&self) -> bool {
        match self {
            Self::Damaged { .. } | Self::NotACheckpoint { .. } => true,
            Self::Io { cause, .. } => cause.raw_os_error() == Some(libc::EIO),
            _ => false,
        }
    }
}

impl From<dist_core::Error> for Error {
    /// Unwraps an error of this crate that passed through a `State`.
    fn from(error: dist_core::Error) -> Self {
        match error {
            dist_core::Error::External(inner) => match inner.downcast() {
                Ok(ours) => *ours,
                Err(other) => Self::Invalid(dist_core::Error::External(other)),
            },
            other => Self::Invalid(other),
        }
    }
}

impl From<Error> for dist_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(inner) => inner,
            other => Self::external(other),
        }
    }
}
