use dist_comm::{Group, ReduceOp, Result};
use dist_core::ndarray::{Array2, s};
use dist_core::{Number, bf16, f16};

use super::{assert_same, lengths, sums, value, values};

pub(crate) fn run(group: &Group) -> Result<()> {
    every_length(group)?;
    macro_rules! every_operator_on {
        ($($name:ident),*) => { $(every_operator(group, |value| value as $name)?;)* };
    }
    every_operator_on!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);
    every_operator(group, f16::from_f64)?;
    every_operator(group, bf16::from_f64)?;
    for len in [1, 20_001] {
        sums_are_made_in_a_wide_type(group, len)?;
        extremes_keep_nan(group, len)?;
    }
    every_rank_gets_the_same_bits(group)?;
    group_buffers(group)?;
    strided_views(group)
}

fn every_length(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    for len in lengths(group) {
        let (mut data, expected) = (values(rank, len), sums(0..size, len));
        group.all_reduce(&mut data, ReduceOp::Sum)?;
        assert_same("all_reduce", &data, &expected);

        let (mut data, root) = (values(rank, len), len % size);
        group.reduce(&mut data, ReduceOp::Sum, root)?;
        assert_same("reduce", &data, &if rank == root { expected } else { values(rank, len) });
    }
    Ok(())
}

/// On values so small that every type holds every result.
fn every_operator<T: Number>(group: &Group, from: fn(f64) -> T) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    for &op in ReduceOp::ALL {
        let term = |rank: usize, index: usize| match op {
            ReduceOp::Product => (1 + usize::from((rank + index).is_multiple_of(3))) as f64,
            ReduceOp::Mean => ((rank * 5 + index * 3) % 11 * size) as f64,
            _ => ((rank * 5 + index * 3) % 11) as f64,
        };
        let result = |index| {
            let terms = (0..size).map(|rank| term(rank, index));
            from(match op {
                ReduceOp::Sum => terms.sum(),
                ReduceOp::Mean => terms.sum::<f64>() / size as f64,
                ReduceOp::Product => terms.product(),
                ReduceOp::Min => terms.fold(f64::INFINITY, f64::min),
                _ => terms.fold(0.0, f64::max),
            })
        };
        let mine: Vec<_> = (0..size * 37).map(|index| from(term(rank, index))).collect();
        let expected: Vec<_> = (0..mine.len()).map(result).collect();
        let what = format!("the {op} of {}", T::DTYPE);

        let mut data = mine.clone();
        group.all_reduce(&mut data, op)?;
        assert_same(&what, &data, &expected);
        let mut share = [T::default(); 37];
        group.reduce_scatter(&mine, &mut share, op)?;
        assert_same(&what, &share, &expected[rank * 37..][..37]);
        if op == ReduceOp::Mean {
            let mut data = mine.clone();
            group.reduce(&mut data, op, size - 1)?;
            assert_same(&what, &data, if rank == size - 1 { &expected } else { &mine });
        }
    }
    Ok(())
}

fn sums_are_made_in_a_wide_type(group: &Group, len: usize) -> Result<()> {
    let large = vec![f16::from_f32(40_000.0); len];
    let mut data = large.clone();
    group.all_reduce(&mut data, ReduceOp::Mean)?;
    assert_same("a mean whose sum overflows f16", &data, &large);

    // In bf16, 256 + 1 is 256.
    let term =
        |index| bf16::from_f32(if index % group.size() == group.rank() { 256.0 } else { 1.0 });
    let mut data: Vec<_> = (0..len).map(term).collect();
    group.all_reduce(&mut data, ReduceOp::Sum)?;
    assert_same("small bf16 terms", &data, &vec![bf16::from_f32(255.0 + group.size() as f32); len]);

    let mut data = vec![i8::MIN + 1; len];
    group.all_reduce(&mut data, ReduceOp::Mean)?;
    assert_same("a mean whose sum overflows i8", &data, &vec![i8::MIN + 1; len]);
    Ok(())
}

fn extremes_keep_nan(group: &Group, len: usize) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    // Each rank holds the NaN somewhere.
    let term = |index| if index % size == rank { f32::NAN } else { rank as f32 };
    for op in [ReduceOp::Min, ReduceOp::Max] {
        let mut data: Vec<_> = (0..len.max(size)).map(term).collect();
        let mut halves: Vec<_> = data.iter().copied().map(f16::from_f32).collect();
        group.all_reduce(&mut data, op)?;
        group.all_reduce(&mut halves, op)?;
        assert!(data.iter().all(|value| value.is_nan()), "the {op} of f32 lost a NaN");
        assert!(halves.iter().all(|value| value.is_nan()), "the {op} of f16 lost a NaN");
    }
    Ok(())
}

fn every_rank_gets_the_same_bits(group: &Group) -> Result<()> {
    let term = |rank, index| 1.0 / (value(rank, index) % 1_009 + 1) as f32;
    for len in [5, 40_000] {
        let mut data: Vec<_> = (0..len).map(|index| term(group.rank(), index)).collect();
        group.all_reduce(&mut data, ReduceOp::Mean)?;
        for (index, &mean) in data.iter().enumerate() {
            let sum: f64 = (0..group.size()).map(|rank| f64::from(term(rank, index))).sum();
            assert!((f64::from(mean) * group.size() as f64 / sum - 1.0).abs() < 1e-6);
        }
        let mut first = data.clone();
        group.broadcast(&mut first, 0)?;
        assert_same("this rank's rounding against rank 0's", &data, &first);
    }
    Ok(())
}

fn group_buffers(group: &Group) -> Result<()> {
    let (rank, size, len) = (group.rank(), group.size(), 90_001);
    assert!(group.alloc::<f64>(0)?.is_empty());
    let mut buffer = group.alloc::<u32>(len + size)?;
    assert!(buffer.iter().all(|&value| value == 0));
    // Each rank reduces a different part of its buffer; then one rank uses none of it.
    for private_rank in [None, Some(size - 1)] {
        let mut private = values(rank, len);
        buffer[rank..][..len].copy_from_slice(&private);
        let data =
            if private_rank == Some(rank) { &mut private } else { &mut buffer[rank..][..len] };
        group.all_reduce(data, ReduceOp::Sum)?;
        assert_same("a group buffer", data, &sums(0..size, len));
        assert!(buffer[..rank].iter().chain(&buffer[rank + len..]).all(|&value| value == 0));
    }

    let mut halves = group.alloc::<f16>(len)?;
    halves.fill(f16::from_f32(40_000.0));
    let halves =
        group.start(halves, |group, data| group.all_reduce(data, ReduceOp::Mean)).wait()?;
    assert_same("a group buffer of f16", &halves, &vec![f16::from_f32(40_000.0); len]);
    Ok(())
}

fn strided_views(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let matrix = |values| Array2::from_shape_vec((4, 3), values).expect("twelve values");
    let mut storage = Array2::from_elem((6, 4), 7);
    let mut plain = matrix(values(rank, 12));
    // Even ranks pass a view that is transposed, reversed and has gaps.
    let mut strided = storage.slice_mut(s![..;2, ..;-1]).reversed_axes();
    strided.assign(&plain);
    let mut view = if rank.is_multiple_of(2) { strided.view_mut() } else { plain.view_mut() };

    group.reduce_array(&mut view, ReduceOp::Sum, 0)?;
    assert_eq!(view, matrix(if rank == 0 { sums(0..size, 12) } else { values(rank, 12) }));
    view.assign(&matrix(values(rank, 12)));
    group.all_reduce_array(&mut view, ReduceOp::Sum)?;
    assert_eq!(view, matrix(sums(0..size, 12)));
    view.assign(&matrix(values(rank, 12)));
    group.broadcast_array(&mut view, size - 1)?;
    assert_eq!(view, matrix(values(size - 1, 12)));

    let partner = rank ^ 1;
    if partner < size {
        for sender in [rank & !1, rank | 1] {
            if sender == rank {
                view.assign(&matrix(values(rank, 12)));
                group.send_array(&view, partner, 0)?;
            } else {
                group.recv_array(&mut view, partner, 0)?;
                assert_eq!(view, matrix(values(partner, 12)));
            }
        }
    }
    assert!(storage.slice(s![1..;2, ..]).iter().all(|&gap| gap == 7));
    Ok(())
}
