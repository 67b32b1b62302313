//! A subset of the examples, in two bits for each.

/// The numbers that were added, in rising order.
#[derive(Debug, Default)]
pub(super) struct Selection {
    /// For each 64 numbers: how many members come before them, and a bit for each.
    blocks: Vec<(usize, u64)>,
    len: usize,
}

impl Selection {
    /// `number` must be above all the members so far.
    pub(super) fn push(&mut self, number: usize) {
        self.blocks.resize(number / 64 + 1, (self.len, 0));
        self.blocks[number / 64].1 |= 1 << (number % 64);
        self.len += 1;
    }

    /// The member at `index`, which must be below the number of members.
    pub(super) fn get(&self, index: usize) -> usize {
        let block = self.blocks.partition_point(|&(before, _)| before <= index) - 1;
        let (before, mut bits) = self.blocks[block];
        for _ in before..index {
            // This clears the lowest bit that is set.
            bits &= bits - 1;
        }
        block * 64 + bits.trailing_zeros() as usize
    }
}
