//! Parameter groups, frozen weights and Muon, from the command line.

use std::os::unix::fs::MetadataExt;

use dist_ckpt::Checkpoint;

use crate::{TRAIN, Workplace};

#[test]
fn frozen_weights_stay_are_saved_once_and_may_be_thawed() {
    let place = Workplace::new();
    let run = "--ckpt run --ckpt-every 2 --ckpt-keep 9";
    let frozen = "--train-only h.1,ln_f --freeze *.bias --ranks 2 --zero 1 --steps 4 --json";
    let ended = place.start(&format!("{run} {frozen}")).wait();
    ended.report();
    assert!(ended.stderr.contains("training 3,120 of 10,816 parameters"), "{}", ended.stderr);
    let step = |step: u64| place.path(&format!("run/step-{step:08}"));
    let weights =
        |at: u64, name: &str| Checkpoint::open(step(at)).unwrap().tensor::<f32>(name).unwrap();
    for (name, moves) in
        [("wte.weight", false), ("h.1.mlp.c_fc.bias", false), ("h.1.mlp.c_fc.weight", true)]
    {
        let name = format!("model.{name}");
        assert_eq!(weights(0, &name) != weights(4, &name), moves, "{name}");
    }
    let files = step(4).read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap());
    let shared: u64 = files.filter(|file| file.nlink() == 3).map(|file| file.len()).sum();
    assert!(shared > 4 * (10_816 - 3_120), "{shared}");
    let sampled = place.start_exactly("sample run --prompt 7 --tokens 3").wait();
    assert_eq!(sampled.code, Some(0), "{}", sampled.stderr);

    place.report(&format!("{run} --steps 6"));
    assert_ne!(weights(4, "model.wte.weight"), weights(6, "model.wte.weight"));
    place.assert_mistake(&format!("{TRAIN} --freeze h.2"), 2, "pattern `h.2`: it matches none");
}

#[test]
fn muon_with_groups_and_a_cooldown_has_one_hash_on_any_layout() {
    let place = Workplace::new();
    std::fs::write(place.path("groups.toml"), "[[groups]]\npaths = ['wpe']\nlr-factor = 3\n")
        .unwrap();
    let plain =
        "--optimizer muon --weight-decay 0.1 --decay wsd --decay-steps 6 --cooldown-steps 4";
    let run = format!("{plain} --config groups.toml");
    let alone = place.hash(&format!("{run} --steps 6 --log log"));
    assert_eq!(place.log("lr"), [1e-3, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4]);
    place.report(&format!("{run} --steps 3 --ckpt run --ranks 3 --zero 3"));
    assert_eq!(place.hash(&format!("{run} --steps 6 --ckpt run --ranks 2 --stages 2")), alone);
    assert_ne!(place.hash(&format!("{plain} --steps 6")), alone);
}
