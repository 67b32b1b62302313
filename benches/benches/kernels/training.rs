//! The crates whose work takes a group of ranks: `dist-comm`, `dist-pipeline` and `dist-train`.

use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::Criterion;
use dist_benches::TinyGpt;
use dist_comm::{Group, Options, ReduceOp, run_ranks};
use dist_core::{BoxError, BufferPool, Tensor};
use dist_nn::{CrossEntropy, Gpt};
use dist_pipeline::{Pipeline, PipelineOptions, Schedule, ScheduleKind};
use dist_train::Config;

type Work = Box<dyn FnMut() -> Result<()>>;

/// Times the work that `prepare` returns on each of two ranks, which are threads.
fn on_two_ranks(
    criterion: &mut Criterion,
    name: &str,
    prepare: impl Fn(Group) -> Result<Work> + Sync,
) {
    let time_rank = |group: Group, repeats: u64| -> Result<Duration> {
        let mut work = prepare(group)?;
        work()?;
        let start = Instant::now();
        (0..repeats).try_for_each(|_| work())?;
        Ok(start.elapsed())
    };
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|repeats| {
            let rank = |group| time_rank(group, repeats).map_err(BoxError::from);
            run_ranks(2, &Options::default(), rank).expect(name)[0]
        })
    });
}

pub(crate) fn comm(criterion: &mut Criterion) {
    for (size, len) in [("4 B", 1), ("4 KiB", 1 << 10), ("4 MiB", 1 << 20)] {
        on_two_ranks(criterion, &format!("comm/all_reduce of {size}"), |group| {
            let mut values = vec![0.0f32; len];
            Ok(Box::new(move || Ok(group.all_reduce(&mut values, ReduceOp::Sum)?)))
        });
    }
}

pub(crate) fn pipeline(criterion: &mut Criterion) -> Result<()> {
    const SEQUENCES: usize = 8;
    let schedule = Schedule::generate(ScheduleKind::OneFOneB, 2, 1, 4)?;
    on_two_ranks(criterion, "pipeline/1f1b", |group| {
        let layers = Gpt::tiny().layers::<f32>()?;
        let options = PipelineOptions::default();
        let mut pipeline = Pipeline::new(&group, schedule.clone(), layers, CrossEntropy, &options)?;
        let tokens = TinyGpt::tokens(&Vec::from_iter(0..SEQUENCES));
        let shape = [SEQUENCES, Gpt::tiny().context];
        let batch = [Tensor::from_slice(&BufferPool::default(), &shape, &tokens)?];
        Ok(Box::new(move || Ok(pipeline.forward_backward(0, &batch, &batch).map(drop)?)))
    });
    Ok(())
}

pub(crate) fn train(criterion: &mut Criterion) {
    for zero in [0, 3] {
        on_two_ranks(criterion, &format!("train/step under ZeRO-{zero}"), |group| {
            let mut config = Config::default();
            config.threads = 1;
            config.zero = zero;
            let mut model = TinyGpt::new(&group, &config)?;
            Ok(Box::new(move || model.step()))
        });
    }
}
