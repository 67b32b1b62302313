//! The entry points of `cargo xtask fuzz`, and sound inputs to start from.

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};
use std::sync::LazyLock;

use dist_hf::Tokenizer;
use serde_json::json;

use crate::records::{Record, Records, Shape, json, names_of, table};
use crate::store::{Store, Writer, ending};
use crate::tokenize::examples::ExampleEncoder;
use crate::{Chat, Conversation, Sample, TemplateChoice};

/// The token `<e>`, which ends each turn.
const END: u32 = 256;
const PLAIN: &str = "{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}<e>{% endfor %}\
                     {% if add_generation_prompt %}assistant\n{% endif %}";
const MARKED: &str = "{{ tools | tojson(indent=2) }}{% for m in messages %}{% if loop.last %}\
                      {%- generation -%}{{ m.content + eos_token }}{% endgeneration %}{% endif %}{% endfor %}";
const CHAT: &str = r#"{"tools": [{"name": "f", "x": 1e-7}], "messages": [
    {"role": "user", "content": "a<e>"}, {"role": "assistant", "content": "b"}]}"#;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let files = BTreeMap::from([
        ("tokenizer.json".into(), Tokenizer::bytes_json()),
        ("tokenizer_config.json".into(), json!({"eos_token": "<e>"}).to_string()),
    ]);
    Tokenizer::from_files(&files).expect("the files are sound")
});

/// Reads the bytes as JSON and as a table. Whatever a record spells, each end token in its sample
/// is one that the template wrote, and so comes before a role.
pub fn records(bytes: &[u8]) {
    static ENCODER: LazyLock<ExampleEncoder<'_>> = LazyLock::new(|| {
        ExampleEncoder::new(&TOKENIZER, &TemplateChoice::Jinja(PLAIN.into())).expect("it is sound")
    });
    let read = |records: &mut dyn Records| {
        while let Ok(Some(Record { fields, .. })) = records.next() {
            let Ok(record) = fields else { continue };
            let Ok(shape) = Shape::of(&names_of(&record), None) else { continue };
            if shape.is_text() {
                _ = shape.text(&record);
            } else if let Ok(Some(sample)) = ENCODER.encode(&shape, &record, &mut Vec::new()) {
                assert_eq!(sample.tokens.last(), Some(&END));
                for turn in sample.tokens.split_inclusive(|&token| token == END) {
                    let turn = TOKENIZER.decode(turn).expect("they are tokens");
                    let roles = ["system", "user", "assistant", "tool", "developer", "ipython"];
                    assert!(roles.iter().any(|role| turn.starts_with(role)), "{turn}");
                }
            }
        }
    };
    read(&mut json::Reader::new(bytes));
    if let Ok(header) = table::Header::find(bytes, |names| Shape::of(names, None).is_ok()) {
        read(&mut table::Reader::new(bytes, header));
    }
}

/// A record of each shape.
pub fn records_seeds() -> Vec<Vec<u8>> {
    let share_gpt = json!([{"tools": "[{\"name\": \"f\"}]", "conversations": [
        {"from": "human", "value": "a"}, {"from": "function_call", "value": "{\"name\": \"f\"}"},
        {"from": "observation", "value": "b"}, {"from": "gpt", "value": "c"}]}]);
    let alpaca = json!({"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]});
    let table = "title\r\nprompt;completion\r\n\"a\nb\";<e>\r\n";
    [CHAT.into(), share_gpt.to_string(), alpaca.to_string(), table.into()].map(String::into).into()
}

/// Takes the bytes as a chat template.
pub fn template(bytes: &[u8]) {
    let choice = TemplateChoice::Jinja(String::from_utf8_lossy(bytes).into());
    let Ok(chat) = Chat::new(&TOKENIZER, &choice) else { return };
    let conversation = Conversation::from_json(CHAT).expect("it is sound");
    if let Ok(sample) = chat.encode(&conversation) {
        assert_eq!(sample.tokens.len(), sample.has_loss.len());
    }
}

/// A template with generation blocks, and one without.
pub fn template_seeds() -> Vec<Vec<u8>> {
    vec![PLAIN.into(), MARKED.into()]
}

/// Opens the bytes as an entry of the cache, as they are and with a seal that fits them.
pub fn store(bytes: &[u8]) {
    let footer_at = bytes.iter().position(|&byte| byte == b'{').unwrap_or(0);
    let (body, footer) = bytes.split_at(footer_at);
    let sealed = [body, &ending(blake3::Hasher::new().update(body), footer)].concat();
    for contents in [bytes, &sealed] {
        let mut file = tempfile::tempfile().expect("there is a folder for temporary files");
        file.write_all(contents).expect("there is room");
        let Ok(store) = Store::open(file, "") else { continue };
        assert!(store.tokens(0..store.footer.tokens).is_ok());
        for entry in store.index(0..store.footer.examples).unwrap_or_default() {
            assert!(store.example(&entry, 3).is_ok_and(|sample| sample.tokens.len() <= 3));
        }
    }
}

/// An entry with one example, without its seal.
pub fn store_seeds() -> Vec<Vec<u8>> {
    let write = || {
        let mut file = tempfile::tempfile()?;
        let mut writer = Writer::new(file.try_clone()?, tempfile::tempfile()?, "", false);
        writer.add_example(&Sample { tokens: vec![1, 2], has_loss: vec![false, true] })?;
        writer.finish()?;
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        bytes.truncate(bytes.len() - 4 - blake3::OUT_LEN);
        std::io::Result::Ok(vec![bytes])
    };
    write().expect("there is a folder for temporary files")
}
