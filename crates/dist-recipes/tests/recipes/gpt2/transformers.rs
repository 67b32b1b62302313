//! Against Hugging Face's `transformers`, on distilgpt2 and on small models that it saved.

use std::path::{Path, PathBuf};
use std::process::Command;

use dist_recipes::Config;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{greedy, written};
use crate::{run, small_gpt};

const CONTEXT: usize = 40;
const PROMPT: &str = "The miller’s cat";
const TOKENS: usize = 12;

#[derive(Deserialize)]
struct Verdict {
    loss: f64,
    greedy: String,
    dtype: String,
}

pub(super) fn peer<R: DeserializeOwned>(arguments: impl FnOnce(&mut Command) -> &mut Command) -> R {
    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let mut command = Command::new("timeout");
    command.arg("900").arg(Path::new(&peers).join("hf/bin/python"));
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/gpt2_peer.py"));
    let output = arguments(&mut command).output().expect("the peers' Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn fixed_text() -> String {
    let who = ["The miller", "A tired clerk", "Zoë’s aunt", "Nobody"];
    let what = ["weighed", "couldn't find", "sold"];
    let whom = ["sacks of rye", "crêpes", "old maps of 京都", "lanterns", "geese"];
    let line = |n: usize| format!("{} {} {n} {}.\n", who[n % 4], what[n % 3], whom[n % 5]);
    (2..150).map(line).collect()
}

#[test]
#[ignore = "system: needs Python with transformers in $DISTKIT_PEERS, and downloads distilgpt2"]
fn transformers_agrees_before_and_after_fine_tuning() {
    let scratch = tempfile::tempdir().unwrap();
    let text = scratch.path().join("text.txt");
    std::fs::write(&text, fixed_text()).unwrap();
    let originals: Vec<PathBuf> = peer(|python| python.arg("make").arg(scratch.path()));

    let mut ours = Vec::new();
    let mut train = |mut config: Config, steps, export: Option<String>| {
        (config.steps, config.context, config.sample_tokens) = (steps, Some(CONTEXT), 0);
        (config.batch, config.train.micro_batch) = (4, 2);
        config.export = export.map(|name| scratch.path().join(name));
        let folder = config.export.clone().or(config.init.clone()).unwrap();
        let loss = run(config, 2).unwrap().val_loss.unwrap();
        ours.push((folder, loss, steps > 0));
        loss
    };
    for (index, original) in originals.iter().enumerate() {
        let mut config = Config::default();
        (config.data, config.init, config.train.lr) = (text.clone(), Some(original.clone()), 1e-4);
        let before = train(config.clone(), 0, None);
        let after = train(config, 2, Some(format!("tuned-{index}")));
        assert!(after < before, "{original:?}: from {before} to {after}");
    }
    let mut over_bytes = small_gpt(&text);
    over_bytes.train.lr = 0.01;
    train(over_bytes, 60, Some("bytes".into()));

    let theirs: Vec<Verdict> = peer(|python| {
        python.arg("judge").arg(&text).args([&CONTEXT.to_string(), PROMPT, &TOKENS.to_string()]);
        python.args(ours.iter().map(|(folder, ..)| folder))
    });
    assert_eq!(theirs.len(), 7);
    for ((folder, loss, is_export), verdict) in ours.iter().zip(theirs) {
        println!("{folder:?}: a loss of {loss:.6}, and {:.6} in transformers", verdict.loss);
        assert!((loss - verdict.loss).abs() < 1e-4, "{folder:?}");
        assert_eq!(PROMPT.to_owned() + &written(folder, PROMPT, greedy(TOKENS)), verdict.greedy);
        assert!(!is_export || verdict.dtype == "torch.float32", "{folder:?}");
    }
}
