//! What a context cuts from examples, and holding some of them out.

use dist_data::{Corpus, Samples};
use dist_hf::Tokenizer;

use crate::{Place, assert_fails, shown};

fn corpus(rows: &str) -> Corpus {
    let place = Place::new();
    let source = place.put("a.csv", format!("prompt,completion\n{rows}"));
    Corpus::prepare(&source, &Tokenizer::bytes()).unwrap()
}

fn all(samples: &Samples) -> Vec<String> {
    let show = |index| shown(&samples.get(index).unwrap(), &Tokenizer::bytes());
    (0..samples.len()).map(show).collect()
}

#[test]
fn what_the_context_cuts_is_counted() {
    let corpus = corpus("a,b\nabcde,f\nabc,defg\nab,cd\n");
    let samples = corpus.samples(4).unwrap();
    assert_eq!(all(&samples), ["a⟦b\n⟧", "abc⟦de⟧", "ab⟦cd\n⟧"]);
    assert_eq!([0, 1, 2].map(|index| samples.length(index).unwrap()), [2, 4, 4]);
    let expected = "3 samples of 2 to 4 tokens (median 4), with a loss on 7 tokens\n\
        the context cut 10 tokens: the end of 1 sample, and all of 1 in which no token with a loss fits";
    assert!(samples.summary().to_string().contains(expected), "{}", samples.summary());
    assert_eq!(corpus.samples(usize::MAX).unwrap().counts().longest, 7);
    assert_fails(self::corpus("abc,d").samples(2), "raise --context");
}

#[test]
fn examples_keep_their_order_among_many_that_are_dropped() {
    let fits = |number: &usize| number % 7 == 3 && !(100..400).contains(number);
    let row = |number| format!("{},{number}\n", if fits(&number) { "a" } else { "a long prompt" });
    let samples = corpus(&String::from_iter((0..5000).map(row))).samples(8).unwrap();
    let expected = (0..5000).filter(fits).map(|number| format!("a⟦{number}\n⟧"));
    assert_eq!(all(&samples), Vec::from_iter(expected));
}

#[test]
fn a_split_holds_out_the_same_scattered_examples_at_any_context() {
    let corpus = corpus(&String::from_iter((100..300).map(|number| format!("{number},abc\n"))));
    let prompts =
        |samples| Vec::from_iter(all(&samples).iter().map(|it| it[..3].parse::<u32>().unwrap()));
    let (training, held_out) = corpus.samples(9).unwrap().split(0.1).unwrap();
    assert_fails(training.split(0.1), "only a whole corpus");
    let held_out = prompts(held_out);
    assert!(held_out.len() == 20 && held_out[0] < 150 && held_out[19] > 250, "{held_out:?}");
    assert_eq!(prompts(training), Vec::from_iter((100..300).filter(|it| !held_out.contains(it))));
    assert_eq!(prompts(corpus.samples(4).unwrap().split(0.1).unwrap().1), held_out);

    for (share, expected) in [(0.0, "above 0"), (f64::NAN, "above 0"), (0.999, "none of 200")] {
        assert_fails(corpus.samples(9).unwrap().split(share), expected);
    }
}

#[test]
fn the_fingerprint_covers_the_masks() {
    assert_ne!(corpus("a,bc").fingerprint(), corpus("ab,c").fingerprint());
    assert_eq!(corpus("a,bc").fingerprint(), corpus("\"a\",bc\n").fingerprint());
}
