//! Llama against finite differences and against itself. dist-recipes holds it against `transformers`.

use std::collections::BTreeMap;

use dist_core::{Layer, Mode, RandomKey, Real, Stash, Tensor, Weights, bf16, f16};
use dist_nn::{Decoder, Llama, Lora, ModelOptions, RopeScaling, Sequential};

use crate::gradients::{central_difference, lora};
use crate::harness::{Bench, assert_close, slices, weights_for};

type Sample = (Vec<u32>, Vec<bool>);

fn llama() -> Llama {
    let mut llama = Llama::tiny();
    llama.vocabulary = 13;
    llama.width = 10;
    llama.hidden = 14;
    llama.head_width = 6;
    llama.context = 400;
    llama
}

fn with_everything() -> Llama {
    let mut llama = llama();
    llama.query_key_value_bias = true;
    llama.output_bias = true;
    llama.feed_forward_bias = true;
    llama.query_key_norms = true;
    llama.windows = vec![Some(5), Some(37)];
    llama.rope.scaling = RopeScaling::Linear { factor: 2.0 };
    llama.attention_dropout = 0.2;
    llama
}

/// Two tokens in three have a loss.
fn samples(lengths: &[u64]) -> Vec<Sample> {
    let sample = |&length: &u64| {
        let key = RandomKey::new(length);
        (0..length).map(|at| (key.below(at, 13) as u32, at % 3 != 0)).unzip()
    };
    lengths.iter().map(sample).collect()
}

fn inputs(bench: &Bench, samples: &[Sample]) -> Vec<Tensor> {
    Llama::inputs(samples.iter().map(|(tokens, mask)| (&tokens[..], &mask[..])), &bench.buffers)
        .unwrap()
}

fn whole<T: Real>(llama: &Llama, options: &ModelOptions) -> Sequential<T> {
    llama.layers_with(options).unwrap().into_iter().collect()
}

/// The loss's sum and weight.
fn loss<T: Real>(
    model: &Sequential<T>,
    weights: &[Vec<T>],
    samples: &[Sample],
    mode: Mode,
) -> [f64; 2] {
    let bench = Bench::new(1);
    let mut context = bench.context();
    context.mode = mode;
    let outputs =
        model.forward(&context, &slices(weights), inputs(&bench, samples), &mut Stash::new());
    outputs.unwrap()[0].as_slice().unwrap().try_into().unwrap()
}

/// The gradients of half the summed loss.
fn gradients<T: Real>(
    bench: &Bench,
    model: &Sequential<T>,
    samples: &[Sample],
    in_halves: bool,
) -> Vec<Vec<T>> {
    let weights = weights_for(model);
    let mut gradients = Vec::from_iter(weights.iter().map(|it| vec![T::nan(); it.len()]));
    let mut targets = Vec::from_iter(gradients.iter_mut().map(Vec::as_mut_slice));
    let (context, weights, mut stash) = (bench.context(), slices(&weights), Stash::new());
    model.forward(&context, &weights, inputs(bench, samples), &mut stash).unwrap();
    let of_loss = vec![bench.tensor(&[2], &[0.5, 0.0])];
    if in_halves {
        model.backward_input(&context, &weights, of_loss, &mut stash).unwrap();
        model.backward_weights(&context, stash, &mut targets).unwrap();
    } else {
        model.backward(&context, &weights, of_loss, stash, &mut targets).unwrap();
    }
    gradients
}

#[test]
fn gradients_are_those_of_finite_differences_with_the_same_bits_on_any_threads() {
    let adapted = ModelOptions::default().with_lora(lora());
    // The head keeps its logits for the first case's few tokens, and works in chunks on the last's.
    let cases = [
        (llama(), ModelOptions::default(), samples(&[7, 2, 5])),
        (with_everything(), adapted, samples(&[75, 9])),
        (llama(), ModelOptions::default(), samples(&[40; 11])),
    ];
    for (llama, options, samples) in cases {
        let double = whole::<f64>(&llama, &options);
        let weights = weights_for(&double);
        let exact = gradients(&Bench::new(1), &double, &samples, false);
        for (parameter, spec) in double.parameters().iter().enumerate() {
            for probe in 0..2 {
                let index =
                    RandomKey::new(1).below(probe, weights[parameter].len() as u64) as usize;
                let numeric = central_difference(|step| {
                    let mut moved = weights.clone();
                    moved[parameter][index] += step;
                    0.5 * loss(&double, &moved, &samples, Mode::Train)[0]
                });
                assert_close(&spec.name, &[exact[parameter][index]], &[numeric], 5e-6);
            }
        }
        let single = whole::<f32>(&llama, &options);
        let fast = gradients(&Bench::new(1), &single, &samples, false);
        for (fast, exact) in fast.iter().zip(&exact) {
            assert_close("f32 gradient", fast, exact, 1e-4);
        }
        assert!(gradients(&Bench::new(3), &single, &samples, true) == fast, "the bits changed");
    }
}

#[test]
fn samples_that_lie_end_to_end_have_the_losses_that_they_have_alone() {
    let model = whole::<f64>(&with_everything(), &ModelOptions::default());
    let weights = weights_for(&model);
    let samples = samples(&[50, 2, 33]);
    let alone = samples.chunks(1).map(|one| loss(&model, &weights, one, Mode::Evaluate)[0]);
    let together = loss(&model, &weights, &samples, Mode::Evaluate);
    assert_close("loss", &together, &[alone.sum(), 33.0 + 1.0 + 22.0], 1e-12);
}

#[test]
fn a_token_past_every_window_changes_nothing() {
    let mut llama = llama();
    llama.windows = vec![Some(20), Some(30)];
    let model = whole::<f64>(&llama, &ModelOptions::default());
    let weights = weights_for(&model);
    let last_loss = |changed: usize| {
        let mut tokens = samples(&[100]).remove(0).0;
        tokens[changed] = (tokens[changed] + 1) % 13;
        let only_last = Vec::from_iter((0..100).map(|at| at == 99));
        loss(&model, &weights, &[(tokens, only_last)], Mode::Evaluate)[0]
    };
    // Token 98 predicts the last, and through two blocks it sees 19 + 29 tokens back.
    assert_eq!(last_loss(0), last_loss(49));
    assert_ne!(last_loss(0), last_loss(50));
}

#[test]
fn a_decoder_gives_the_layers_loss_with_the_same_bits_from_weights_of_any_type() {
    let llama = with_everything();
    let options = ModelOptions::default().with_lora(Lora::new(2));
    let model = whole::<f32>(&llama, &options);
    let mut weights = weights_for(&model);
    // Both 16-bit types hold these exactly.
    weights.iter_mut().flatten().for_each(|weight| *weight = (*weight * 64.0).round() / 64.0);
    let names = model.parameters().into_iter().map(|spec| spec.name);
    let copies = |values: &'_ Vec<f32>| {
        let narrow: (Vec<_>, Vec<_>) =
            values.iter().map(|&it| (bf16::from_f32(it), f16::from_f32(it))).unzip();
        (values.clone(), narrow.0, narrow.1)
    };
    let by_name = BTreeMap::from_iter(names.zip(weights.iter().map(copies)));
    let tokens = samples(&[60]).remove(0).0;

    let decode = |kind: usize| {
        let find = |name: &str| {
            let (full, brain, half) = by_name.get(name)?;
            Some([Weights::Full(full), Weights::BF16(brain), Weights::F16(half)][kind])
        };
        let mut decoder = Decoder::of_llama(&llama, &options, find).unwrap();
        let threads = Bench::new(2).threads;
        let parts = [&tokens[..35]].into_iter().chain(tokens[35..59].chunks(1));
        Vec::from_iter(parts.map(|part| decoder.feed(&threads, part).unwrap()))
    };
    let logits = decode(0);
    assert!(decode(1) == logits && decode(2) == logits);
    let of_token = |(logits, &next): (&Vec<f32>, &u32)| {
        logits.iter().map(|&it| f64::from(it).exp()).sum::<f64>().ln()
            - f64::from(logits[next as usize])
    };
    let expected: f64 = logits.iter().zip(&tokens[35..]).map(of_token).sum();
    let sample = (tokens.clone(), Vec::from_iter((0..60).map(|at| at >= 35)));
    assert_close(
        "loss",
        &loss(&model, &weights, &[sample], Mode::Evaluate),
        &[expected, 25.0],
        1e-6,
    );
}

#[test]
fn adapters_go_on_the_named_layers_and_all_else_is_frozen() {
    let trained = |targets: &[&str]| {
        let mut lora = Lora::new(2);
        lora.targets = targets.iter().map(|&target| target.into()).collect();
        let layers = llama().layers_with::<f32>(&ModelOptions::default().with_lora(lora))?;
        let specs = layers.iter().flat_map(|layer| layer.parameters());
        let trained = specs.filter(|spec| spec.role == dist_core::Role::Trained);
        Ok::<_, dist_core::Error>(Vec::from_iter(trained.map(|spec| spec.name)))
    };
    assert_eq!(trained(&[]).unwrap().len(), 2 * 7 * 2);
    let expected = ["A", "B"].map(|it| format!("model.layers.1.mlp.up_proj.lora_{it}.weight"));
    assert_eq!(trained(&["1.mlp.up_proj"]).unwrap(), expected);
    for target in ["proj", "lm_head"] {
        let error = trained(&["q_proj", target]).unwrap_err().to_string();
        assert!(
            error.contains(&format!("`{target}`")) && error.contains("gate_proj, k_proj"),
            "{error}"
        );
    }
}

#[test]
fn inputs_that_do_not_fit_are_errors() {
    let model = whole::<f32>(&llama(), &ModelOptions::default());
    let weights = weights_for(&model);
    let bench = Bench::new(1);
    let cases: [([&[u32]; 3], &str); 5] = [
        ([&[13], &[0], &[1]], "token: expected less than 13"),
        ([&[1], &[0], &[13]], "label: expected less than 13"),
        ([&[1], &[400], &[1]], "position: expected less than 400"),
        ([&[1, 1], &[0, 2], &[1, 1]], "one more than the one before"),
        ([&[1, 1], &[0, 1], &[1]], "number of labels"),
    ];
    for (columns, expected) in cases {
        let inputs = columns.map(|values| bench.tensor(&[values.len()], values)).into();
        let result = model.forward(&bench.context(), &slices(&weights), inputs, &mut Stash::new());
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
