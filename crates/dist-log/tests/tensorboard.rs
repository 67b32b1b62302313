//! The curves, as a reader that shares no code with the writer sees them, and as TensorBoard does.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dist_log::TensorBoard;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// The masked CRC-32C, computed bit by bit.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = u32::MAX;
    for &byte in bytes {
        crc ^= u32::from(byte);
        for _ in 0..8 {
            crc = (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
        }
    }
    (!crc).rotate_left(17).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The events of a file, each without the time that it starts with.
fn events_in(path: &Path) -> Vec<Vec<u8>> {
    let bytes = fs::read(path).unwrap();
    let mut rest = &bytes[..];
    let mut events = Vec::new();
    while let Some(length) = rest.split_off(..8) {
        assert_eq!(rest.split_off(..4).unwrap(), checksum(length));
        let length = u64::from_le_bytes(length.try_into().unwrap());
        let event = rest.split_off(..length as usize).unwrap();
        assert_eq!(rest.split_off(..4).unwrap(), checksum(event));
        assert_eq!(event[0], 0x09);
        assert!(f64::from_le_bytes(event[1..9].try_into().unwrap()) > 1e9);
        events.push(event[9..].to_vec());
    }
    assert!(rest.is_empty());
    events
}

#[test]
fn each_record_is_in_the_file_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut curves = TensorBoard::open(&folder, Some(4)).unwrap();
    assert_eq!(curves.append(5, &[("loss", 2.5), ("lr", 0.0)]), None);
    // A field starts with eight times its number plus its kind, which is 2 if a length follows.
    let version = b"\x1a\x0dbrain.Event:2".to_vec();
    let start = b"\x10\x05\x3a\x02\x08\x01".to_vec();
    let loss = b"\x0a\x0b\x0a\x04loss\x15\x00\x00\x20\x40";
    let rate = b"\x0a\x09\x0a\x02lr\x15\x00\x00\x00\x00";
    let scalars = [&b"\x10\x05\x2a\x18"[..], loss, rate].concat();
    assert_eq!(events_in(&files_in(folder.path())[0]), [version, start, scalars]);
}

#[test]
fn old_files_are_kept_and_the_new_one_is_read_last() {
    let folder = tempfile::tempdir().unwrap();
    let from_the_future = folder.path().join("events.out.tfevents.9000000000.host");
    fs::write(&from_the_future, "old").unwrap();
    drop(TensorBoard::open(&folder, None).unwrap());
    drop(TensorBoard::open(&folder, Some(6)).unwrap());
    let files = files_in(folder.path());
    assert_eq!(fs::read(&files[0]).unwrap(), b"old");
    assert_eq!(events_in(&files[1])[1], b"\x3a\x02\x08\x01");
    assert_eq!(events_in(&files[2])[1], b"\x10\x07\x3a\x02\x08\x01");
    assert!(files.iter().all(TensorBoard::is_event_file));
    assert!(!TensorBoard::is_event_file(from_the_future.join("events.jsonl")));
}

#[test]
fn a_file_and_a_folder_in_use_are_refused() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("runs/first");
    let _running = TensorBoard::open(&folder, None).unwrap();
    let error = |path: &Path| TensorBoard::open(path, None).unwrap_err().to_string();
    assert!(error(&folder).contains("another job is writing"));
    assert!(error(&files_in(&folder)[0]).contains("not a folder"));
}

#[test]
#[ignore = "system: needs Python with tensorboard in $DISTKIT_PEERS"]
fn tensorboard_draws_each_step_of_a_resumed_run_once() {
    let folder = tempfile::tempdir().unwrap();
    let run = |resumed_after: Option<u64>, losses: &[f64]| {
        let mut curves = TensorBoard::open(&folder, resumed_after).unwrap();
        for (step, &loss) in (resumed_after.unwrap_or(0) + 1..).zip(losses) {
            assert_eq!(curves.append(step, &[("train/loss", loss)]), None);
        }
    };
    let assert_shown = |points: &str| {
        let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
        let output = Command::new(Path::new(&peers).join("hf/bin/python"))
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/read_scalars.py"))
            .arg(folder.path())
            .output()
            .expect("the peers' Python");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let expected = format!("{{\"train/loss\": {points}}}\n");
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected.repeat(2));
    };

    run(None, &[4.0, 3.0, 9.0, 9.0, 9.0, 9.0]);
    // The run was killed in the middle of its last record.
    let file = fs::File::options().write(true).open(&files_in(folder.path())[0]).unwrap();
    file.set_len(file.metadata().unwrap().len() - 7).unwrap();
    run(Some(2), &[2.5, 0.0]);
    assert_shown("[[1, 4.0], [2, 3.0], [3, 2.5], [4, 0.0]]");

    run(None, &[7.0]);
    assert_shown("[[1, 7.0]]");
    assert_eq!(files_in(folder.path()).len(), 3);
}
