use serde_json::Value;

use super::{Place, assert_near};
use crate::assert_fails;

/// The held-out answers are of other letters, so their loss falls at first and then rises.
fn place() -> Place {
    let place = Place::new();
    place.put("held.jsonl", super::chats(100..106).replace("ab", "xyzw"));
    place
}

const RUN: &str = "val-data=@held.jsonl lr=0.01 batch=4 eval-every=2";

#[test]
fn a_run_stops_when_its_patience_ends_and_leaves_the_best_weights_however_it_was_resumed() {
    let place = place();
    place.run(&format!("{RUN} steps=40 log=@log"), 1);
    let log = std::fs::read_to_string(place.path("log")).unwrap();
    let losses = Vec::from_iter(
        log.lines().filter_map(|line| line.parse::<Value>().unwrap()["val_loss"].as_f64()),
    );
    let is_beaten = |at: usize| losses[at + 1..][..3].iter().any(|&later| later < losses[at]);
    let best = (0..losses.len())
        .find(|&at| losses[..at].iter().all(|&it| it > losses[at]) && !is_beaten(at))
        .unwrap();
    let best_step = 2 * (best as u64 + 1);
    let expected = place.run(&format!("{RUN} steps={best_step}"), 1).weights_hash;

    let words = format!("{RUN} patience=3 keep-best=true ckpt=@run tensorboard=@curves");
    place.run(&format!("{words} steps={}", best_step + 2), 2);
    for ranks in [3, 1] {
        let report = place.run(&format!("{words} steps=40 export=@tuned"), ranks);
        assert_eq!(
            (report.steps, report.stopped_early, report.interrupted),
            (best_step + 6, true, false)
        );
        assert_eq!((report.best_step, report.val_loss), (Some(best_step), Some(losses[best])));
        assert_eq!(report.weights_hash, expected);
    }
    for model in ["tuned", "run/best"] {
        assert_near(place.loss(model), losses[best], 1e-6);
    }
    assert!(place.loss("run") > losses[best]);
    assert_eq!(place.path("curves").read_dir().unwrap().count(), 3);

    for step in dist_ckpt::Directory::new(place.path("run")).steps().unwrap() {
        std::fs::remove_dir_all(place.path(format!("run/step-{step:08}"))).unwrap();
    }
    assert_fails(place.try_run(&format!("{words} steps=4"), 2), "left from an earlier run");
}

#[test]
fn a_share_is_held_out_only_if_that_is_asked_for() {
    let place = place();
    let samples = |report: &dist_recipes::DataSummary| report.samples.unwrap().samples;
    let all = place.run("steps=1", 1);
    assert_eq!((samples(&all.data), all.val_loss), (21, None));
    let split = place.run("steps=1 val-share=0.2", 1);
    assert_eq!((samples(&split.data), samples(&split.val_data.unwrap())), (17, 4));
    assert!(split.val_loss.is_some());
    assert_fails(place.try_run("patience=1", 1), "give val-data or val-share");
    assert_fails(
        place.try_run("val-share=0.2 steps=4 patience=1", 1),
        "they need eval-every or epochs",
    );
    assert_fails(place.try_run("val-share=0.2 keep-best=true", 1), "it needs a ckpt folder");
}
