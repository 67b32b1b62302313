use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

/// Longer timeouts mean the same, and would overflow an `Instant`.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// An enum that is written as a lower-case word, and read in any letter case.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident, $noun:literal {
        $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every variant of this enum, in the order of their declaration.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                })
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(Error::invalid(
                        format_args!("{} {text:?}", $noun),
                        format_args!("expected one of {}", [$($word),*].join(", ")),
                    )),
                }
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

keywords! {
    /// What carries the data between ranks, like the `backend` of PyTorch's `init_process_group`.
    Backend, "back end" {
        /// The default, which uses shared memory within a host and TCP between hosts.
        #[default]
        Auto = "auto",
        /// The ranks are threads of one process, as [`run_ranks`](crate::run_ranks) starts them.
        Memory = "memory",
        /// The data goes through shared memory, so all ranks must be on one host.
        Shm = "shm",
        /// The data goes over TCP, even between the ranks of one host.
        Tcp = "tcp",
        /// The system's MPI library carries the data. This needs the feature `mpi`.
        Mpi = "mpi",
        /// The system's Gloo library carries the data, on connections that prove no secret and are
        /// not encrypted. This needs the feature `gloo`.
        Gloo = "gloo",
        /// NVIDIA's NCCL carries the data, with one GPU for each rank. This needs the feature
        /// `nccl`.
        Nccl = "nccl",
    }
}

impl Backend {
    /// Fails, naming the feature to turn on, if this build lacks the back end.
    pub fn check_built_in(self) -> Result<()> {
        let features = [
            (Self::Mpi, cfg!(feature = "mpi")),
            (Self::Gloo, cfg!(feature = "gloo")),
            (Self::Nccl, cfg!(feature = "nccl")),
        ];
        if !features.contains(&(self, false)) {
            return Ok(());
        }
        let reason = format_args!("it was not built in: turn on the feature `{self}`");
        Err(Error::invalid(format_args!("the {self} back end"), reason))
    }
}

keywords! {
    /// How an all-reduce moves its data. With any one algorithm, all ranks get the same bits.
    Algorithm, "all-reduce algorithm" {
        /// The default, which chooses for each call by fixed thresholds on the data's length and
        /// the ranks' layout.
        #[default]
        Auto = "auto",
        /// Runs a reduce-scatter and an all-gather round a ring of the ranks, which moves the
        /// fewest bytes.
        Ring = "ring",
        /// Reduces up a binomial tree of the ranks and broadcasts down it, which takes few steps.
        Tree = "tree",
        /// Runs rings within each host and rings between hosts, which puts the fewest bytes on the
        /// network.
        Hierarchical = "hierarchical",
    }
}

keywords! {
    /// How a reduction combines values. `f16` and `bf16` are accumulated in `f32` and rounded once.
    ReduceOp, "reduce operator" {
        /// Adds the ranks' values. Integers wrap on overflow.
        #[default]
        Sum = "sum",
        /// Adds the ranks' values and divides by the number of ranks, like PyTorch's `AVG`. For
        /// integers the sum is exact, and the quotient is rounded towards zero.
        Mean = "mean",
        /// Multiplies the ranks' values. Integers wrap on overflow.
        Product = "product",
        /// Takes the least of the ranks' values, or NaN if any rank holds one.
        Min = "min",
        /// Takes the greatest of the ranks' values, or NaN if any rank holds one.
        Max = "max",
    }
}

/// A job's password. Both ends of each connection prove that they know it, without sending it.
/// `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Makes a secret of `text`, which must be the same on every rank.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// Makes a secret of 256 random bits from the operating system, written as hexadecimal digits.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| Error::system("making a secret", error))?;
        Ok(Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect()))
    }

    /// Returns the secret's text, so that it can be handed to another process.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The settings with which a [`Group`](crate::Group) is made. Start from `Options::default()`, or
/// convert a [`Backend`] with `into`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What carries the data between ranks. The default is [`Backend::Auto`].
    pub backend: Backend,
    /// How an all-reduce moves its data. The default is [`Algorithm::Auto`].
    pub algorithm: Algorithm,
    /// How long the ranks may take to find each other, and how long a call may go without progress.
    /// The default is 300 s.
    pub timeout: Duration,
    /// How long a rank may send no heartbeat before the job fails. The default is 30 s. A rank that
    /// is only slow keeps sending them.
    pub heartbeat: Duration,
    /// The address on which this rank listens for the others. By default it is the one from which
    /// the rank reached rank 0, and so loopback unless rank 0's address is not.
    pub listen: Option<IpAddr>,
    /// The address at which other ranks reach this one. By default it is the one that this rank
    /// listens on.
    pub advertise: Option<IpAddr>,
    /// The password that the job's connections must prove. By default it is the launcher's, from
    /// `DISTKIT_SECRET`.
    pub secret: Option<Secret>,
    /// Whether a rank may listen beyond loopback with no secret, which lets anyone who can connect
    /// join the job. The default is `false`.
    pub allow_no_secret: bool,
    /// Whether every connection between hosts is encrypted with TLS 1.3. The default is `true`, and
    /// all ranks must agree. It does not cover the connections that MPI, Gloo and NCCL make for
    /// themselves.
    pub encryption: bool,
    /// The number of this attempt at the job, which keeps restarted ranks from meeting those of an
    /// earlier attempt. By default it is the launcher's count.
    pub generation: Option<u64>,
    /// The most bytes of [`GroupBuffer`](crate::GroupBuffer)s that a rank keeps in shared memory.
    /// Further buffers are private to the rank. By default there is no limit.
    pub shared_memory_limit: usize,
    /// The most bytes that one step of a reduction sends. By default it suits the back end.
    pub chunk_bytes: Option<usize>,
    /// Treats each run of this many consecutive ranks as a host of its own, to try a cluster's
    /// layout on one machine. Traffic between such hosts is encrypted too. By default only real
    /// hosts count.
    pub ranks_per_host: Option<usize>,
}

impl Options {
    /// These options with their timeouts bounded, or an error if no group can be made with them.
    pub(crate) fn checked(&self) -> Result<Self> {
        self.backend.check_built_in()?;
        let zeros = [
            ("timeout", self.timeout.is_zero()),
            ("heartbeat", self.heartbeat.is_zero()),
            ("chunk_bytes", self.chunk_bytes == Some(0)),
            ("ranks_per_host", self.ranks_per_host == Some(0)),
            ("secret", self.secret.as_ref().is_some_and(|secret| secret.expose().is_empty())),
        ];
        if let Some((name, _)) = zeros.iter().find(|(_, zero)| *zero) {
            return Err(Error::invalid(
                format_args!("the option `{name}`"),
                "it must not be zero or empty",
            ));
        }
        let timeout = self.timeout.min(FOREVER);
        let heartbeat = self.heartbeat.min(FOREVER);
        Ok(Self { timeout, heartbeat, ..self.clone() })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            algorithm: Algorithm::Auto,
            timeout: Duration::from_secs(300),
            heartbeat: Duration::from_secs(30),
            listen: None,
            advertise: None,
            secret: None,
            allow_no_secret: false,
            encryption: true,
            generation: None,
            shared_memory_limit: usize::MAX,
            chunk_bytes: None,
            ranks_per_host: None,
        }
    }
}

impl From<Backend> for Options {
    fn from(backend: Backend) -> Self {
        Self { backend, ..Self::default() }
    }
}
