//! Orders a batch so that ranks get about equally many tokens.

use std::cmp::Reverse;

/// Reorders `samples`, each a length and a number, so that the two halves of every node of the
/// micro-batches' [tree](dist_core::Subtree) have about the same mean length.
///
/// A step takes as long as its slowest rank. The order does not depend on the ranks, so the bits do
/// not either.
pub(super) fn balance(samples: &mut [(usize, usize)], micro_batch: usize) {
    let leaves = samples.len().div_ceil(micro_batch);
    if leaves < 2 {
        return;
    }
    let on_the_left = leaves.next_power_of_two() / 2 * micro_batch;
    let room = [on_the_left, samples.len() - on_the_left];
    samples.sort_by_key(|&sample| Reverse(sample));
    let mut halves = [Vec::new(), Vec::new()];
    let mut tokens = [0, 0];
    for &sample in &*samples {
        let is_left_lighter = tokens[0] * room[1] <= tokens[1] * room[0];
        let preferred = usize::from(!is_left_lighter);
        let half =
            if halves[preferred].len() < room[preferred] { preferred } else { 1 - preferred };
        halves[half].push(sample);
        tokens[half] += sample.0;
    }
    samples.copy_from_slice(&halves.concat());
    let (left, right) = samples.split_at_mut(on_the_left);
    balance(left, micro_batch);
    balance(right, micro_batch);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sample_stays_and_two_or_four_ranks_get_equal_shares() {
        let original = Vec::from_iter((0..16).map(|number| (10 + 20 * number, number)));
        for len in [16, 13, 1] {
            let mut samples = original[..len].to_vec();
            balance(&mut samples, 2);
            if len == 16 {
                let shares = samples.chunks(4).map(|it| it.iter().map(|it| it.0).sum::<usize>());
                assert_eq!(Vec::from_iter(shares), [640; 4]);
            }
            samples.sort();
            assert_eq!(samples, original[..len]);
        }
    }
}
