//! The same format and directory on an object store, which here is in memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use object_store::memory::InMemory;

use super::{Held, generations, on_ranks, open, small_chunks};
use crate::storage::Storage;
use crate::storage::store::{Bucket, Store};
use crate::{Checkpoint, Directory, Result};

const RUN: &str = "s3://test/run";

/// Its parts are so small that every file has several.
pub(crate) fn bucket() -> Bucket {
    Bucket {
        client: Arc::new(InMemory::new()),
        label: "the test's store".into(),
        deadline: Duration::from_secs(60),
        part_bytes: 64,
        beat: Duration::from_millis(500),
    }
}

fn storage() -> Storage {
    Storage { store: Some(Arc::new(Store::with_test_bucket(bucket()))), ..Storage::default() }
}

fn open_file(storage: &Storage, path: &str) -> Result<Checkpoint> {
    Checkpoint::open_file(storage, storage.open(Path::new(path))?)
}

fn bytes_of(storage: &Storage, path: &Path) -> Vec<u8> {
    let file = storage.open(path).unwrap();
    let mut bytes = vec![0; file.len().unwrap() as usize];
    file.read_at(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn ranks_save_prune_and_resume_on_another_layout() {
    let storage = storage();
    on_ranks(3, |group| {
        let mut directory = open(RUN, group, storage.clone()).keep_last(2);
        for step in [1, 2, 3, 3] {
            directory.save_in_background(step, &Held::typical(step, group.rank(), 3)).unwrap();
        }
        directory.wait().unwrap();
    });
    assert_eq!(storage.list(Path::new(RUN)).unwrap(), ["step-00000002", "step-00000003"]);
    assert_eq!(storage.list(&Path::new(RUN).join("step-00000003")).unwrap().len(), 4);
    on_ranks(2, |group| {
        let mut directory = open(RUN, group, storage.clone());
        for step in [3, 2] {
            directory.remove_after(step).unwrap();
            let expected = Held::typical(step, group.rank(), 2);
            let mut state = expected.blank();
            directory.resume(&mut state).unwrap();
            assert_eq!(state, expected);
        }
    });
}

#[test]
fn a_step_that_lost_a_shard_is_skipped() {
    let storage = storage();
    let mut directory = Directory::new(RUN).with_options(small_chunks(storage.clone()));
    (1..=2).for_each(|step| directory.save(step, &Held::typical(step, 0, 1)).unwrap());
    let manifest = open_file(&storage, "s3://test/run/step-00000002/manifest.dkpt").unwrap();
    manifest.shards().for_each(|shard| storage.remove(&shard).unwrap());
    let resumed = directory.resume(&mut Held::typical(0, 0, 1)).unwrap().unwrap();
    assert_eq!(resumed.step, 1);
    assert!(resumed.skipped[0].reason.contains("the file is missing"), "{resumed:?}");
}

#[test]
fn a_file_has_the_same_bytes_as_on_a_disk() {
    let storage = storage();
    let folder = tempfile::tempdir().unwrap();
    // Safetensors puts the widest type first, so these are written out of order.
    let value = (vec![1u8; 333], vec![2.0f64; 100], vec![3u16; 77], vec![4.0f32; 50], "text");
    for name in ["a.dkpt", "a.safetensors"] {
        let paths = [folder.path().join(name), Path::new("s3://test").join(name)];
        let [on_disk, on_store] = paths.map(|path| {
            small_chunks(storage.clone()).save(&path, &value).unwrap();
            bytes_of(&storage, &path)
        });
        assert!(on_disk == on_store, "{name}");
    }
}

#[test]
fn a_conversion_harms_neither_its_source_nor_a_step() {
    let storage = storage();
    let options = small_chunks(storage.clone()).with_max_shard_bytes(8);
    let index = "s3://test/model/model.safetensors.index.json";
    options.save(index, &BTreeMap::from([("a", vec![1u32; 2]), ("b", vec![2; 2])])).unwrap();
    Directory::new(RUN).with_options(options.clone()).save_struct(1, &[vec![1u8]]).unwrap();
    let source = open_file(&storage, index).unwrap();
    for (target, expected) in [
        ("s3://test/model/model.safetensors", "its source needs"),
        ("s3://test/run/step-00000001/other.dkpt", "a step's folder"),
        ("s3://test/run", "a folder"),
    ] {
        let message = options.convert(&source, target).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    options.convert(&source, "s3://test/joined.dkpt").unwrap();
    let joined = open_file(&storage, "s3://test/joined.dkpt").unwrap();
    assert_eq!(joined.tensor::<u32>("b").unwrap().as_slice(), Some(&[2, 2][..]));
}

#[test]
fn an_object_that_is_replaced_under_a_reader_is_an_error() {
    let storage = storage();
    let path = "s3://test/a.safetensors";
    let save = |byte: u8| small_chunks(storage.clone()).save(path, &[vec![byte; 300_000]]).unwrap();
    save(1);
    let reader = open_file(&storage, path).unwrap();
    save(2);
    let message = reader.tensor::<u8>("0").unwrap_err().to_string();
    assert!(message.contains("replaced while it was being read"), "{message}");
}

#[test]
fn a_later_generation_takes_over() {
    generations::check(&storage(), Path::new(RUN));
}
