use dist_ckpt::Checkpoint;
use dist_core::DType;
use dist_recipes::{Conversation, Generator, Sampling};
use serde_json::json;

use super::{Place, assert_near};
use crate::assert_fails;

const RUN: &str = "lora=4 steps=6 lr=0.02 val-data=@held.jsonl";

fn types(place: &Place, path: &str) -> Vec<DType> {
    let file = Checkpoint::open(place.path(path)).unwrap();
    let weights = file
        .tensors()
        .filter(|it| it.name.contains("model.layers") && !it.name.starts_with("optimizer"));
    let mut types = Vec::from_iter(weights.filter_map(|it| it.element_type.dtype()));
    types.sort_by_key(|dtype| dtype.size());
    types.dedup();
    types
}

#[test]
fn an_adapter_its_checkpoint_and_its_merged_model_have_the_loss_of_the_run() {
    let place = Place::new();
    let loss = place.run(&format!("{RUN} ckpt=@run export=@adapter"), 2).val_loss.unwrap();
    assert!(loss < place.loss("model") - 0.5);
    place.run(&format!("{RUN} ckpt=@run export=@merged merge=true sample-tokens=3"), 1);
    place.run("init=@adapter steps=0 export=@small merge=true export-precision=bf16", 1);
    for (model, tolerance) in [("adapter", 1e-6), ("run", 1e-6), ("merged", 1e-5), ("small", 0.02)]
    {
        assert_near(place.loss(model), loss, tolerance);
    }
    assert_eq!(types(&place, "run"), [DType::BF16, DType::F32]);
    assert_eq!(types(&place, "adapter/adapter_model.safetensors"), [DType::F32]);
    assert_eq!(types(&place, "merged/model.safetensors"), [DType::F32]);
    assert_eq!(types(&place, "small/model.safetensors"), [DType::BF16]);
    assert_eq!(place.json("small/config.json")["dtype"], "bfloat16");
    assert_eq!(
        place.json("adapter/adapter_config.json")["target_modules"].as_array().unwrap().len(),
        7
    );
}

#[test]
fn training_goes_on_from_an_adapter_of_some_layers() {
    let place = Place::new();
    let targets = r#"lora-targets=["v_proj","1.mlp.up_proj"]"#;
    let first = place.run(&format!("{RUN} {targets} lora-alpha=3 export=@first"), 1);
    let config = place.json("first/adapter_config.json");
    assert_eq!(
        (&config["lora_alpha"], config["target_modules"].as_array().unwrap().len()),
        (&json!(3), 3)
    );
    assert_eq!(place.run("init=@first steps=0", 2).weights_hash, first.weights_hash);
    place.run("init=@first steps=6 lr=0.02 export=@second", 2);
    assert!(place.loss("second") < first.val_loss.unwrap());
    assert_eq!(place.json("second/adapter_config.json"), config);
    assert_fails(place.try_run("init=@first lora=8", 1), "the adapter in init sets them");
}

#[test]
fn nothing_that_was_trained_or_that_an_adapter_needs_can_be_lost() {
    let place = Place::new();
    place.run("lora=2 steps=0 export=@adapter ckpt=@run", 1);
    place.run("steps=0 export=@whole", 1);
    for (words, expected) in [
        ("lora=2 export=@whole", "is another model"),
        ("export=@adapter", "is another model"),
        ("lora=3 export=@adapter", "is another model"),
        ("init=@adapter export=@model merge=true", "the model that this run starts from"),
        ("lora=2 train-only=model.norm", "they would train `model.norm.weight`"),
        ("lora=2 lora-alpha=1 ckpt=@run", "`lora` is rank 2 with alpha 4 there"),
        ("ckpt=@run", "`lora` is rank 2 with alpha 4 there and absent here"),
        ("lora=2 lora-targets=query", "`query`: it names no linear layer"),
        ("lora-alpha=2", "it needs lora"),
        ("lora=0", "a rank of 1 to"),
    ] {
        assert_fails(place.try_run(&format!("steps=1 {words}"), 1), expected);
    }
}

#[test]
fn an_adapter_that_would_be_misread_is_refused_by_its_key() {
    let place = Place::new();
    place.run("lora=2 steps=0 export=@adapter", 1);
    let original = place.json("adapter/adapter_config.json");
    for (key, value, expected) in [
        ("use_dora", json!(true), "use_dora: true is not supported"),
        ("a_method_of_next_year", json!({"on": 1}), "a_method_of_next_year"),
        ("rank_pattern", json!({"q_proj": 4}), "rank_pattern"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("bias", json!("all"), "bias"),
        ("init_lora_weights", json!("pissa"), "init_lora_weights"),
        ("peft_type", json!("IA3"), "peft_type"),
        ("r", json!(3), "by the rank and the base model: expected [3, 24], got [2, 24]"),
        ("base_model_name_or_path", json!("/moved/away"), "base_model_name_or_path: /moved/away"),
    ] {
        let mut config = original.clone();
        config[key] = value;
        place.put("adapter/adapter_config.json", config);
        assert_fails(Generator::open(place.path("adapter")), expected);
    }
}

#[test]
fn a_length_limit_counts_the_whole_conversation_with_its_template() {
    let place = Place::new();
    place.put("model/generation_config.json", json!({"max_length": 100}));
    let mut conversation = Conversation::default();
    conversation.push("user", "ping");
    let limit = Generator::open(place.path("model")).unwrap().reply_limit(&conversation).unwrap();
    // Three special tokens, and a token for each byte between them.
    assert_eq!(limit, Some(100 - 3 - "user\nping\nassistant\n".len()));
}

#[test]
fn a_model_that_has_learned_to_chat_ends_its_turn() {
    let place = Place::new();
    place.put("one.csv", "prompt,completion\nping,pong\n");
    place.run("data=@one.csv epochs=60 lr=0.02 export=@tuned", 1);
    let mut sampling = Sampling::default();
    sampling.temperature = 0.0;
    let mut conversation = Conversation::default();
    conversation.push("user", "ping");
    let mut reply = String::new();
    let mut append = |piece: &str| {
        reply += piece;
        Ok(())
    };
    Generator::open(place.path("tuned"))
        .unwrap()
        .reply(&conversation, &sampling, &mut append)
        .unwrap();
    assert_eq!(reply, "pong");
    // So does `transformers`, though the model's own end was another token.
    assert_eq!(place.json("tuned/generation_config.json")["eos_token_id"], json!([256, 258]));
}
