//! Runs that releases saved, one for each version of the format. Every later release must resume
//! them: never write them again.

use std::fs;
use std::path::Path;

use crate::Workplace;

/// What all the runs have in common.
const TRAIN: &str = "train --data text.txt --layers 1 --width 8 --heads 2 --context 4 --batch 8 \
                     --lr 0.05 --ranks 2 --zero 1 --ckpt run --json";

/// A folder whose `run` holds step 6 of the fixture.
fn with_saved_run(version: &str) -> Workplace {
    let place = Workplace::new();
    let step = "run/step-00000006";
    fs::create_dir_all(place.path(step)).unwrap();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    for file in fixtures.join(version).join(step).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), place.path(step).join(file.file_name())).unwrap();
    }
    place
}

/// `later_loss` is what the release reached at step 10 without a break. It depends on all the rest
/// of the state.
fn assert_resumes(place: &Workplace, options: &str, hash: &str, later_loss: f64) {
    let sampled = place.start_exactly("sample run --prompt 7 --tokens 3").wait();
    assert_eq!(sampled.code, Some(0), "{}", sampled.stderr);
    let until =
        |steps| place.start_exactly(&format!("{TRAIN} {options} --steps {steps}")).wait().report();
    assert_eq!(until(6)["weights_hash"], hash);
    let loss = until(10)["val_loss"].as_f64().unwrap();
    assert!((loss - later_loss).abs() < 1e-3, "{loss}");
}

/// It has sharded moments, a loss scale, residuals and PowerSGD's factors.
#[test]
fn a_run_of_the_first_release_resumes_whole() {
    let place = with_saved_run("v1");
    fs::write(place.path("config.toml"), "compression.warmup-steps = 1").unwrap();
    let options = "--precision f16 --compress powersgd:1 --config config.toml";
    let hash = "2d55cae17a00628b9a7cf64b22b2ae97b334c392e41c91e6280a6780bbc4f5d2";
    assert_resumes(&place, options, hash, 3.226_569);
}

/// It has frozen weights in shards that are linked from an earlier step, and the state of two
/// update rules.
#[test]
fn a_run_in_format_version_2_resumes_whole() {
    let options = "--precision bf16 --dropout 0.1 --optimizer muon --decay wsd --decay-steps 10 \
                   --train-only h.*,ln_f --ckpt-every 3";
    let hash = "8926c2a252f805df8f7d1a8502a5207d5ec9f8ec644c46443f218444dcc106b4";
    assert_resumes(&with_saved_run("v2"), options, hash, 5.479_202);
}
