//! Tensors, a tiny Llama and an update rule that several tests use.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::{VarBuilder, VarMap};
use dist_candle::{Config, Rule, StateSpec, Update, UpdateRule, seeded_variables};
use dist_core::RandomKey;

use crate::llama;

/// Normal numbers that follow from `seed`.
pub(crate) fn normal(seed: u64, shape: impl Into<Shape>) -> Tensor {
    let shape = shape.into();
    let values = (0..shape.elem_count() as u64).map(|at| RandomKey::new(seed).normal(at) as f32);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

/// One row of this `width` for each sample.
pub(crate) fn rows(samples: &[usize], width: usize) -> Tensor {
    Tensor::stack(&Vec::from_iter(samples.iter().map(|&it| normal(it as u64, width))), 0).unwrap()
}

pub(crate) fn elements(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

/// Each element must be within `tolerance` × the largest one that is expected.
#[track_caller]
pub(crate) fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64, what: &str) {
    assert_eq!(actual.dims(), expected.dims(), "{what}");
    let expected = elements(expected);
    let bound = tolerance * expected.iter().fold(1e-3, |most: f64, value| most.max(value.abs()));
    for (actual, expected) in elements(actual).into_iter().zip(expected) {
        assert!((actual - expected).abs() <= bound, "{what}: {actual} against {expected}");
    }
}

pub(crate) fn seeded(seed: u64, dtype: DType) -> (VarMap, VarBuilder<'static>) {
    let vars = VarMap::new();
    let builder = seeded_variables(&vars, seed, dtype, &Device::Cpu);
    (vars, builder)
}

pub(crate) fn variable(vars: &VarMap, name: &str) -> Tensor {
    vars.data().lock().unwrap()[name].as_tensor().clone()
}

pub(crate) fn tiny_llama() -> llama::Config {
    llama::Config {
        model_type: "llama".into(),
        vocab_size: 32,
        hidden_size: 16,
        intermediate_size: 24,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        rms_norm_eps: 1e-5,
        rope_theta: 100.0,
        rope_scaling: None,
        tie_word_embeddings: true,
    }
}

/// Seven tokens for each sample, which all have a loss.
pub(crate) fn texts(samples: &[usize]) -> Vec<(Vec<u32>, Vec<bool>)> {
    let text =
        |sample: usize| (0..7).map(move |at| RandomKey::new(sample as u64).below(at, 32) as u32);
    samples.iter().map(|&sample| (text(sample).collect(), vec![true; 7])).collect()
}

pub(crate) fn token_rows(samples: &[usize]) -> Tensor {
    Tensor::new(Vec::from_iter(texts(samples).into_iter().map(|it| it.0)), &Device::Cpu).unwrap()
}

/// Settings under which a step replaces each weight with its gradient.
pub(crate) fn showing_gradients(micro_batch: usize) -> Config {
    struct Show;

    impl UpdateRule for Show {
        fn name(&self) -> &str {
            "show"
        }

        fn state(&self, _: &[usize]) -> Vec<StateSpec> {
            Vec::new()
        }

        fn apply(
            &self,
            _: &Update<'_>,
            weights: &mut [f32],
            gradient: &[f32],
            _: &mut [&mut [f32]],
        ) {
            weights.copy_from_slice(gradient);
        }
    }

    let mut config = Config::default();
    config.rule = Some(Rule::new(Show));
    config.clip = 0.0;
    config.micro_batch = micro_batch;
    config.threads = 1;
    config
}
