//! No output can damage an input or another output, and one that cannot be written fails at once.

use crate::{TRAIN, Workplace};

#[test]
fn an_output_in_the_place_of_something_else_is_refused_before_anything_changes() {
    let place = Workplace::new();
    place.report("--steps 2 --ckpt run --export model --log log --trace trace");
    let script = "ln -s text.txt soft && ln text.txt hard && ln -s out/config.json dangling && \
                  mkdir corpus && cp text.txt corpus && echo 'steps = 2' > run.toml && \
                  mkdir pickled && echo weights > pickled/pytorch_model.bin && \
                  mkdir -p blocked/model.safetensors";
    assert_eq!(place.shell(script).wait().code, Some(0));
    let before = place.contents(".");
    let tune = "train --init model --steps 1 --data";
    for (words, expected) in [
        (format!("{TRAIN} --trace text.txt"), "needs that path for its data"),
        (format!("{TRAIN} --log corpus/../soft --ranks 2"), "needs that path for its data"),
        (format!("{TRAIN} --log hard"), "needs that path for its data"),
        (format!("{tune} corpus --trace corpus/text.txt"), "something else than a trace"),
        (format!("{tune} corpus --log corpus/text.txt"), "something else than a log"),
        (format!("{tune} text.txt --trace model/model.safetensors"), "in the init folder"),
        (format!("{tune} text.txt --log model/generation_config.json"), "in the init folder"),
        (format!("{TRAIN} --config run.toml --log run.toml"), "something else than a log"),
        (format!("{TRAIN} --trace log"), "something else than a trace"),
        (format!("{TRAIN} --log new --trace ./new"), "needs that path for its trace"),
        (format!("{TRAIN} --log new --ckpt new/run"), "needs that path for its ckpt"),
        (format!("{TRAIN} --log run/step-00000002/manifest.dkpt"), "one step of a run"),
        (format!("{TRAIN} --export run/step-00000002"), "one step of a run"),
        (format!("{TRAIN} --ckpt run --log run/step-00000004"), "in the ckpt folder"),
        (format!("{TRAIN} --export out --trace dangling"), "in the export folder"),
        (format!("{TRAIN} --export run"), "the checkpoints of another run"),
        (format!("{TRAIN} --export pickled"), "pytorch_model.bin is another model"),
        (format!("{TRAIN} --export blocked"), "its model.safetensors is a folder"),
        ("train --data text.txt --export model".into(), "model.safetensors is another model"),
        (format!("{TRAIN} --export /proc/self"), "cannot write in /proc/self"),
        (format!("{TRAIN} --ckpt /proc/self --ranks 2"), "cannot write in /proc/self"),
    ] {
        place.assert_mistake(&words, 1, expected);
        assert!(place.contents(".") == before, "{words}");
    }
}

#[test]
fn an_export_with_no_room_fails_before_the_first_step() {
    let place = Workplace::new();
    // This puts the tokens in the cache, for which there would be no room either.
    place.report("--steps 0");
    let script = format!("ulimit -f 8; exec \"$0\" {TRAIN} --steps 1000000 --export out");
    place.shell(&script).wait().assert_failed("cannot write in out: File too large");
}

#[test]
fn a_run_replaces_its_own_outputs_even_when_they_share_a_folder() {
    let place = Workplace::new();
    let words = "--ckpt run --export run --log run/log --trace run/trace --ranks 2";
    place.report(&format!("--steps 2 {words}"));
    let hash = place.hash(&format!("--steps 4 {words}"));
    assert_eq!(
        place.start_exactly("train --data text.txt --init run --steps 0 --json").wait().report()["weights_hash"],
        hash
    );
    let trace = std::fs::read_to_string(place.path("run/trace")).unwrap();
    assert!(trace.parse::<serde_json::Value>().unwrap()["traceEvents"].is_array());
}

#[test]
fn a_model_from_elsewhere_is_not_replaced_by_its_fine_tuned_twin() {
    let place = Workplace::new();
    place.report("--steps 2 --export base");
    // As transformers saves it, with no step.
    place.shell("cp -r base theirs").wait();
    let path = place.path("theirs/model.safetensors");
    let weights: std::collections::BTreeMap<String, dist_ckpt::ndarray::ArrayD<f32>> =
        dist_ckpt::load(&path).unwrap();
    dist_ckpt::save(&path, &weights).unwrap();
    let tune = "train --data text.txt --init base --steps 1 --json --export";
    place.assert_mistake(&format!("{tune} theirs"), 1, "another model of the same size");
    for _ in 0..2 {
        place.start_exactly(&format!("{tune} ours")).wait().report();
    }
}

#[test]
fn an_export_leaves_one_set_of_weights_and_hides_no_newer_step() {
    let place = Workplace::new();
    let sample = |path: &str| {
        let ended = place.start_exactly(&format!("sample {path} --tokens 40")).wait();
        assert_eq!(ended.code, Some(0), "{}", ended.stderr);
        ended.stdout
    };
    place.report("--steps 1 --export out");
    let script = "\"$0\" ckpt convert single/model.safetensors out/model.safetensors.index.json";
    place.shell(&format!("cp -r out single; {script}")).wait();
    assert!(!place.path("out/model.safetensors").exists());
    assert_eq!(sample("out"), sample("single"));
    place.report("--steps 2 --ckpt out --export out");
    let names = place.contents("out").into_iter().map(|(name, _)| name);
    assert_eq!(
        Vec::from_iter(names.filter(|it| it.contains("safetensors"))),
        ["out/model.safetensors"]
    );

    place.report("--steps 40 --lr 0.01 --ckpt out");
    assert_eq!(sample("out"), sample("out/step-00000040"));
    place.assert_mistake("train --data text.txt --init out", 1, "older than step 40");
}
