use dist_train::Sampler;

use crate::harness::{assert_close, assert_fails, config};

#[test]
fn impossible_settings_are_refused_with_the_reason() {
    let mut cases = vec![
        (1, "lr=-1", "lr: expected a finite number of at least 0, got -1"),
        (1, "micro-batch=0", "micro-batch: expected at least 1, got 0"),
        (1, "momentum=1", "momentum: expected at least 0 and below 1"),
        (1, "bucket-mb=0", "bucket-mb: expected a finite number above 0"),
        (1, "zero=4", "zero: expected 0 to 3, got 4"),
        (
            1,
            "decay=cosine warmup-steps=5 decay-steps=5",
            "decay-steps: expected more than the 5 of warm-up",
        ),
        (1, "decay=wsd decay-steps=5 cooldown-steps=6", "cooldown-steps: expected at most the 5"),
        (1, "cooldown-steps=6", "only the decay wsd has a cooldown"),
        (3, "tensor=2", "ranks: expected a multiple of stages × tensor = 2, got 3"),
        (2, "servers=2", "servers: expected fewer than the 2 ranks"),
        (2, "servers=1 zero=1", "servers already hold the optimizer's state"),
        (4, "servers=2 tensor=2", "workers that each hold the whole model"),
        (2, "staleness=1", "only a server's weights can be stale"),
        (2, "servers=1 staleness=1 precision=f16", "use bf16"),
    ];
    if cfg!(feature = "compress") {
        cases.push((2, "compress=quant:8 zero=2", "error feedback keeps a whole gradient"));
        cases.push((2, "compress=quant:8 tensor=2", "drift apart"));
    }
    for (ranks, words, expected) in cases {
        assert_fails(config(words).validate(ranks), expected);
    }
    let mut not_a_number = config("");
    not_a_number.clip = f64::NAN;
    assert_fails(not_a_number.validate(1), "clip");
}

#[test]
fn the_learning_rate_warms_up_and_follows_a_cosine() {
    let config = config("lr=1 warmup-steps=4 decay=cosine decay-steps=10 min-lr=0.2");
    let rates = [0, 3, 4, 6, 7, 10, 99].map(|updates| config.lr_after(updates));
    assert_close("rates", &rates, &[0.25, 1.0, 1.0, 0.8, 0.6, 0.2, 0.2], 1e-15);
}

#[test]
fn the_linear_decays_end_where_they_should() {
    let rates = |words: &str| {
        let config = config(&format!("lr=1 warmup-steps=2 decay-steps=12 min-lr=0.2 {words}"));
        [0, 2, 7, 10, 11, 12, 99].map(|updates| config.lr_after(updates))
    };
    assert_close("linear", &rates("decay=linear"), &[0.5, 1.0, 0.6, 0.36, 0.28, 0.2, 0.2], 1e-15);
    assert_close("wsd", &rates("decay=wsd"), &[0.5, 1.0, 1.0, 1.0, 0.6, 0.2, 0.2], 1e-15);
    assert_close(
        "wsd",
        &rates("decay=wsd cooldown-steps=8"),
        &[0.5, 1.0, 0.7, 0.4, 0.3, 0.2, 0.2],
        1e-15,
    );
}

#[test]
fn each_epoch_has_every_sample_once_in_a_new_order() {
    let sampler = Sampler::new(10, 4, 3).unwrap();
    let epochs =
        [0, 3].map(|first| Vec::from_iter((first..first + 3).map(|step| sampler.batch(step))));
    assert_ne!(epochs[0], epochs[1]);
    for batches in epochs {
        assert_eq!(Vec::from_iter(batches.iter().map(Vec::len)), [4, 4, 2]);
        let mut samples = batches.concat();
        samples.sort_unstable();
        assert_eq!(samples, Vec::from_iter(0..10));
    }
    assert_fails(Sampler::new(0, 4, 0), "number of samples");
}
