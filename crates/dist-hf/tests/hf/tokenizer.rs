//! Tokenizers built from files that the tests write.

use std::collections::BTreeMap;

use dist_hf::{Cutter, Tokenizer};
use serde_json::{Value, json};

/// `files` has each JSON file under its name without `.json`, and other files as strings.
fn load(files: Value) -> dist_core::Result<Tokenizer> {
    let file = |(name, content): (&String, &Value)| match content.as_str() {
        Some(text) => (name.clone(), text.into()),
        None => (format!("{name}.json"), content.to_string()),
    };
    Tokenizer::from_files(&BTreeMap::from_iter(files.as_object().unwrap().iter().map(file)))
}

/// The 256 bytes, and then these merges.
fn with_merges(merges: &[[&str; 2]]) -> Value {
    let mut file: Value = Tokenizer::bytes_json().parse().unwrap();
    for (pair, token) in merges.iter().zip(256..) {
        file["model"]["vocab"][pair.concat()] = token.into();
    }
    file["model"]["merges"] = json!(merges);
    file
}

#[test]
fn a_long_text_gets_the_tokens_that_it_would_in_one_piece() {
    let text: String = (0..3000).map(|n| format!("a{n}  a.\n\n \n世界 ' a <x y> a, ")).collect();
    let merges = [["Ġ", "a"], ["Ċ", "Ċ"], ["Ġ", "Ġ"], ["Ġ", "Ċ"], ["a", "Ġ"], [".", "Ċ"]];
    let byte_level = with_merges(&merges);
    let vocabulary = json!({"▁": 0, "a": 1, "▁a": 2, "▁▁": 3, ",": 4, "▁a,": 5, "\n": 6});
    let merges = [["▁", "a"], ["▁", "▁"], ["▁a", ","]];
    let unsplit = json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}});
    for (class, file) in [("GPT2", &byte_level), ("Qwen2", &byte_level), ("Llama", &unsplit)] {
        for add_prefix_space in [false, true] {
            let settings = json!({"tokenizer_class": format!("{class}Tokenizer"), "legacy": true,
                "add_prefix_space": add_prefix_space, "pad_token": "<x y>"});
            let tokenizer = load(json!({"tokenizer": file, "tokenizer_config": settings})).unwrap();
            assert!(Cutter::new(&tokenizer).push(&text).unwrap().len() > 2);
            let whole = tokenizer.encode(&text).unwrap();
            assert!(tokenizer.encode_texts(&[&text]).unwrap() == [whole], "{class}");
        }
    }
}

#[test]
fn a_text_with_no_place_to_cut_has_a_limit() {
    let tokenizer = load(json!({"tokenizer": with_merges(&[["a", "a"]])})).unwrap();
    let error = Cutter::new(&tokenizer).push(&"🦀".repeat(5 << 20)).unwrap_err();
    assert!(error.to_string().contains("no place in 16 MiB"), "{error}");
}

#[test]
fn gpt2s_class_is_the_default_for_gpt2_alone() {
    let mut file = with_merges(&[["a", "a"]]);
    file["normalizer"] = json!({"type": "Lowercase"});
    for (model_type, expected) in [("gpt2", 65), ("llama", 97)] {
        let tokenizer = load(json!({"tokenizer": file, "config": {"model_type": model_type}}));
        assert_eq!(tokenizer.unwrap().encode("A").unwrap(), [expected]);
    }
}

#[test]
fn a_breaker_makes_a_special_tokens_spelling_text() {
    let file = with_merges(&[["a", "a"]]);
    let tokenizer = load(json!({"tokenizer": file, "tokenizer_config": {"eos_token": "<e>"}}));
    let encoded = tokenizer.unwrap().encode_with_offsets("a<e>a!a<!e>", Some('!')).unwrap();
    assert_eq!(encoded.tokens, [97, 257, 256, 60, 101, 62]);
    assert_eq!(encoded.offsets, [0..1, 1..4, 4..7, 7..8, 9..10, 10..11]);
}

#[test]
fn chat_templates_come_from_their_own_file_or_else_the_settings() {
    let named =
        json!([{"name": "default", "template": "d"}, {"name": "tool_use", "template": "t"}]);
    for (mut files, expected) in [
        (json!({}), [None, None]),
        (json!({"tokenizer_config": {"chat_template": "s"}}), [Some("s"), Some("s")]),
        (json!({"tokenizer_config": {"chat_template": named}}), [Some("d"), Some("t")]),
        (
            json!({"tokenizer_config": {"chat_template": named}, "chat_template.jinja": "f"}),
            [Some("f"), Some("f")],
        ),
    ] {
        files["tokenizer"] = with_merges(&[]);
        let tokenizer = load(files).unwrap();
        assert_eq!([false, true].map(|has_tools| tokenizer.chat_template(has_tools)), expected);
    }
}

#[test]
fn the_first_release_knew_only_tokenizer_json() {
    let files = BTreeMap::from([
        ("tokenizer.json".into(), with_merges(&[["a", "a"]]).to_string()),
        ("tokenizer_config.json".into(), json!({"eos_token": "<e>"}).to_string()),
    ]);
    let today = Tokenizer::from_files(&files).unwrap();
    let first = Tokenizer::from_files_without_settings(&files).unwrap();
    assert_eq!((today.encode("<e>").unwrap(), today.end_of_text()), (vec![257], Some(257)));
    assert_eq!((first.encode("<e>").unwrap(), first.end_of_text()), (vec![60, 101, 62], None));
    assert_ne!(today.fingerprint(), first.fingerprint());
}

#[test]
fn a_malformed_file_is_named() {
    let file = with_merges(&[]);
    for (files, expected) in [
        (json!({}), "it has no tokenizer.json"),
        (json!({"tokenizer": []}), "tokenizer.json: invalid type"),
        (json!({"tokenizer": {"model": 5}, "config": {"model_type": "qwen2"}}), "tokenizer.json: "),
        (json!({"tokenizer": file, "config": {"vocab_size": "a"}}), "config.json: vocab_size"),
        (json!({"tokenizer": file, "tokenizer_config": {"chat_template": 5}}), "chat_template"),
    ] {
        let error = load(files).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
