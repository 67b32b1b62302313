//! A fine-tuning run that version 0.1.0 saved at step 2. Never write it again.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use dist_recipes::{Config, Recipe};
use tempfile::TempDir;

use crate::{assert_fails, gzip, run, small_gpt};

fn copy_fixture(name: &str, data: &Path) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(name);
    fs::create_dir_all(data.join(name)).unwrap();
    for file in fixture.read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), data.join(name).join(file.file_name())).unwrap();
    }
}

/// The run's files. That version read each of them otherwise, the model's own among them.
fn saved_run() -> (TempDir, Config) {
    let place = tempfile::tempdir().unwrap();
    let data = place.path().join("data");
    copy_fixture("model", &data);
    copy_fixture("run/step-00000002", &data);
    let geese = format!("\u{feff}{}", "the geese\r\n".repeat(5));
    let utf16_and_a_half = geese.encode_utf16().flat_map(u16::to_le_bytes).chain([b'\n']);
    fs::create_dir(place.path().join("elsewhere")).unwrap();
    for (name, content) in [
        ("a.txt", "<user>the fox\n".repeat(5).into_bytes()),
        ("b.txt", utf16_and_a_half.collect()),
        ("c.txt.gz", gzip(&b"packed words\n".repeat(5))),
        ("d.txt", b"one\0zero among many other letters\n".into()),
        ("log.jsonl", b"{\"step\":1,\"seconds\":0.1}\n".into()),
        ("../elsewhere/e.txt", b"linked words\n".repeat(5)),
    ] {
        fs::write(data.join(name), content).unwrap();
    }
    symlink("../elsewhere", data.join("linked")).unwrap();
    symlink("a.txt", data.join("twin.txt")).unwrap();

    let mut config = Config::default();
    config.init = Some(data.join("model"));
    config.ckpt = Some(data.join("run"));
    config.log = Some(data.join("log.jsonl"));
    config.data = data;
    config.batch = 4;
    config.ckpt_keep = 1;
    config.sample_tokens = 0;
    config.train.micro_batch = 2;
    config.train.lr = 0.05;
    (place, config)
}

#[test]
fn a_run_of_the_first_release_goes_on_with_the_tokens_that_it_began_with() {
    let (_place, mut config) = saved_run();
    let mut until = |steps, ranks| {
        config.steps = steps;
        let summary = Recipe::load(config.clone()).unwrap().data_summary().to_string();
        assert!(summary.contains("begun by distkit 0.1.0"), "{summary}");
        assert!(summary.contains("c.txt.gz: the run began without it"), "{summary}");
        run(config.clone(), ranks).unwrap()
    };
    let hash = "6816477f1cc71fcd720a515b1b6da071ab5ad35786555b97fe7e3152a3d44fc6";
    assert_eq!(until(2, 1).weights_hash, hash);
    until(4, 2);
    // What that version reached without a break.
    let loss = until(6, 1).val_loss.unwrap();
    assert!((loss - 3.399_765_58).abs() < 1e-5, "{loss}");
}

#[test]
fn a_run_of_the_first_release_whose_data_has_changed_is_refused() {
    let (_place, config) = saved_run();
    fs::write(config.data.join("more.txt"), "more words").unwrap();
    assert_fails(run(config, 1), "the checkpoint is of another run: `data`");
}

#[test]
fn a_new_run_is_not_taken_for_an_old_one_when_its_data_gains_a_packed_file() {
    let place = tempfile::tempdir().unwrap();
    fs::write(place.path().join("a.txt"), "plain words\n".repeat(10)).unwrap();
    let mut config = small_gpt(place.path());
    config.ckpt = Some(place.path().join("run"));
    run(config.clone(), 1).unwrap();
    fs::write(place.path().join("b.txt.gz"), gzip(b"packed words\n")).unwrap();
    assert_fails(run(config, 1), "the checkpoint is of another run: `data`");
}
