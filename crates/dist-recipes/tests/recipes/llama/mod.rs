//! Fine-tuning models of Llama's kind on conversations.

mod adapters;
mod configuration;
mod layouts;
mod transformers;
mod validation;

use std::path::{Path, PathBuf};

use dist_core::{DType, RandomKey, Result};
use dist_hf::{Description, Tokenizer, WholeWeights};
use dist_recipes::{Config, DataOptions, Evaluation, Report, Settings};
use serde_json::{Value, json};

const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A folder with a tiny random Qwen3 in `model`, and conversations in `chats.jsonl` and `held.jsonl`.
struct Place(tempfile::TempDir);

/// Conversations of uneven length, with one or two answers.
fn chats(numbers: std::ops::Range<usize>) -> String {
    let chat = |n: usize| {
        let turn = |n: usize| {
            let question = json!({"role": "user", "content": format!("{n}{}", "?".repeat(n % 7))});
            [question, json!({"role": "assistant", "content": "ab".repeat(1 + n % 3)})]
        };
        let messages = Vec::from_iter((n..=n + n % 2).flat_map(turn));
        format!("{}\n", json!({"messages": messages}))
    };
    numbers.map(chat).collect()
}

impl Place {
    fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        let mut tokenizer: Value = Tokenizer::bytes_json().parse().unwrap();
        let special = |(content, id)| {
            json!({"id": id, "content": content, "special": true, "single_word": false,
                   "lstrip": false, "rstrip": false, "normalized": false})
        };
        tokenizer["added_tokens"] =
            ["<|end|>", "<|im_start|>", "<|im_end|>"].into_iter().zip(256..).map(special).collect();
        let settings = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE});
        place.put("bare/tokenizer.json", tokenizer);
        place.put("bare/tokenizer_config.json", settings);
        place.put("bare/config.json", Self::architecture());
        place.put("chats.jsonl", chats(0..21));
        place.put("held.jsonl", chats(100..106));

        let description = Description::read(&place.path("bare"), None).unwrap();
        let mut weights = WholeWeights::default();
        for (name, shape) in description.network().shapes(&Default::default()).unwrap() {
            let mean = if name.contains("norm") { 1.0 } else { 0.0 };
            let draw =
                |index| mean + 0.2 * RandomKey::new(1).named(&name).normal(index as u64) as f32;
            let values = Vec::from_iter((0..shape.iter().product::<usize>()).map(draw));
            weights.insert(&name, &shape, &values, DType::BF16).unwrap();
        }
        weights.export(&place.path("model"), &description, None, DType::BF16, 0).unwrap();
        place
    }

    fn architecture() -> Value {
        json!({
            "model_type": "qwen3", "vocab_size": 260, "num_hidden_layers": 2, "hidden_size": 16,
            "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6,
            "max_position_embeddings": 200, "tie_word_embeddings": true, "attention_bias": true,
            "use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1, "eos_token_id": 256,
        })
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, content: impl ToString) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content.to_string()).unwrap();
    }

    fn json(&self, name: &str) -> Value {
        std::fs::read_to_string(self.path(name)).unwrap().parse().unwrap()
    }

    /// The model on the conversations, with `key=value` words over that. A value that starts with
    /// `@` is a path in this place.
    fn config(&self, words: &str) -> Result<Config> {
        let mut table =
            json!({"init": self.path("model"), "data": self.path("chats.jsonl"), "threads": 1});
        for (key, value) in words.split_whitespace().map(|word| word.split_once('=').unwrap()) {
            table[key] = match value.strip_prefix('@') {
                Some(name) => json!(self.path(name)),
                None => value.parse().unwrap_or_else(|_| Value::from(value)),
            };
        }
        Settings::default().with(&table)?.into_config()
    }

    fn try_run(&self, words: &str, ranks: usize) -> Result<Report> {
        crate::run(self.config(words)?, ranks)
    }

    #[track_caller]
    fn run(&self, words: &str, ranks: usize) -> Report {
        self.try_run(words, ranks).unwrap()
    }

    /// The loss of a model in this place on `held.jsonl`.
    fn loss(&self, model: &str) -> f64 {
        evaluate(&self.path(model), &self.path("held.jsonl")).loss
    }
}

fn evaluate(model: &Path, data: &Path) -> Evaluation {
    let mut options = DataOptions::default();
    options.data = vec![data.into()];
    Evaluation::of(model, &options, 0, &mut |_, _| {}).unwrap()
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{actual} against {expected}");
}
