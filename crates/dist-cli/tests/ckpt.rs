//! `distkit ckpt`, run as a user runs it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use dist_ckpt::{Checkpoint, Directory};
use serde_json::{Value, json};

type Model = BTreeMap<String, Vec<f32>>;

fn model(step: u64) -> Model {
    let ramp = |len| (0..len).map(|index| (index % 100 + step) as f32).collect();
    [("bias".into(), ramp(3)), ("weight".into(), ramp(300_000))].into()
}

/// A folder whose `run` has steps 10 and 20.
fn folder_with_a_run() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut directory = Directory::new(folder.path().join("run"));
    [10, 20].into_iter().for_each(|step| directory.save_struct(step, &model(step)).unwrap());
    folder
}

/// Runs the command in `folder`, and returns its standard output and then its standard error.
#[track_caller]
fn ckpt(folder: impl AsRef<Path>, arguments: &str, exit_code: i32) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_distkit"));
    let output =
        command.current_dir(folder).arg("ckpt").args(arguments.split(' ')).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(exit_code), "{arguments}: {text}");
    text
}

#[test]
fn inspect_lists_a_directory_and_its_newest_step() {
    let folder = folder_with_a_run();
    let text = ckpt(&folder, "inspect run", 0);
    for expected in
        ["steps: [10, 20]", "step-00000020", "2 tensors, 1.20 MB", "weight  f32     [300000]"]
    {
        assert!(text.contains(expected), "{text}");
    }
    let report: Value = ckpt(&folder, "inspect --json run/step-00000010", 0).parse().unwrap();
    let bias = &report["tensors"][0];
    assert_eq!(json!([bias["name"], bias["dtype"], bias["shape"]]), json!(["bias", "f32", [3]]));
}

#[test]
fn a_chain_of_conversions_keeps_every_value() {
    let folder = folder_with_a_run();
    let mut from = "run";
    for (to, options) in [
        ("a.dkpt", " --codec zstd --level -1"),
        ("a.dkpt", " --codec gzip --level 9 --byte-order big"),
        ("a.safetensors", ""),
        ("model.safetensors.index.json", " --shard-mb 1"),
        ("b.dkpt", " --codec deflate"),
    ] {
        ckpt(&folder, &format!("convert {from} {to}{options}"), 0);
        assert!(dist_ckpt::load::<Model>(folder.path().join(to)).unwrap() == model(20), "{to}");
        let finding = ckpt(&folder, &format!("verify {to}"), 0);
        assert_eq!(finding.contains("no checksums"), to.contains("safetensors"), "{finding}");
        from = to;
    }
    let text = ckpt(&folder, "inspect a.dkpt", 0);
    assert!(text.contains("gzip to") && text.contains("big-endian"), "{text}");
    assert!(ckpt(&folder, "inspect .", 0).contains("2 shards"));
}

#[test]
fn verify_checks_every_step_and_convert_refuses_a_damaged_one() {
    let folder = folder_with_a_run();
    assert_eq!(ckpt(&folder, "verify run", 0).matches(": ok: ").count(), 2);
    let older = Checkpoint::open(folder.path().join("run/step-00000010")).unwrap();
    let shard = older.shards().next().unwrap();
    let mut bytes = fs::read(&shard).unwrap();
    bytes[1_100_000] ^= 1;
    fs::write(&shard, bytes).unwrap();
    let text = ckpt(&folder, "verify run", 1);
    let file = shard.file_name().unwrap().to_str().unwrap();
    for expected in [file, "tensor `weight`: chunk 1", "step-00000020: ok", "not sound: [10]"] {
        assert!(text.contains(expected), "{text}");
    }
    assert!(ckpt(&folder, "convert run/step-00000010 a.safetensors", 1).contains("`weight`"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "nothing was left beside the run");
}

#[test]
fn wrong_usage_exits_with_2_and_a_wrong_file_with_1() {
    let folder = folder_with_a_run();
    fs::write(folder.path().join("model.pt"), b"PK\x03\x04\0\0\0\0\0\0").unwrap();
    for (arguments, exit_code, expected) in [
        ("convert run a.dkpt --codec lz4", 2, "expected none, zstd"),
        ("convert run a.dkpt --codec zlib --level 12", 2, "expected 0 to 9"),
        ("convert run a.safetensors --codec zstd", 2, "safetensors has no --codec"),
        ("convert run a.pt", 2, "cannot write .pt"),
        ("convert run run", 1, "it is a folder"),
        ("inspect model.pt", 1, "PyTorch pickle"),
        ("verify absent", 1, "cannot open absent"),
        ("verify .", 1, "no finished checkpoint"),
    ] {
        let text = ckpt(&folder, arguments, exit_code);
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn convert_refuses_to_write_into_its_source() {
    let folder = folder_with_a_run();
    let shard = Checkpoint::open(folder.path().join("run")).unwrap().shards().next().unwrap();
    let shard = shard.strip_prefix(&folder).unwrap().to_str().unwrap();
    for to in [shard, "run/step-00000010/manifest.dkpt", "run/step-00000020/a.safetensors"] {
        let text = ckpt(&folder, &format!("convert run {to}"), 1);
        assert!(text.contains("a step's folder"), "{text}");
    }
    for step in [10, 20] {
        let path = folder.path().join(format!("run/step-{step:08}"));
        assert!(dist_ckpt::load::<Model>(path).unwrap() == model(step));
    }
}

#[test]
fn an_export_beside_the_steps_hides_none_and_is_verified_too() {
    let folder = folder_with_a_run();
    ckpt(&folder, "convert run/step-00000010 run/model.safetensors", 0);
    ckpt(&folder, "convert run newest.dkpt", 0);
    assert!(dist_ckpt::load::<Model>(folder.path().join("newest.dkpt")).unwrap() == model(20));
    assert_eq!(ckpt(&folder, "verify run", 0).matches(": ok").count(), 3);
    let export = fs::File::options().write(true).open(folder.path().join("run/model.safetensors"));
    export.unwrap().set_len(1000).unwrap();
    assert!(ckpt(&folder, "verify run", 1).contains("model.safetensors is damaged"));
    assert!(ckpt(&folder, "inspect run", 0).contains("step-00000020"));
}

#[test]
fn closed_outputs_change_no_exit_code() {
    let folder = folder_with_a_run();
    let exit_code = |arguments: &str| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(env!("CARGO_BIN_EXE_distkit"));
        command.current_dir(&folder).arg("ckpt").args(arguments.split(' '));
        command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().code()
    };
    for arguments in ["inspect run", "verify run", "convert run a.dkpt"] {
        assert_eq!(exit_code(arguments), Some(0), "{arguments}");
    }
    fs::write(folder.path().join("run/step-00000010/manifest.dkpt"), "damaged").unwrap();
    assert_eq!(exit_code("verify run"), Some(1));
    assert_eq!(exit_code("convert run a.pt"), Some(2));
}
