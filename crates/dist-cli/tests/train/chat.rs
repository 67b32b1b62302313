//! `data`, `train`, `eval` and `sample --chat` on records, one after another as a user would.

use serde_json::{Value, json};

use crate::Workplace;

const TEMPLATE: &str = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}=\
    {% else %}{% generation %}{{ m.content }};{% endgeneration %}{% endif %}{% endfor %}";
const READING: &str = "--fields prompt=Word,completion=Size --chat-template template";

#[test]
fn a_table_is_shown_learned_measured_and_asked_about() {
    let place = Workplace::new();
    std::fs::write(place.path("sizes.csv"), "Word;Size\nant;s\nox;L\n").unwrap();
    std::fs::write(place.path("template"), TEMPLATE).unwrap();
    let output = |words: &str| {
        let ended = place.start_exactly(words).wait();
        assert_eq!(ended.code, Some(0), "{}", ended.stderr);
        ended.stdout
    };
    place.assert_mistake("data sizes.csv", 1, "Word");
    assert!(output(&format!("data sizes.csv {READING}")).contains("ant=⟦s;⟧"));
    let preview: Value =
        output(&format!("data sizes.csv {READING} --show 9 --json")).parse().unwrap();
    assert_eq!(preview["shown"][1]["has_loss"], json!([false, false, false, true, true]));
    assert_eq!(
        (&preview["records"], &preview["samples"]["tokens_with_loss"]),
        (&json!(2), &json!(4))
    );

    let train = format!("train --data sizes.csv --val-data sizes.csv {READING} --lr 0.02 --json");
    output(&format!("{train} --layers 1 --width 16 --context 16 --epochs 2 --export base"));
    let tuned = format!(
        "{train} --init base --lora 4 --epochs 150 --micro-batch 1 --ranks 2 --export tuned"
    );
    let report: Value = output(&tuned).parse().unwrap();
    let evaluation: Value =
        output(&format!("eval tuned --data sizes.csv {READING} --json")).parse().unwrap();
    let loss = evaluation["loss"].as_f64().unwrap();
    assert!(
        (loss - report["val_loss"].as_f64().unwrap()).abs() < 1e-5 && evaluation["tokens"] == 4
    );
    assert!((evaluation["perplexity"].as_f64().unwrap() - loss.exp()).abs() < 1e-9);

    output(&format!("{train} --init base --epochs 80 --export whole"));
    assert_eq!(output("sample whole --chat --prompt ox --tokens 1 --temperature 0"), "L\n");
    let typed = place
        .shell("printf 'ant\\n\\nox\\n' | $0 sample whole --chat --tokens 1 --temperature 0")
        .wait();
    assert!(
        typed.stdout.starts_with("s\n") && typed.stdout.lines().count() >= 2,
        "{}",
        typed.stdout
    );
    place.report("--steps 0 --export plain");
    place.assert_mistake("sample plain --chat --prompt ox", 1, "it has no chat template");
}
