//! Formats, and the shapes of records.

use std::sync::Arc;

use dist_data::{Corpus, Fields, TemplateChoice};
use dist_hf::Tokenizer;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

use crate::{Place, TEMPLATE, assert_fails, examples, gzip, tokenizer};

/// A file with the columns `prompt` and `completion`.
fn parquet(columns: [&[&[u8]]; 2]) -> Vec<u8> {
    let schema = "message m { required binary prompt (UTF8); required binary completion (UTF8); }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for cells in columns {
        let cells = Vec::from_iter(cells.iter().map(|cell| ByteArray::from(*cell)));
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&cells, None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn every_format_gives_the_same_examples() {
    let first = r#"{"prompt": "é, \"b\"\nc", "completion": "d"}"#;
    let second = r#"{"completion": 7, "prompt": "e"}"#;
    let lines = format!("{first}\n{second}\n");
    let in_parquet = parquet([&["é, \"b\"\nc".as_bytes(), b"e"], &[b"d", b"7"]]);
    let table = |text: &str| text.replace('@', "\"é, \"\"b\"\"\nc\"").into_bytes();
    let files: [(&str, Vec<u8>); 15] = [
        ("a.jsonl", lines.clone().into()),
        ("b.JSONL.gz", gzip(lines.as_bytes())),
        ("c.ndjson.zst", zstd::encode_all(lines.as_bytes(), 1).unwrap()),
        ("d.jsonl", format!("\u{feff}{first}\r\n\r\n\u{feff}{second}").into()),
        ("e.json", format!("[\n  {first},\n  {second}\n]").into()),
        ("download", lines.into()),
        ("f.csv", table("prompt,completion\n@,d\ne,7")),
        ("g.tsv", table("id\tprompt\tcompletion\n1\t@\td\n2\te\t7\n")),
        (
            "h.csv",
            table("\u{feff}Our data;;\r\n;;\r\nPrompt; Completion;\r\n@;d;\r\n;;\r\ne;7;\r\n"),
        ),
        ("i.csv", table("prompt,completion\n@,d\nprompt,completion\ne,7\n")),
        ("j.csv.gz", gzip(&table("prompt|completion\n@|d\ne|7\n"))),
        ("spaced.csv", table("prompt, completion\n@, d\ne, 7\n")),
        ("k.parquet", in_parquet.clone()),
        ("l.parquet.gz", gzip(&in_parquet)),
        ("blob", in_parquet),
    ];
    let place = Place::new();
    for (name, content) in files {
        let read = examples(&place.put(name, content), &tokenizer(None));
        assert_eq!(read.expect(name), ["é, \"b\"\nc⟦d<e>⟧", "e⟦7<e>⟧"], "{name}");
    }
}

#[test]
fn each_shape_becomes_a_conversation() {
    let user = json!({"role": "user", "content": "a"});
    let assistant = json!({"role": "assistant", "content": "b"});
    let parts = json!({"role": "user", "content": [{"type": "text", "text": "a"}], "name": null});
    let unlearned = json!({"role": "assistant", "content": "b", "weight": 0});
    let share_gpt = json!([{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]);
    let turn = "<s>user\na<e>\n<s>assistant\n⟦b<e>⟧";
    let second_turn = format!("<s>user\na<e>\n<s>assistant\nb<e>\n{turn}");
    let with_system = format!("<s>system\ns<e>\n{turn}");
    let cases: [(Value, &str); 11] = [
        (json!({"messages": [user, assistant, user], "text": "x"}), turn),
        (json!({"messages": [parts, assistant]}), turn),
        (json!({"messages": json!([user, assistant]).to_string()}), turn),
        (json!({"messages": [user, unlearned, user, assistant]}), &second_turn),
        (json!({"conversations": share_gpt, "system": "s", "tools": "[]"}), &with_system),
        (json!({"prompt": "a", "completion": "b"}), turn),
        (json!({"prompt": [user, assistant, user], "completion": [assistant]}), &second_turn),
        (json!({"instruction": "a", "input": "", "output": "b", "system": "s"}), &with_system),
        (json!({"instruction": "i", "input": "a", "output": "b"}), &turn.replace("\na", "\ni\na")),
        (json!({"instruction": "", "context": "a", "response": "b"}), turn),
        (
            json!({"instruction": "a", "output": "b", "history": [["a", "b"]]}),
            &[turn; 2].join("\n"),
        ),
    ];
    let place = Place::new();
    for (record, expected) in cases {
        let read = examples(&place.put("a.json", record.to_string()), &tokenizer(Some(TEMPLATE)));
        assert_eq!(read.unwrap(), [expected], "{record}");
    }
}

#[test]
fn the_user_names_the_fields_and_the_template() {
    let place = Place::new();
    let mut source = place.put("a.txt", r#"{"q": "a<s>", "a": "b<e>", "text": "c"}"#);
    source.fields = Some("prompt=q,completion=a".parse().unwrap());
    source.template = TemplateChoice::from_option("none".as_ref()).unwrap();
    let tokenizer = tokenizer(Some(TEMPLATE));
    let corpus = Corpus::prepare(&source, &tokenizer).unwrap();
    assert_eq!(corpus.samples(9).unwrap().get(0).unwrap().tokens, [97, 257, 98, 256]);
    assert_eq!(corpus.summary().notes, ["these fields are not read: `text`"]);

    place
        .put("t.jinja", "{% for m in messages %}{{ m.role[0] }}<e>{{ m.content[:1] }}{% endfor %}");
    source.template = TemplateChoice::from_option(&place.path("t.jinja")).unwrap();
    assert_fails(examples(&source, &tokenizer), "line 1: the chat template leaves out messages");
    assert_fails(TemplateChoice::from_option(&place.path("gone")), "no such file");

    for (text, expected) in [
        ("question", "`question` names no field"),
        ("question=prompt", "your field goes after `=`"),
        ("prompt=a", "do not make a record"),
        ("text=a,messages=b", "do not make a record"),
        ("text=a,text=b", "given twice"),
    ] {
        assert_fails(text.parse::<Fields>(), expected);
    }
}

#[test]
fn a_bad_record_is_named_by_file_and_line() {
    let good = r#"{"prompt": "a", "completion": "b"}"#;
    let many = format!("{good}\n").repeat(3000);
    let chat = |message: Value| json!({"messages": [message]}).to_string().into_bytes();
    let table = |rest: &[u8]| [b"prompt,completion\r\n\"a\r\nb\",c\r\n\r\n", rest].concat();
    let cases: [(&str, Vec<u8>, &str); 17] = [
        (
            "a.jsonl",
            format!("{{\"prompt\": \"a\"}}\n{good}").into(),
            "line 1: it has no field `completion`",
        ),
        ("a.csv", b"prompt, completion\na, \"b\"".into(), "line 2: a quote follows a space"),
        (
            "a.jsonl",
            format!("{many}{{\"prompt\": \"a\"}}\n{{").into(),
            "line 3001: it has no field `completion`",
        ),
        ("a.jsonl", format!("{good}\n\n{}", &good[..20]).into(), "line 3: the record is not JSON"),
        ("a.jsonl", format!("{good}\n5").into(), "line 2: a record must be a JSON object"),
        (
            "a.json",
            format!("[\n{good},\n{{\n\"prompt\": NaN}}]").into(),
            "line 3: the record is not JSON",
        ),
        ("a.json", format!("[\n{good},\n").into(), "line 3: the file ends inside its array"),
        ("a.json", br#"{"prompt": {}, "completion": "b"}"#.into(), "line 1: its `prompt` is a map"),
        (
            "a.json",
            chat(json!({"role": "boss", "content": ""})),
            "line 1: message 1: its role `boss`",
        ),
        ("a.json", chat(json!({"role": "user"})), "line 1: message 1: it has no `content`"),
        (
            "a.json",
            chat(json!({"role": "user", "content": [{"type": "image"}]})),
            "line 1: message 1: its content",
        ),
        (
            "a.json",
            chat(json!({"role": "user", "content": "a"})),
            "line 1: a conversation needs a chat template",
        ),
        ("a.csv", table(b"d,e,f\r\n"), "line 5: the header has 2 cells and this row has 3"),
        ("a.csv", table(b"d"), "line 5: the header has 2 cells and this row has 1"),
        ("a.csv", table(b"d,\"e\r\nf,g\r\n"), "line 5: a quote is never closed"),
        ("a.csv", table(b"d,\xe9\r\n"), "line 5: it is not UTF-8"),
        (
            "a.parquet",
            parquet([&[b"a", b"b"], &[b"c", b"\xff"]]),
            "row 2: it cannot be read as parquet",
        ),
    ];
    let place = Place::new();
    for (name, content, expected) in cases {
        let read = examples(&place.put(name, content), &Tokenizer::bytes());
        assert_fails(read, &format!("{name}: {expected}"));
    }
}

#[test]
fn a_record_may_lie_across_any_boundary_of_the_buffer() {
    let place = Place::new();
    let record =
        r#"{"prompt": "é\u00e9\ud83e\udd80", "n": [-1.5e-3, true, null], "completion": "b"}"#;
    for blanks in (64 << 10) - record.len()..64 << 10 {
        let source = place.put("a.json", " ".repeat(blanks) + record);
        assert_eq!(examples(&source, &Tokenizer::bytes()).unwrap(), ["éé🦀⟦b\n⟧"]);
    }
}

#[test]
fn a_damaged_parquet_file_is_an_error_and_no_panic() {
    let place = Place::new();
    let sound = parquet([&[b"a", b"b"], &[b"c", b"d"]]);
    assert_fails(
        examples(&place.put("a.parquet", &sound[..99]), &Tokenizer::bytes()),
        "as parquet",
    );
    for at in 0..sound.len() {
        let mut damaged = sound.clone();
        damaged[at] ^= 0x06;
        if let Err(error) = examples(&place.put("a.parquet", damaged), &Tokenizer::bytes()) {
            assert!(error.to_string().contains("a.parquet"), "{error}");
        }
    }
}

#[test]
fn dropped_records_are_counted_with_the_first_of_each_kind() {
    let place = Place::new();
    place.put("set/a.csv", "prompt,completion\na,b\nc,\nd,\n");
    place.put("set/b.jsonl", json!({"messages": [{"role": "user", "content": "a"}]}).to_string());
    for _ in ["tokenized", "cached"] {
        let corpus = Corpus::prepare(&place.source("set"), &tokenizer(Some(TEMPLATE))).unwrap();
        let shown = corpus.summary().to_string().replace(place.path("set").to_str().unwrap(), "");
        let expected = "dropped 2 records, first at /a.csv: line 3: its completion is empty\n\
                        dropped 1 record, first at /b.jsonl: line 1: it has no assistant's token to learn";
        assert!(shown.contains(", 4 records, ") && shown.ends_with(expected), "{shown}");
    }
    assert_fails(
        examples(&place.source("set/b.jsonl"), &tokenizer(Some(TEMPLATE))),
        "no example to train on; dropped 1",
    );
}
