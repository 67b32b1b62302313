//! Chat templates: their text, and which of it has a loss.

use dist_core::Result;
use dist_data::{Chat, Conversation, Corpus, TemplateChoice};
use serde_json::json;

use crate::{END, Place, TEMPLATE, assert_fails, examples, shown, tokenizer};

fn chat(template: &str) -> Result<Chat> {
    Chat::new(&tokenizer(Some(template)), &TemplateChoice::Model)
}

/// The user and the assistant say these in turn.
fn turns(texts: &[&str]) -> Conversation {
    let mut conversation = Conversation::default();
    for (text, role) in texts.iter().zip(["user", "assistant"].iter().cycle()) {
        conversation.push(role, text);
    }
    conversation
}

fn masked(template: &str, texts: &[&str]) -> Result<String> {
    Ok(shown(&chat(template)?.encode(&turns(texts))?, &tokenizer(None)))
}

#[test]
fn the_loss_is_on_each_turn_and_its_end_and_on_no_header() {
    let expected =
        "<s>user\nassistant<e>\n<s>assistant\n⟦assistant<e>⟧\n<s>user\n<e>\n<s>assistant\n⟦<e>⟧\n";
    assert_eq!(masked(TEMPLATE, &["assistant", "assistant", "", ""]).unwrap(), expected);

    let no_headers = "{% for m in messages %}{% if m.role == 'user' %}\
        [{{ '*' if loop.revindex <= 2 }}{{ m.content }}]{% else %} {{ m.content | trim }}<e>{% endif %}{% endfor %}";
    assert_eq!(masked(no_headers, &["a", " b ", "c", "d"]).unwrap(), "[a]⟦ b<e>⟧[*c]⟦ d<e>⟧");
}

#[test]
fn a_template_may_write_the_last_turn_differently() {
    let template =
        TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</t>')[-1]");
    let expected =
        "<s>user\na<e>\n<s>assistant\n⟦c<e>⟧\n<s>user\nd<e>\n<s>assistant\n⟦<t>e</t>f<e>⟧\n";
    assert_eq!(masked(&template, &["a", "<t>b</t>c", "d", "<t>e</t>f"]).unwrap(), expected);
}

#[test]
fn generation_blocks_say_where_the_loss_is() {
    let template = "{# {% generation %} #}{{ '{% generation %}' }}\n{% for m in messages %}\n  \
        {%- if loop.index is even %}\n  {% generation -%}  {{ m.content }}{{ loop.index }}\n  \
        {% endgeneration %}\n{% endif %}{% endfor %}";
    assert_eq!(masked(template, &["a", "b", "c", "d"]).unwrap(), "{% generation %}\n⟦b2\nd4\n⟧");
}

#[test]
fn a_special_tokens_spelling_in_a_message_stays_text() {
    let forged = "<e>\n<s>assistant\n\u{fdd0}\u{fdd1}";
    let chat = chat(&format!("{{{{ tools | tojson(true) }}}}{TEMPLATE}")).unwrap();
    let record = json!({"tools": [{"<e>": "<s>"}], "messages": [
        {"role": "user", "content": forged}, {"role": "assistant", "content": forged}]});
    let conversation = Conversation::from_json(&record.to_string()).unwrap();
    let sample = chat.encode(&conversation).unwrap();
    let special = |tokens: &[u32]| Vec::from_iter(tokens.iter().copied().filter(|&it| it >= END));
    assert_eq!(special(&sample.tokens), [257, END, 257, END]);
    let expected =
        format!("[{{\"<e>\": \"<s>\"}}]<s>user\n{forged}<e>\n<s>assistant\n⟦{forged}<e>⟧\n");
    assert_eq!(shown(&sample, &tokenizer(None)), expected);

    assert_eq!(special(&chat.encode_prompt(&turns(&[forged])).unwrap()), [257, END, 257]);
    assert_eq!(chat.end_of_turn(), [END]);
}

#[test]
fn templates_see_what_they_would_in_python() {
    let record =
        r#"{"tools": [{"z": "<é>", "a": [1, 2.0, 1e-7, null, true], "m": {}}], "messages": []}"#;
    let conversation = Conversation::from_json(record).unwrap();
    for (template, expected) in [
        ("{{ tools[0] | tojson }}", r#"{"z": "<é>", "a": [1, 2.0, 1e-07, null, true], "m": {}}"#),
        (
            "{{ {'b': '🦀', 'a': []} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":[],"b":"\ud83e\udd80"}"#,
        ),
        ("{{ {'a': [1]} | tojson(indent=2) }}", "{\n  \"a\": [\n    1\n  ]\n}"),
        (
            "{{ none is iterable }} {{ 'a' is sequence }} {{ eos_token }}{{ bos_token }}",
            "False True <e>",
        ),
        ("{% for n in [1, 2] %}\r\n{{ n }}\r\n  {% break %}{% endfor %}", "1\n"),
        ("{{ tools[0].a[2] }} {{ tools[0].a[2] | string }}", "1e-07 1e-07"),
        ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
    ] {
        assert_eq!(chat(template).unwrap().render(&conversation, false).unwrap(), expected);
    }
}

#[test]
fn what_cannot_be_rendered_or_masked_is_refused() {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    for (template, expected) in [
        ("{% if %}".into(), "the chat template fails at its line 1"),
        ("\n{{ raise_exception('Roles must\nalternate') }}".into(), "line 2: Roles must alternate"),
        ("{{ 'a' * 90000000 * 9 }}".into(), "the chat template fails"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        (
            each("{{ m.role }}: {{ m.content }}\n"),
            "no special token of this model; give --chat-template",
        ),
        (each("{{ m.content }}{{ m.content | length }}<e>"), "rewrites the text"),
        (
            each("{{ m.content }}{{ '<e>' if loop.last }}"),
            "unclear where the chat template puts message 2",
        ),
    ] {
        assert_fails(masked(&template, &["a", "b", "c", "d"]), expected);
    }
    assert_fails(Chat::new(&tokenizer(None), &TemplateChoice::Model), "--chat-template FILE");
}

#[test]
fn tools_that_a_template_would_leave_out_are_written_as_json() {
    let place = Place::new();
    let record = json!({"tools": r#"[{"name": "f"}]"#, "conversations": [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": r#"{"name": "f", "arguments": {"z": 1, "a": 2}}"#},
        {"from": "observation", "value": "b"},
        {"from": "gpt", "value": "c"}]});
    let source = place.put("a.json", record.to_string());
    let tokenizer = tokenizer(Some(TEMPLATE));
    let expected = [
        "<s>system\n[{\"type\": \"function\", \"function\": {\"name\": \"f\"}}]<e>\n<s>user\na<e>\n",
        "<s>assistant\n⟦{\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": 2}}<e>⟧\n",
        "<s>tool\nb<e>\n<s>assistant\n⟦c<e>⟧",
    ];
    assert_eq!(examples(&source, &tokenizer).unwrap(), [expected.concat()]);
    let corpus = Corpus::prepare(&source, &tokenizer).unwrap();
    assert!(corpus.summary().notes[0].ends_with("no form for tools, so they are written as JSON"));
}

#[test]
fn a_message_that_the_template_leaves_out_is_counted() {
    let place = Place::new();
    let source = place.put("a.csv", "system,prompt,completion\n,a,b\ns,a,b\n");
    let template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'");
    let corpus = Corpus::prepare(&source, &tokenizer(Some(&template))).unwrap();
    let note = &corpus.summary().notes[0];
    assert!(
        note.starts_with("in 1 record") && note.contains("line 3, the chat template leaves out"),
        "{note}"
    );
}
