//! The ids that documents get, by what the files beside `tokenizer.json` declare.

use dist_recipes::{Config, Recipe, Sampling};
use serde_json::{Value, json};

use super::folder::{Folder, Model};
use super::transformers::peer;
use super::written;
use crate::{assert_fails, assert_trains_on, run};

/// The letters are tokens 0 to 25, a blank is 26, and the brackets are none.
const TEXT: &str = "a <x>b<y>c";
/// `<|endoftext|>`.
const END: u32 = 30;

fn added(id: u32, content: &str) -> Value {
    json!({
        "id": id, "content": content, "special": true, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false,
    })
}

/// A model with [`END`] and room for more tokens.
fn model_with(files: &Value) -> Folder {
    let mut model = Model::new();
    model.config["vocab_size"] = 36.into();
    model.add("wte.weight", &[36, 8]);
    model.tokenizer["added_tokens"] = json!([added(END, "<|endoftext|>")]);
    model.write_with(files)
}

fn config_with_documents(folder: &Folder, documents: &[&str]) -> Config {
    std::fs::create_dir(folder.path("data")).unwrap();
    for (index, text) in documents.iter().enumerate() {
        folder.put(&format!("data/{index:02}.txt"), text);
    }
    let mut config = folder.config(0);
    config.data = folder.path("data");
    config.context = Some(1);
    config
}

#[track_caller]
fn assert_tokens(folder: &Folder, documents: &[&str], expected: &[u32]) {
    let bytes = Vec::from_iter(expected.iter().flat_map(|token| token.to_le_bytes()));
    assert_trains_on(config_with_documents(folder, documents), &bytes);
}

/// A model's files, and the ids of [`TEXT`] followed by that of its tokenizer's end-of-text token.
fn declarations() -> Vec<(Value, Vec<u32>)> {
    let end = json!({"content": "<|endoftext|>", "special": true});
    let decoder = |token: Value| json!({"added_tokens_decoder": {"30": end, "31": token}});
    let start = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"s": {"id": "s", "ids": [END], "tokens": ["<|endoftext|>"]}},
    });
    let spaced = json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true});
    let replace = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "z"});
    let plain_class =
        json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"});
    let pieces = vec![0, 26, 23, 1, 24, 2, END];
    let with_x = vec![0, 26, 31, 1, 24, 2, END];
    vec![
        (json!({}), pieces.clone()),
        (json!({"tokenizer_config": decoder(json!({"content": "<x>"}))}), with_x.clone()),
        (
            json!({"tokenizer_config": decoder(json!({"content": "<x>", "lstrip": true}))}),
            vec![0, 31, 1, 24, 2, END],
        ),
        (
            json!({"tokenizer_config": {"added_tokens_decoder":
                {"30": end, "100": {"content": "<x>"}, "99": {"content": "<y>"}}}}),
            vec![0, 26, 32, 1, 31, 2, END],
        ),
        (
            json!({"tokenizer_config": {"pad_token": "<y>", "additional_special_tokens": ["<x>"]}}),
            vec![0, 26, 32, 1, 31, 2, END],
        ),
        (json!({"tokenizer_config": {"extra_special_tokens": ["<x>"]}}), with_x.clone()),
        (json!({"tokenizer_config": {"extra_special_tokens": {"a_token": "<x>"}}}), with_x.clone()),
        (json!({"tokenizer_config": {"image_token": "<x>"}}), with_x.clone()),
        (
            json!({"tokenizer_config": {"eos_token": {"__type": "AddedToken", "content": "<y>"}}}),
            vec![0, 26, 23, 1, 31, 2, 31],
        ),
        (
            json!({"tokenizer_config": {"pad_token": "<x>", "split_special_tokens": true}}),
            pieces.clone(),
        ),
        (
            json!({"special_tokens_map": {
                "sep_token": {"content": "<x>", "lstrip": true}, "eos_token": "<y>"}}),
            vec![0, 32, 1, 31, 2, 31],
        ),
        (json!({"special_tokens_map": {"additional_special_tokens": ["<x>"]}}), with_x.clone()),
        (json!({"added_tokens": {"<x>": 32, "<y>": 31}}), vec![0, 26, 32, 1, 31, 2, END]),
        // The newer key hides the older files.
        (
            json!({"tokenizer_config": decoder(json!({"content": "<x>"})),
                "added_tokens": {"<y>": 32}, "special_tokens_map": {"eos_token": "<y>"}}),
            with_x,
        ),
        (
            json!({"tokenizer_config": {"add_prefix_space": true, "pad_token": "<x>"}}),
            vec![26, 0, 26, 31, 26, 1, 24, 2, END],
        ),
        (json!({"tokenizer": {"pre_tokenizer": spaced, "normalizer": replace}}), pieces.clone()),
        (
            json!({"tokenizer": {"pre_tokenizer": spaced, "normalizer": replace},
                "tokenizer_config": plain_class}),
            vec![26, 25, 26, 23, 1, 24, 2, END],
        ),
        (json!({"tokenizer_config": {"add_bos_token": true, "add_eos_token": true}}), pieces),
        (
            json!({"tokenizer": {"post_processor": start}, "tokenizer_config": {"add_bos_token": true}}),
            vec![END, 0, 26, 23, 1, 24, 2, END],
        ),
    ]
}

#[test]
fn tokens_and_settings_beside_the_tokenizer_apply() {
    for (files, ids) in declarations() {
        println!("{files}");
        assert_tokens(&model_with(&files), &[TEXT; 4], &ids.repeat(4));
    }
}

#[test]
#[ignore = "system: needs Python with transformers in $DISTKIT_PEERS"]
fn transformers_gives_the_same_ids() {
    let cases = declarations();
    let folders = Vec::from_iter(cases.iter().map(|(files, _)| model_with(files)));
    let theirs: Vec<Vec<u32>> = peer(|python| {
        python.args(["encode", TEXT]).args(folders.iter().map(|it| it.path("model")))
    });
    assert_eq!(theirs.len(), cases.len());
    for (((files, _), folder), ids) in cases.iter().zip(&folders).zip(theirs) {
        println!("{files}: {ids:?}");
        assert_tokens(folder, &[TEXT; 4], &ids.repeat(4));
    }
}

#[test]
fn each_document_ends_with_one_end_of_text_token() {
    // Joined, the first two would share the token `the`.
    let documents = ["t", "he", "", "a<|endoftext|>", "b<|endoftext|>\n", "c<|endoftext|>d"];
    let expected = [19, END, 7, 4, END, 0, END, 1, END, 2, END, 3, END];
    assert_tokens(&model_with(&json!({})), &documents.repeat(2), &expected.repeat(2));
}

#[test]
fn the_end_of_text_token_is_the_tokenizers_or_else_the_configurations() {
    let config = json!({"eos_token_id": [27, 5]});
    let unnamed = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    for (files, end) in [
        (json!({"config": config}), END),
        (json!({"config": config, "tokenizer_config": unnamed}), 27),
        (json!({"config": config, "tokenizer": {"added_tokens": []}}), 27),
    ] {
        assert_tokens(&model_with(&files), &["ab"; 7], &[0, 1, end].repeat(7));
    }
    let folder = model_with(&json!({"tokenizer_config": unnamed}));
    let recipe = Recipe::load(config_with_documents(&folder, &["ab"; 10])).unwrap();
    assert_eq!(recipe.data_summary().tokens, Some(20));
    assert!(recipe.data_summary().to_string().contains("the model has no end-of-text token"));
}

#[test]
fn a_checkpoint_and_an_export_know_the_declared_tokens() {
    let inside = json!({"added_tokens": [added(END, "<|endoftext|>"), added(31, "<x>")]});
    let continued =
        |folder: &Folder, path| written(&folder.path(path), "a<x>", Sampling::default());
    let expected = continued(&model_with(&json!({"tokenizer": inside})), "model");
    assert_ne!(continued(&model_with(&json!({})), "model"), expected);
    for files in [
        json!({"tokenizer_config": {"pad_token": "<x>"}}),
        json!({"special_tokens_map": {"pad_token": "<x>"}}),
        json!({"added_tokens": {"<x>": 31}}),
    ] {
        let folder = model_with(&files);
        let mut config = folder.config(0);
        config.ckpt = Some(folder.path("run"));
        config.export = Some(folder.path("out"));
        run(config, 1).unwrap();
        for path in ["model", "run", "out"] {
            assert_eq!(continued(&folder, path), expected, "{files} {path}");
        }
    }
}

#[test]
fn a_malformed_declaration_is_refused_by_file_and_key() {
    for (files, expected) in [
        (json!({"tokenizer_config": []}), "tokenizer_config.json: invalid type"),
        (json!({"tokenizer_config": {"eos_token": 5}}), "tokenizer_config.json: eos_token"),
        (json!({"tokenizer_config": {"added_tokens_decoder": {"x": "<x>"}}}), "tokens_decoder"),
        (json!({"special_tokens_map": {"pad_token": {}}}), "special_tokens_map.json: pad_token"),
        (json!({"added_tokens": {"<x>": -1}}), "added_tokens.json: <x>"),
        (json!({"generation_config": {"eos_token_id": "a"}}), "generation_config.json: eos_token"),
        (json!({"generation_config": {"stop_strings": [""]}}), "stop_strings: one of them is"),
    ] {
        assert_fails(Recipe::load(model_with(&files).config(0)), expected);
    }
}
