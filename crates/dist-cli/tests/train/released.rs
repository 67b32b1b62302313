//! A run that the first release saved. Every release must resume it: never write it again.

use std::fs;
use std::path::Path;

use crate::Workplace;

/// It has every kind of state: sharded moments, a loss scale, residuals and PowerSGD's factors.
const TRAIN: &str = "train --data text.txt --layers 1 --width 8 --heads 2 --context 4 --batch 8 \
                     --lr 0.05 --precision f16 --compress powersgd:1 --ranks 2 --zero 1 \
                     --config config.toml --ckpt run --json";

#[test]
fn a_run_of_the_first_release_resumes_whole() {
    let (place, step) = (Workplace::new(), "run/step-00000006");
    fs::create_dir_all(place.path(step)).unwrap();
    let saved = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(step);
    for file in saved.read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), place.path(step).join(file.file_name())).unwrap();
    }
    fs::write(place.path("config.toml"), "compression.warmup-steps = 1").unwrap();
    let sampled = place.start_exactly("sample run --prompt 7 --tokens 3").wait();
    assert_eq!(sampled.code, Some(0), "{}", sampled.stderr);

    let until = |steps| place.start_exactly(&format!("{TRAIN} --steps {steps}")).wait().report();
    let hash = "2d55cae17a00628b9a7cf64b22b2ae97b334c392e41c91e6280a6780bbc4f5d2";
    assert_eq!(until(6)["weights_hash"], hash);
    // What that release reached without a break. It depends on all the rest of the state.
    let loss = until(10)["val_loss"].as_f64().unwrap();
    assert!((loss - 3.226_569).abs() < 1e-3, "{loss}");
}
