use std::ops::Range;

use dist_comm::{Group, Result, SumPlan};
use dist_core::Real;

use super::{assert_same, value};

pub(crate) fn run(group: &Group) -> Result<()> {
    let size = group.size();
    let even = |total: usize| (0..size).map(|r| r * total / size..(r + 1) * total / size).collect();
    let backwards: Vec<_> = (0..size).rev().map(|rank| rank * 3..rank * 3 + 3).collect();
    let layouts: [Vec<_>; 5] = [even(1), even(2), even(8), even(13), backwards];
    for (leaves, len) in layouts.iter().cycle().zip([0, 20_001, 9_000, 9_001, 1, size + 1, 3, 700])
    {
        check::<f32>(group, leaves, len)?;
    }
    check::<f64>(group, &layouts[3], 5_003)
}

/// The sum of `leaves` along the tree, by its definition. The values round at every addition.
fn tree_sum<T: Real>(leaves: Range<usize>, len: usize) -> Vec<T> {
    if leaves.len() == 1 {
        let leaf = |index| T::of(1.0 / f64::from(value(leaves.start, index) % 997 + 3));
        return (0..len).map(leaf).collect();
    }
    let middle = leaves.start + leaves.len().next_power_of_two() / 2;
    let right = tree_sum::<T>(middle..leaves.end, len);
    tree_sum::<T>(leaves.start..middle, len).into_iter().zip(right).map(|(a, b)| a + b).collect()
}

fn check<T: Real>(group: &Group, leaves: &[Range<usize>], len: usize) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let plan = SumPlan::new(leaves)?;
    let expected = tree_sum::<T>(0..leaves.iter().map(Range::len).sum(), len);
    let subtrees = plan.subtrees(rank).iter();
    let mut terms: Vec<Vec<T>> = subtrees.map(|subtree| tree_sum(subtree.leaves(), len)).collect();
    let first = if terms.is_empty() { vec![T::nan(); len] } else { terms.remove(0) };

    let started = group.start((plan, first.clone(), terms), |group, (plan, data, terms)| {
        group.ordered_sum(plan, data, &Vec::from_iter(terms.iter().map(Vec::as_slice)))
    });
    let (plan, data, terms) = started.wait()?;
    assert_same("ordered_sum", &data, &expected);

    let most_terms = (0..size).map(|rank| plan.subtrees(rank).len()).max().unwrap_or(1);
    let mut buffer = group.alloc::<T>(len * most_terms)?;
    let (data, spare) = buffer.split_at_mut(len);
    spare[..len * terms.len()].copy_from_slice(&terms.concat());
    let shared: Vec<_> = (0..terms.len()).map(|term| &spare[term * len..][..len]).collect();
    let private: Vec<_> = terms.iter().map(Vec::as_slice).collect();
    let edges: Vec<_> = (0..=size).map(|rank| len * rank * rank / (size * size)).collect();
    let lengths: Vec<_> = edges.windows(2).map(|share| share[1] - share[0]).collect();
    for rest in [shared, private] {
        data.copy_from_slice(&first);
        group.ordered_sum(&plan, data, &rest)?;
        assert_same("ordered_sum in a group buffer", data, &expected);

        data.copy_from_slice(&first);
        group.ordered_reduce_scatter(&plan, data, &rest, &lengths)?;
        let (mut kept, mine) = (first.clone(), edges[rank]..edges[rank + 1]);
        kept[mine.clone()].copy_from_slice(&expected[mine]);
        let bits = |values: &[T]| values.iter().map(|it| it.as_f64().to_bits()).collect::<Vec<_>>();
        assert_same("ordered_reduce_scatter", &bits(data), &bits(&kept));
    }
    Ok(())
}
