//! What a save may replace, and which weights a folder gives.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use dist_ckpt::{Checkpoint, Directory, Result, SaveOptions, load, save};
use dist_core::state::{Placement, Snapshot};
use serde_json::json;

use crate::{Scratch, assert_refused};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const SHARD: &str = "model-00001-of-00002.safetensors";

type Model = BTreeMap<String, Vec<u32>>;

fn model(version: u32) -> Model {
    [("a".into(), vec![version, 1]), ("b".into(), vec![2, version])].into()
}

/// Options that give each tensor of an index a shard.
fn sharded() -> SaveOptions {
    SaveOptions::new().with_max_shard_bytes(8)
}

fn convert(from: PathBuf, to: PathBuf) -> Result<()> {
    sharded().convert(&Checkpoint::open(from)?, to)
}

/// Every file below `folder`, with its bytes.
fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            found.extend(files(&entry.path()));
        } else if entry.path().is_file() {
            found.insert(entry.path(), fs::read(entry.path()).unwrap());
        }
    }
    found
}

fn names(scratch: &Scratch) -> Vec<String> {
    let paths = files(&scratch.path("")).into_keys();
    paths.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect()
}

#[test]
fn a_single_file_wins_over_an_index() {
    let scratch = Scratch::new();
    sharded().save(scratch.path(INDEX), &model(1)).unwrap();
    save(scratch.path("new.safetensors"), &model(2)).unwrap();
    fs::rename(scratch.path("new.safetensors"), scratch.path(SINGLE)).unwrap();
    assert_eq!(load::<Model>(scratch.path("")).unwrap(), model(2));
}

#[test]
fn a_save_leaves_one_set_of_weights_under_its_name() {
    let scratch = Scratch::new();
    save(scratch.path("other.safetensors"), &model(0)).unwrap();
    save(scratch.path(SINGLE), &model(1)).unwrap();
    sharded().save(scratch.path(INDEX), &model(2)).unwrap();
    let second = "model-00002-of-00002.safetensors";
    assert_eq!(names(&scratch), [SHARD, second, INDEX, "other.safetensors"]);
    assert_eq!(load::<Model>(scratch.path("")).unwrap(), model(2));
    save(scratch.path(SINGLE), &model(3)).unwrap();
    assert_eq!(names(&scratch), [SINGLE, "other.safetensors"]);
    assert_eq!(load::<Model>(scratch.path("")).unwrap(), model(3));
}

#[test]
fn an_old_index_takes_only_its_own_shards_with_it() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("out")).unwrap();
    for name in ["outside.safetensors", "out/shared.safetensors", "out/own.safetensors"] {
        save(scratch.path(name), &model(1)).unwrap();
    }
    scratch.write("out/config.json", "{}");
    symlink("../outside.safetensors", scratch.path("out/link.safetensors")).unwrap();
    let weight_map = json!({
        "a": "../outside.safetensors", "b": "link.safetensors", "c": "config.json", "d": SINGLE,
        "e": "shared.safetensors", "f": "own.safetensors", "g": "absent.safetensors",
    });
    scratch.write(&format!("out/{INDEX}"), json!({ "weight_map": weight_map }).to_string());
    let other = json!({ "weight_map": { "a": "shared.safetensors" } });
    scratch.write("out/other.safetensors.index.json", other.to_string());
    save(scratch.path("out").join(SINGLE), &model(2)).unwrap();
    let inside = ["config.json", SINGLE, "other.safetensors.index.json", "shared.safetensors"];
    assert_eq!(names(&scratch), [&inside[..], &["outside.safetensors"]].concat());
}

#[test]
fn a_folder_with_steps_and_an_export_gives_the_later_weights() {
    let scratch = Scratch::new();
    Directory::new(scratch.path("")).save_struct(20, &model(20)).unwrap();
    for (step, expected) in [(None, 20), (Some(10), 20), (Some(20), 20), (Some(30), 7)] {
        let mut export = Snapshot::default();
        export.tensor("a", &[1], Placement::Replicated, vec![7u32]).unwrap();
        if let Some(step) = step {
            export.value("step", &step).unwrap();
        }
        SaveOptions::new().save_snapshot(scratch.path(SINGLE), &export).unwrap();
        assert_eq!(load::<Model>(scratch.path("")).unwrap()["a"][0], expected, "{step:?}");
    }
}

#[test]
fn nothing_is_saved_into_a_step() {
    let scratch = Scratch::new();
    let mut directory = Directory::new(scratch.path("run"));
    directory.save_struct(10, &model(10)).unwrap();
    directory.save_struct(20, &model(20)).unwrap();
    fs::rename(directory.step_path(10), scratch.path("moved")).unwrap();
    let step = directory.step_path(20);
    let shard = Checkpoint::open(&step).unwrap().shards().next().unwrap();
    symlink(&step, scratch.path("latest")).unwrap();
    symlink(&shard, scratch.path("soft.dkpt")).unwrap();
    fs::hard_link(step.join("manifest.dkpt"), scratch.path("hard.dkpt")).unwrap();
    let before = files(&scratch.path(""));
    for target in [
        shard.to_str().unwrap(),
        "run/step-00000020/manifest.dkpt",
        "moved/../run/step-00000020/./new.dkpt",
        "latest/model.safetensors.index.json",
        "moved/manifest.dkpt",
    ] {
        assert_refused(save(scratch.path(target), &model(1)), "a step's folder");
        assert_refused(convert(scratch.path("run"), scratch.path(target)), "a step's folder");
    }
    for link in ["soft.dkpt", "hard.dkpt"] {
        assert_refused(save(scratch.path(link), &model(1)), "part of a run's step");
        assert_refused(convert(scratch.path("run"), scratch.path(link)), "source");
    }
    assert!(files(&scratch.path("")) == before);

    // A program may name its own folders as a directory does.
    fs::create_dir(scratch.path("step-00000001")).unwrap();
    save(scratch.path("step-00000001/model.dkpt"), &model(1)).unwrap();
}

#[test]
fn no_shard_of_an_index_is_replaced() {
    let scratch = Scratch::new();
    sharded().save(scratch.path(INDEX), &model(1)).unwrap();
    fs::rename(scratch.path(INDEX), scratch.path("old.safetensors.index.json")).unwrap();
    let before = files(&scratch.path(""));
    for target in [SHARD, INDEX] {
        let saved = sharded().save(scratch.path(target), &model(2));
        assert_refused(saved, "old.safetensors.index.json lists");
    }
    assert!(files(&scratch.path("")) == before);
}

#[test]
fn a_conversion_leaves_its_source_and_other_files_alone() {
    let scratch = Scratch::new();
    sharded().save(scratch.path(INDEX), &model(1)).unwrap();
    save(scratch.path("one.safetensors"), &model(2)).unwrap();
    fs::copy(scratch.path(INDEX), scratch.path("listing")).unwrap();
    // As in Hugging Face's cache, the shard is a link to a file elsewhere.
    fs::create_dir(scratch.path("blobs")).unwrap();
    fs::rename(scratch.path(SHARD), scratch.path("blobs/1")).unwrap();
    symlink("blobs/1", scratch.path(SHARD)).unwrap();
    fs::hard_link(scratch.path("blobs/1"), scratch.path("hard.safetensors")).unwrap();
    scratch.write("config.json", "{}");
    fs::create_dir(scratch.path("whole")).unwrap();
    save(scratch.path("whole").join(SINGLE), &model(3)).unwrap();
    let before = files(&scratch.path(""));
    for (from, to, expected) in [
        (INDEX, SHARD, "source"),
        (INDEX, "blobs/1", "source"),
        (INDEX, "hard.safetensors", "source"),
        (INDEX, SINGLE, "source"),
        (SHARD, SINGLE, "source"),
        ("listing", "listing", "source"),
        ("whole/model.safetensors", "whole/model.safetensors.index.json", "source"),
        (INDEX, "config.json", "not a checkpoint"),
    ] {
        assert_refused(convert(scratch.path(from), scratch.path(to)), expected);
    }
    assert!(files(&scratch.path("")) == before);
    convert(scratch.path("one.safetensors"), scratch.path("./one.safetensors")).unwrap();
    convert(scratch.path("one.safetensors"), scratch.path("one.safetensors.index.json")).unwrap();
    assert_eq!(load::<Model>(scratch.path("one.safetensors")).unwrap(), model(2));
}

#[test]
fn values_with_no_tensor_are_refused_by_an_index() {
    let scratch = Scratch::new();
    assert_refused(save(scratch.path(INDEX), &(1, "two")), "no tensor");
    assert!(names(&scratch).is_empty());
}

#[test]
fn a_private_file_stays_private_when_it_is_saved_again() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.dkpt");
    dist_ckpt::save(&path, &vec![1.0f32]).unwrap();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600)).unwrap();
    dist_ckpt::save(&path, &vec![2.0f32]).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
