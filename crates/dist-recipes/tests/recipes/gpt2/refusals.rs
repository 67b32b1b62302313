use std::fs;

use dist_recipes::{Generator, Recipe};
use serde_json::json;

use super::folder::{Folder, Model, VOCABULARY};
use crate::assert_fails;

#[track_caller]
fn assert_refused(folder: &Folder, expected: &str) {
    assert_fails(Recipe::load(folder.config(0)), expected);
    assert_fails(Generator::open(folder.path("model")), expected);
}

#[test]
fn another_architecture_or_an_unsupported_setting_is_refused_by_name() {
    for (key, value, expected) in [
        ("model_type", json!("bert"), "config.json: model_type: `bert` is not supported"),
        ("architectures", json!(["GPT2DoubleHeadsModel"]), "`GPT2DoubleHeadsModel` is not"),
        ("activation_function", json!("silu"), "activation_function: `silu` is not supported"),
        ("add_cross_attention", json!(true), "add_cross_attention: true is not supported"),
        ("scale_attn_weights", json!(false), "scale_attn_weights: false is not supported"),
        ("scale_attn_by_inverse_layer_idx", json!(true), "inverse_layer_idx: true is not"),
        ("pruned_heads", json!({"0": [1]}), "pruned_heads"),
        ("auto_map", json!({"AutoModel": "custom.Model"}), "auto_map"),
        ("quantization_config", json!({"bits": 4}), "quantization_config"),
        ("n_head", json!(3), "a multiple of the 3 heads"),
        ("n_head", json!("two"), "n_head: invalid type"),
        ("n_embd", json!(u64::MAX), "width: expected 1 to"),
        ("attn_pdrop", json!(1), "dropout: expected at least 0 and below 1"),
        ("layer_norm_epsilon", json!(-1), "epsilon"),
        ("n_layer", json!(1), "tensor `h.1.attn.c_attn.bias`: config.json has no place for it"),
        ("num_hidden_layers", json!(3), "tensor `h.2.attn.c_attn.bias`: it is missing"),
        ("n_inner", json!(null), "`h.0.mlp.c_fc.bias`, by config.json: expected [32], got [12]"),
        ("tie_word_embeddings", json!(false), "tensor `lm_head.weight`: it is missing"),
    ] {
        let mut model = Model::new();
        model.config[key] = value;
        assert_refused(&model.write(), expected);
    }
}

#[test]
fn weights_that_could_be_misread_are_refused() {
    for (name, expected) in [
        ("lm_head.weight", "it differs from the embedding"),
        ("transformer.wte.weight", "it is there both as"),
    ] {
        let mut model = Model::new();
        model.add(name, &[VOCABULARY, 8]);
        assert_refused(&model.write(), expected);
    }
    let integers = Model::new().write_as("model.safetensors", |value| value as i32);
    assert_refused(&integers, "expected f32, f16 or bf16");
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let (folder, path) = (Model::new().write(), format!("model/{name}"));
        let whole = fs::read(folder.path(&path)).unwrap();
        folder.put(&path, &whole[..whole.len() / 2]);
        assert_refused(&folder, name);
        folder.put(&path, "version https://git-lfs.github.com/spec/v1\n");
        assert_refused(&folder, "Git LFS pointer");
        fs::remove_file(folder.path(&path)).unwrap();
        assert_refused(&folder, &format!("it has no {name}"));
    }
    let folder = Model::new().write();
    fs::rename(folder.path("model/model.safetensors"), folder.path("model/pytorch_model.bin"))
        .unwrap();
    assert_refused(&folder, "it has only pytorch_model.bin");
}

#[test]
fn a_text_that_the_model_cannot_take_is_refused() {
    let folder = Model::new().write();
    folder.put("text.txt", "the ".repeat(20));
    assert_fails(Recipe::load(folder.config(0)), "has 40 tokens, and a context of 9 needs 100");
    folder.put("text.txt", b"the caf\xe9 ".repeat(50));
    assert_fails(Recipe::load(folder.config(0)), "needs UTF-8");
    let mut model = Model::new();
    model.tokenizer["model"]["vocab"]["x"] = 77.into();
    assert_fails(Recipe::load(model.write().config(0)), "it gave token 77, and vocab_size is 31");
}
