use dist_comm::{Group, ReduceOp, Result};

use super::{assert_same, lengths, sums, values};

pub(crate) fn run(group: &Group) -> Result<()> {
    let size = group.size();
    for len in lengths(group) {
        even_shares(group, len / 4 + len % 4)?;
        uneven_shares(
            group,
            &(0..size).map(|rank| (rank + len) % 3 * len / 5).collect::<Vec<_>>(),
        )?;
    }
    for (root, len) in (0..size).cycle().zip(lengths(group).into_iter().chain([300_001])) {
        let mut data = values(group.rank(), len);
        group.broadcast(&mut data, root)?;
        assert_same("broadcast", &data, &values(root, len));
    }
    group.barrier()
}

/// What `from` has for `to` in an all-to-all.
fn parcel(from: usize, to: usize, len: usize) -> Vec<u32> {
    values(from * 100 + to, len)
}

fn even_shares(group: &Group, len: usize) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (mine, root) = (values(rank, len), len % size);
    let everyones: Vec<_> = (0..size).flat_map(|rank| values(rank, len)).collect();

    let mut all = vec![0; size * len];
    group.all_gather(&mine, &mut all)?;
    assert_same("all_gather", &all, &everyones);

    let mut all = vec![0; if rank == root { size * len } else { 0 }];
    group.gather(&mine, &mut all, root)?;
    assert_same("gather", &all, if rank == root { &everyones } else { &[] });

    let mut share = vec![0; len];
    group.scatter(&all, &mut share, root)?;
    assert_same("scatter", &share, &mine);

    group.reduce_scatter(&values(rank, size * len), &mut share, ReduceOp::Sum)?;
    assert_same("reduce_scatter", &share, &sums(0..size, size * len)[rank * len..][..len]);

    let input: Vec<_> = (0..size).flat_map(|to| parcel(rank, to, len)).collect();
    let expected: Vec<_> = (0..size).flat_map(|from| parcel(from, rank, len)).collect();
    let mut output = vec![0; size * len];
    group.all_to_all(&input, &mut output)?;
    assert_same("all_to_all", &output, &expected);
    Ok(())
}

fn uneven_shares(group: &Group, lengths: &[usize]) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (start, total): (usize, usize) = (lengths[..rank].iter().sum(), lengths.iter().sum());
    let (mine, root) = (values(rank, lengths[rank]), total % size);
    let shares: Vec<_> = (0..size).map(|rank| values(rank, lengths[rank])).collect();
    let everyones = shares.concat();

    assert!(group.all_gather_vecs(&mine)? == shares, "all_gather_vecs");

    let mut all = vec![0; total];
    all[start..][..mine.len()].copy_from_slice(&mine);
    group.all_gather_in_place(&mut all, lengths)?;
    assert_same("all_gather_in_place", &all, &everyones);

    let mut all = vec![0; if rank == root { total } else { 0 }];
    group.gather_uneven(&mine, &mut all, lengths, root)?;
    assert_same("gather_uneven", &all, if rank == root { &everyones } else { &[] });

    let mut share = vec![0; mine.len()];
    group.scatter_uneven(&all, &mut share, lengths, root)?;
    assert_same("scatter_uneven", &share, &mine);

    group.reduce_scatter_uneven(&values(rank, total), &mut share, lengths, ReduceOp::Sum)?;
    assert_same("reduce_scatter_uneven", &share, &sums(0..size, total)[start..][..mine.len()]);

    let len = |from: usize, to: usize| lengths[(from * 2 + to) % size];
    let sent: Vec<_> = (0..size).map(|to| len(rank, to)).collect();
    let received: Vec<_> = (0..size).map(|from| len(from, rank)).collect();
    let input: Vec<_> = (0..size).flat_map(|to| parcel(rank, to, sent[to])).collect();
    let expected: Vec<_> = (0..size).flat_map(|from| parcel(from, rank, received[from])).collect();
    let mut output = vec![0; expected.len()];
    group.all_to_all_uneven(&input, &sent, &mut output, &received)?;
    assert_same("all_to_all_uneven", &output, &expected);
    Ok(())
}
