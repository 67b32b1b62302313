// Taken by its path, since its crate keeps it private.
#[path = "../../crates/dist-recipes/src/data/idx.rs"]
mod idx;

/// A file that is accepted gives as many values as its shape says.
pub(crate) fn parse(bytes: &[u8]) {
    fn with_axes<const N: usize>(bytes: &[u8]) {
        let mut values = Vec::new();
        if let Ok(extents) = idx::read::<N>(bytes, &mut values) {
            assert_eq!(values.len(), extents.iter().product::<usize>());
        }
    }
    with_axes::<1>(bytes);
    with_axes::<3>(bytes);
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let labels = vec![0, 0, 8, 1, 0, 0, 0, 2, 7, 9];
    let images = vec![0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2, 1, 2, 3, 4];
    vec![labels, images]
}
