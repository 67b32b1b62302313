use std::ops::Range;

/// A node of the one pairwise tree along which micro-batch gradients are added.
///
/// Over `n` leaves, the node of height `h` that starts at leaf `s` (a multiple of 2ʰ) is the sum
/// of the leaves `s..min(s + 2ʰ, n)`: its left half plus its right half. Seven leaves are added as
/// `((0 + 1) + (2 + 3)) + ((4 + 5) + 6)`, whichever ranks hold them.
///
/// To add subtrees given from left to right, push each on a stack, and replace the top two with
/// their sum for as long as they [`join`](Subtree::join).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subtree {
    start: usize,
    end: usize,
}

impl Subtree {
    /// A single leaf.
    pub fn leaf(index: usize) -> Self {
        Self { start: index, end: index + 1 }
    }

    /// The fewest subtrees that make up `leaves`, from left to right, in a tree of `total` leaves.
    /// Leaves past `total` are left out.
    pub fn cover(leaves: Range<usize>, total: usize) -> Vec<Self> {
        let (mut start, limit) = (leaves.start, leaves.end.min(total));
        let mut subtrees = Vec::new();
        while start < limit {
            let mut end = Self::widest_end(start, total);
            while end > limit {
                end = start + (end - start).next_power_of_two() / 2;
            }
            subtrees.push(Self { start, end });
            start = end;
        }
        subtrees
    }

    /// The leaves under this node.
    pub fn leaves(self) -> Range<usize> {
        self.start..self.end
    }

    /// The parent, if `right` is this node's right sibling in a tree of `total` leaves.
    pub fn join(self, right: Self, total: usize) -> Option<Self> {
        let width = self.end - self.start;
        let siblings = width.is_power_of_two()
            && (self.start / width).is_multiple_of(2)
            && right.start == self.end
            && right.end == self.end.saturating_add(width).min(total);
        siblings.then_some(Self { start: self.start, end: right.end })
    }

    fn widest_end(start: usize, total: usize) -> usize {
        match start {
            0 => total,
            _ => start.saturating_add(1 << start.trailing_zeros()).min(total),
        }
    }
}
