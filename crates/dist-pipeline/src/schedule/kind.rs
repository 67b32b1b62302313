use std::fmt;
use std::str::FromStr;

use dist_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A built-in schedule. The bubbles, idle ÷ busy time, are for `p` ranks, `v` chunks and `m`
/// micro-batches, when forward and both backward halves cost the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScheduleKind {
    /// `1f1b`: one forward, one backward. Bubble (p − 1) / m; holds at most p micro-batches.
    #[default]
    OneFOneB,
    /// `gpipe`: every forward, then every backward. Bubble (p − 1) / m; holds all m.
    GPipe,
    /// `interleaved`: 1F1B with stage `s` on rank `s mod p`. Bubble (p − 1) / (v m), for v times
    /// the messages.
    Interleaved,
    /// `zero-bubble`: ZB-H1, which fills 1F1B's gaps with weight gradients. Bubble (p − 1) / (3 m).
    ZeroBubble,
    /// `zero-bubble-v`: ZB-V, whose 2 p stages run down the ranks and back up. Bubble
    /// (p − 1) / (6 m).
    ZeroBubbleV,
}

impl ScheduleKind {
    /// Every kind.
    pub const ALL: &[Self] =
        &[Self::OneFOneB, Self::GPipe, Self::Interleaved, Self::ZeroBubble, Self::ZeroBubbleV];

    fn name(self) -> &'static str {
        match self {
            Self::OneFOneB => "1f1b",
            Self::GPipe => "gpipe",
            Self::Interleaved => "interleaved",
            Self::ZeroBubble => "zero-bubble",
            Self::ZeroBubbleV => "zero-bubble-v",
        }
    }
}

impl fmt::Display for ScheduleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ScheduleKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = Self::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(text));
        named.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|kind| kind.name()).collect();
            Error::mismatch("schedule", format!("one of {}", names.join(", ")), format!("{text:?}"))
        })
    }
}

impl Serialize for ScheduleKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for ScheduleKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
