//! Against `AutoTokenizer`, on a small tokenizer of each family and each way to name its class.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use dist_hf::{Cutter, Tokenizer};
use serde::Deserialize;

#[derive(Deserialize)]
struct Answer {
    folder: String,
    prompts: Vec<Vec<u32>>,
    decoded: Vec<String>,
    named: BTreeMap<String, String>,
    end: u32,
}

#[test]
#[ignore = "system: needs Python with transformers in $DISTKIT_PEERS"]
fn each_family_gets_the_ids_of_transformers() {
    let line = |n| format!("It's  {n} geese, cafe\u{301}.\n\n 世界。\nA</s> b<s>c {}\n", n * 977);
    let short: String = (0..40).map(line).collect();
    let long: String = (0..1500).map(line).collect();
    let texts = [&short, &long, "a", " a", "<s>a</s> a", "\n🦀 12345 ", ""];

    let scratch = tempfile::tempdir().unwrap();
    let texts_file = scratch.path().join("texts.json");
    std::fs::write(&texts_file, serde_json::to_string(&texts).unwrap()).unwrap();
    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let mut python = Command::new("timeout");
    python.arg("900").arg(Path::new(&peers).join("hf/bin/python"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/tokenizer_peer.py"));
    let output = python.arg(scratch.path()).arg(texts_file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let answers: Vec<Answer> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(answers.len(), 34);
    for Answer { folder, prompts, decoded, named, end } in answers {
        let tokenizer = Tokenizer::open(&folder).unwrap();
        assert_eq!(tokenizer.named_tokens(), &named, "{folder}");
        assert_eq!(tokenizer.end_of_text(), Some(end), "{folder}");
        assert!(Cutter::new(&tokenizer).push(&long).unwrap().len() > 2, "{folder}");
        let (before, after) = tokenizer.tokens_around_a_text().unwrap();
        for ((text, theirs), decoded) in texts.iter().zip(prompts).zip(decoded) {
            let case = format!("{folder}: {text:.40}");
            assert!(tokenizer.encode_prompt(text).unwrap() == theirs, "{case}");
            let in_pieces = tokenizer.encode_texts(&[text]).unwrap().concat();
            assert!([&before[..], &in_pieces, &after].concat() == theirs, "{case}");
            assert!(tokenizer.decode(&theirs).unwrap() == decoded, "{case}");
        }
    }
}
