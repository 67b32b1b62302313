use dist_recipes::Recipe;
use serde_json::json;

use super::{Place, chats};
use crate::assert_fails;

#[test]
fn a_key_that_would_change_the_result_is_refused_by_name() {
    let place = Place::new();
    for (key, value, expected) in [
        ("model_type", json!("qwen3_moe"), "model_type: `qwen3_moe` is not supported"),
        ("architectures", json!(["Qwen3ForSequenceClassification"]), "architectures"),
        ("hidden_act", json!("gelu"), "hidden_act: `gelu`"),
        ("rope_scaling", json!({"type": "longrope"}), "rope_scaling: rope_type: `longrope`"),
        ("rope_scaling", json!({"type": "linear"}), "factor: it is missing"),
        ("rope_scaling", json!({"type": "linear", "factor": 0}), "above 0"),
        ("rope_parameters", json!({"mrope_section": [1, 1, 1]}), "mrope_section"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor: 0.5"),
        ("rope_interleaved", json!(true), "rope_interleaved"),
        ("is_causal", json!(false), "is_causal"),
        ("layer_types", json!(["full_attention", "linear_attention"]), "`linear_attention`"),
        ("quantization_config", json!({"quant_method": "fp8"}), "quantization_config"),
        ("num_key_value_heads", json!(3), "a multiple of the 3 heads of keys and values"),
        ("num_hidden_layers", json!(u64::MAX), "layers: expected 1 to"),
        ("sliding_window", json!(0), "sliding window: expected 1 to"),
        ("attention_bias", json!(false), "k_proj.bias`: config.json has no place for it"),
        ("head_dim", json!(8), "by config.json"),
    ] {
        let mut config = Place::architecture();
        config[key] = value;
        place.put("model/config.json", config);
        assert_fails(Recipe::load(place.config("").unwrap()), expected);
    }
}

#[test]
fn defaults_follow_the_model_and_the_data_and_yield_to_what_is_given() {
    let place = Place::new();
    place.put("long.txt", "some words ".repeat(500));
    let chosen = |words| {
        let recipe = Recipe::load(place.config(words).unwrap()).unwrap();
        let config = recipe.config();
        (config.steps, config.batch, config.train.micro_batch, config.train.lr)
    };
    assert_eq!(chosen(""), (3 * 2, 16, 4, 5e-5));
    assert_eq!(chosen("lora=2 batch=8 epochs=1.5"), (5, 8, 2, 3e-4));
    assert_eq!(chosen("lora=2 lr=0.1 steps=7 micro-batch=3"), (7, 16, 3, 0.1));
    // Nine tenths of 5,501 tokens are 25 windows of the model's 200 positions.
    assert_eq!(chosen("data=@long.txt"), (2, 16, 2, 5e-5));
    assert_fails(place.config("steps=1 epochs=1"), "give only one of them");
}

#[test]
fn what_a_program_sets_after_reading_the_settings_is_kept() {
    let place = Place::new();
    let mut config = place.config("lora=2").unwrap();
    config.steps = 7;
    config.batch = 6;
    config.sample_tokens = 9;
    config.train.micro_batch = 3;
    config.train.lr = 0.1;
    config.train.recompute = true;
    let recipe = Recipe::load(config).unwrap();
    let config = recipe.config();
    assert_eq!((config.steps, config.batch, config.sample_tokens), (7, 6, 9));
    assert_eq!((config.train.micro_batch, config.train.lr, config.train.recompute), (3, 0.1, true));
}

#[test]
fn several_paths_are_read_in_order_and_validation_data_among_them_is_left_out() {
    let place = Place::new();
    place.put("parts/a.jsonl", chats(0..9));
    place.put("parts/held.jsonl", chats(100..106));
    place.put("b.jsonl", chats(9..21));
    let paths = json!([place.path("parts"), place.path("b.jsonl")]);
    let parts = place.run(&format!("data={paths} val-data=@parts/held.jsonl steps=2"), 1);
    let whole = place.run("val-data=@held.jsonl steps=2", 1);
    assert_eq!((&parts.weights_hash, parts.val_loss), (&whole.weights_hash, whole.val_loss));
    assert_eq!(parts.data.left_out[0].reason, "it is the validation data");

    // As a shell's `*.jsonl` would name them.
    let paths = json!([place.path("chats.jsonl"), place.path("held.jsonl")]);
    let globbed = place.run(&format!("data={paths} val-data=@held.jsonl steps=2"), 1);
    assert_eq!((globbed.weights_hash, globbed.val_loss), (whole.weights_hash, whole.val_loss));
    let within = place.run("data=@parts/a.jsonl val-data=@parts steps=0", 1);
    assert_eq!(within.val_data.unwrap().records, Some(6));
}

#[test]
fn a_resume_does_not_tokenize_again_and_refuses_other_samples() {
    let place = Place::new();
    place.put("long.txt", "some words ".repeat(500));
    place.run("steps=1 ckpt=@run", 1);
    place.run("steps=1 ckpt=@text data=@long.txt", 1);
    let mut calls = 0;
    Recipe::load_with_progress(place.config("ckpt=@run").unwrap(), &mut |_, _| calls += 1).unwrap();
    assert_eq!(calls, 0);
    for (words, expected) in [
        ("ckpt=@run val-share=0.2", "`val-share`"),
        ("ckpt=@run context=40", "`context`"),
        ("ckpt=@run data=@held.jsonl", "`data`"),
        ("ckpt=@text data=@long.txt val-data=@long.txt", "`val-data` is absent there"),
    ] {
        assert_fails(place.try_run(words, 1), expected);
    }
}
