//! Which files of a folder are read.

use std::os::unix::fs::symlink;

use dist_data::{Corpus, Source};
use dist_hf::Tokenizer;
use serde_json::json;

use crate::{Place, assert_fails, examples, gzip, text};

const PAIR: &str = r#"{"prompt": "a", "completion": "b"}"#;

/// `expected` has every name that is left out, in order, each with a part of its reason.
#[track_caller]
fn assert_leaves_out(source: &Source, expected: &[(&str, &str)]) {
    let corpus = Corpus::prepare(source, &Tokenizer::bytes()).unwrap();
    let left_out = &corpus.summary().left_out;
    assert_eq!(left_out.len(), expected.len(), "{left_out:#?}");
    for (entry, (name, reason)) in left_out.iter().zip(expected) {
        assert!(entry.path.ends_with(name) && entry.reason.contains(reason), "{left_out:#?}");
    }
}

#[test]
fn a_folder_of_texts_is_read_once_in_path_order() {
    let place = Place::new();
    place.put("data/.git/config", "hidden");
    place.put("data/README.md", "R");
    place.put("data/a.txt", "a");
    place.put("data/a.txt.gz", gzip(b"a"));
    place.put("data/adapter/adapter_config.json", "{}");
    place.put("data/adapter/adapter_model.safetensors", "");
    place.put("data/b/c", zstd::encode_all(&b"c"[..], 1).unwrap());
    place.put("data/late.bin", [vec![b'x'; 70_000], vec![0; 9_000]].concat());
    place.put("data/log.txt", "ours");
    place.put("data/package.json", r#"{"name": "x", "version": 1}"#);
    place.put("data/prices.csv", "item,kind\n1,text\n");
    place.put("data/tsconfig.json", "// comment\n{}");
    symlink("a.txt", place.path("data/z")).unwrap();
    let mut source = place.source("data");
    source.exclusions.add(&place.path("data/b/../log.txt"), "it is this run's log");
    assert_eq!(text(&source, &Tokenizer::bytes()).unwrap(), "Rac");
    let expected = [
        (".git", "hidden"),
        ("a.txt.gz", "a.txt again, packed"),
        ("adapter", "a saved model"),
        ("late.bin", "binary"),
        ("log.txt", "this run's log"),
        ("package.json", "no usable field, only `name`, `version`"),
        ("prices.csv", "no usable field, only `item`, `kind`"),
        ("tsconfig.json", "must be a JSON object"),
        ("z", "a.txt again"),
    ];
    assert_leaves_out(&source, &expected);
}

#[test]
fn the_summary_of_plain_text_has_only_its_own_keys() {
    let place = Place::new();
    let corpus = Corpus::prepare(&place.put("a.txt", "ab\r\n"), &Tokenizer::bytes()).unwrap();
    let expected = json!({"files": 1, "bytes": 3, "tokens": 3, "left_out": [], "notes": []});
    assert_eq!(serde_json::to_value(corpus.summary()).unwrap(), expected);
    assert_eq!(corpus.summary().to_string(), "read 1 file: 3 bytes, 3 tokens");
}

#[test]
fn what_describes_a_data_set_is_left_out() {
    let place = Place::new();
    place.put("set/LICENSE", "terms");
    place.put("set/README.md", "about");
    place.put("set/data/train.jsonl", PAIR);
    place.put("set/dataset_info.json", r#"{"features": {}}"#);
    let expected =
        [("LICENSE", "describes"), ("README.md", "describes"), ("dataset_info.json", "`features`")];
    assert_leaves_out(&place.source("set"), &expected);

    place.put("set/notes.txt", "more");
    let mixed = examples(&place.source("set"), &Tokenizer::bytes()).unwrap_err().to_string();
    assert!(
        mixed.contains("train.jsonl has examples") && mixed.contains("notes.txt is text"),
        "{mixed}"
    );
}

#[test]
fn a_file_with_no_usable_field_is_refused_if_it_is_named_or_alone() {
    let place = Place::new();
    place.put("set/README.md", "about");
    let mut named = place.put("set/a.csv", "question,answer\n1,2\n");
    named.paths.push(place.put("b.jsonl", PAIR).paths.remove(0));
    for source in [place.source("set"), named] {
        let expected =
            "a.csv: it has no usable field, only `question`, `answer`; name yours with --fields";
        assert_fails(examples(&source, &Tokenizer::bytes()), expected);
    }
}

#[test]
fn a_damaged_shard_is_never_left_out() {
    let place = Place::new();
    place.put("set/a.jsonl", PAIR);
    place.put("set/b.jsonl", "{oops}");
    assert_fails(examples(&place.source("set"), &Tokenizer::bytes()), "b.jsonl: line 1: ");
}

#[test]
fn several_paths_are_read_in_their_order() {
    let place = Place::new();
    place.put("a.txt", "a");
    let mut source = place.put("b.txt", "b");
    source.paths.extend(["a.txt", "b.txt"].map(|name| place.path(name)));
    assert_eq!(text(&source, &Tokenizer::bytes()).unwrap(), "ba");
    assert_leaves_out(&source, &[("b.txt", "again")]);
}

#[test]
fn packed_files_may_not_unpack_without_limit() {
    let place = Place::new();
    let forty_mib = zstd::encode_all(&vec![b'x'; 1 << 20][..], 1).unwrap().repeat(40);
    place.put("data/b.zst", &forty_mib);
    place.put("data/c.zst", &forty_mib);
    assert_fails(
        text(&place.source("data"), &Tokenizer::bytes()),
        "c.zst: packed files may unpack",
    );
}
