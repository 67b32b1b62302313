//! The tests of `dist-data`. Each writes its own inputs.

mod cache;
mod chat;
mod folders;
mod peers;
mod records;
mod samples;
mod text;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::io::Write;
use std::path::PathBuf;

use dist_core::Result;
use dist_data::{Corpus, Sample, Source};
use dist_hf::Tokenizer;
use serde_json::json;
use tempfile::TempDir;

/// The end-of-text token `<e>` of [`tokenizer`].
const END: u32 = 256;
/// A template in the manner of ChatML, with no generation blocks.
const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>\n{% endfor %}\
                        {% if add_generation_prompt %}<s>assistant\n{% endif %}";

/// A learned tokenizer: the 256 bytes, and then the special tokens `<e>` and `<s>`.
fn tokenizer(template: Option<&str>) -> Tokenizer {
    let settings =
        json!({"eos_token": "<e>", "extra_special_tokens": ["<s>"], "chat_template": template});
    let files = BTreeMap::from([
        ("tokenizer.json".into(), Tokenizer::bytes_json()),
        ("tokenizer_config.json".into(), settings.to_string()),
    ]);
    Tokenizer::from_files(&files).unwrap()
}

/// A scratch folder with a cache of its own.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and returns it as a source.
    fn put(&self, name: &str, content: impl AsRef<[u8]>) -> Source {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.source(name)
    }

    fn source(&self, name: &str) -> Source {
        let mut source = Source::new([self.path(name)]);
        source.cache = Some(self.path("cache"));
        source
    }
}

/// A sample's text, with the tokens that have a loss in ⟦brackets⟧.
fn shown(sample: &Sample, tokenizer: &Tokenizer) -> String {
    let spans = sample.spans(tokenizer).unwrap().into_iter();
    spans.map(|span| if span.has_loss { format!("⟦{}⟧", span.text) } else { span.text }).collect()
}

/// Every example of `source`, as [`shown`].
fn examples(source: &Source, tokenizer: &Tokenizer) -> Result<Vec<String>> {
    let samples = Corpus::prepare(source, tokenizer)?.samples(usize::MAX)?;
    (0..samples.len()).map(|index| Ok(shown(&samples.get(index)?, tokenizer))).collect()
}

/// The whole text of `source`, from its tokens.
fn text(source: &Source, tokenizer: &Tokenizer) -> Result<String> {
    let text = Corpus::prepare(source, tokenizer)?.text().expect("it is text");
    tokenizer.decode(&text.tokens(0..text.len())?)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_fails<R: Debug>(result: Result<R>, expected: &str) {
    let error = result.expect_err(expected).to_string();
    assert!(error.contains(expected) && !error.contains('\n'), "{error}");
}
