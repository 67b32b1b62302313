//! Counted steps and bytes against the formulas in the docs, and the largest cases.

use dist_comm::ReduceOp::Sum;
use dist_comm::{Algorithm, Backend, Group, Options, Result, SumPlan, run_ranks};

use crate::options;

/// Each rank's (steps, bytes sent) in `call` on `n` bytes.
fn cost(
    size: usize,
    options: &Options,
    n: usize,
    call: impl Fn(&Group, &mut [f32]) -> Result<()> + Sync,
) -> Vec<(usize, usize)> {
    let counts = run_ranks(size, options, |group| {
        call(&group, &mut vec![1.0; n / 4])?;
        Result::<_>::Ok(group.stats())
    });
    let counts = counts.unwrap();
    let (sent, received) =
        (counts.iter().map(|it| it.bytes_sent), counts.iter().map(|it| it.bytes_received));
    assert_eq!(sent.sum::<u64>(), received.sum::<u64>());
    counts.iter().map(|stats| (stats.steps as usize, stats.bytes_sent as usize)).collect()
}

fn all_reduce_cost(size: usize, options: &Options, n: usize) -> Vec<(usize, usize)> {
    cost(size, options, n, |group, data| {
        group.all_reduce(data, Sum)?;
        assert!(data.iter().all(|&sum| sum == size as f32));
        Ok(())
    })
}

fn with(algorithm: Algorithm, ranks_per_host: Option<usize>) -> Options {
    let mut options = options(Backend::Auto);
    (options.algorithm, options.ranks_per_host) = (algorithm, ranks_per_host);
    options
}

fn log2(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}

const SIZES: [usize; 5] = [2, 3, 5, 7, 64];

#[test]
fn a_ring_costs_what_its_formula_says() {
    for w in SIZES {
        let (n, mut ring) = (w * 1_200, with(Algorithm::Ring, None));
        assert_eq!(all_reduce_cost(w, &ring, n), vec![(2 * (w - 1), 2 * n * (w - 1) / w); w]);
        ring.chunk_bytes = Some(400);
        assert_eq!(all_reduce_cost(w, &ring, n), vec![(3 * 2 * (w - 1), 2 * n * (w - 1) / w); w]);
    }
}

#[test]
fn a_tree_costs_what_its_formula_says() {
    for w in SIZES {
        let costs = all_reduce_cost(w, &with(Algorithm::Tree, None), 1_000);
        assert_eq!(costs[0], (1 + 2 * log2(w), 1_000 * log2(w)));
        assert!(
            costs
                .iter()
                .all(|&(steps, bytes)| steps == 1 + 2 * bytes / 1_000 && steps <= costs[0].0)
        );
        assert_eq!(costs.iter().map(|(_, bytes)| bytes).sum::<usize>(), 2 * 1_000 * (w - 1));
    }
}

#[test]
fn a_hierarchy_costs_what_its_formula_says() {
    for (h, l) in [(2, 2), (2, 3), (3, 2), (8, 8)] {
        let (w, n) = (h * l, h * l * 400);
        let expected = (1 + 2 * (l - 1) + 2 * (h - 1), 2 * n * (l - 1) / l + 2 * n * (h - 1) / w);
        assert_eq!(
            all_reduce_cost(w, &with(Algorithm::Hierarchical, Some(l)), n),
            vec![expected; w]
        );
    }
}

#[test]
fn auto_chooses_by_length_and_layout() {
    for w in SIZES {
        assert_eq!(
            all_reduce_cost(w, &with(Algorithm::Auto, None), 64),
            vec![(log2(w), 64 * (w - 1)); w]
        );
    }
    for (algorithm, ranks_per_host, n) in [
        (Algorithm::Tree, Some(1), 48 << 10),
        (Algorithm::Ring, Some(1), 1 << 20),
        (Algorithm::Hierarchical, Some(4), 1 << 20),
    ] {
        let [chosen, named] =
            [Algorithm::Auto, algorithm].map(|it| all_reduce_cost(8, &with(it, ranks_per_host), n));
        assert_eq!(chosen, named, "{algorithm}");
    }
}

#[test]
fn an_ordered_sum_costs_a_ring_and_a_share_for_each_further_subtree() {
    let (n, tcp) = (3 * 6_400, options(Backend::Tcp));
    let ordered = |leaves: [_; 3]| {
        let plan = SumPlan::new(&leaves).unwrap();
        cost(3, &tcp, n, |group, data| {
            let term = data.to_vec();
            group.ordered_sum(&plan, data, &vec![&term[..]; plan.subtrees(group.rank()).len() - 1])
        })
    };
    assert_eq!(ordered([0..2, 2..4, 4..6]), [(4, 2 * n * 2 / 3); 3]);
    let bytes: Vec<_> = ordered([0..3, 3..6, 6..8]).into_iter().map(|(_, bytes)| bytes).collect();
    assert_eq!(bytes, [2, 2, 1].map(|subtrees| (subtrees + 1) * n * 2 / 3));
}

#[test]
fn group_buffers_are_reduced_in_two_rounds_of_empty_steps() {
    for (backend, w) in [(Backend::Shm, 2), (Backend::Shm, 5), (Backend::Memory, 64)] {
        run_ranks(w, &options(backend), |group| -> Result<()> {
            let n = w * 6_400;
            let mut buffer = group.alloc::<f32>(n / 4)?;
            let plan = SumPlan::new(&(0..w).map(|rank| rank..rank + 1).collect::<Vec<_>>())?;
            buffer.fill(1.0);
            let before = group.stats();
            group.all_reduce(&mut buffer, Sum)?;
            group.ordered_sum(&plan, &mut buffer, &[])?;
            let after = group.stats();
            assert!(buffer.iter().all(|&sum| sum == (w * w) as f32));
            assert_eq!(after.calls - before.calls, 2);
            assert!(after.time > before.time);
            assert_eq!((after.steps - before.steps) as usize, 2 * 2 * log2(w));
            // The ranks also tell each other, in 16 bytes, where their buffers are.
            let expected = 2 * (2 * n * (w - 1) / w + 16 * (w - 1));
            assert_eq!((after.bytes_sent - before.bytes_sent) as usize, expected);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn slices_on_one_host_are_staged_in_two_rounds_of_empty_steps_each() {
    for w in SIZES {
        let mut options = options(Backend::Memory);
        options.chunk_bytes = Some(1_024);
        run_ranks(w, &options, |group| -> Result<()> {
            let (n, mut data) = (3 * w * 1_024, vec![1.0f32; 3 * w * 256]);
            // The first call also makes the staging.
            group.all_reduce(&mut data, Sum)?;
            let before = group.stats();
            group.all_reduce(&mut data, Sum)?;
            assert!(data.iter().all(|&sum| sum == (w * w) as f32));
            assert_eq!((group.stats().steps - before.steps) as usize, 3 * 2 * log2(w));
            assert_eq!(
                (group.stats().bytes_sent - before.bytes_sent) as usize,
                2 * n * (w - 1) / w
            );
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn group_buffers_past_the_limit_are_private_until_others_are_dropped() {
    let mut options = options(Backend::Shm);
    options.shared_memory_limit = 100_000;
    run_ranks(2, &options, |group| -> Result<()> {
        let first = group.alloc::<u8>(60_000)?;
        assert!(first.is_shared());
        // One rank still holds the first, so neither gets a second.
        let first = (group.rank() == 0).then_some(first);
        assert!(!group.alloc::<u8>(60_000)?.is_shared());
        drop(first);
        assert!(group.alloc::<u8>(60_000)?.is_shared());
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_strided_view_is_reduced_in_several_blocks() {
    use dist_core::ndarray::Array2;
    run_ranks(2, &options(Backend::Memory), |group| -> Result<()> {
        let value =
            |rank: usize| move |(row, column): (usize, usize)| (row * 1_000 + column + rank) as u64;
        let mut array = Array2::from_shape_fn((700, 800), value(group.rank())).reversed_axes();
        group.all_reduce_array(&mut array, Sum)?;
        assert!(array.t() == Array2::from_shape_fn((700, 800), |at| value(0)(at) + value(1)(at)));
        Ok(())
    })
    .unwrap();
}

#[test]
#[ignore = "system: needs 5 GiB of memory"]
fn more_than_two_to_the_31_elements_are_exact() {
    // A period that divides no power of two.
    let pattern =
        |factor: u8| (0..251).map(|index: u8| index.wrapping_mul(factor)).collect::<Vec<_>>();
    let periods = (1usize << 31).div_ceil(251);
    for backend in [Backend::Shm, Backend::Tcp] {
        run_ranks(2, &options(backend), |group| -> Result<()> {
            let (mut data, sums) = (pattern([3, 7][group.rank()]).repeat(periods), pattern(10));
            group.all_reduce(&mut data, Sum)?;
            assert!(data.chunks(251).all(|period| period == sums));
            if group.rank() == 0 {
                return group.send(&data, 1, 0);
            }
            data.fill(0);
            group.recv(&mut data, 0, 0)?;
            assert!(data.chunks(251).all(|period| period == sums));
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn ranks_with_the_same_values_share_one_copy() {
    for backend in [Backend::Memory, Backend::Shm] {
        let addresses = run_ranks(3, &options(backend), |group| {
            let mut values = Vec::from_iter(0..5000u32);
            values[4999] += u32::from(group.rank() == 2);
            let shared = group.share(&values)?;
            assert!(shared.as_ref().is_none_or(|shared| **shared == values));
            group.barrier()?;
            Result::<_>::Ok(shared.map(|shared| shared.as_ptr().addr()))
        });
        let addresses = addresses.unwrap();
        assert_eq!(Vec::from_iter(addresses.iter().map(Option::is_some)), [true, true, false]);
        assert!(backend != Backend::Memory || addresses[0] == addresses[1]);
    }
}
