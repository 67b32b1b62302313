//! A GPT with dropout and a tied head, against one process.

use std::ops::Range;

use dist_amp::Precision;
use dist_core::{BufferPool, RandomKey, Real, Result, Tensor};
use dist_nn::{CrossEntropy, Gpt};
use dist_pipeline::ScheduleKind::{GPipe, OneFOneB, ZeroBubble};
use dist_pipeline::{Pipeline, PipelineOptions, Schedule, ScheduleKind};

use crate::reference::{ByName, Layers, one_process};
use crate::results;

const LENGTH: usize = 6;

/// Eight layers.
fn gpt<T: Real>() -> Result<Layers<T>> {
    let mut gpt = Gpt::tiny();
    (gpt.vocabulary, gpt.blocks, gpt.heads, gpt.width, gpt.context) = (11, 3, 2, 8, LENGTH);
    gpt.dropout = 0.1;
    gpt.layers()
}

/// Tokens and labels, of which some are padding.
fn batch(rows: Range<usize>) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let draw = |seed: u64, choices: u64| {
        let places = (rows.start * LENGTH) as u64..(rows.end * LENGTH) as u64;
        let tokens = places.map(|place| RandomKey::new(seed).below(place, choices) as u32);
        let tokens: Vec<_> =
            tokens.map(|it| if it < 11 { it } else { CrossEntropy::IGNORE }).collect();
        Tensor::from_slice(&BufferPool::default(), &[rows.len(), LENGTH], &tokens)
    };
    Ok((vec![draw(1, 11)?], vec![draw(2, 14)?]))
}

pub(crate) fn gradients<T: Real>(pipeline: &mut Pipeline<T>) -> Result<ByName<T>> {
    let mut gradients = ByName::new();
    pipeline.visit(|spec, _, gradient| {
        gradients.extend(gradient.map(|it| (spec.name.clone(), it.to_vec())));
        Ok(())
    })?;
    Ok(gradients)
}

/// Checks every rank against one process that is given micro-batches of these `sizes`.
fn check<T: Real>(schedule: &Schedule, options: &PipelineOptions, sizes: &[usize]) {
    let start = |index: usize| sizes[..index].iter().sum::<usize>();
    let parts = (0..sizes.len()).map(|index| batch(start(index)..start(index + 1)).unwrap());
    let (loss, expected) =
        one_process::<T>(&gpt().unwrap(), &CrossEntropy, options.precision, parts.collect())
            .unwrap();
    let norm = expected.values().flatten().map(|it| it.as_f64().powi(2)).sum::<f64>().sqrt();

    let mut names: Vec<String> = results(schedule.ranks(), |group| {
        let mut pipeline =
            Pipeline::<T>::new(group, schedule.clone(), gpt()?, CrossEntropy, options)?;
        let (mut inputs, mut targets) = batch(0..start(sizes.len()))?;
        inputs.retain(|_| group.rank() == schedule.rank_of(0));
        targets.retain(|_| group.rank() == schedule.rank_of(schedule.stages() - 1));
        assert_ne!(pipeline.forward_backward(1, &inputs, &targets)?, loss, "dropout must change");
        assert_eq!(pipeline.forward_backward(0, &inputs, &targets)?, loss);
        assert!((pipeline.gradient_norm()? / norm - 1.0).abs() < 1e-6);
        let gradients = gradients(&mut pipeline)?;
        for (name, gradient) in &gradients {
            assert!(*gradient == expected[name], "{name} with {options:?} under\n{schedule}");
        }
        Ok(gradients.into_keys().collect::<Vec<_>>())
    })
    .concat();
    assert!(names.len() <= expected.len() + 1, "only the tied weight may be on two ranks");
    names.sort();
    names.dedup();
    assert!(names.iter().eq(expected.keys()));
}

#[test]
fn every_schedule_gives_the_bits_of_one_process_in_every_precision() {
    for (&kind, ranks) in ScheduleKind::ALL.iter().flat_map(|kind| (1..=4).map(move |n| (kind, n)))
    {
        let (schedule, sizes) =
            (Schedule::generate(kind, ranks, 2, 7).unwrap(), [2, 2, 2, 1, 1, 1, 1]);
        let mut options = PipelineOptions::default();
        check::<f64>(&schedule, &options, &sizes);
        for precision in [Precision::F32, Precision::BF16, Precision::F16] {
            for recompute in [false, true] {
                (options.precision, options.recompute) = (precision, recompute);
                check::<f32>(&schedule, &options, &sizes);
            }
        }
    }
}

#[test]
fn batches_that_do_not_divide_evenly_give_the_bits_of_one_process() {
    let cases: [(_, _, &[_]); 4] =
        [(8, 1, &[3]), (3, 3, &[3, 3, 2]), (2, 4, &[5, 4, 4, 4]), (4, 8, &[1, 1, 1])];
    for (ranks, micro_batches, sizes) in cases {
        for kind in [GPipe, OneFOneB, ZeroBubble] {
            let schedule = Schedule::generate(kind, ranks, 1, micro_batches).unwrap();
            check::<f32>(&schedule, &PipelineOptions::default(), sizes);
        }
    }
}

#[test]
fn a_written_schedule_and_chosen_cuts_give_the_bits_of_one_process() {
    let schedule = "1F1 1F0 1I1 1I0 1W0 1W1 \n 0F1 0F0 0I1 0B0 0W1".parse().unwrap();
    let mut options = PipelineOptions::default();
    (options.layers_per_stage, options.threads) = (Some(vec![1, 7]), 2);
    check::<f32>(&schedule, &options, &[2, 1]);
}

/// The most bytes that rank 0 of 2 holds at once, for micro-batches of 16 rows.
fn peak_bytes(kind: ScheduleKind, micro_batches: usize, recompute: bool, train: bool) -> usize {
    let mut options = PipelineOptions::default();
    options.recompute = recompute;
    results(2, |group| {
        let schedule = Schedule::generate(kind, 2, 1, micro_batches)?;
        let mut pipeline = Pipeline::<f32>::new(group, schedule, gpt()?, CrossEntropy, &options)?;
        let (inputs, targets) = batch(0..16 * micro_batches)?;
        match train {
            true => pipeline.forward_backward(0, &inputs, &targets)?,
            false => pipeline.evaluate(&inputs, &targets)?,
        };
        Ok(pipeline.buffers().stats().peak_lent_bytes)
    })[0]
}

#[test]
fn stashes_are_held_no_longer_than_the_schedule_needs() {
    let sixteen_stashes = peak_bytes(GPipe, 16, false, true);
    assert!(peak_bytes(OneFOneB, 16, false, true) < sixteen_stashes / 5);
    assert!(peak_bytes(ZeroBubble, 16, false, true) < sixteen_stashes / 5);
    assert!(peak_bytes(GPipe, 16, true, true) < sixteen_stashes / 5);
    assert!(peak_bytes(GPipe, 16, false, false) < sixteen_stashes / 10);
}
