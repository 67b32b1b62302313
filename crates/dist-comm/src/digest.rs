//! How ranks compare long lists without sending them.

/// A hash that is the same in every process and build.
pub(crate) fn digest(values: impl IntoIterator<Item = usize>) -> u64 {
    values.into_iter().fold(1, |state: u64, value| {
        let mixed = (state ^ value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).wrapping_add(1)
    })
}
