//! The collectives that can be timed, and their names.

use std::fmt;
use std::str::FromStr;

use dist_comm::{Error, Result};

/// What to time: the [`Group`](dist_comm::Group) method of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    AllReduce,
    /// With one leaf per rank.
    OrderedSum,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    /// Each rank sends to the next.
    SendRecv,
    Barrier,
}

impl Operation {
    /// Every operation.
    pub(super) const ALL: &[Self] = &[
        Self::AllReduce,
        Self::OrderedSum,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
        Self::SendRecv,
        Self::Barrier,
    ];

    pub(super) fn has_shares(self) -> bool {
        use Operation::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
        matches!(self, AllGather | ReduceScatter | Gather | Scatter | AllToAll)
    }

    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce | Self::OrderedSum => 2.0 * others,
            _ if self.has_shares() || ranks == 1 => others,
            _ => 1.0,
        }
    }
}

/// One lower-case word, such as `allreduce`.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// In any letter case, with or without hyphens and underscores.
impl FromStr for Operation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = text.replace(['-', '_'], "").to_lowercase();
        let words: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let found = words.iter().position(|known| *known == word).map(|index| Self::ALL[index]);
        let expected = || format!("expected one of {}", words.join(", "));
        found.ok_or_else(|| Error::invalid(format_args!("collective {text:?}"), expected()))
    }
}
