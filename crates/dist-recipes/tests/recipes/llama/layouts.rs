use super::{Place, assert_near};

/// Two epochs, whose last batches are short.
const RUN: &str = "epochs=2 batch=14 micro-batch=2 lr=0.01 dropout=0.1 val-data=@held.jsonl";
const KINDS: [&str; 2] = ["", "lora=3 lora-dropout=0.2"];

#[test]
fn every_layout_and_a_resume_on_another_give_the_bits_of_one_rank() {
    let place = Place::new();
    for (index, kind) in KINDS.into_iter().enumerate() {
        let outcome = |words: &str, ranks| {
            let report = place.run(&format!("{RUN} {kind} {words}"), ranks);
            (report.steps, report.weights_hash, report.val_loss)
        };
        let alone = outcome("", 1);
        assert_eq!(alone.0, 4);
        for (words, ranks) in [
            ("threads=3 recompute=true", 1),
            ("", 3),
            ("stages=2 zero=1", 4),
            ("stages=2 zero=3 schedule=zero-bubble", 4),
            ("stages=3 schedule=interleaved zero=2", 3),
            ("sync=server", 3),
        ] {
            assert_eq!(outcome(words, ranks), alone, "{kind} {words}");
        }
        outcome(&format!("ckpt=@run{index} epochs=0.5 zero=3"), 2);
        assert_eq!(outcome(&format!("ckpt=@run{index} stages=2"), 4), alone, "{kind}");
        assert_eq!(
            outcome("precision=bf16", 1),
            outcome("precision=bf16 stages=2 zero=2", 4),
            "{kind}"
        );
    }
}

#[test]
fn splitting_the_layers_changes_only_the_rounding() {
    let place = Place::new();
    for kind in KINDS {
        let run = |words: &str, ranks| {
            place.run(&format!("{RUN} {kind} optimizer=sgd lr=0.5 {words}"), ranks)
        };
        let whole = run("", 1).val_loss.unwrap();
        let split = run("tensor=2", 2);
        assert!(whole < place.loss("model") - 0.1, "{kind}");
        assert_near(split.val_loss.unwrap(), whole, 1e-5);
        assert_eq!(run("tensor=2 zero=1", 4).weights_hash, split.weights_hash);
    }
    crate::assert_fails(
        place.try_run("tensor=4", 4),
        "heads of keys and values: expected a multiple of the 4",
    );
}
