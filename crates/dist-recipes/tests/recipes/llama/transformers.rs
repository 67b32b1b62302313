//! Against `transformers` and PEFT, on SmolLM2 and on small models of each family that they saved.

use std::path::{Path, PathBuf};
use std::process::Command;

use dist_recipes::{Conversation, Generator, Sampling};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Place, assert_near, evaluate};

/// Each is a name that the script knows, and the same in our words. With SGD at a rate of 1, a
/// step's weights show every gradient itself.
const STEPS: [(&str, &str); 2] = [("sgd", "optimizer=sgd lr=1 clip=0"), ("adamw", "")];
const ONE_STEP: &str = "steps=1 batch=6 micro-batch=2";
const PROMPT: &str = "Where do geese go?";

#[derive(Deserialize)]
struct Verdict {
    loss: f64,
    tokens: u64,
    reply: String,
}

fn peer<R: DeserializeOwned>(place: &Place, task: &str, arguments: serde_json::Value) -> R {
    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let mut command = Command::new("timeout");
    command.arg("900").arg(Path::new(&peers).join("hf/bin/python"));
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/llama_peer.py"));
    command.args([task, &arguments.to_string()]).current_dir(place.path(""));
    let output = command.output().expect("the peers' Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Holds each model's loss on the conversations and its greedy reply against the peer's.
fn compare(place: &Place, models: &[PathBuf]) {
    let verdicts: Vec<Verdict> = peer(place, "judge", json!({"models": models, "prompt": PROMPT}));
    assert_eq!(verdicts.len(), models.len());
    for (model, verdict) in models.iter().zip(verdicts) {
        let ours = evaluate(model, &place.path("chats.jsonl"));
        println!(
            "{:?}: the loss is off by {:.1e}",
            model.file_name().unwrap(),
            (ours.loss - verdict.loss).abs()
        );
        assert_eq!(ours.tokens, verdict.tokens, "{model:?}");
        assert_near(ours.loss, verdict.loss, 1e-4);

        let mut sampling = Sampling::default();
        sampling.temperature = 0.0;
        sampling.tokens = 8;
        let mut conversation = Conversation::default();
        conversation.push("user", PROMPT);
        let mut reply = String::new();
        let mut append = |piece: &str| {
            reply += piece;
            Ok(())
        };
        Generator::open(model).unwrap().reply(&conversation, &sampling, &mut append).unwrap();
        assert_eq!(reply, verdict.reply, "{model:?}");
    }
}

#[test]
#[ignore = "system: needs Python with transformers and PEFT in $DISTKIT_PEERS"]
fn every_family_has_the_loss_and_takes_the_step_of_transformers() {
    let place = Place::new();
    let names: Vec<String> = peer(&place, "make", json!({}));
    let mut models = Vec::new();
    let mut steps = Vec::new();
    for name in &names {
        let is_adapter = name.ends_with("-peft");
        for (rule, words) in STEPS {
            let words = format!("init=@{name} {ONE_STEP} {words} dropout=0");
            let lr = if rule == "adamw" { "lr=5e-5" } else { "" };
            let alone = place.run(&format!("{words} {lr} export=@{name}-{rule}"), 1);
            let spread = place.run(&format!("{words} {lr} stages=2 zero=1"), 4);
            assert_eq!(spread.weights_hash, alone.weights_hash, "{name}");
            steps.push(json!({"before": name, "after": format!("{name}-{rule}"), "rule": rule}));
        }
        models.extend([place.path(name), place.path(format!("{name}-adamw"))]);
        if !is_adapter {
            let words = format!("init=@{name} lora=4 steps=3 lr=0.02");
            place.run(&format!("{words} export=@{name}-lora"), 2);
            place.run(&format!("{words} export=@{name}-merged merge=true"), 1);
            models.extend(["lora", "merged"].map(|kind| place.path(format!("{name}-{kind}"))));
        }
    }
    let gaps: Vec<f64> = peer(&place, "step", json!({"steps": steps}));
    assert_eq!(gaps.len(), 2 * names.len());
    for (step, gap) in steps.iter().zip(gaps) {
        println!("{}: the weights are off by {gap:.1e}", step["after"]);
        assert_near(gap, 0.0, 2e-5);
    }
    compare(&place, &models);
}

#[test]
#[ignore = "system: needs Python with transformers and PEFT in $DISTKIT_PEERS, and downloads SmolLM2"]
fn smollm2_from_the_hub_and_its_adapter_have_the_loss_of_transformers() {
    const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let place = Place::new();
    place.put("chats.jsonl", super::chats(0..2));
    place.run(&format!("init={NAME} lora=8 steps=1 lr=0.002 export=@tuned"), 2);
    assert_eq!(place.json("tuned/adapter_config.json")["base_model_name_or_path"], NAME);
    compare(&place, &[NAME.into(), place.path("tuned")]);
}
