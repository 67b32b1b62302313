//! Every layer: f64 against finite differences, f32 against f64, and the same bits on any number
//! of threads and with the backward pass in halves or whole.

use dist_core::{DType, Init, Layer, Loss, Tensor};
use dist_nn::*;

use crate::harness::{Bench, assert_close, normals, weights_for};

const STEP: f64 = 1e-6;
const PROBES: usize = 24;

pub(crate) fn central_difference(mut at: impl FnMut(f64) -> f64) -> f64 {
    (at(STEP) - at(-STEP)) / (2.0 * STEP)
}

fn probes(len: usize) -> impl Iterator<Item = usize> {
    (0..len.min(PROBES))
        .map(move |index| dist_core::RandomKey::new(9).permute(index as u64, len as u64) as usize)
}

fn check(double: &dyn Layer<f64>, single: &dyn Layer<f32>, input: impl Fn(&Bench) -> Tensor) {
    let bench = Bench::new(1);
    let (weights, input) = (weights_for(double), input(&bench));
    let exact = bench.pass(double, &weights, &input, true);
    let direction = normals::<f64>("direction", exact.output.len());
    let objective = |weights: &[Vec<f64>], input: &Tensor| -> f64 {
        let (output, _) = bench.forward(double, weights, input).unwrap();
        output.as_slice::<f64>().unwrap().iter().zip(&direction).map(|(a, b)| a * b).sum()
    };
    for (parameter, spec) in double.parameters().iter().enumerate() {
        for index in probes(weights[parameter].len()) {
            let numeric = central_difference(|step| {
                let mut moved = weights.clone();
                moved[parameter][index] += step;
                objective(&moved, &input)
            });
            assert_close(&spec.name, &[exact.gradients[parameter][index]], &[numeric], 2e-6);
        }
    }
    assert_eq!(exact.input_gradient.is_some(), input.dtype() == DType::F64);
    if let Some(gradient) = &exact.input_gradient {
        for index in probes(input.len()) {
            let numeric = central_difference(|step| {
                let mut moved = input.duplicate(&bench.buffers).unwrap();
                moved.as_slice_mut::<f64>().unwrap()[index] += step;
                objective(&weights, &moved)
            });
            assert_close("input", &[gradient[index]], &[numeric], 2e-6);
        }
    }

    let input = match input.view::<f64>() {
        Ok(view) => Tensor::from_array(&bench.buffers, &view.mapv(|value| value as f32)).unwrap(),
        Err(_) => input,
    };
    let weights = weights_for(single);
    let fast = bench.pass(single, &weights, &input, true);
    assert_close("f32 output", &fast.output, &exact.output, 1e-5);
    let all = fast.gradients.iter().chain(&fast.input_gradient);
    for (fast, exact) in all.zip(exact.gradients.iter().chain(&exact.input_gradient)) {
        assert_close("f32 gradient", fast, exact, 3e-5);
    }
    assert!(Bench::new(3).pass(single, &weights, &input, false) == fast, "the bits changed");
}

macro_rules! cases {
    ($($name:ident: $layer:expr, $input:expr;)*) => {$(
        #[test]
        fn $name() {
            check(&$layer, &$layer, $input);
        }
    )*};
}

fn floats(shape: &[usize]) -> impl Fn(&Bench) -> Tensor {
    move |bench| bench.random::<f64>("input", shape)
}

fn small_gpt() -> Gpt {
    let mut gpt = Gpt::tiny();
    (gpt.vocabulary, gpt.blocks, gpt.heads, gpt.width, gpt.context) = (11, 2, 2, 8, 6);
    gpt.dropout = 0.2;
    gpt
}

pub(crate) fn lora() -> Lora {
    let mut lora = Lora::new(3);
    lora.alpha = 1.5;
    lora.dropout = 0.25;
    lora
}

const UNIT: Init = Init::Normal { std: 1.0 };

cases! {
    linear: Linear::new("fc", 5, 7), floats(&[2, 3, 5]);
    linear_large_enough_for_threads: Linear::new("fc", 130, 97), floats(&[301, 130]);
    linear_with_few_rows_on_threads: Linear::new("fc", 400, 1001), floats(&[2, 400]);
    linear_transposed_without_bias: Linear::new("fc", 9, 17).transposed().without_bias(), floats(&[3, 9]);
    linear_with_lora: Linear::new("fc", 9, 17).with_lora(&lora()).unwrap(), floats(&[2, 3, 9]);
    relu: Relu, floats(&[3, 7000]);
    erf_gelu: ErfGelu, floats(&[3, 7000]);
    gelu: Gelu, floats(&[3, 7000]);
    layer_norm: LayerNorm::new("ln", 37), floats(&[2, 70, 37]);
    embedding: Embedding::new("e", 7, 5, UNIT), |bench: &Bench| bench.tokens([3, 6], 7);
    embedding_with_positions: Embedding::new("e", 7, 5, UNIT).with_positions("p", 8), |bench: &Bench| bench.tokens([3, 6], 7);
    attention_within_one_block: CausalAttention::new(2), floats(&[2, 5, 18]);
    attention_over_several_blocks: CausalAttention::new(3), floats(&[2, 71, 144]);
    attention_with_dropout: CausalAttention::new(2).with_dropout(Dropout::new(0.3).unwrap()), floats(&[2, 41, 18]);
    dropout: Dropout::new(0.3).unwrap(), floats(&[4, 50]);
    convolution: Conv2d::new("c", 3, 5, 3).with_padding(1), floats(&[2, 3, 6, 7]);
    convolution_with_stride: Conv2d::new("c", 2, 3, 3).with_stride(2).with_padding(2).without_bias(), floats(&[3, 2, 7, 6]);
    max_pool: Pool2d::max(2), floats(&[2, 3, 5, 6]);
    overlapping_max_pool: Pool2d::max(3).with_stride(2), floats(&[1, 2, 7, 5]);
    mean_pool: Pool2d::mean(2).with_stride(1), floats(&[2, 2, 4, 5]);
    flatten: Flatten, floats(&[2, 3, 4]);
    residual: Residual(Sequential::new().then(Linear::new("fc", 4, 4)).then(Gelu)), floats(&[3, 4]);
    whole_gpt: Sequential::from_iter(small_gpt().layers().unwrap()), |bench: &Bench| bench.tokens([2, 6], 11);
    whole_mlp: Sequential::from_iter(mlp(12, 3)), floats(&[2, 3, 4]);
    whole_cnn: Sequential::from_iter(cnn([1, 5, 4], 3).unwrap()), floats(&[2, 1, 5, 4]);
}

fn check_loss(loss: &dyn Loss<f64>, shape: &[usize], target: Tensor) {
    let (bench, targets) = (Bench::new(2), [target]);
    let values = normals::<f64>("output", shape.iter().product());
    let evaluate = |values: &[f64]| {
        loss.evaluate(&bench.context(), vec![bench.tensor(shape, values)], &targets, 3.0).unwrap()
    };
    let numeric = (0..values.len()).map(|index| {
        central_difference(|step| {
            let mut moved = values.clone();
            moved[index] += step;
            3.0 * evaluate(&moved).0.sum
        })
    });
    let gradients = evaluate(&values).1;
    assert_close(
        "loss",
        gradients[0].as_slice::<f64>().unwrap(),
        &numeric.collect::<Vec<_>>(),
        1e-7,
    );
}

#[test]
fn cross_entropy() {
    let labels = Bench::new(1).tensor(&[2, 2], &[0, 18, CrossEntropy::IGNORE, 7]);
    check_loss(&CrossEntropy, &[2, 2, 19], labels);
}

#[test]
fn mean_squared_error() {
    check_loss(&MeanSquaredError, &[3, 2], Bench::new(1).random::<f64>("target", &[3, 2]));
}
