use crate::Workplace;

#[test]
fn an_export_is_fine_tuned_on_processes_and_then_sampled() {
    let place = Workplace::new();
    let base = place.report("--steps 3 --export Base");
    let tune = |words: &str| {
        let words =
            format!("train --json --data text.txt --init Base --context 6 --steps 3 {words}");
        place.start_exactly(&words).wait().report()["weights_hash"].take()
    };
    let tuned = tune("--ranks 2 --zero 3 --ckpt run --export tuned");
    assert!(tuned == tune("") && tuned != base["weights_hash"]);

    let sample = |words: &str| {
        let ended = place.start_exactly(&format!("sample {words} --prompt -12 --tokens 30")).wait();
        assert_eq!((ended.code, &ended.stderr[..]), (Some(0), ""), "{words}");
        ended.stdout
    };
    let text = sample("run");
    assert!(text.starts_with("-12") && text.len() >= 34, "{text}");
    assert_eq!(sample("tuned --threads 1"), text);
    assert_ne!(sample("tuned --seed 1"), text);
    assert_eq!(sample("tuned --top-k 1"), sample("tuned --temperature 0"));
}

#[test]
fn each_mistake_with_a_model_gets_one_line_and_its_exit_code() {
    let place = Workplace::new();
    place.report("--steps 0 --export base");
    std::fs::create_dir(place.path("bert")).unwrap();
    std::fs::write(place.path("bert/config.json"), r#"{"model_type": "bert"}"#).unwrap();
    for (words, code, expected) in [
        ("--init bert --ranks 2", 1, "`bert` is not supported"),
        ("--init owner/model", 1, "HF_HUB_OFFLINE"),
        ("--init ./model", 1, "./model: "),
        ("--export bert --ranks 2", 1, "bert/config.json: the export would overwrite it"),
        ("--init base --context 9", 2, "context: expected 1 to the model's 8 positions, got 9"),
        ("--init base --ranks 3 --tensor 3", 2, "heads: expected a multiple of the 3"),
        ("--init base --width 32", 2, "config.json sets them"),
        ("--init base --dropout 1", 2, "dropout: expected"),
        ("--init base --export ./base/", 2, "it would overwrite the init folder"),
    ] {
        place.assert_mistake(&format!("train --data text.txt {words}"), code, expected);
    }
    for (words, code, expected) in [
        ("sample bert", 1, "`bert` is not supported"),
        ("sample missing", 1, "missing"),
        ("sample text.txt", 1, "text.txt"),
        ("sample base/model.safetensors", 1, "neither a language model's checkpoint nor a folder"),
        ("sample base --temperature -1", 2, "temperature: expected"),
        ("sample base --threads 9999", 2, "threads: expected"),
    ] {
        place.assert_mistake(words, code, expected);
    }
}
