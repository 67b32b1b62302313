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
            /// Every value.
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
    /// What carries the data.
    Backend, "back end" {
        /// Shared memory within a host, and TCP between hosts.
        #[default]
        Auto = "auto",
        /// Threads of one process: see [`run_ranks`](crate::run_ranks).
        Memory = "memory",
        /// Shared memory. All ranks must be on one host.
        Shm = "shm",
        /// TCP, within a host too.
        Tcp = "tcp",
        /// The system's MPI library. Needs the feature `mpi`.
        Mpi = "mpi",
        /// The system's Gloo library, whose connections prove no secret and are not encrypted.
        /// Needs the feature `gloo`.
        Gloo = "gloo",
        /// NVIDIA's NCCL, with a GPU per rank. Needs the feature `nccl`.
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
    /// How an all-reduce moves its data. Every rank gets the same bits from each of them.
    Algorithm, "all-reduce algorithm" {
        /// Chosen by fixed thresholds on the length and the layout of the ranks.
        #[default]
        Auto = "auto",
        /// A reduce-scatter and an all-gather round a ring: the fewest bytes.
        Ring = "ring",
        /// Up and down a binomial tree: few steps.
        Tree = "tree",
        /// Rings within each host and rings between hosts: the fewest bytes on the network.
        Hierarchical = "hierarchical",
    }
}

keywords! {
    /// How a reduction combines values. `f16` and `bf16` are accumulated in `f32` and rounded once.
    ReduceOp, "reduce operator" {
        /// The sum. Integers wrap.
        #[default]
        Sum = "sum",
        /// The sum divided by the number of ranks. For integers the sum is exact, and the
        /// quotient is rounded towards zero.
        Mean = "mean",
        /// The product. Integers wrap.
        Product = "product",
        /// The least value, or NaN if any rank holds one.
        Min = "min",
        /// The greatest value, or NaN if any rank holds one.
        Max = "max",
    }
}

/// What a job's connections prove that they know. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// A secret that every rank is given.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// 256 bits from the operating system, as hexadecimal digits.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| Error::system("making a secret", error))?;
        Ok(Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect()))
    }

    /// The text, to hand to another process.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// How a group is made. Start from `Options::default()` or from a [`Backend`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What carries the data.
    pub backend: Backend,
    /// How all-reduce moves its data.
    pub algorithm: Algorithm,
    /// How long the rendezvous may take, and how long a call may go without progress: 300 s.
    pub timeout: Duration,
    /// How long a rank may go without a heartbeat: 30 s. A rank that is only slow keeps sending them.
    pub heartbeat: Duration,
    /// The address to listen on. By default it is the one that reached the master, and so
    /// loopback unless the master address is not.
    pub listen: Option<IpAddr>,
    /// The address at which other ranks reach this one, if not the one it listens on.
    pub advertise: Option<IpAddr>,
    /// The job's secret. By default, the launcher's (`DISTKIT_SECRET`).
    pub secret: Option<Secret>,
    /// Allows listening beyond loopback with no secret.
    pub allow_no_secret: bool,
    /// Encrypts every connection between hosts with TLS 1.3: `true`. All ranks must agree. It
    /// does not cover the connections that MPI, Gloo and NCCL make for themselves.
    pub encryption: bool,
    /// Counts the job's attempts, so that a restart never meets an earlier attempt's ranks. By
    /// default, the launcher's count.
    pub generation: Option<u64>,
    /// The most bytes of [`GroupBuffer`](crate::GroupBuffer)s that a rank keeps in shared memory.
    /// Further ones are private.
    pub shared_memory_limit: usize,
    /// The most bytes that one step of a reduction sends. By default it suits the back end.
    pub chunk_bytes: Option<usize>,
    /// Treats each run of this many ranks as a host of its own, to try a cluster's layout on one
    /// machine. Traffic between such hosts is encrypted too.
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
