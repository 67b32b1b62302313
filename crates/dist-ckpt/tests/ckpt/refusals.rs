//! Files that are not what they seem. Each is refused before anything is allocated on its word.

use dist_ckpt::{Checkpoint, Result};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{Scratch, assert_refused};

const DATA: [u8; 16] = [7; 16];

fn check(bytes: impl AsRef<[u8]>) -> Result<Checkpoint> {
    let scratch = Scratch::new();
    let checkpoint = Checkpoint::open(scratch.write("file", bytes))?;
    checkpoint.verify(drop).map(|()| checkpoint)
}

/// A file of ours with [`DATA`] and this index, and with checksums that pass.
fn forged(records: &[Value]) -> Vec<u8> {
    let index: String = records.iter().map(|record| format!("{record}\n")).collect();
    let mut file = b"\x89DKPT\r\n\x1a\x01\0\0\0\0\0\0\0".to_vec();
    file.extend([0, 64, index.len() as u64].map(u64::to_le_bytes).as_flattened());
    file.extend(crc32fast::hash(index.as_bytes()).to_le_bytes());
    file.extend(crc32fast::hash(&file).to_le_bytes());
    [&file[..], &DATA, index.as_bytes()].concat()
}

/// The record of a sound tensor, with what `changes` point at replaced.
fn part(changes: &[(&str, Value)]) -> Value {
    let mut part = json!({
        "tensor": { "name": "w", "dtype": "f32", "shape": [2, 2], "rank": null, "piece": null },
        "shard": null, "codec": "none", "order": "little", "chunk_bytes": 1024,
        "chunks": [[48, 16, crc32fast::hash(&DATA)]], "from_a_later_release": true,
    });
    for (pointer, value) in changes {
        *part.pointer_mut(pointer).unwrap() = value.clone();
    }
    json!({ "part": part })
}

fn safetensors(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

#[test]
fn other_formats_are_named() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 352824413\n";
    for (bytes, expected) in [
        (&b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl"[..], "PyTorch pickle"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "a Python pickle"),
        (pointer, "a Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"{\"n_layer\": 6}", "JSON, but no Hugging Face index"),
        (b"", "an empty file"),
        (b"hello", "neither"),
    ] {
        assert_refused(check(bytes), expected);
    }
}

#[test]
fn what_is_no_file_is_refused_without_waiting() {
    let scratch = Scratch::new();
    assert_refused(Checkpoint::open(scratch.path("")), "a folder with no finished checkpoint");
    assert_refused(Checkpoint::open(scratch.path("absent")), "absent: No such file");
    let pipe = scratch.path("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_refused(Checkpoint::open(&pipe), "not a regular file");
    assert_refused(dist_ckpt::save(&pipe, &1), "a folder or a device");
}

#[test]
fn an_index_whose_sizes_lie_is_refused() {
    check(forged(&[part(&[])])).unwrap();
    let piece =
        |start, end| json!({ "offset": [1, 0], "shape": [2, 2], "start": start, "end": end });
    for (pointer, value, expected) in [
        ("/tensor/shape", json!([1u64 << 40]), "1 chunks cannot hold 4398046511104 bytes"),
        ("/tensor/shape", json!([1u64 << 40, 1u64 << 40]), "no possible number of bytes"),
        ("/tensor/shape", json!(vec![1; 33]), "33 axes"),
        ("/tensor/shape", json!([-1]), "line 1 of its index"),
        ("/tensor/dtype", json!("f128"), "unknown element type \"f128\""),
        ("/tensor/piece", piece(0, 4), "is not inside [2, 2]"),
        ("/tensor/piece", piece(4, 0), "is not inside [2, 2]"),
        ("/chunk_bytes", json!(0), "not a valid chunk size"),
        ("/chunk_bytes", json!(1u32 << 31), "not a valid chunk size"),
        ("/chunks/0/0", json!(u64::MAX), "outside its file"),
        ("/chunks/0/0", json!(49), "outside its file"),
        ("/chunks/0/1", json!(u32::MAX), "stores 16 bytes in 4294967295"),
        ("/shard", json!(0), "there is no shard 0"),
    ] {
        assert_refused(check(forged(&[part(&[(pointer, value)])])), expected);
    }
    let other = part(&[("/tensor/dtype", json!("i32"))]);
    assert_refused(check(forged(&[part(&[]), other])), "it is both");
}

#[test]
fn a_chunk_that_is_not_what_its_codec_writes_is_refused() {
    for codec in ["zstd", "gzip", "zlib", "deflate"] {
        let changes = [("/codec", json!(codec)), ("/tensor/shape", json!([200]))];
        assert_refused(check(forged(&[part(&changes)])), &format!("chunk 0 is not valid {codec}"));
    }
}

#[test]
fn a_gap_in_a_file_is_an_error_and_never_zeros() {
    let piece = json!({ "offset": [0, 0], "shape": [2, 2], "start": 0, "end": 4 });
    let file = forged(&[part(&[("/tensor/shape", json!([2, 3])), ("/tensor/piece", piece)])]);
    assert_refused(check(&file), "tensor `w`: no saved piece holds its elements [0..2, 2..3]");
    let scratch = Scratch::new();
    let checkpoint = Checkpoint::open(scratch.write("file", file)).unwrap();
    assert_refused(checkpoint.tensor::<f32>("w"), "no saved piece");
    assert_eq!(checkpoint.slice::<f32>("w", &[0..2, 1..2]).unwrap().len(), 2);
}

#[test]
fn paths_that_leave_the_folder_are_refused() {
    for file in ["../secret", "/no/such/file", "a/b", "..\\secret", "..", ""] {
        let expected = "not a file in its own folder";
        assert_refused(
            check(forged(&[json!({ "shard": { "file": file, "bytes": 64 } })])),
            expected,
        );
        assert_refused(check(json!({ "weight_map": { "w": file } }).to_string()), expected);
    }
}

#[test]
fn safetensors_whose_sizes_lie_is_refused() {
    let entry = |name: &str, shape: &str, offsets: &str| {
        format!(r#""{name}":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    let first = entry("a", "[2]", "[0,8]");
    check(safetensors(&format!("{{{first}}}"), 8)).unwrap();
    for (second, data_bytes, expected) in [
        (entry("b", "[3]", "[8,16]"), 16, "`b`: f32[3] does not fit bytes 8..16"),
        (entry("b", "[2]", "[16,8]"), 16, "does not fit"),
        (entry("b", "[2]", "[8,16]"), 15, "beyond the file's 15 bytes"),
        (entry("b", "[1099511627776]", "[8,4398046511112]"), 16, "beyond the file's 16 bytes"),
        (entry("b", "[4294967296,4294967296]", "[8,8]"), 8, "no possible number of bytes"),
        (entry("b", "[2]", "[4,12]"), 16, "does not start where"),
        (entry("b", "[2]", "[8,16]"), 20, "4 bytes after its last tensor"),
        (entry("a", "[2]", "[8,16]"), 16, "listed twice"),
    ] {
        assert_refused(check(safetensors(&format!("{{{first},{second}}}"), data_bytes)), expected);
    }
    assert_refused(check([&[0xff; 8][..], b"{}"].concat()), "header claims 18446744073709551615");
}

#[test]
fn a_hugging_face_index_that_its_files_do_not_bear_out_is_refused() {
    let scratch = Scratch::new();
    scratch.write("empty.safetensors", safetensors("{}", 0));
    scratch.write("pointer.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    for (file, expected) in [
        ("empty.safetensors", "tensor `w`: the index puts it in this file, which lacks it"),
        ("pointer.safetensors", "pointer.safetensors is not a checkpoint: it is a Git LFS pointer"),
        ("absent.safetensors", "the file is missing"),
        ("index.json", "not a safetensors file"),
    ] {
        let index = scratch.write("index.json", json!({ "weight_map": { "w": file } }).to_string());
        assert_refused(Checkpoint::open(index), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn no_numbers_in_an_index_make_a_reader_panic_or_invent_data(
        changes in prop::collection::vec((
            prop::sample::select(vec![
                "/tensor/shape/0", "/tensor/shape/1", "/tensor/piece/offset/0", "/tensor/rank",
                "/tensor/piece/shape/0", "/tensor/piece/shape/1", "/tensor/piece/start",
                "/tensor/piece/end", "/chunk_bytes", "/chunks/0/0", "/chunks/0/1",
            ]),
            prop::sample::select(vec![0, 1, 2, 4, 8, 16, 48, 1 << 32, 1 << 58, u64::MAX]),
        ), 0..5),
    ) {
        let piece = json!({ "offset": [0, 0], "shape": [2, 2], "start": 0, "end": 4 });
        let changes = changes.into_iter().map(|(pointer, number)| (pointer, json!(number)));
        let changes: Vec<_> = [("/tensor/piece", piece)].into_iter().chain(changes).collect();
        let scratch = Scratch::new();
        if let Ok(checkpoint) = Checkpoint::open(scratch.write("file", forged(&[part(&changes)]))) {
            let is_sound = checkpoint.verify(drop).is_ok();
            if let Ok(tensor) = checkpoint.tensor::<f32>("w") {
                prop_assert!(is_sound && tensor.iter().all(|value| value.to_bits() == 0x0707_0707));
            }
        }
    }
}
