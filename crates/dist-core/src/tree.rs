use std::ops::Range;

use crate::Result;

/// A node of the one pairwise tree along which micro-batch gradients are added.
///
/// Over `n` leaves, the node of height `h` that starts at leaf `s` (a multiple of 2ʰ) is the sum
/// of the leaves `s..min(s + 2ʰ, n)`: its left half plus its right half. Seven leaves are added as
/// `((0 + 1) + (2 + 3)) + ((4 + 5) + 6)`, whichever ranks hold them.
/// A [`TreeSum`] does the adding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subtree {
    start: usize,
    end: usize,
}

impl Subtree {
    /// Returns the subtree that is only the leaf `index`, which stands for one micro-batch.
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

    /// Returns the range of the leaves under this node.
    pub fn leaves(self) -> Range<usize> {
        self.start..self.end
    }

    /// Returns the parent of this node and `right`, or `None` unless `right` is this node's right
    /// sibling in a tree of `total` leaves.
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

/// A sum along the tree of [`Subtree`], of terms that come from left to right. It keeps one partial
/// sum for each subtree that is not yet complete, which is at most about log₂ of the leaves.
///
/// ```
/// use dist_core::{Subtree, TreeSum};
///
/// let mut sum = TreeSum::new(3);
/// for (leaf, term) in ["a", "b", "c"].into_iter().enumerate() {
///     sum.push(Subtree::leaf(leaf), term.to_owned(), |left, right| {
///         Ok(format!("({left}+{right})"))
///     })?;
/// }
/// assert_eq!(sum.into_root().as_deref(), Some("((a+b)+c)"));
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TreeSum<V> {
    /// The number of leaves, or `None` if the terms are added one after another.
    leaves: Option<usize>,
    stack: Vec<(Subtree, V)>,
}

impl<V> TreeSum<V> {
    /// Creates an empty sum over a tree of this many leaves.
    pub fn new(leaves: usize) -> Self {
        Self { leaves: Some(leaves), stack: Vec::new() }
    }

    /// Creates an empty sum that ignores the tree, and adds each term to one running total.
    pub fn unordered() -> Self {
        Self { leaves: None, stack: Vec::new() }
    }

    /// Adds `term`, the sum of the leaves of `subtree`, which must be the next from the left. It
    /// calls `add(left, right)` on each pair of siblings that this completes.
    pub fn push(
        &mut self,
        mut subtree: Subtree,
        mut term: V,
        mut add: impl FnMut(V, V) -> Result<V>,
    ) -> Result<()> {
        while let Some((parent, left)) = self.pop_sibling(subtree) {
            subtree = parent;
            term = add(left, term)?;
        }
        self.stack.push((subtree, term));
        Ok(())
    }

    /// Takes the partial sum that `right` is to be added to, and returns it with their parent.
    fn pop_sibling(&mut self, right: Subtree) -> Option<(Subtree, V)> {
        let (left, _) = self.stack.last()?;
        let parent = self.leaves.map_or(Some(right), |leaves| left.join(right, leaves))?;
        self.stack.pop().map(|(_, sum)| (parent, sum))
    }

    /// Returns the partial sums, from left to right. After the last leaf, the only one is the root.
    pub fn partial_sums(&self) -> impl ExactSizeIterator<Item = &V> {
        self.stack.iter().map(|(_, sum)| sum)
    }

    /// Returns the partial sums mutably, from left to right.
    pub fn partial_sums_mut(&mut self) -> impl ExactSizeIterator<Item = &mut V> {
        self.stack.iter_mut().map(|(_, sum)| sum)
    }

    /// Returns the sum of all the terms pushed, or `None` if there were none, or if several partial
    /// sums are still waiting for their siblings.
    pub fn into_root(mut self) -> Option<V> {
        self.stack.pop().filter(|_| self.stack.is_empty()).map(|(_, sum)| sum)
    }
}

impl TreeSum<()> {
    /// For planning a sum whose terms lie elsewhere: takes the next subtree, and returns how many
    /// additions follow it.
    pub fn count_additions(&mut self, mut subtree: Subtree) -> usize {
        let mut additions = 0;
        while let Some((parent, ())) = self.pop_sibling(subtree) {
            subtree = parent;
            additions += 1;
        }
        self.stack.push((subtree, ()));
        additions
    }
}
