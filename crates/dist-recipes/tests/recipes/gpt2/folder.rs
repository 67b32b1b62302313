//! A tiny GPT-2 as Hugging Face would keep it, which a test can alter before it is written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_ckpt::SaveOptions;
use dist_core::state::{Placement, Snapshot};
use dist_core::{Element, RandomKey};
use dist_recipes::Config;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(super) const VOCABULARY: usize = 31;

pub(super) struct Model {
    pub(super) config: Value,
    pub(super) tokenizer: Value,
    pub(super) tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

/// A model in `model`, beside `text.txt`.
pub(super) struct Folder(TempDir);

impl Model {
    pub(super) fn new() -> Self {
        let config = json!({
            "model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "torch_dtype": "float16",
            "vocab_size": VOCABULARY, "n_layer": 2, "n_head": 2, "n_embd": 8, "n_inner": 12,
            "n_positions": 16, "kept_for_others": true,
        });
        let letters = ('a'..='z').chain(['Ġ', 'Ċ']).map(String::from);
        let vocabulary: BTreeMap<_, _> =
            letters.chain(["th", "the"].map(String::from)).zip(0..).collect();
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
        let tokenizer = json!({
            "pre_tokenizer": level, "decoder": level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": ["t h", "th e"]},
        });
        let mut model = Self { config, tokenizer, tensors: BTreeMap::new() };
        model.add("wte.weight", &[VOCABULARY, 8]);
        model.add("wpe.weight", &[16, 8]);
        let block: [(&str, &[usize]); 6] = [
            ("ln_1", &[8]),
            ("attn.c_attn", &[8, 24]),
            ("attn.c_proj", &[8, 8]),
            ("ln_2", &[8]),
            ("mlp.c_fc", &[8, 12]),
            ("mlp.c_proj", &[12, 8]),
        ];
        let blocks =
            (0..2).flat_map(|at| block.map(|(name, shape)| (format!("h.{at}.{name}"), shape)));
        for (name, shape) in blocks.chain([("ln_f".into(), &[8][..])]) {
            model.add(&format!("{name}.weight"), shape);
            model.add(&format!("{name}.bias"), &shape[shape.len() - 1..]);
        }
        model
    }

    /// Adds random values that every 16-bit type holds exactly.
    pub(super) fn add(&mut self, name: &str, shape: &[usize]) {
        let draw = |index| (RandomKey::new(3).named(name).below(index, 129) as f32 - 64.0) / 64.0;
        let values = (0..shape.iter().product::<usize>() as u64).map(draw).collect();
        self.tensors.insert(name.into(), (shape.into(), values));
    }

    /// What a report calls the hash of the weights.
    pub(super) fn hash(&self) -> String {
        let values = self.tensors.values().flat_map(|(_, values)| values);
        blake3::hash(&Vec::from_iter(values.flat_map(|it| it.to_le_bytes()))).to_hex().to_string()
    }

    pub(super) fn write(&self) -> Folder {
        self.write_as("model.safetensors", |value| value)
    }

    /// `files` holds keys to add to `config` and `tokenizer`, and other whole JSON files, each under
    /// its name without `.json`.
    pub(super) fn write_with(mut self, files: &Value) -> Folder {
        let mut files = files.as_object().unwrap().clone();
        for (name, own) in [("config", &mut self.config), ("tokenizer", &mut self.tokenizer)] {
            if let Some(Value::Object(keys)) = files.remove(name) {
                own.as_object_mut().unwrap().extend(keys);
            }
        }
        let folder = self.write();
        for (name, json) in files {
            folder.put(&format!("model/{name}.json"), json.to_string());
        }
        folder
    }

    pub(super) fn write_as<T: Element>(&self, file: &str, convert: fn(f32) -> T) -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        std::fs::create_dir(folder.path("model")).unwrap();
        folder.put("text.txt", "the fox then thanks the other geese\n".repeat(12));
        folder.put("model/config.json", self.config.to_string());
        folder.put("model/tokenizer.json", self.tokenizer.to_string());
        let mut snapshot = Snapshot::default();
        for (name, (shape, values)) in &self.tensors {
            let values = Vec::from_iter(values.iter().copied().map(convert));
            snapshot.tensor(name, shape, Placement::Replicated, values).unwrap();
        }
        let options = SaveOptions::new().with_max_shard_bytes(1000);
        options.save_snapshot(folder.path("model").join(file), &snapshot).unwrap();
        folder
    }
}

impl Folder {
    pub(super) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(super) fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(super) fn config(&self, steps: u64) -> Config {
        let mut config = Config::default();
        (config.data, config.init) = (self.path("text.txt"), Some(self.path("model")));
        (config.steps, config.context, config.sample_tokens) = (steps, Some(9), 0);
        (config.batch, config.train.micro_batch) = (7, 2);
        config
    }
}
