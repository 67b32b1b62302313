//! Damage is found and named, and resuming falls back past it.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Held, names_in, on_ranks, open, save_typical, small_chunks};
use crate::storage::Storage;
use crate::{Checkpoint, Codec, Directory, Encoding, Error};

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn shard(run: &Path, step: u64, rank: usize) -> PathBuf {
    Checkpoint::open(Directory::new(run).step_path(step)).unwrap().shards().nth(rank).unwrap()
}

#[test]
fn a_flip_in_any_byte_and_a_cut_at_any_length_are_errors() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.dkpt");
    for &codec in Codec::ALL {
        let mut options =
            small_chunks(Storage::default()).with_encoding(move |_| Encoding::new(codec));
        options.chunk_bytes = 128;
        options.save(&path, &(vec![7u32; 40], "text")).unwrap();
        let sound = fs::read(&path).unwrap();
        for at in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[at] ^= 1 << (at % 8);
            for bytes in [&flipped, &sound[..at]] {
                fs::write(&path, bytes).unwrap();
                let error = crate::load::<(Vec<u32>, String)>(&path).unwrap_err();
                assert!(error.is_damage() && error.to_string().contains("a.dkpt"), "{error}");
                assert!(Checkpoint::open(&path).and_then(|it| it.verify(drop)).is_err());
            }
        }
    }
}

#[test]
fn a_slice_is_read_from_its_own_chunks_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.dkpt");
    let rows = ndarray::Array::from_shape_fn((3, 4), |(row, column)| (10 * row + column) as u32);
    small_chunks(Storage::default()).save(&path, &[&rows]).unwrap();
    edit(&path, |bytes| bytes[48 + 16] ^= 1);
    let checkpoint = Checkpoint::open(&path).unwrap();
    assert_eq!(checkpoint.slice::<u32>("0", &[2..3, 1..3]).unwrap().as_slice().unwrap(), [21, 22]);
    let message = checkpoint.slice::<u32>("0", &[0..2, 0..1]).unwrap_err().to_string();
    assert!(message.ends_with("a.dkpt is damaged: tensor `0`: chunk 1 fails its checksum"));
}

#[test]
fn resuming_falls_back_past_damage_and_names_the_file_and_the_tensor() {
    type Harm = fn(&Path, &Path);
    let harms: [(Harm, &str); 6] = [
        (|shard, _| edit(shard, |bytes| bytes[50] ^= 4), "chunk 0 fails its checksum"),
        (|shard, _| edit(shard, |bytes| bytes[48..80].rotate_left(16)), "fails its checksum"),
        (|shard, older| fs::write(shard, fs::read(older).unwrap()).unwrap(), "from another save"),
        (|shard, _| edit(shard, |bytes| bytes.truncate(60)), "it has 60 bytes"),
        (|shard, _| edit(shard, Vec::clear), "cut short"),
        (|shard, _| fs::remove_file(shard).unwrap(), "missing"),
    ];
    for (harm, expected) in harms {
        let folder = tempfile::tempdir().unwrap();
        let run = folder.path();
        (1..=2).for_each(|step| save_typical(run, step, 2));
        let damaged = shard(run, 2, 0);
        harm(&damaged, &shard(run, 1, 0));
        let resumed = on_ranks(3, |group| {
            let mut state = Held::typical(0, group.rank(), 3);
            let resumed = open(run, group, Storage::default()).resume(&mut state).unwrap().unwrap();
            assert_eq!(state, Held::typical(1, group.rank(), 3));
            resumed
        });
        assert!(resumed.iter().all(|other| *other == resumed[0] && other.step == 1));
        let [skipped] = &resumed[0].skipped[..] else { panic!("{resumed:?}") };
        assert_eq!(skipped.step, 2);
        for part in [damaged.to_str().unwrap(), "tensor `moment`", expected] {
            assert!(skipped.reason.contains(part), "{skipped}");
        }
    }
}

#[test]
fn resuming_fails_and_changes_nothing_when_no_checkpoint_is_sound() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path();
    (1..=2).for_each(|step| save_typical(run, step, 1));
    edit(&shard(run, 1, 0), |bytes| *bytes.last_mut().unwrap() ^= 1);
    edit(&run.join("step-00000002/manifest.dkpt"), Vec::clear);
    on_ranks(2, |group| {
        let mut state = Held::typical(0, group.rank(), 2);
        let error =
            open(run, group, Storage::default()).keep_last(1).resume(&mut state).unwrap_err();
        assert!(
            matches!(&error, Error::NoneSound { skipped, .. } if skipped.len() == 2),
            "{error}"
        );
        assert_eq!(state, Held::typical(0, group.rank(), 2));
    });
    assert_eq!(names_in(run), ["step-00000001", "step-00000002"]);
}

#[test]
fn a_damaged_step_never_pushes_out_a_sound_one() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path();
    [10, 20, 30].into_iter().for_each(|step| save_typical(run, step, 2));
    for step in [20, 30] {
        edit(&shard(run, step, 1), |bytes| bytes[48] ^= 1);
    }
    let (mut directory, mut state) = (Directory::new(run).keep_last(2), Held::typical(0, 0, 1));
    assert_eq!(directory.resume(&mut state).unwrap().unwrap().step, 10);
    for (step, kept) in [(15, &[10, 15, 20, 30][..]), (20, &[15, 20, 30]), (35, &[20, 35])] {
        directory.save(step, &Held::typical(step, 0, 1)).unwrap();
        assert_eq!(directory.steps().unwrap(), kept);
        assert_eq!(Directory::new(run).resume(&mut state).unwrap().unwrap().step, step);
    }
}

#[test]
fn a_checkpoint_from_a_later_release_stops_a_resume() {
    let folder = tempfile::tempdir().unwrap();
    (1..=2).for_each(|step| save_typical(folder.path(), step, 1));
    edit(&folder.path().join("step-00000002/manifest.dkpt"), |bytes| {
        bytes[8] = 3;
        let checksum = crc32fast::hash(&bytes[..44]);
        bytes[44..48].copy_from_slice(&checksum.to_le_bytes());
    });
    let error = Directory::new(folder.path()).resume(&mut Held::typical(0, 0, 1)).unwrap_err();
    assert!(matches!(error, Error::Version { version: 3, .. }), "{error}");
}
