use dist_core::{bf16, f16};
use dist_recipes::Settings;
use serde_json::{Value, json};

use super::folder::{Folder, Model, VOCABULARY};
use crate::{assert_fails, run, small_gpt};

#[test]
fn the_weights_arrive_however_they_were_stored() {
    let expected = Model::new().hash();
    let check = |what: &str, folder: Folder| {
        // Split and sharded, so that each rank reads odd pieces.
        let mut config = folder.config(0);
        (config.train.tensor, config.train.zero) = (2, 3);
        assert_eq!(run(config, 4).unwrap().weights_hash, expected, "{what}");
    };
    let mut model = Model::new();
    check("plain", model.write());
    check("f16", model.write_as("model.safetensors", f16::from_f32));
    check("bf16 shards", model.write_as("model.safetensors.index.json", bf16::from_f32));
    model.add("h.0.attn.bias", &[1, 1, 16, 16]);
    model.add("h.1.attn.masked_bias", &[]);
    let prefixed =
        model.tensors.iter().map(|(name, it)| (format!("transformer.{name}"), it.clone()));
    model.tensors = prefixed.collect();
    check("prefixed, with masks", model.write());
    model.tensors.insert("lm_head.weight".into(), model.tensors["transformer.wte.weight"].clone());
    check("with a copy as the head", model.write());
    model.tensors.remove("transformer.wte.weight");
    check("with the head alone", model.write());
}

#[test]
fn fine_tuning_has_the_same_bits_on_any_layout_and_after_a_resume() {
    let mut untied = Model::new();
    untied.config["tie_word_embeddings"] = false.into();
    untied.add("lm_head.weight", &[VOCABULARY, 8]);
    for (model, precision) in [(Model::new(), "f32"), (untied, "bf16")] {
        let folder = model.write();
        let train = |steps, ranks, layout: Value| {
            let settings = Settings::default().with(&json!({"precision": precision})).unwrap();
            let (layout, mut config) =
                (settings.with(&layout).unwrap().into_config().unwrap(), folder.config(steps));
            (config.train, config.sync, config.ckpt) = (layout.train, layout.sync, layout.ckpt);
            config.train.micro_batch = 2;
            run(config, ranks).unwrap()
        };
        let (before, alone) = (train(0, 1, json!({})), train(4, 1, json!({})));
        assert_eq!(before.weights_hash, model.hash());
        assert!(alone.val_loss < before.val_loss);
        train(2, 2, json!({"zero": 1, "ckpt": folder.path("run")}));
        for (ranks, layout) in [
            (3, json!({"threads": 2})),
            (3, json!({"zero": 3})),
            (4, json!({"stages": 2, "zero": 1, "recompute": true})),
            (3, json!({"sync": "server"})),
            (3, json!({"stages": 3, "ckpt": folder.path("run")})),
        ] {
            assert_eq!(
                train(4, ranks, layout.clone()).weights_hash,
                alone.weights_hash,
                "{layout}"
            );
        }
        let split = [2, 4].map(|ranks| train(4, ranks, json!({"tensor": 2})));
        assert_eq!(split[0].weights_hash, split[1].weights_hash);
        if precision == "f32" {
            // The last batch's loss, which other dropout masks would move.
            assert!((split[0].loss.unwrap() - alone.loss.unwrap()).abs() < 1e-4);
        }
    }
}

#[test]
fn each_of_the_models_dropouts_applies_unless_the_run_overrides_it() {
    let keys = ["resid_pdrop", "embd_pdrop", "attn_pdrop"];
    let first_loss = |only: &str, dropout| {
        let mut model = Model::new();
        keys.iter().for_each(|&key| model.config[key] = json!(if key == only { 0.5 } else { 0.0 }));
        let folder = model.write();
        let mut config = folder.config(1);
        config.dropout = dropout;
        run(config, 1).unwrap().loss
    };
    let without = first_loss("", None);
    for key in keys {
        assert_ne!(first_loss(key, None), without, "{key}");
        assert_eq!(first_loss(key, Some(0.0)), without, "{key}");
    }
}

#[test]
fn a_tokenizers_leftover_truncation_and_padding_do_not_touch_the_text() {
    let hash = |model: &Model| run(model.write().config(2), 1).unwrap().weights_hash;
    let mut model = Model::new();
    model.tokenizer["truncation"] =
        json!({"max_length": 120, "strategy": "LongestFirst", "stride": 0});
    model.tokenizer["padding"] = json!({
        "strategy": {"Fixed": 900}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a",
    });
    assert_eq!(hash(&model), hash(&Model::new()));
}

#[test]
fn an_export_is_the_trained_model_and_can_be_trained_again() {
    let folder = Model::new().write();
    folder.put("model/generation_config.json", "{}");
    let mut over_bytes = small_gpt(&folder.path("text.txt"));
    over_bytes.context = Some(9);
    for (mut config, is_tuned) in [(folder.config(3), true), (over_bytes, false)] {
        _ = std::fs::remove_dir_all(folder.path("out"));
        config.export = Some(folder.path("out"));
        let trained = run(config, 2).unwrap();
        let mut again = folder.config(0);
        again.init = Some(folder.path("out"));
        let again = run(again, 1).unwrap();
        assert_eq!((again.weights_hash, again.val_loss), (trained.weights_hash, trained.val_loss));

        let exported: Value =
            std::fs::read_to_string(folder.path("out/config.json")).unwrap().parse().unwrap();
        assert_eq!((&exported["dtype"], exported.get("torch_dtype")), (&json!("float32"), None));
        assert_eq!(exported.get("kept_for_others").is_some(), is_tuned);
        assert_eq!(folder.path("out/generation_config.json").exists(), is_tuned);
    }
}

#[test]
fn a_checkpoint_that_began_with_other_weights_is_refused() {
    let mut other = Model::new();
    other.tensors.get_mut("ln_f.bias").unwrap().1[7] += 1.0;
    let folders = [Model::new().write(), other.write()];
    let [first, second] = [0, 1].map(|index| {
        let mut config = folders[index].config(1);
        config.ckpt = Some(folders[0].path("run"));
        run(config, 1)
    });
    first.unwrap();
    assert_fails(second, "the checkpoint is of another run: `model` is GPT-2");
}

#[test]
fn fine_tuning_has_a_gentler_learning_rate_unless_one_is_given() {
    let lr = |keys| Settings::default().with(&keys).unwrap().into_config().unwrap().train.lr;
    assert_eq!(
        [json!({}), json!({"init": "M"}), json!({"init": "M", "lr": 0.5})].map(lr),
        [1e-3, 5e-5, 0.5]
    );
}
