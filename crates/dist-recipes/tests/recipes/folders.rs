//! Which of the files under a data folder are read, and what is said about the others.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use dist_recipes::{Config, Recipe};
use serde_json::json;
use tempfile::TempDir;

use crate::{assert_fails, assert_trains_on, gzip, run, small_gpt, zstd};

/// A scratch folder, whose `data` is trained on.
struct Place(TempDir);

impl Place {
    /// With `data/a.txt` in it.
    fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        place.put("data/a.txt", text("a"));
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        symlink(target, self.path(name)).unwrap();
    }

    fn config(&self) -> Config {
        let mut config = small_gpt(&self.path("data"));
        config.sample_tokens = 0;
        config
    }
}

fn text(name: &str) -> String {
    (0..12).map(|line| format!("{name} has line {line}\n")).collect()
}

/// `expected` has every name that is left out, in order, each with a part of its reason.
#[track_caller]
fn assert_leaves_out(config: Config, expected: &[(&str, &str)]) {
    let data = config.data.clone();
    let recipe = Recipe::load(config).unwrap();
    let left_out = &recipe.data_summary().left_out;
    assert_eq!(left_out.len(), expected.len(), "{left_out:#?}");
    for (entry, (name, reason)) in left_out.iter().zip(expected) {
        assert!(entry.path == data.join(name) && entry.reason.contains(reason), "{left_out:#?}");
    }
}

#[test]
fn links_are_followed_and_each_file_is_read_once() {
    let place = Place::new();
    place.put("elsewhere/deep/b.txt", text("b"));
    place.put("c.txt", text("c"));
    place.put("unrelated.txt", text("unrelated"));
    place.link("data/b", "../elsewhere");
    place.link("data/c.txt", "../c.txt");
    place.link("data/d", "b/deep");
    place.link("data/e.txt", "a.txt");
    fs::hard_link(place.path("c.txt"), place.path("data/f.txt")).unwrap();
    place.link("data/gone", "missing");
    place.link("data/itself", "itself");
    place.link("data/up", "..");
    place.link("elsewhere/deep/back", "../../data");
    assert_trains_on(place.config(), (text("a") + &text("b") + &text("c")).as_bytes());
    let expected = [
        ("b/deep/back", "data again"),
        ("d", "b/deep again"),
        ("e.txt", "a.txt again"),
        ("f.txt", "c.txt again"),
        ("gone", "leads nowhere"),
        ("itself", "leads nowhere"),
        ("up", "a folder that it lies in"),
    ];
    assert_leaves_out(place.config(), &expected);
}

#[test]
fn packed_text_is_read_whatever_its_name() {
    let place = Place::new();
    let windows = format!("\u{feff}{}", text("é").replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    place.put("data/a.txt.zst", zstd(text("a").as_bytes()));
    place.put("data/b.txt.gz", [gzip(text("b").as_bytes()), gzip(text("c").as_bytes())].concat());
    place.put("data/d", [zstd(text("d").as_bytes()), zstd(text("e").as_bytes())].concat());
    place.put("data/f.gz", gzip(&utf16));
    place.put("data/g.gz", text("g"));
    let all = ["a", "b", "c", "d", "e", "é", "g"].map(text).concat();
    assert_trains_on(place.config(), all.as_bytes());
    assert_leaves_out(place.config(), &[("a.txt.zst", "a.txt again, packed")]);
    assert_trains_on(small_gpt(&place.path("data/f.gz")), text("é").as_bytes());
}

#[test]
fn a_packed_file_that_is_cut_short_or_unpacks_too_far_is_refused() {
    for pack in [gzip, zstd] {
        let place = Place::new();
        let whole = pack(text("b").as_bytes());
        place.put("data/b", &whole[..whole.len() - 5]);
        assert_fails(Recipe::load(place.config()), "data/b: ");
    }
    // Each of these is within the limit, and the two together are not.
    let place = Place::new();
    let forty_mib = zstd(&vec![b'x'; 1 << 20]).repeat(40);
    place.put("data/b.zst", &forty_mib);
    place.put("data/c.zst", &forty_mib);
    assert_fails(Recipe::load(place.config()), "c.zst: packed files may unpack to 100 times");
}

#[test]
fn a_stray_zero_byte_does_not_make_a_text_binary() {
    let place = Place::new();
    let early = b"one\0zero in a line\n".to_vec();
    let late = (text("late").repeat(400) + "\0").into_bytes();
    let latin1 = b"Gr\xfc\xdfe\0 aus dem Norden\n".to_vec();
    for (name, content) in [("data/b", &early), ("data/c", &late), ("data/d", &latin1)] {
        place.put(name, content);
    }
    assert_trains_on(place.config(), &[text("a").into_bytes(), early, late, latin1].concat());
}

#[test]
fn whatever_is_not_text_is_named() {
    let place = Place::new();
    // Far less than a tenth of it is zeros.
    let mut tar = vec![0; 512];
    tar[257..262].copy_from_slice(b"ustar");
    tar.extend(text("archived").repeat(100).bytes());
    place.put("data/.git/config", "hidden");
    place.put("data/b.tar.gz", gzip(&tar));
    place.put("data/c.bz2", b"BZh91AY&SY\xc1\xc0\x80\xe2");
    place.put("data/d.bin", Vec::from_iter((0..=255).cycle().take(1000)));
    place.put("data/e.pickle", [b"\x80\x04\x95\x10\0\0", text("pickled").as_bytes()].concat());
    place.put("data/f.txt", Vec::from_iter(text("f").encode_utf16().flat_map(u16::to_le_bytes)));
    place.put("data/g.txt", "version https://git-lfs.github.com/spec/v1\n");
    assert!(Command::new("mkfifo").arg(place.path("data/pipe")).status().unwrap().success());
    place.put("data/target/CACHEDIR.TAG", "a cache");
    assert_trains_on(place.config(), text("a").as_bytes());
    let expected = [
        (".git", "hidden"),
        ("b.tar.gz", "format tar"),
        ("c.bz2", "format bz2"),
        ("d.bin", "binary"),
        ("e.pickle", "binary"),
        ("f.txt", "UTF-16 with no byte-order mark"),
        ("g.txt", "Git LFS pointer"),
        ("pipe", "a pipe"),
        ("target", "cache"),
    ];
    assert_leaves_out(place.config(), &expected);
    assert_fails(Recipe::load(small_gpt(&place.path("data/b.tar.gz"))), "format tar");
}

#[test]
fn the_summary_has_the_counts_and_names_the_first_few_that_were_left_out() {
    use std::os::unix::ffi::OsStrExt;

    let place = Place::new();
    place.put("data/b.gz", gzip(b"five\n"));
    place.put("data/.hidden", "");
    for index in 0..9 {
        place.put(&format!("data/c{index}"), "\0");
    }
    fs::write(place.path("data").join(std::ffi::OsStr::from_bytes(b"b\n\xff")), "\0").unwrap();
    let recipe = Recipe::load(place.config()).unwrap();
    let bytes = text("a").len() + 5;

    let shown = recipe.data_summary().to_string();
    let lines: Vec<_> = shown.lines().collect();
    assert_eq!(lines[0], format!("read 2 files: {bytes} bytes, {bytes} tokens"));
    assert!(lines[1].contains("b\u{fffd}\u{fffd}: it is binary"), "{shown}");
    assert!(lines[8].contains("c6: it is binary"), "{shown}");
    assert_eq!(lines[9..], ["left out 3 more"]);

    let mut summary = serde_json::to_value(recipe.data_summary()).unwrap();
    let left_out = summary["left_out"].take();
    assert_eq!(left_out.as_array().unwrap().len(), 11);
    assert_eq!(left_out[0], json!({"path": place.path("data/.hidden"), "reason": "it is hidden"}));
    let counts =
        json!({"files": 2, "bytes": bytes, "tokens": bytes, "left_out": null, "notes": []});
    assert_eq!(summary, counts);
}

#[test]
fn a_runs_outputs_are_never_its_data_however_they_are_spelled() {
    let place = Place::new();
    place.link("alias", "data");
    place.link("log", "data/log.jsonl");
    place.link("data/shortcut", "out/config.json");
    let mut config = place.config();
    config.ckpt = Some(place.path("alias/run"));
    config.export = Some(place.path("data/new/../out/"));
    config.log = Some(place.path("log"));
    config.trace = Some(place.path("data/./trace.json"));
    run(config.clone(), 2).unwrap();
    place.put("data/out/notes.txt", "written beside the export");
    config.steps = 4;
    let resumed = run(config.clone(), 1).unwrap();

    let mut plain = small_gpt(&place.path("data/a.txt"));
    plain.steps = 4;
    assert_eq!(resumed.weights_hash, run(plain, 1).unwrap().weights_hash);
    let expected = [
        ("log.jsonl", "this run's log"),
        ("out", "this run's export"),
        ("run", "this run's checkpoints"),
        ("shortcut", "this run's export"),
        ("trace.json", "this run's trace"),
    ];
    assert_leaves_out(config, &expected);
}

#[test]
fn what_an_earlier_run_wrote_is_not_data() {
    let place = Place::new();
    for export in ["data/out", "data"] {
        let mut earlier = place.config();
        earlier.ckpt = Some(place.path("data/run"));
        earlier.export = Some(place.path(export));
        earlier.log = Some(place.path("data/log.jsonl"));
        earlier.trace = Some(place.path("data/trace.json"));
        let report = run(earlier, 1).unwrap();
        place.put("data/report.json", serde_json::to_string(&report).unwrap());
    }
    assert_trains_on(place.config(), text("a").as_bytes());
}

#[test]
fn an_output_folder_that_holds_the_data_leaves_the_data_in() {
    for folder in ["data", ""] {
        let place = Place::new();
        let mut config = place.config();
        config.export = Some(place.path(folder));
        run(config.clone(), 1).unwrap();
        assert_trains_on(config, text("a").as_bytes());

        let mut config = place.config();
        config.ckpt = Some(place.path(folder));
        assert_eq!(Recipe::load(config).unwrap().data_summary().bytes, text("a").len());
    }
}

#[test]
fn text_that_is_linked_from_an_output_folder_stays_in() {
    let place = Place::new();
    place.put("store/texts/b.txt", text("b"));
    place.link("data/b", "../store/texts");
    let mut config = place.config();
    config.export = Some(place.path("store"));
    assert_trains_on(config, (text("a") + &text("b")).as_bytes());
}

#[test]
fn the_model_that_a_run_starts_from_is_not_data() {
    let place = Place::new();
    let mut first = place.config();
    first.export = Some(place.path("data/base"));
    run(first, 1).unwrap();
    let mut config = Config::default();
    config.data = place.path("data");
    config.init = Some(place.path("data/base"));
    assert_leaves_out(config.clone(), &[("base", "the model that this run starts from")]);

    place.put("data/base/b.txt", text("b"));
    config.data = place.path("data/base");
    assert_trains_on(config, text("b").as_bytes());
}

#[test]
fn the_files_that_standard_output_and_error_go_to_are_not_data() {
    // The test starts itself again, with its streams redirected into the data.
    const DATA: &str = "DISTKIT_TEST_REDIRECTED_DATA";
    if let Some(data) = std::env::var_os(DATA) {
        let reason = "standard output or error";
        return assert_leaves_out(small_gpt(Path::new(&data)), &[("err", reason), ("out", reason)]);
    }
    let place = Place::new();
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.arg("the_files_that_standard_output_and_error_go_to").env(DATA, place.path("data"));
    again.stdout(File::create(place.path("data/out")).unwrap());
    again.stderr(File::create(place.path("data/err")).unwrap()).status().unwrap();
    let output = fs::read_to_string(place.path("data/out")).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
}
