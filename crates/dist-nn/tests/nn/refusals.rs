use dist_core::{Init, Layer, Loss, Tensor};
use dist_nn::*;

use crate::harness::{Bench, weights_for};

#[test]
fn wrong_inputs_are_named_errors() {
    let bench = Bench::new(1);
    let floats = |shape: &[usize]| bench.random::<f32>("x", shape);
    let table = || Embedding::new("table", 4, 2, Init::Constant(0.0));
    let cases: [(&dyn Layer, Tensor, &str); 12] = [
        (&Linear::new("fc", 3, 2), floats(&[2, 4]), "fc: shape: expected [.., 3], got [2, 4]"),
        (&Linear::new("fc", 3, 0), floats(&[2, 3]), "fc: a width of 0"),
        (&Linear::new("fc", 3, 2), bench.tokens([2, 3], 9), "expected f32, got u32"),
        (&LayerNorm::new("ln", 3), floats(&[]), "ln: shape: expected [.., 3], got []"),
        (&table(), bench.tensor(&[1, 1], &[4u32]), "table: token: expected less than 4, got 4"),
        (&table().with_positions("p", 2), bench.tokens([1, 3], 4), "expected at most 2, got 3"),
        (&CausalAttention::new(2), floats(&[1, 2, 9]), "a multiple of 3 × 2 heads, got 9"),
        (&CausalAttention::new(0), floats(&[1, 2, 9]), "a multiple of 3 × 0 heads, got 9"),
        (&Conv2d::new("c", 1, 1, 5), floats(&[1, 1, 4, 9]), "a window of 5 does not fit [4, 9]"),
        (&Conv2d::new("c", 2, 1, 1), floats(&[1, 1, 4, 4]), "c: channels: expected 2, got 1"),
        (&Pool2d::max(2).with_stride(0), floats(&[1, 1, 4, 4]), "stride must be at least 1"),
        (&Residual(Linear::new("fc", 3, 2)), floats(&[1, 3]), "expected [1, 3], got [1, 2]"),
    ];
    for (layer, input, expected) in cases {
        let error = bench.forward(layer, &weights_for(layer), &input).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let short = bench.forward::<f32>(&Linear::new("fc", 3, 2), &[vec![0.0; 6]], &floats(&[1, 3]));
    assert!(short.unwrap_err().to_string().ends_with("expected [6, 2], got [6]"));
    let labels = [bench.tensor(&[1], &[3u32])];
    let loss = CrossEntropy.evaluate(&bench.context(), vec![floats(&[1, 3])], &labels, 1.0f32);
    assert!(loss.unwrap_err().to_string().ends_with("label: expected less than 3, got 3"));
    assert!(Dropout::new(f64::NAN).is_err() && Dropout::new(1.0).is_err());
}

#[test]
fn an_empty_batch_gives_gradients_of_zero() {
    let bench = Bench::new(1);
    let gpt = Sequential::<f32>::from_iter(Gpt::tiny().layers().unwrap());
    let cnn = Sequential::<f32>::from_iter(cnn([1, 4, 4], 2).unwrap());
    for (model, input) in
        [(gpt, bench.tokens([0, 5], 9)), (cnn, bench.random::<f32>("x", &[0, 1, 4, 4]))]
    {
        let pass = bench.pass(&model, &weights_for(&model), &input, false);
        assert!(
            pass.output.is_empty() && pass.gradients.concat().iter().all(|&value| value == 0.0)
        );
    }
}
