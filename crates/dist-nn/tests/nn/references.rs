//! Forward passes against their definitions, written as plain loops.

use dist_core::ndarray::{Array2, Array3, Array4, ArrayViewMut2, s};
use dist_core::{Layer, Loss, Mode, Real, Stash};
use dist_nn::*;
use proptest::prelude::*;

use crate::harness::{Bench, assert_close, normals, weights_for};

fn output(layer: &dyn Layer<f64>, shape: &[usize], input: &[f64]) -> Vec<f64> {
    let bench = Bench::new(1);
    let (output, _) =
        bench.forward(layer, &weights_for(layer), &bench.tensor(shape, input)).unwrap();
    output.as_slice().unwrap().to_vec()
}

/// A `rows` × `columns` view of `storage`: row-major, column-major, reversed or with gaps.
fn laid_out<T>(
    storage: &mut Array2<T>,
    (rows, columns): (usize, usize),
    layout: u8,
) -> ArrayViewMut2<'_, T> {
    match layout {
        0 => storage.slice_mut(s![..rows, ..columns]),
        1 => storage.slice_mut(s![..columns, ..rows]).reversed_axes(),
        2 => storage.slice_mut(s![..rows;-1, ..columns;-1]),
        _ => storage.slice_mut(s![..rows, ..2 * columns;2]),
    }
}

fn check_matmul<T: Real>([m, k, n]: [usize; 3], layouts: [u8; 3]) {
    let side = 2 * m.max(k).max(n);
    let draw = |name| {
        let key = dist_core::RandomKey::new(0).named(name);
        Array2::from_shape_fn((side, side), |(i, j)| {
            T::of(key.uniform((i * side + j) as u64) - 0.5)
        })
    };
    let (mut a, mut b, mut c) = (draw("a"), draw("b"), draw("c"));
    let (a, b) = (laid_out(&mut a, (m, k), layouts[0]), laid_out(&mut b, (k, n), layouts[1]));
    let mut expected = c.clone();
    for ((i, j), value) in laid_out(&mut expected, (m, n), layouts[2]).indexed_iter_mut() {
        *value = (0..k).fold(T::zero(), |sum, step| a[(i, step)].mul_add(b[(step, j)], sum));
    }
    matmul(&Bench::new(2).threads, a.view(), b.view(), laid_out(&mut c, (m, n), layouts[2]))
        .unwrap();
    assert!(c == expected, "{m} × {k} × {n} in layouts {layouts:?}, or what lies around it");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn matmul_has_the_bits_of_a_plain_loop(sizes in [0..90usize, 0..40usize, 0..140usize], layouts in [0..4u8, 0..4u8, 0..4u8]) {
        check_matmul::<f32>(sizes, layouts);
        check_matmul::<f64>(sizes, layouts);
    }
}

#[test]
fn matmul_has_the_same_bits_across_its_blocks() {
    check_matmul::<f32>([800, 530, 19], [0, 1, 0]);
    check_matmul::<f32>([103, 290, 601], [1, 0, 0]);
    check_matmul::<f64>([103, 290, 301], [0, 1, 0]);
    check_matmul::<f32>([3, 0, 70], [0, 0, 0]);
}

#[test]
fn convolution_matches_its_definition() {
    for (kernel, stride, padding) in
        [(1, 1, 0), (3, 1, 1), (3, 2, 0), (2, 3, 3), (5, 2, 2), (9, 1, 4)]
    {
        let layer = Conv2d::new("c", 2, 3, kernel).with_stride(stride).with_padding(padding);
        let (weights, input) = (weights_for::<f64>(&layer), normals::<f64>("x", 2 * 2 * 3 * 7));
        let weight = Array4::from_shape_vec((3, 2, kernel, kernel), weights[0].clone()).unwrap();
        let mut padded = Array4::zeros((2, 2, 3 + 2 * padding, 7 + 2 * padding));
        let image = Array4::from_shape_vec((2, 2, 3, 7), input.clone()).unwrap();
        padded.slice_mut(s![.., .., padding..padding + 3, padding..padding + 7]).assign(&image);
        let extent = |size: usize| (size + 2 * padding - kernel) / stride + 1;
        let expected = Array4::from_shape_fn((2, 3, extent(3), extent(7)), |(n, o, y, x)| {
            let (y, x) = (y * stride, x * stride);
            let seen = padded.slice(s![n, .., y..y + kernel, x..x + kernel]);
            weights[1][o] + (&seen * &weight.slice(s![o, .., .., ..])).sum()
        });
        assert_close(
            "conv",
            &output(&layer, &[2, 2, 3, 7], &input),
            expected.as_slice().unwrap(),
            1e-12,
        );
    }
}

#[test]
fn attention_matches_its_definition() {
    let (length, heads, width) = (45, 2, 3);
    let input = normals::<f64>("x", length * 3 * heads * width);
    let fused = Array4::from_shape_vec((length, 3, heads, width), input.clone()).unwrap();
    let expected = Array3::from_shape_fn((length, heads, width), |(query, head, lane)| {
        let weight = |key| {
            let score =
                (&fused.slice(s![query, 0, head, ..]) * &fused.slice(s![key, 1, head, ..])).sum();
            (score / (width as f64).sqrt()).exp()
        };
        let weighted: f64 = (0..=query).map(|key| weight(key) * fused[(key, 2, head, lane)]).sum();
        weighted / (0..=query).map(weight).sum::<f64>()
    });
    let actual = output(&CausalAttention::new(heads), &[1, length, 3 * heads * width], &input);
    assert_close("attention", &actual, expected.as_slice().unwrap(), 1e-12);
}

#[test]
fn activations_and_pools_give_known_values() {
    let inputs = [-40.0, -1.5, 0.0, 0.3, 40.0];
    let gelu = |x: f64| {
        0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
    };
    assert_close("gelu", &output(&Gelu, &[5], &inputs), &inputs.map(gelu), 1e-15);
    // Φ(-1.5) and Φ(0.3), from Python's math.erf.
    let exact = [0.0, -1.5 * 0.066_807_201_268_858, 0.0, 0.3 * 0.617_911_422_188_953, 40.0];
    assert_close("erf gelu", &output(&ErfGelu, &[5], &inputs), &exact, 4e-9);
    assert_eq!(output(&Relu, &[5], &inputs), [0.0, 0.0, 0.0, 0.3, 40.0]);
    let image = [1.0, -2.0, -5.0, -6.0, 3.0, 2.0, -7.0, -4.0];
    assert_eq!(output(&Pool2d::max(2), &[1, 1, 2, 4], &image), [3.0, -4.0]);
    assert_eq!(output(&Pool2d::mean(2), &[1, 1, 2, 4], &image), [1.0, -5.5]);
    assert!(output(&Relu, &[1], &[f64::NAN])[0].is_nan());
    assert!(output(&Pool2d::max(2), &[1, 1, 2, 2], &[1.0, f64::NAN, 3.0, 0.0])[0].is_nan());
}

#[test]
fn losses_give_known_values() {
    let bench = Bench::new(1);
    let logits = bench.tensor(&[3, 2], &[0.0f32, 0.0, 1000.0, 0.0, 5.0, 5.0]);
    let labels = bench.tensor(&[3], &[0, 1, CrossEntropy::IGNORE]);
    let (loss, _) =
        CrossEntropy.evaluate(&bench.context(), vec![logits], &[labels], 1.0f32).unwrap();
    assert_eq!((loss.sum, loss.weight), (2f64.ln() + 1000.0, 2.0));
    let (output, target) = (bench.tensor(&[2], &[1.0f32, 5.0]), bench.tensor(&[2], &[2.0f32, 2.0]));
    let (loss, _) =
        MeanSquaredError.evaluate(&bench.context(), vec![output], &[target], 1.0f32).unwrap();
    assert_eq!(loss.mean(), Some(5.0));
}

#[test]
fn dropout_follows_the_sample_and_not_the_micro_batch() {
    let bench = Bench::new(1);
    let run = |mode, first_sample, samples: usize| {
        let mut context = bench.context();
        (context.mode, context.first_sample) = (mode, first_sample);
        let ones = vec![bench.tensor(&[samples, 5000], &vec![1.0f32; samples * 5000])];
        let layer: &dyn Layer = &Dropout::new(0.2).unwrap();
        let outputs = layer.forward(&context, &[], ones, &mut Stash::new()).unwrap();
        outputs[0].as_slice::<f32>().unwrap().to_vec()
    };
    let whole = run(Mode::Train, 0, 4);
    assert_eq!(whole, [run(Mode::Train, 0, 1), run(Mode::Train, 1, 3)].concat());
    assert_ne!(whole[..5000], whole[5000..10_000]);
    assert!(whole.iter().all(|value| [0.0, 1.25].contains(value)));
    assert!((whole.iter().sum::<f32>() / 20_000.0 - 1.0).abs() < 0.015);
    assert_eq!(run(Mode::Evaluate, 0, 1), [1.0; 5000]);
}

#[test]
fn attention_dropout_removes_probabilities_and_scales_up_the_rest() {
    // With equal scores and one-hot values, a query's output is its row of probabilities.
    let (length, bench) = (70, Bench::new(1));
    let input = Array4::from_shape_fn((2, length, 3, length), |(_, position, part, lane)| {
        f64::from(part == 2 && lane == position)
    });
    let input = bench.tensor(&[2, length, 3 * length], input.as_slice().unwrap());
    let layer = CausalAttention::new(1).with_dropout(Dropout::new(0.25).unwrap());
    let (rows, _) = bench.forward::<f64>(&layer, &[], &input).unwrap();
    let mut kept = Vec::new();
    for (index, row) in rows.as_slice::<f64>().unwrap().chunks(length).enumerate() {
        let seen = index % length + 1;
        assert!(row.iter().all(|&it| it == 0.0 || (it * 0.75 * seen as f64 - 1.0).abs() < 1e-12));
        kept.extend(row[..seen].iter().map(|&it| f64::from(it > 0.0)));
    }
    assert!((kept.iter().sum::<f64>() / kept.len() as f64 - 0.75).abs() < 0.02);
    assert_ne!(kept[..kept.len() / 2], kept[kept.len() / 2..]);
}

#[test]
fn a_decoder_gives_the_bits_of_the_whole_sequence() {
    let (bench, mut gpt) = (Bench::new(2), Gpt::tiny());
    (gpt.blocks, gpt.width, gpt.context, gpt.tied) = (2, 24, 80, false);
    let model = Sequential::<f32>::from_iter(gpt.layers().unwrap());
    let (weights, tokens) = (crate::harness::weights_for(&model), bench.tokens([1, 80], 256));
    let (whole, _) = bench.forward(&model, &weights, &tokens).unwrap();
    let named = model.parameters().into_iter().map(|spec| spec.name).zip(weights).collect();
    let mut decoder = Decoder::new(&gpt, &named).unwrap();
    for range in [0..3, 3..4, 4..45, 45..46, 46..80] {
        let expected = &whole.as_slice::<f32>().unwrap()[(range.end - 1) * 256..][..256];
        let logits = decoder.feed(&bench.threads, &tokens.as_slice().unwrap()[range]).unwrap();
        assert_eq!(logits, expected);
    }
    assert!(decoder.feed(&bench.threads, &[0]).is_err(), "the context is full");
}

#[test]
fn gpt_tiny_has_the_stated_size() {
    let specs = Sequential::<f32>::from_iter(Gpt::tiny().layers().unwrap()).parameters();
    let sizes: std::collections::BTreeMap<_, usize> =
        specs.iter().map(|spec| (&spec.name, spec.shape.iter().product())).collect();
    assert_eq!(sizes.values().sum::<usize>(), 834_304);
    assert_eq!(specs.first(), specs.last(), "the head is tied to the embedding");
}
