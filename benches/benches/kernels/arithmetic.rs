//! The crates that compute on one thread: `dist-core`, `dist-amp`, `dist-compress` and `dist-nn`.

use std::hint::black_box;

use anyhow::Result;
use criterion::Criterion;
use dist_amp::{LossScaler, Precision, WorkingCopy};
use dist_compress::{Compression, PayloadCodec};
use dist_core::ndarray::{Array2, ArrayView2};
use dist_core::{BufferPool, Context, Layer, Mode, Profiler, Stash, Tensor, ThreadPool, kernels};
use dist_nn::Gpt;

use crate::{random, time};

/// A side of the square matrix that most of these work on. It fits the second-level cache.
const SIDE: usize = 256;

pub(crate) fn core(criterion: &mut Criterion) {
    let term = random(SIDE * SIDE);
    let mut sum = term.clone();
    criterion.bench_function("core/add", |bencher| bencher.iter(|| kernels::add(&mut sum, &term)));
    criterion.bench_function("core/sum_squares", |bencher| {
        bencher.iter(|| kernels::sum_squares(black_box(&term)))
    });
    let pool = BufferPool::default();
    time(criterion, "core/pool", || pool.take::<f32>(term.len()));
    let profiler = Profiler::new();
    for (name, enabled) in [("core/profiler off", false), ("core/profiler on", true)] {
        profiler.set_enabled(enabled);
        criterion.bench_function(name, |bencher| bencher.iter(|| profiler.scope("scope")));
    }
}

pub(crate) fn amp(criterion: &mut Criterion) -> Result<()> {
    let mut values = random(SIDE * SIDE);
    for precision in [Precision::BF16, Precision::F16] {
        let mut working = WorkingCopy::new(precision, &values)?;
        time(criterion, &format!("amp/refresh {precision}"), || working.refresh(&values));
    }
    // Zeros stay what they are. Other values would shrink until they were subnormal, and slow.
    values.fill(0.0);
    let scaler = LossScaler::default();
    criterion.bench_function("amp/unscale", |bencher| bencher.iter(|| scaler.unscale(&mut values)));
    Ok(())
}

pub(crate) fn compress(criterion: &mut Criterion) -> Result<()> {
    let values = random(SIDE * SIDE);
    let mut payload = Vec::new();
    for method in ["topk:0.01", "quant:8", "powersgd:4"] {
        let codec = PayloadCodec::<f32>::new(method.parse::<Compression>()?);
        time(criterion, &format!("compress/{method}"), || {
            payload.clear();
            codec.compress(&[SIDE, SIDE], &values, 0, &mut payload)
        });
    }
    Ok(())
}

pub(crate) fn nn(criterion: &mut Criterion) -> Result<()> {
    let threads = ThreadPool::new(1)?;
    let values = random(SIDE * SIDE);
    let weight = ArrayView2::from_shape((SIDE, SIDE), &values)?;
    for (name, rows) in [("nn/matmul", SIDE), ("nn/matmul of one row", 1)] {
        let input = ArrayView2::from_shape((rows, SIDE), &values[..rows * SIDE])?;
        let mut output = Array2::zeros((rows, SIDE));
        time(criterion, name, || dist_nn::matmul(&threads, input, weight.t(), output.view_mut()));
    }
    let buffers = BufferPool::default();
    let mut context = Context::new(Mode::Train, &buffers, &threads);
    let model: Vec<Box<dyn Layer>> = Gpt::tiny().layers()?;
    passes(criterion, "nn/attention", &context, &*model[1]);
    passes(criterion, "nn/feed-forward", &context, &*model[2]);
    context.bf16_products = true;
    passes(criterion, "nn/feed-forward in bf16", &context, &*model[2]);
    Ok(())
}

/// Forward and backward through one half of a `gpt-tiny` block, on one micro-batch.
fn passes(criterion: &mut Criterion, name: &str, context: &Context<'_>, layer: &dyn Layer) {
    let shape = [4, 64, 128];
    let input = random(shape.iter().product());
    let specs = layer.parameters();
    let weights = Vec::from_iter(specs.iter().map(|spec| random(spec.shape.iter().product())));
    let mut gradients = weights.clone();
    let weights = Vec::from_iter(weights.iter().map(Vec::as_slice));
    let mut gradients = Vec::from_iter(gradients.iter_mut().map(Vec::as_mut_slice));
    time(criterion, name, || {
        let inputs = vec![Tensor::from_slice(context.buffers, &shape, &input)?];
        let mut stash = Stash::new();
        let outputs = layer.forward(context, &weights, inputs, &mut stash)?;
        layer.backward(context, &weights, outputs, stash, &mut gradients)
    });
}
