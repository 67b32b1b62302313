//! Ranks that disagree on a call.

use std::time::Instant;

use dist_comm::ReduceOp::{Max, Sum};
use dist_comm::{Algorithm, Backend, Error, Group, Options, Result, SumPlan, run_ranks};
use dist_core::ndarray::Array2;
use dist_core::{bf16, f16};

use crate::{BACKENDS, options, promptly};

type Call = fn(&Group) -> Result<()>;

fn sum(group: &Group, len: usize) -> Result<()> {
    group.all_reduce(&mut vec![1.0f32; len], Sum)
}

fn ordered(group: &Group, holder: usize) -> Result<()> {
    let leaves: Vec<_> = (0..group.size()).map(|rank| 0..usize::from(rank == holder)).collect();
    group.ordered_sum(&SumPlan::new(&leaves)?, &mut [0.0f32; 3], &[])
}

fn in_place(group: &Group, len: usize) -> Result<()> {
    group.all_reduce(&mut group.alloc::<f32>(9_000)?[..len], Sum)
}

/// Rank 1 makes the first call and the others the second. Each has a part of its description.
const CASES: &[[(Call, &str); 2]] = &[
    [(|g| sum(g, 409_598), "all_reduce(f32 x 409598, sum)"), (|g| sum(g, 409_600), "x 409600")],
    [(|g| sum(g, 0), "f32 x 0,"), (|g| sum(g, 4), "f32 x 4,")],
    [(|g| sum(g, 4), "f32 x 4,"), (|g| sum(g, 9_000), "f32 x 9000,")],
    [(|g| in_place(g, 8_999), "x 8999"), (|g| in_place(g, 9_000), "x 9000")],
    [
        (|g| g.all_reduce(&mut [f16::ONE], Sum), "(f16"),
        (|g| g.all_reduce(&mut [bf16::ONE], Sum), "(bf16"),
    ],
    [(|g| g.all_reduce(&mut [1.0f32], Max), "max"), (|g| sum(g, 1), "sum")],
    [(|g| g.barrier(), "barrier"), (|g| sum(g, 100_000), "all_reduce")],
    [(|g| g.broadcast(&mut [0u8], 1), "root 1"), (|g| g.broadcast(&mut [0u8], 0), "root 0")],
    [(|g| g.broadcast(&mut [0u8], 0), "root 0"), (|g| g.broadcast(&mut [0u8], 1), "root 1")],
    [(|g| g.reduce(&mut [0u8], Sum, 0), "reduce("), (|g| g.broadcast(&mut [0u8], 0), "broadcast")],
    [(|g| ordered(g, 0), "ordered_sum"), (|g| ordered(g, 1), "layout")],
    [(|g| g.alloc::<f32>(7).map(drop), "alloc(f32 x 7)"), (|g| g.alloc::<f32>(8).map(drop), "x 8")],
    [
        (|g| g.split(0, 0).map(drop), "split"),
        (|g| g.all_gather_vecs(&[0u64; 2]).map(drop), "_vecs"),
    ],
    [
        (|g| g.all_reduce_array(&mut Array2::<f32>::zeros((2, 3)), Sum), "[2, 3]"),
        (|g| g.all_reduce_array(&mut Array2::<f32>::zeros((3, 2)), Sum), "[3, 2]"),
    ],
];

#[track_caller]
fn assert_mismatch(result: &Result<()>, odd: &str, usual: &str) {
    let Err(Error::Mismatch { ranks, calls }) = result else { panic!("{odd}: {result:?}") };
    let side = ranks.iter().position(|&rank| rank == 1).expect("rank 1 is named");
    assert!(calls[side].contains(odd) && calls[1 - side].contains(usual), "{calls:?}");
}

fn every_rank_sees_both_calls(size: usize, options: &Options) {
    for &[(odd, odd_text), (usual, usual_text)] in CASES {
        promptly(|| {
            let outcomes = run_ranks(size, options, |group| {
                let start = Instant::now();
                let result = if group.rank() == 1 { odd(&group) } else { usual(&group) };
                Result::<_>::Ok((result, start.elapsed()))
            });
            let (results, times): (Vec<_>, Vec<_>) = outcomes.unwrap().into_iter().unzip();
            results.iter().for_each(|result| assert_mismatch(result, odd_text, usual_text));
            times.into_iter().max().unwrap()
        });
    }
}

#[test]
fn every_rank_sees_both_calls_on_every_back_end() {
    for backend in BACKENDS {
        every_rank_sees_both_calls(2, &options(backend));
        every_rank_sees_both_calls(5, &options(backend));
    }
}

#[cfg(feature = "gloo")]
#[test]
#[ignore = "system: needs Gloo"]
fn every_rank_sees_both_calls_on_gloo() {
    every_rank_sees_both_calls(2, &options(Backend::Gloo));
    every_rank_sees_both_calls(5, &options(Backend::Gloo));
}

#[test]
fn every_rank_sees_both_calls_under_every_algorithm() {
    for algorithm in [Algorithm::Ring, Algorithm::Tree, Algorithm::Hierarchical] {
        let mut options = options(Backend::Memory);
        options.algorithm = algorithm;
        every_rank_sees_both_calls(5, &options);
    }
}

#[test]
fn uneven_shares_must_agree() {
    let gathers = run_ranks(3, &options(Backend::Memory), |group| {
        let lengths = if group.rank() == 1 { [2, 1, 3] } else { [3, 1, 2] };
        Result::<_>::Ok(group.all_gather_in_place(&mut [0u8; 6], &lengths))
    });
    gathers.unwrap().iter().for_each(|result| assert_mismatch(result, "layout", "layout"));

    let swaps = run_ranks(3, &options(Backend::Memory), |group| {
        let expected = if group.rank() == 1 { [1, 0, 2] } else { [1; 3] };
        let sent = if group.rank() == 1 { [1, 0, 1] } else { [1; 3] };
        let input = vec![0u8; sent.iter().sum()];
        Result::<_>::Ok(group.all_to_all_uneven(&input, &sent, &mut [0; 3], &expected))
    });
    swaps
        .unwrap()
        .iter()
        .for_each(|result| assert_mismatch(result, "2 from rank 2", "1 to rank 1"));
}

#[test]
fn a_receive_must_have_its_message_s_type_and_length() {
    let cases: [(usize, Call, &str); 3] = [
        (4, |group| group.recv(&mut [0.0f32; 3], 0, 9), "recv(f32 x 3, from rank 0, tag 9)"),
        (4, |group| group.recv(&mut [0u32; 4], 0, 9), "recv(u32 x 4"),
        (100_000, |group| group.start_recv(vec![0.0f32; 4], 0, 9).wait().map(drop), "f32 x 4,"),
    ];
    for backend in BACKENDS {
        for (len, receive, text) in cases {
            let results = run_ranks(2, &options(backend), |group| {
                let send = || group.send(&vec![1.0f32; len], 1, 9).and_then(|()| group.barrier());
                Result::<_>::Ok(if group.rank() == 0 { send() } else { receive(&group) })
            });
            let send = format!("send(f32 x {len}, to rank 1, tag 9)");
            results.unwrap().iter().for_each(|result| assert_mismatch(result, text, &send));
        }
    }
}
