//! Tokens are made once, and never taken from an entry that does not fit.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use dist_data::{Corpus, Source, TemplateChoice};
use dist_hf::Tokenizer;

use crate::{Place, TEMPLATE, text, tokenizer};

fn is_cached(source: &Source, tokenizer: &Tokenizer) -> bool {
    let mut last = None;
    let corpus =
        Corpus::prepare_with_progress(source, tokenizer, &mut |done, all| last = Some((done, all)));
    let summary = corpus.unwrap().summary().clone();
    let bytes = summary.bytes as u64;
    assert!(summary.from_cache || last == Some((bytes, bytes)));
    summary.from_cache
}

/// The entries, whose names have no extension.
fn entries(place: &Place) -> Vec<PathBuf> {
    let all = fs::read_dir(place.path("cache/tokens")).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_none()).collect()
}

#[test]
fn changed_data_replaces_its_entry() {
    let place = Place::new();
    let bytes = Tokenizer::bytes();
    let source = place.put("a.txt", "first");
    assert_eq!([(); 2].map(|()| is_cached(&source, &bytes)), [false, true]);
    let before = Corpus::prepare(&source, &bytes).unwrap().text().unwrap();

    let modified = fs::metadata(place.path("a.txt")).unwrap().modified().unwrap();
    place.put("a.txt", "other");
    File::open(place.path("a.txt")).unwrap().set_modified(modified).unwrap();
    assert_eq!(text(&source, &bytes).unwrap(), "other");
    assert_eq!(before.tokens(0..1).unwrap(), [u32::from(b'f')]);
    assert_eq!(entries(&place).len(), 1);
    assert_eq!(fs::metadata(place.path("cache")).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn other_options_give_other_entries() {
    let place = Place::new();
    let mut source = place.put("a.csv", "prompt,completion\na,b\n");
    assert!(!is_cached(&source, &Tokenizer::bytes()));
    let tokenizer = tokenizer(Some(TEMPLATE));
    assert!(!is_cached(&source, &tokenizer));
    source.template = TemplateChoice::None;
    assert!(!is_cached(&source, &tokenizer));
    source.fields = Some("prompt=completion,completion=prompt".parse().unwrap());
    assert!(!is_cached(&source, &tokenizer));
    source.threads = Some(3);
    assert!(is_cached(&source, &tokenizer));
}

#[test]
fn a_damaged_entry_is_made_again() {
    let place = Place::new();
    let bytes = Tokenizer::bytes();
    let source = place.put("a.csv", "prompt,completion\na,b\n");
    is_cached(&source, &bytes);
    let entry = entries(&place).remove(0);
    let sound = fs::read(&entry).unwrap();
    for at in (0..sound.len()).step_by(3) {
        let mut flipped = sound.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped, &sound[..at]] {
            fs::write(&entry, damaged).unwrap();
            assert!(!is_cached(&source, &bytes));
            assert_eq!(fs::read(&entry).unwrap(), sound);
        }
    }
}

#[test]
fn ranks_that_start_together_tokenize_once() {
    let place = Place::new();
    let source = place.put("a.txt", "some words ".repeat(20_000));
    let tokenizer = tokenizer(None);
    let cached = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| is_cached(&source, &tokenizer)))
            .map(|it| it.join().unwrap())
    });
    assert_eq!(cached.iter().filter(|&&is_cached| !is_cached).count(), 1);
}

#[test]
fn entries_that_are_not_used_for_two_weeks_are_removed() {
    let place = Place::new();
    let bytes = Tokenizer::bytes();
    let [unused, used, new] = ["a", "b", "c"].map(|name| place.put(name, name));
    is_cached(&unused, &bytes);
    is_cached(&used, &bytes);
    let long_ago = SystemTime::now() - Duration::from_secs(15 * 24 * 60 * 60);
    for entry in entries(&place) {
        File::open(entry).unwrap().set_modified(long_ago).unwrap();
    }
    assert_eq!(
        [&used, &new, &used, &unused].map(|it| is_cached(it, &bytes)),
        [true, false, true, false]
    );
}

#[test]
fn a_cache_that_cannot_be_written_is_only_a_note() {
    let place = Place::new();
    place.put("cache", "a file, where a folder should be");
    let corpus = Corpus::prepare(&place.put("a.txt", "ab"), &Tokenizer::bytes()).unwrap();
    assert_eq!(corpus.text().unwrap().tokens(0..2).unwrap(), [97, 98]);
    assert!(corpus.summary().notes[0].contains("not kept for the next run"));
}

#[test]
fn a_cache_inside_the_data_is_not_data() {
    let place = Place::new();
    place.put("a.txt", "ab");
    assert_eq!([(); 2].map(|()| is_cached(&place.source(""), &Tokenizer::bytes())), [false, true]);
}
