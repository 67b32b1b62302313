use std::fmt;
use std::str::FromStr;

use dist_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A built-in pipeline schedule. Each variant gives its bubble, which is idle ÷ busy time, for the
/// case that the forward pass and both backward halves cost the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScheduleKind {
    /// `1f1b`, the default, alternates forward and backward passes, like PyTorch's `Schedule1F1B`.
    /// With p ranks and m micro-batches the bubble is (p − 1) / m, and a rank holds the activations
    /// of at most p micro-batches.
    #[default]
    OneFOneB,
    /// `gpipe` runs every forward pass and then every backward pass, like PyTorch's
    /// `ScheduleGPipe`. With p ranks and m micro-batches the bubble is (p − 1) / m, and a rank
    /// holds the activations of all m.
    GPipe,
    /// `interleaved` is 1F1B with v stages on each of p ranks, stage `s` on rank `s mod p`, like
    /// PyTorch's `ScheduleInterleaved1F1B`. With m micro-batches the bubble is (p − 1) / (v m), for
    /// v times the messages.
    Interleaved,
    /// `zero-bubble` is ZB-H1, which fills 1F1B's gaps with weight gradients. With p ranks and m
    /// micro-batches the bubble is (p − 1) / (3 m).
    ZeroBubble,
    /// `zero-bubble-v` is ZB-V, whose 2 p stages run down the p ranks and back up, like PyTorch's
    /// `ScheduleZBVZeroBubble`. With m micro-batches the bubble is (p − 1) / (6 m).
    ZeroBubbleV,
}

impl ScheduleKind {
    /// All the built-in kinds of schedule.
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
