//! Where a text ends, by the model's `generation_config.json`.

use std::path::Path;

use dist_recipes::Generator;
use serde_json::{Value, json};

use super::folder::{Folder, Model};
use super::transformers::peer;
use super::{greedy, written};
use crate::run;

/// Two tokens.
const PROMPT: &str = "ab";
/// With the prompt, these fill the model's context.
const TOKENS: usize = 14;

/// A model that goes through the alphabet: each token's logit is highest after the one before.
fn reciter(files: &Value) -> Folder {
    let mut model = Model::new();
    model.tensors.values_mut().for_each(|(_, values)| values.fill(0.0));
    model.tensors.get_mut("ln_f.weight").unwrap().1.fill(1.0);
    let on_circle = |shift: f32| {
        let row = |token: u8| {
            let (sin, cos) = ((f32::from(token) - shift) * 0.2).sin_cos();
            [sin, -sin, cos, -cos, 0.0, 0.0, 0.0, 0.0]
        };
        (vec![31, 8], (0..31).flat_map(row).collect())
    };
    model.tensors.insert("wte.weight".into(), on_circle(0.0));
    // The second likeliest token is the one after the next.
    model.tensors.insert("lm_head.weight".into(), on_circle(1.25));
    model.config["tie_word_embeddings"] = false.into();
    model.tokenizer["added_tokens"] = json!([]);
    model.write_with(files)
}

/// A model's files, and the text that follows [`PROMPT`].
fn cases() -> Vec<(Value, &'static str)> {
    let generation =
        |keys: Value| json!({"config": {"eos_token_id": 4}, "generation_config": keys});
    vec![
        (json!({}), "cdefghijklmnop"),
        (json!({"config": {"eos_token_id": [9, 4]}}), "cd"),
        (generation(json!({"eos_token_id": 7})), "cdefg"),
        (generation(json!({"eos_token_id": [11, 8, 50256]})), "cdefgh"),
        (generation(json!({"bos_token_id": 0})), "cdefghijklmnop"),
        (generation(json!({"eos_token_id": [3, 8], "min_new_tokens": 2})), "cefgh"),
        (generation(json!({"eos_token_id": [3, 8], "min_new_tokens": 1})), "c"),
        (generation(json!({"eos_token_id": [3, 8], "min_length": 4})), "cefgh"),
        (generation(json!({"eos_token_id": [3, 8], "min_length": 3})), "c"),
        (generation(json!({"stop_strings": ["ab", "fgh", "xyz"]})), "cdefgh"),
        (generation(json!({"stop_strings": "bcd"})), "cd"),
        (generation(json!({"max_new_tokens": 3, "max_length": 9})), "cde"),
        (generation(json!({"max_length": 6})), "cdef"),
    ]
}

/// What the model, its export and its checkpoint write.
fn texts(folder: &Folder) -> [String; 3] {
    let mut config = folder.config(0);
    config.ckpt = Some(folder.path("run"));
    config.export = Some(folder.path("out"));
    run(config, 1).unwrap();
    let text = |path: &Path| {
        let limit = Generator::open(path).unwrap().token_limit(PROMPT).unwrap();
        written(path, PROMPT, greedy(limit.unwrap_or(TOKENS)))
    };
    ["model", "out", "run"].map(|name| text(&folder.path(name)))
}

#[test]
fn a_folder_an_export_and_a_checkpoint_stop_where_the_model_says() {
    for (files, expected) in cases() {
        assert_eq!(texts(&reciter(&files)), [expected; 3], "{files}");
    }
}

#[test]
fn a_text_with_no_prompt_starts_with_the_generation_configs_token() {
    let files = json!({"config": {"bos_token_id": 3}, "generation_config": {"bos_token_id": 10}});
    assert_eq!(written(&reciter(&files).path("model"), "", greedy(3)), "lmn");
}

#[test]
#[ignore = "system: needs Python with transformers in $DISTKIT_PEERS"]
fn transformers_stops_at_the_same_place() {
    let cases = cases();
    let folders = Vec::from_iter(cases.iter().map(|(files, _)| reciter(files)));
    let ours = Vec::from_iter(folders.iter().map(texts));
    let theirs: Vec<String> = peer(|python| {
        python.args(["generate", PROMPT, &TOKENS.to_string()]);
        python.args(folders.iter().flat_map(|it| [it.path("model"), it.path("out")]))
    });
    assert_eq!(theirs.len(), 2 * cases.len());
    for (((files, _), ours), theirs) in cases.iter().zip(ours).zip(theirs.chunks(2)) {
        assert_eq!(ours, [&theirs[0][..], &theirs[1], &theirs[0]], "{files}");
    }
}
