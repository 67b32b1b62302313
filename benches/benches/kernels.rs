//! Criterion benchmarks of the building blocks, for telling whether a change helped.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use dist_core::{
    BufferPool, Context, Layer, Mode, Profiler, RandomKey, Result, Stash, Tensor, ThreadPool,
    kernels,
};
use dist_nn::Gpt;

fn slices(criterion: &mut Criterion) {
    let (mut sum, term) = (vec![0.0f32; 1 << 16], vec![1.0f32; 1 << 16]);
    let mut group = criterion.benchmark_group("slices");
    group.throughput(Throughput::Elements(term.len() as u64));
    group.bench_function("add", |bencher| bencher.iter(|| kernels::add(&mut sum, &term)));
    group.bench_function("sum_squares", |bencher| {
        bencher.iter(|| kernels::sum_squares(black_box(&term)))
    });
}

fn overheads(criterion: &mut Criterion) {
    let (pool, profiler) = (BufferPool::default(), Profiler::new());
    criterion.bench_function("pool/take", |bencher| bencher.iter(|| pool.take::<f32>(1 << 16)));
    for (name, enabled) in [("profiler/off", false), ("profiler/on", true)] {
        profiler.set_enabled(enabled);
        criterion.bench_function(name, |bencher| bencher.iter(|| profiler.scope("scope")));
    }
}

/// Forward and backward through each half of a `gpt-tiny` block, on one micro-batch.
fn layers(criterion: &mut Criterion) {
    let (buffers, threads) =
        (BufferPool::default(), ThreadPool::new(1).expect("one thread starts"));
    let context = Context::new(Mode::Train, &buffers, &threads);
    let model: Vec<Box<dyn Layer>> = Gpt::tiny().layers().expect("gpt-tiny is valid");
    let random = |len: usize| {
        Vec::from_iter((0..len).map(|index| 0.1 * RandomKey::new(0).normal(index as u64) as f32))
    };
    let input = random(4 * 64 * 128);
    for (name, layer) in [("gpt-tiny/attention", &model[1]), ("gpt-tiny/feed-forward", &model[2])] {
        let weights: Vec<_> =
            layer.parameters().iter().map(|spec| random(spec.shape.iter().product())).collect();
        let mut gradients = weights.clone();
        let weights: Vec<_> = weights.iter().map(Vec::as_slice).collect();
        let mut gradients: Vec<_> = gradients.iter_mut().map(Vec::as_mut_slice).collect();
        let mut pass = || -> Result<_> {
            let (inputs, mut stash) =
                (vec![Tensor::from_slice(&buffers, &[4, 64, 128], &input)?], Stash::new());
            let outputs = layer.forward(&context, &weights, inputs, &mut stash)?;
            layer.backward(&context, &weights, outputs, stash, &mut gradients)
        };
        criterion.bench_function(name, |bencher| bencher.iter(|| pass().expect("the shapes fit")));
    }
}

criterion_group!(benches, slices, overheads, layers);
criterion_main!(benches);
