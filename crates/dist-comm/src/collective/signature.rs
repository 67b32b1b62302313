//! What ranks compare to know that they are in the same call.

use std::fmt;

use dist_core::DType;

use super::{Operation, Shares};
use crate::ReduceOp;
use crate::digest::digest;

macro_rules! kinds {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Kind { $($variant,)* }
        const KIND_NAMES: &[&str] = &[$($name,)*];
    };
}

kinds! {
    Barrier "barrier",
    AllReduce "all_reduce",
    Reduce "reduce",
    Broadcast "broadcast",
    AllGather "all_gather",
    AllGatherVecs "all_gather_vecs",
    ReduceScatter "reduce_scatter",
    Gather "gather",
    Scatter "scatter",
    AllToAll "all_to_all",
    AllToAllUneven "all_to_all_uneven",
    OrderedSum "ordered_sum",
    OrderedReduceScatter "ordered_reduce_scatter",
    Split "split",
    Alloc "alloc",
    Array "a collective on an array",
    Connect "the start of the back end's library",
}

/// In the first word of a call on device buffers, which never matches one on slices.
const ON_DEVICE: u64 = 1 << 24;
/// Beside it, for a call that returns before it has run.
const WITHOUT_WAITING: u64 = 1 << 25;
const NO_OP: u8 = u8::MAX;
const NO_ROOT: u32 = u32::MAX;

/// A call in three words: the kind, type, operator and root; the bytes in all; and a digest of
/// the lists that the ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature([u64; 3]);

impl Signature {
    pub(crate) const BYTES: usize = size_of::<Self>();

    #[inline]
    pub(crate) fn of(dtype: DType, operation: &Operation<'_>) -> Self {
        let new = |kind, op: Option<&ReduceOp>, root: Option<&usize>, bytes: usize, digest| {
            Self([head(kind, dtype, op.copied(), root.copied()), bytes as u64, digest])
        };
        let shared = |kind, op, root, shares: &Shares| {
            new(kind, op, root, shares.total(), digest_of_uneven(shares))
        };
        match operation {
            Operation::Barrier => new(Kind::Barrier, None, None, 0, 0),
            Operation::AllReduce { data, op } => {
                new(Kind::AllReduce, Some(op), None, data.len(), 0)
            }
            Operation::Reduce { data, op, root } => {
                new(Kind::Reduce, Some(op), Some(root), data.len(), 0)
            }
            Operation::Broadcast { data, root } => {
                new(Kind::Broadcast, None, Some(root), data.len(), 0)
            }
            Operation::AllGather { shares, .. } => shared(Kind::AllGather, None, None, shares),
            Operation::ReduceScatter { shares, op, .. } => {
                shared(Kind::ReduceScatter, Some(op), None, shares)
            }
            Operation::Gather { shares, root, .. } => {
                shared(Kind::Gather, None, Some(root), shares)
            }
            Operation::Scatter { shares, root, .. } => {
                shared(Kind::Scatter, None, Some(root), shares)
            }
            Operation::AllToAll { sent, .. } => new(Kind::AllToAll, None, None, sent.total(), 0),
            Operation::OrderedSum { plan, data, shares, .. } => {
                let kind = shares.map_or(Kind::OrderedSum, |_| Kind::OrderedReduceScatter);
                let edges = shares.map_or(0, digest_of_uneven);
                new(kind, None, None, data.len(), plan.digest() ^ edges.rotate_left(1))
            }
        }
    }

    #[cfg(feature = "nccl")]
    pub(crate) fn on_device(
        kind: Kind,
        dtype: DType,
        op: Option<ReduceOp>,
        root: Option<usize>,
        bytes: usize,
    ) -> Self {
        Self([head(kind, dtype, op, root) | ON_DEVICE, bytes as u64, 0])
    }

    #[cfg(feature = "nccl")]
    pub(crate) fn without_waiting(mut self) -> Self {
        self.0[0] |= WITHOUT_WAITING;
        self
    }

    pub(crate) fn renamed(mut self, kind: Kind) -> Self {
        self.0[0] = self.0[0] & !0xff | kind as u64;
        self
    }

    /// The bytes of the call's whole buffer.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.0[1] as usize
    }

    pub(crate) fn with_bytes(mut self, bytes: usize) -> Self {
        self.0[1] = bytes as u64;
        self
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(&self.0)
    }

    #[inline]
    pub(crate) fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self(bytemuck::pod_read_unaligned(bytes))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [head, bytes, digest] = self.0;
        let [kind, dtype, op, ..] = head.to_le_bytes();
        let (Some(name), Some(dtype)) = (KIND_NAMES.get(usize::from(kind)), dtype_of(dtype)) else {
            return f.write_str("an unknown operation");
        };
        f.write_str(name)?;
        let bare = [Kind::Barrier, Kind::Split, Kind::Array, Kind::Connect];
        if bare.iter().any(|&bare| bare as u8 == kind) {
            return Ok(());
        }
        write!(f, "({dtype} x {}", bytes / dtype.size() as u64)?;
        if let Some(op) = ReduceOp::ALL.get(usize::from(op)) {
            write!(f, ", {op}")?;
        }
        if head >> 32 != u64::from(NO_ROOT) {
            write!(f, ", root {}", head >> 32)?;
        }
        if digest != 0 {
            write!(f, ", layout {digest:016x}")?;
        }
        if head & WITHOUT_WAITING != 0 {
            f.write_str(", without waiting")?;
        }
        f.write_str(if head & ON_DEVICE == 0 { ")" } else { ", on the GPU)" })
    }
}

#[inline]
fn head(kind: Kind, dtype: DType, op: Option<ReduceOp>, root: Option<usize>) -> u64 {
    let op = op.map_or(NO_OP, |op| op as u8);
    let root = root.map_or(NO_ROOT, |root| root as u32);
    u64::from(u32::from_le_bytes([kind as u8, dtype as u8, op, 0])) | u64::from(root) << 32
}

/// The inverse of `dtype as u8`.
pub(crate) fn dtype_of(code: u8) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| dtype as u8 == code)
}

fn digest_of_uneven(shares: &Shares) -> u64 {
    let (edges, first) = (shares.edges(), shares.bytes(0).len());
    let even = edges.windows(2).all(|share| share[1] - share[0] == first);
    if even { 0 } else { digest(edges.iter().copied()) }
}
