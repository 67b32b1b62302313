//! Any layout loads into any other.

use dist_core::State;
use dist_core::state::{Placement, Restore, Snapshot};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::simulated::Disk;
use super::{Held, on_ranks, open, piece, share, small_chunks};
use crate::storage::Storage;
use crate::{ByteOrder, Checkpoint, Codec, Directory, Encoding};

/// Flat shares, several buckets, and a matrix cut by columns or by rows, with a flat share of each
/// column split as well.
fn mixed(rank: usize, ranks: usize, by_rows: bool) -> Held {
    let mut held = Held::at(3)
        .with("all", &[9, 11], Placement::Replicated)
        .with("scalar", &[], Placement::Replicated)
        .with("empty", &[2, 0, 3], Placement::Replicated)
        .with("flat", &[6], piece(&[0], &[6], Some(share(6, rank, ranks))));
    for bucket in [0..13, 13..14, 14..60] {
        let mine = share(bucket.len(), rank, ranks);
        let range = bucket.start + mine.start..bucket.start + mine.end;
        held = held.with("buckets", &[3, 4, 5], piece(&[0; 3], &[3, 4, 5], Some(range)));
    }
    let (rows, columns) = (share(7, rank, ranks), share(9, rank, ranks));
    if by_rows {
        let band = piece(&[rows.start, 0], &[rows.len(), 9], None);
        return held.with("matrix", &[7, 9], band.clone()).with("qkv", &[7, 9], band);
    }
    for third in 0..3 {
        held = held.with(
            "qkv",
            &[7, 9],
            piece(&[0, 3 * third], &[7, 3], Some(share(21, rank, ranks))),
        );
    }
    held.with("matrix", &[7, 9], piece(&[0, columns.start], &[7, columns.len()], None))
}

#[test]
fn every_number_of_ranks_loads_into_every_other() {
    for (savers, by_rows) in (1..=5).flat_map(|ranks| [(ranks, false), (ranks, true)]) {
        let disk = Disk::default();
        on_ranks(savers, |group| {
            open("/run", group, disk.storage())
                .save(3, &mixed(group.rank(), savers, by_rows))
                .unwrap();
        });
        for loaders in 1..=5 {
            on_ranks(loaders, |group| {
                let expected = mixed(group.rank(), loaders, !by_rows);
                let mut state = expected.blank();
                open("/run", group, disk.storage()).resume(&mut state).unwrap().unwrap();
                assert_eq!(state, expected, "{savers} ranks to {loaders}");
            });
        }
    }
}

#[test]
fn replicas_are_written_once_and_spread_over_the_ranks() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(4, |group| {
        // Two replicas of each half, as under data parallelism over a split tensor.
        let half = piece(&[group.rank() % 2 * 64], &[64], None);
        let state =
            Held::at(1).with("whole", &[512], Placement::Replicated).with("half", &[128], half);
        open(&folder, group, Storage::default()).save(1, &state).unwrap();
    });
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let sizes: Vec<u64> = checkpoint.shards().map(|path| path.metadata().unwrap().len()).collect();
    assert_eq!(sizes, [48 + (512 + 128) * 4 / 4; 4]);
}

#[test]
fn each_rank_gets_its_own_copy_back_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let own = |rank| Held::at(1).with("residual", &[5], Placement::PerRank(rank));
    on_ranks(3, |group| {
        open(&folder, group, Storage::default()).save(1, &own(group.rank())).unwrap()
    });
    let converted = folder.path().join("one.dkpt");
    small_chunks(Storage::default())
        .convert(&Checkpoint::open(&folder).unwrap(), &converted)
        .unwrap();
    for checkpoint in [folder.path(), &converted].map(|path| Checkpoint::open(path).unwrap()) {
        let from = Restore::new(&checkpoint);
        assert_eq!(from.describe("residual").unwrap().unwrap().ranks, [0, 1, 2]);
        for rank in 0..3 {
            let mut state = own(rank).blank();
            state.load(&from).unwrap();
            assert_eq!(state, own(rank));
        }
        assert!(own(3).load(&from).unwrap_err().to_string().contains("but not rank 3"));
        assert!(checkpoint.tensor::<u32>("residual").unwrap_err().to_string().contains("per rank"));
    }
}

#[test]
fn ranks_that_do_not_add_up_to_one_state_are_refused_and_commit_nothing() {
    type Make = fn(usize) -> Held;
    let cases: [(Make, &str); 6] = [
        (
            |rank| Held::at(1).with("w", &[6], piece(&[rank * 4], &[2], None)),
            "`w`: no saved piece holds its elements [2..4]",
        ),
        (
            |rank| Held::at(1).with("w", &[4 + rank], Placement::Replicated),
            "both u32[4] and u32[5]",
        ),
        (
            |rank| Held { step: 1, ..Held::typical(rank as u64, rank, 2) },
            "`weight`: ranks 0 and 1 hold it as replicas, but they differ",
        ),
        (|rank| Held::at(rank as u64), "value `step`: ranks 0 and 1"),
        (
            |rank| {
                Held::at(1).with(
                    "w",
                    &[2],
                    [Placement::Replicated, Placement::PerRank(1)][rank].clone(),
                )
            },
            "both shared and per rank",
        ),
        (
            |rank| {
                Held::at(1).with("w", &[2], Placement::Replicated).with(
                    ["v", "w"][rank],
                    &[2],
                    Placement::Replicated,
                )
            },
            "already taken",
        ),
    ];
    for (make, expected) in cases {
        let disk = Disk::default();
        for result in
            on_ranks(2, |group| open("/run", group, disk.storage()).save(1, &make(group.rank())))
        {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        assert_eq!(disk.image().file_count(), 0);
    }
}

#[test]
fn a_gap_is_refused_by_one_process_too() {
    let folder = tempfile::tempdir().unwrap();
    let state = Held::typical(1, 0, 2);
    let (options, snapshot) = (small_chunks(Storage::default()), Snapshot::of(&state).unwrap());
    let errors = [
        Directory::new(folder.path()).save(1, &state),
        options.save_snapshot(folder.path().join("a.dkpt"), &snapshot),
        options.save_snapshot(folder.path().join("a.safetensors"), &snapshot),
    ];
    for error in errors {
        assert!(error.unwrap_err().to_string().contains("`moment`: no saved piece"));
    }
    assert!(super::names_in(&folder).is_empty());
}

#[test]
fn a_snapshot_in_pieces_saves_as_whole_tensors() {
    let folder = tempfile::tempdir().unwrap();
    let pieces = mixed(0, 1, false);
    for name in ["a.dkpt", "a.safetensors"] {
        let path = folder.path().join(name);
        small_chunks(Storage::default())
            .save_snapshot(&path, &Snapshot::of(&pieces).unwrap())
            .unwrap();
        let mut state = mixed(1, 3, true).blank();
        state.load(&Restore::new(&Checkpoint::open(&path).unwrap())).unwrap();
        assert_eq!(state, mixed(1, 3, true));
    }
}

/// Cuts a box in two again and again, as `choices` say, and the last boxes into flat ranges.
fn tile(offset: Vec<usize>, shape: Vec<usize>, choices: &[usize], tiles: &mut Vec<Placement>) {
    let ([axis, at, rest @ ..], 1..) = (choices, shape.len()) else {
        let len: usize = shape.iter().product();
        let cut = choices.first().map_or(len / 3, |choice| choice % (len + 1));
        return tiles.extend([0..cut, cut..len].map(|range| piece(&offset, &shape, Some(range))));
    };
    let axis = axis % shape.len();
    let at = at % (shape[axis] + 1);
    let (mut first, mut second, mut later) = (shape.clone(), shape, offset.clone());
    first[axis] = at;
    second[axis] -= at;
    later[axis] += at;
    tile(offset, first, &rest[..rest.len() / 2], tiles);
    tile(later, second, &rest[rest.len() / 2..], tiles);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_tiling_loads_as_any_other(
        shape in prop::collection::vec(1..8usize, 0..5),
        cuts in prop::array::uniform3(prop::collection::vec(0..1000usize, 0..16)),
        codec in prop::sample::select(Codec::ALL),
        order in prop::sample::select(&[ByteOrder::Little, ByteOrder::Big][..]),
        chunk_words in 1..40usize,
    ) {
        let [saved, overlapping, expected] = cuts.map(|choices| {
            let mut tiles = Vec::new();
            tile(vec![0; shape.len()], shape.clone(), &choices, &mut tiles);
            tiles.into_iter().fold(Held::at(1), |held, tile| held.with("t", &shape, tile))
        });
        let mut saved = saved;
        saved.parts.extend(overlapping.parts.into_iter().step_by(3));
        let encoding = Encoding::new(codec).with_byte_order(order);
        let mut options = small_chunks(Disk::default().storage()).with_encoding(move |_| encoding);
        options.chunk_bytes = 8 * chunk_words;
        let mut directory = Directory::new("/run").with_options(options);
        directory.save(1, &saved).unwrap();
        let mut state = expected.blank();
        directory.resume(&mut state).unwrap();
        prop_assert_eq!(state, expected);
    }
}
