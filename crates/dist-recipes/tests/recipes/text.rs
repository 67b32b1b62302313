use std::fs;

use crate::{assert_fails, run, small_gpt};

fn hash_of(bytes: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    run(small_gpt(file.path()), 1).unwrap().weights_hash
}

#[test]
fn how_a_text_was_saved_does_not_change_the_run() {
    let text = "Grüße, мир, 世界, مرحبا 🦀\n\n".repeat(5);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| Vec::from_iter(windows.encode_utf16().flat_map(bytes));
    let expected = hash_of(text.as_bytes());
    for saved in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(hash_of(&saved), expected);
    }
    let latin1 = b"Gr\xfc\xdfe\n".repeat(20);
    assert_ne!(hash_of(&latin1), expected);
}

#[test]
fn a_folder_is_its_text_files_in_path_order() {
    let folder = tempfile::tempdir().unwrap();
    let (first, second) = ("first ".repeat(20), "second ".repeat(20));
    for (path, content) in [
        ("b.txt", &second[..]),
        ("a/deep.md", &first),
        ("a/picture.png", "\0binary"),
        (".git/config", "hidden"),
        ("target/CACHEDIR.TAG", "a cache"),
    ] {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    std::os::unix::fs::symlink(folder.path(), folder.path().join("loop")).unwrap();
    assert_eq!(
        run(small_gpt(folder.path()), 2).unwrap().weights_hash,
        hash_of((first + &second).as_bytes())
    );
}

#[test]
fn the_held_out_tenth_is_validated_and_never_trained_on() {
    let report = |tail: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "abcdefghi".repeat(10) + tail).unwrap();
        let mut config = small_gpt(file.path());
        (config.steps, config.batch, config.train.lr) = (60, 16, 0.02);
        run(config, 1).unwrap()
    };
    let (alike, unlike) = (report("abcdefghia"), report("zyxwvutsrq"));
    assert_eq!(alike.weights_hash, unlike.weights_hash);
    assert!(alike.val_loss < Some(0.1) && unlike.val_loss > Some(4.0), "{alike:?} {unlike:?}");
    assert!(alike.sample.unwrap().starts_with("iabcdefghi"));
}

#[test]
fn the_shortest_text_that_is_allowed_trains() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "x".repeat(89)).unwrap();
    assert_fails(
        run(small_gpt(file.path()), 1),
        "the text has 89 bytes, and a context of 8 needs 90",
    );
    fs::write(&file, "x".repeat(90)).unwrap();
    assert!(run(small_gpt(file.path()), 3).unwrap().val_loss.is_some());
}

#[test]
fn ranks_with_different_dropout_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "abcdefghi".repeat(20)).unwrap();
    let result = dist_comm::run_ranks(2, &Default::default(), |group| {
        let mut config = small_gpt(file.path());
        config.dropout = Some([0.1, 0.2][group.rank()]);
        dist_recipes::Recipe::load(config)?.run(&group, &false.into(), &mut |_| Ok(()))
    });
    assert_fails(result, "is of another run: `dropout` is 0.");
}
