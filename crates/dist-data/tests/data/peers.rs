//! Against `transformers`, on the templates that TRL ships; and parquet as Python writes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use dist_data::{Chat, Conversation, Sample, TemplateChoice};
use dist_hf::Tokenizer;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Place, TEMPLATE, examples, shown, tokenizer};

/// The templates of the families that distkit trains, which must never be refused.
const REQUIRED: [&str; 10] = [
    "smollm2",
    "qwen2",
    "qwen2_5",
    "qwen3",
    "llama3",
    "llama3_1",
    "llama3_2",
    "mistral",
    "mistral_v2",
    "mistral_v3",
];

#[derive(Deserialize)]
struct Answers {
    /// Each as JSON, whole and without its last message.
    conversations: Vec<[String; 2]>,
    templates: BTreeMap<String, Template>,
}

#[derive(Deserialize)]
struct Template {
    source: String,
    /// For each conversation, unless `transformers` refuses it.
    answers: Vec<Option<Answer>>,
}

#[derive(Deserialize)]
struct Answer {
    text: String,
    ids: Vec<u32>,
    mask: Option<Vec<bool>>,
    prompt: Vec<u32>,
}

fn peer<R: DeserializeOwned>(script: &str, place: &Place) -> R {
    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let mut python = Command::new("timeout");
    python.arg("900").arg(Path::new(&peers).join("hf/bin/python"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python").join(script));
    let output = python.arg(place.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "system: needs Python with transformers and trl in $DISTKIT_PEERS"]
fn each_template_of_trl_agrees_with_transformers_or_is_refused() {
    let place = Place::new();
    let Answers { conversations, templates } = peer("chat_peer.py", &place);
    let tokenizer = Tokenizer::open(place.path("")).unwrap();
    let mut not_rendered = BTreeSet::new();
    let mut not_masked = BTreeSet::new();
    let mut wrong = Vec::new();
    for (name, Template { source, answers }) in &templates {
        let chat = Chat::new(&tokenizer, &TemplateChoice::Jinja(source.clone()));
        for (number, (pair, answer)) in conversations.iter().zip(answers).enumerate() {
            let [whole, start] = pair.each_ref().map(|it| Conversation::from_json(it).unwrap());
            let text = chat.as_ref().map_err(|error| error.to_string());
            let text = text.and_then(|it| it.render(&whole, false).map_err(|it| it.to_string()));
            let (chat, answer) = match (&chat, text, answer) {
                (Ok(chat), Ok(text), Some(answer)) if text == answer.text => (chat, answer),
                (_, Ok(text), _) => {
                    let theirs = answer.as_ref().map(|answer| &answer.text);
                    wrong.push(format!("{name} {number}:\n  {text:?}\n  {theirs:?}"));
                    continue;
                }
                (_, Err(error), Some(_)) => {
                    println!("{name} {number}: {error}");
                    not_rendered.insert(name.as_str());
                    continue;
                }
                (_, Err(_), None) => continue,
            };
            let sample = match chat.encode(&whole) {
                Ok(sample) => sample,
                Err(error) => {
                    println!("{name} {number}: {error:.90}");
                    not_masked.insert(name.as_str());
                    continue;
                }
            };
            // Where the template leaves out tools, we write them, and so have other tokens.
            let tool_words = ["forecast", "Köln", "drizzle"];
            if pair[0].contains("drizzle") && !tool_words.iter().all(|it| answer.text.contains(it))
            {
                continue;
            }
            let has_loss = answer.mask.clone().unwrap_or(sample.has_loss.clone());
            let theirs = Sample { tokens: answer.ids.clone(), has_loss };
            let ours = shown(&sample, &tokenizer);
            if sample != theirs || chat.encode_prompt(&start).unwrap() != answer.prompt {
                wrong.push(format!(
                    "{name} {number}:\n  {ours:?}\n  {:?}",
                    shown(&theirs, &tokenizer)
                ));
            }
            // Whatever the template, the last reply has a loss, and what others say has none.
            let learned = String::from_iter(ours.split(['⟦', '⟧']).skip(1).step_by(2));
            let reply = ["Hello to you", "<b>Yes</b>", "No.", "You're welcome"][number];
            let said = [
                "briefly", "Sure?", "世界", "One?", "Two?", "rain?", "drizzle", "Thanks",
                "forecast",
            ];
            if !learned.contains(reply) || said.iter().any(|word| learned.contains(word)) {
                wrong.push(format!("{name} {number}:\n  {ours:?}"));
            }
        }
    }
    println!(
        "of {} templates, {} are refused for some conversation that transformers renders, and {} more \
         render alike but cannot be masked for some",
        templates.len(),
        not_rendered.len(),
        not_masked.difference(&not_rendered).count()
    );
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    for name in REQUIRED {
        assert!(templates[name].answers[0].as_ref().is_some_and(|answer| answer.mask.is_some()));
        assert!(!not_rendered.contains(name) && !not_masked.contains(name), "{name}");
    }
}

#[test]
#[ignore = "system: needs Python with pyarrow and datasets in $DISTKIT_PEERS"]
fn parquet_in_each_codec_reads_as_its_json_lines_do() {
    let place = Place::new();
    let names: Vec<String> = peer("write_parquet.py", &place);
    let tokenizer = tokenizer(Some(TEMPLATE));
    let expected = examples(&place.source("records.jsonl"), &tokenizer).unwrap();
    assert_eq!((names.len(), expected.len()), (10, 300));
    for name in names {
        assert_eq!(examples(&place.source(&name), &tokenizer).expect(&name), expected, "{name}");
    }
}
