//! A run does on a store all that it does in a folder.

use super::seaweed::Seaweed;
use super::{KEY_ID, SECRET_KEY, User};

const RUN: &str = "s3://bucket/run";

#[test]
#[ignore = "system: needs SeaweedFS"]
fn a_run_resumes_on_other_layouts_keeps_its_best_and_exports() {
    let server = Seaweed::new();
    let user = User::at(server.port);
    // Training makes this text less likely, so the best step is an early one and must be read back.
    std::fs::write(user.place.path("other.txt"), "ABCDEFGHIJKLMNOPQRSTUVWXYZ".repeat(3)).unwrap();
    let options = "--val-data other.txt --eval-every 2 --keep-best --ckpt-every 4";
    let straight =
        user.train(&format!("{options} --steps 12 --ckpt run --export model")).wait().report();
    assert_ne!(straight["best_step"], 12);

    let train = |words: &str| {
        user.train(&format!("{options} --ckpt {RUN}/ --export s3://bucket/model {words}")).wait()
    };
    train("--steps 4 --ranks 2").report();
    train("--steps 8 --ranks 3 --zero 3").report();
    let resumed = train("--steps 12 --ranks 2 --stages 2 --log log").report();
    assert_eq!(user.place.log("step"), [9.0, 10.0, 11.0, 12.0]);
    for field in ["weights_hash", "val_loss", "best_step"] {
        assert_eq!(resumed[field], straight[field], "{field}");
    }
    assert!(!user.place.path("s3:").exists());
    assert_eq!(user.sound_steps(RUN), [8, 12]);
    assert_eq!(user.sound_steps(&format!("{RUN}/best")), user.place.saved("run/best"));
    assert!(server.list("run").iter().all(|name| !name.starts_with('.')));

    let exported = user.place.contents("model");
    assert_eq!(server.list("model").len(), exported.len());
    assert!(exported.iter().all(|(key, bytes)| server.read(key) == *bytes));

    // A step that another tool copies to a disk is a checkpoint there.
    std::fs::create_dir(user.place.path("copy")).unwrap();
    for name in server.list("run/step-00000012") {
        let bytes = server.read(&format!("run/step-00000012/{name}"));
        assert!(
            [KEY_ID, SECRET_KEY].iter().all(|it| !String::from_utf8_lossy(&bytes).contains(it))
        );
        std::fs::write(user.place.path("copy").join(name), bytes).unwrap();
    }
    user.output("ckpt convert copy copy.safetensors");
    user.output(&format!("ckpt convert {RUN} s3://bucket/a+b%20é/last.safetensors"));
    user.output("ckpt convert s3://bucket/a+b%20é/last.safetensors back.safetensors");
    assert!(
        user.place.contents("copy.safetensors")[0].1
            == user.place.contents("back.safetensors")[0].1
    );
    let sample = |path| user.output(&format!("sample {path} --tokens 8"));
    assert_eq!(sample(RUN), sample("run"));

    user.start("sample s3://bucket/model").wait().assert_failed("copy it there");
    user.start("ckpt inspect s3://bucket/typo").wait().assert_failed("no such object");
    user.start("ckpt inspect s3://typo/run").wait().assert_failed("NoSuchBucket");
    user.train(&format!("--ckpt {RUN}/step-00000012")).wait().assert_failed("one step of a run");
    user.train(&format!("--export {RUN}")).wait().assert_failed("checkpoints of another run");
    user.start("train --data text.txt --layers 1 --export s3://bucket/model")
        .wait()
        .assert_failed("is another model");
    let stranger = User::at(server.port).with("AWS_SECRET_ACCESS_KEY", "wrong");
    stranger.train(&format!("--ckpt {RUN}")).wait().assert_failed("403 Forbidden");
}
