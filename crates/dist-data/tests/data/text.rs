//! Text: documents to one stream of tokens, and its windows.

use dist_data::{Corpus, DataSummary, Samples};
use dist_hf::Tokenizer;
use serde_json::json;

use crate::{END, Place, assert_fails, text, tokenizer};

fn fingerprint(bytes: &[u8]) -> String {
    format!("{} bytes with hash {:.16}", bytes.len(), blake3::hash(bytes).to_hex())
}

/// The first and the last token of each sample.
fn bounds(samples: Samples) -> Vec<(u32, u32)> {
    let bounds_of = |index| {
        let sample = samples.get(index).unwrap();
        assert_eq!(sample.tokens_with_loss(), samples.length(index).unwrap());
        (sample.tokens[0], *sample.tokens.last().unwrap())
    };
    (0..samples.len()).map(bounds_of).collect()
}

#[test]
fn the_fingerprint_is_that_of_the_tokens_as_bytes() {
    let place = Place::new();
    let source = place.put("a.txt", "ab");
    let of = |tokenizer| Corpus::prepare(&source, &tokenizer).unwrap().fingerprint().to_string();
    assert_eq!(of(Tokenizer::bytes()), fingerprint(b"ab"));
    let expected = fingerprint(&[97, 0, 0, 0, 98, 0, 0, 0, 0, 1, 0, 0]);
    assert_eq!(of(tokenizer(None)), expected);

    for (tokenizer, tokens, expected) in [
        (Tokenizer::bytes(), &[97, 98][..], fingerprint(b"ab")),
        (tokenizer(None), &[97, 98, END], expected),
    ] {
        let corpus = Corpus::from_tokens(&source, &tokenizer, tokens, DataSummary::default());
        assert_eq!(corpus.unwrap().fingerprint(), expected);
    }
}

#[test]
fn each_document_ends_with_one_end_of_text_token() {
    let place = Place::new();
    let documents = ["a", "", "b<e>", "c<e>\n", "d<e>e"];
    for (index, document) in documents.iter().enumerate() {
        place.put(&format!("files/{index}"), document);
    }
    let records =
        place.put("a.jsonl", documents.map(|it| format!("{}\n", json!({"text": it}))).concat());
    for source in [&place.source("files"), &records] {
        assert_eq!(text(source, &tokenizer(None)).unwrap(), "a<e>b<e>c<e>d<e>e<e>");
    }
    assert_eq!(text(&place.source("files"), &Tokenizer::bytes()).unwrap(), documents.concat());
    assert_eq!(text(&records, &Tokenizer::bytes()).unwrap(), "a\nb<e>\nc<e>\nd<e>e\n");
}

#[test]
fn a_long_text_is_the_same_wherever_its_chunks_end() {
    let place = Place::new();
    for shift in 0..7 {
        let unix = "x".repeat(shift) + &"🦀 \n".repeat(10_000);
        let windows = format!("\u{feff}{}", unix.replace('\n', "\r\n"));
        let mut source = place.put("a.txt", &windows);
        source.threads = Some(shift % 3 + 1);
        assert!(text(&source, &tokenizer(None)).unwrap() == unix.clone() + "<e>");
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_be_bytes));
        assert!(text(&place.put("b.txt", utf16), &Tokenizer::bytes()).unwrap() == unix);
    }
}

#[test]
fn windows_cover_the_text_in_three_ways() {
    let place = Place::new();
    let tokens = Vec::from_iter(0..95);
    let summary = DataSummary::default();
    let corpus =
        Corpus::from_tokens(&place.source("a"), &tokenizer(None), &tokens, summary).unwrap();
    let (training, held_out) = corpus.text().unwrap().split_last_tenth(4).unwrap();
    let every = Vec::from_iter((0..=80).map(|start| (start, start + 4)));
    assert_eq!(bounds(training.windows_at_every_offset(4).unwrap()), every);
    assert_eq!(bounds(held_out.validation_windows(4).unwrap()), [(85, 89), (89, 93)]);
    assert_eq!(bounds(held_out.windows(4).unwrap()), [(85, 89), (89, 93), (93, 94)]);
    assert_eq!(bounds(held_out.validation_windows(50).unwrap()), [(85, 94)]);
    assert_eq!(held_out.tokens(1..3).unwrap(), [86, 87]);

    let counts = *corpus.samples(40).unwrap().counts();
    assert_eq!((counts.samples, counts.tokens_with_loss, counts.shortest), (3, 94, 14));
    assert_fails(corpus.samples(40).unwrap().get(3), "expected below 3, got 3");
    assert_fails(corpus.samples(0), "context");
}

#[test]
fn validation_is_spread_over_a_long_text() {
    let place = Place::new();
    let tokens = Vec::from_iter(0..20_480);
    let summary = DataSummary::default();
    let corpus =
        Corpus::from_tokens(&place.source("a"), &tokenizer(None), &tokens, summary).unwrap();
    let expected = Vec::from_iter((0..2048).map(|index| (10 * index, 10 * index + 2)));
    assert_eq!(bounds(corpus.text().unwrap().validation_windows(2).unwrap()), expected);
}

#[test]
fn text_that_cannot_be_trained_on_is_refused() {
    let place = Place::new();
    let bytes = Tokenizer::bytes();
    let short = Corpus::prepare(&place.put("a", "x".repeat(89)), &bytes).unwrap().text().unwrap();
    assert_fails(
        short.split_last_tenth(8),
        "has 89 bytes, and a context of 8 needs 90 to hold a tenth out",
    );
    assert_fails(short.windows_at_every_offset(89), "needs 90");
    assert_fails(text(&place.put("b", ""), &bytes), "the text is empty");
    assert_fails(text(&place.put("c", [0; 9]), &bytes), "no text was found there");
    assert_fails(
        text(&place.put("d", b"a\nb\nGr\xfc\xdfe"), &tokenizer(None)),
        "needs UTF-8, and line 3",
    );
    let mut source = place.put("e", "a<s>");
    source.vocabulary = Some(257);
    assert_fails(text(&source, &tokenizer(None)), "it gave token 257, and vocab_size is 257");
}
