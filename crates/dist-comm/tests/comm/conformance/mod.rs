//! What every back end must do. [`run`] takes one rank's group, however it was made, and checks
//! each result against a plain computation on values that differ by rank and index.

mod messages;
mod movement;
mod ordered;
mod reductions;

use dist_comm::{Group, ReduceOp, Result};

/// The whole suite. It panics on a wrong result.
pub(crate) fn run(group: &Group) -> Result<()> {
    reductions::run(group)?;
    movement::run(group)?;
    ordered::run(group)?;
    messages::run(group)?;
    non_blocking_calls_keep_their_order(group)?;
    subgroups_work_from_several_threads(group)
}

/// The part that depends on the all-reduce algorithm.
pub(crate) use reductions::run as run_reductions;

/// Around the number of ranks, and long enough for the algorithms of long buffers.
fn lengths(group: &Group) -> [usize; 6] {
    [0, 1, group.size() - 1, group.size() + 1, 1_000, 70_001]
}

fn value(rank: usize, index: usize) -> u32 {
    ((rank + 1) * 1_000_003 + index * (rank + 7)) as u32
}

pub(crate) fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| value(rank, index)).collect()
}

pub(crate) fn sums(ranks: impl Iterator<Item = usize> + Clone, len: usize) -> Vec<u32> {
    let sum = |index| ranks.clone().map(|rank| value(rank, index)).fold(0, u32::wrapping_add);
    (0..len).map(sum).collect()
}

/// `assert_eq!` without a megabyte of output.
#[track_caller]
pub(crate) fn assert_same<T: PartialEq + std::fmt::Debug>(
    what: &str,
    actual: &[T],
    expected: &[T],
) {
    assert_eq!(actual.len(), expected.len(), "{what}: the length");
    if let Some(index) = actual.iter().zip(expected).position(|(a, b)| a != b) {
        let (len, actual, expected) = (actual.len(), &actual[index], &expected[index]);
        panic!("{what}: element {index} of {len} is {actual:?}, not {expected:?}");
    }
}

fn non_blocking_calls_keep_their_order(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let long =
        group.start(values(rank, 50_000), |group, data| group.all_reduce(data, ReduceOp::Sum));
    let copy = group.start(values(rank, 9), move |group, data| group.broadcast(data, size - 1));
    let mut short =
        group.start(values(rank, 3), |group, data| group.all_reduce(data, ReduceOp::Sum));
    group.barrier()?;
    assert!(short.is_done(), "a blocking call overtook one that was started before it");
    assert_same("started last", &short.wait()?, &sums(0..size, 3));
    assert_same("started second", &copy.wait()?, &values(size - 1, 9));
    assert_same("started first", &long.wait()?, &sums(0..size, 50_000));
    Ok(())
}

fn subgroups_work_from_several_threads(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let alike = (0..size).filter(move |other| other % 2 == rank % 2);
    let backwards = group.split(rank % 2, size - rank)?;
    assert_eq!(backwards.size(), alike.clone().count());
    assert_eq!(backwards.rank(), alike.clone().filter(|&other| other > rank).count());
    let again = backwards.split(0, 0)?;
    assert_eq!((again.rank(), again.size()), (backwards.rank(), backwards.size()));

    let repeat = |group: &Group, expected: Vec<u32>| -> Result<()> {
        for len in [1, 10, 20_000] {
            let mut data = values(rank, len);
            group.all_reduce(&mut data, ReduceOp::Sum)?;
            assert_same("all_reduce beside other groups", &data, &expected[..len]);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [&backwards, &again].map(|subgroup| {
            let expected = sums(alike.clone(), 20_000);
            scope.spawn(move || repeat(subgroup, expected))
        });
        repeat(group, sums(0..size, 20_000))?;
        threads.into_iter().try_for_each(|thread| thread.join().expect("a subgroup's thread"))
    })
}
