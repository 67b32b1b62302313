//! The arithmetic of a step, on a model small enough to work out by hand.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use dist_comm::Group;
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{
    BufferPool, Context, Init, Layer, Loss, LossSum, ParameterSpec, Result, Role, Stash, Tensor,
};
use dist_train::{Dataset, Mesh, Trainer};

use crate::harness::{agreed, assert_close, assert_fails, config, on_ranks, weights};

type Formula = Box<dyn Fn(&[f32], &mut [f32]) + Send + Sync>;

/// Passes its input on, and sets its gradient from the output's by a formula.
pub(crate) struct Probe(ParameterSpec, Formula);

pub(crate) fn probe(
    name: &str,
    len: usize,
    formula: impl Fn(&[f32], &mut [f32]) + Send + Sync + 'static,
) -> Box<Probe> {
    Box::new(Probe(ParameterSpec::new(name, &[len], Init::Constant(0.0)), Box::new(formula)))
}

/// A probe whose gradient per unit of loss weight is `values` at the two ends, and 0 between.
pub(crate) fn constant(name: &str, len: usize, values: [f32; 2]) -> Box<Probe> {
    probe(name, len, move |flowing, gradient| {
        gradient.fill(0.0);
        gradient[0] += values[0] * flowing.iter().sum::<f32>();
        gradient[len - 1] += values[1] * flowing.iter().sum::<f32>();
    })
}

impl Layer for Probe {
    fn parameters(&self) -> Vec<ParameterSpec> {
        vec![self.0.clone()]
    }

    fn forward(
        &self,
        _: &Context<'_>,
        _: &[&[f32]],
        inputs: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        Ok(inputs)
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        _: &[&[f32]],
        flowing: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        stash.push_exact(flowing[0].duplicate(context.buffers)?);
        Ok(flowing)
    }

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [f32]],
    ) -> Result<()> {
        self.1(stash.pop()?.as_slice()?, gradients[0]);
        Ok(())
    }
}

/// Sample `i` has `self.0[i].0` tokens, each with a loss of `self.0[i].1` and a slope of `self.0[i].2`.
pub(crate) struct Table(pub(crate) Vec<(f32, f32, f32)>);

impl Table {
    pub(crate) fn ones(samples: usize) -> Self {
        Self(vec![(1.0, 1.0, 1.0); samples])
    }
}

impl Dataset for Table {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::zeros::<f32>(pool, &[samples.len()])?])
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::from_slice(
            pool,
            &[samples.len()],
            &Vec::from_iter(samples.iter().map(|&it| it as u64)),
        )?])
    }
}

impl Loss for Table {
    fn evaluate(
        &self,
        _: &Context<'_>,
        mut outputs: Vec<Tensor>,
        targets: &[Tensor],
        loss_factor: f32,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let mut total = LossSum::default();
        for (gradient, &sample) in
            outputs[0].as_slice_mut::<f32>()?.iter_mut().zip(targets[0].as_slice::<u64>()?)
        {
            let (tokens, loss, slope) = self.0[sample as usize];
            total = total + LossSum { sum: (tokens * loss).into(), weight: tokens.into() };
            *gradient = loss_factor * tokens * slope;
        }
        Ok((total, outputs))
    }
}

/// Plain descent at rate 1, so that a step from 0 leaves minus the gradient.
pub(crate) fn descent(group: &Group, words: &str, layers: Vec<Box<dyn Layer>>) -> Result<Trainer> {
    Trainer::new(
        Mesh::new(
            group,
            &config(&format!("optimizer=sgd momentum=0 lr=1 clip=0 micro-batch=1 {words}")),
        )?,
        layers,
    )
}

#[test]
fn the_loss_is_a_mean_over_tokens_not_micro_batches() {
    let table = Table(vec![(1.0, 4.0, 4.0), (9.0, 2.0, 2.0), (0.0, 7.0, 7.0)]);
    for ranks in 1..=4 {
        let results = on_ranks(ranks, |group| {
            let mut trainer = descent(&group, "", vec![constant("w", 1, [1.0, 0.0])])?;
            let step = trainer.step(&table, &[0, 1, 2], &table)?;
            let empty = trainer.step(&table, &[2], &table)?;
            Ok((step.loss.mean(), (empty.loss.mean(), empty.applied), weights(&mut trainer)?))
        });
        let (loss, empty, weights) = agreed(results.unwrap());
        assert_eq!((loss, empty), (Some(2.2), (None, false)));
        assert_close("gradient", &weights, &[-2.2], 3e-7);
    }
}

#[test]
fn each_sample_counts_once_however_they_divide() {
    // Each sample has a bit of its own in the sums.
    let table = Table((0..11).map(|sample| (1.0, 2f32.powi(sample), 2f32.powi(sample))).collect());
    for (samples, ranks, words) in [
        (11, 2, ""),
        (10, 4, ""),
        (2, 5, ""),
        (11, 2, "zero=2"),
        (10, 4, "zero=3"),
        (2, 5, "zero=3"),
    ] {
        let results = on_ranks(ranks, |group| {
            let (mut trainer, batch) = (
                descent(&group, words, vec![constant("w", 1, [1.0, 0.0])])?,
                Vec::from_iter(0..samples),
            );
            Ok((
                trainer.step(&table, &batch, &table)?.loss,
                trainer.evaluate(&table, &batch, &table)?,
                weights(&mut trainer)?,
            ))
        });
        let ((trained, evaluated, weights), sum) =
            (agreed(results.unwrap()), f64::from((1 << samples) - 1));
        assert_eq!([trained, evaluated], [LossSum { sum, weight: samples as f64 }; 2]);
        assert_close("gradient", &weights, &[-sum / samples as f64], 1e-4);
    }
}

#[test]
fn a_rank_that_takes_an_extra_step_gets_an_error_not_a_hang() {
    let result = on_ranks(2, |group| {
        let (mut trainer, table) =
            (descent(&group, "", vec![constant("w", 1, [1.0, 0.0])])?, Table::ones(2));
        (0..5 + group.rank()).try_for_each(|_| trainer.step(&table, &[0, 1], &table).map(drop))
    });
    assert_fails(result, "rank 0");
}

#[test]
fn ranks_with_different_batches_or_settings_are_refused() {
    let different_batches = on_ranks(2, |group| {
        descent(&group, "", vec![constant("w", 1, [1.0, 0.0])])?.step(
            &Table::ones(3),
            &[0, 1 + group.rank()],
            &Table::ones(3),
        )
    });
    assert_fails(different_batches, "different global batches");
    let different_rates = on_ranks(3, |group| {
        Mesh::new(&group, &config(if group.rank() == 2 { "lr=0.5" } else { "" }))
    });
    assert_fails(
        different_rates,
        "different configurations: `lr` is 0.01 on rank 0 and 0.5 on rank 2",
    );
}

#[test]
fn clipping_counts_each_logical_element_once() {
    let mut layouts = vec![
        (1, ""),
        (3, ""),
        (2, "zero=1"),
        (3, "zero=2"),
        (4, "zero=3"),
        (4, "servers=2"),
        (4, "tensor=2 zero=1"),
    ];
    if cfg!(feature = "pipeline") {
        layouts.push((4, "stages=2 zero=1"));
    }
    for (ranks, words) in layouts {
        let results = on_ranks(ranks, |group| {
            // The 3 and the 4 lie in different shards, of uneven lengths.
            let layers: Vec<Box<dyn Layer>> =
                vec![constant("a", 2500, [3.0, 0.0]), constant("b", 2500, [0.0, 4.0])];
            let mut trainer = descent(&group, &format!("clip=1 {words}"), layers)?;
            let norm = trainer.step(&Table::ones(4), &[0, 1, 2, 3], &Table::ones(4))?.gradient_norm;
            Ok((
                norm,
                Vec::from_iter(weights(&mut trainer)?.into_iter().filter(|weight| *weight != 0.0)),
            ))
        });
        let (norm, moved) = agreed(results.unwrap());
        assert_eq!(norm, 5.0, "{words}");
        assert_close(words, &moved, &[-0.6, -0.8], 1e-7);
    }
}

#[cfg(feature = "pipeline")]
#[test]
fn a_weight_tied_across_stages_gets_both_gradients_once() {
    for (ranks, words) in [(1, ""), (2, "stages=2"), (4, "stages=2 zero=1"), (4, "stages=2 zero=3")]
    {
        let results = on_ranks(ranks, |group| {
            let mut trainer = descent(
                &group,
                words,
                vec![constant("tied", 1, [1.0, 0.0]), constant("tied", 1, [2.0, 0.0])],
            )?;
            let norm = trainer.step(&Table::ones(2), &[0, 1], &Table::ones(2))?.gradient_norm;
            // Each rank's own copy, if it holds the one element.
            let snapshot = Snapshot::of(&trainer)?;
            let copy = snapshot
                .tensors()
                .find(|(name, _)| *name == "model.tied")
                .map(|(_, it)| it.parts[0].1.to_vec());
            Ok((norm, copy))
        });
        let (norms, copies): (Vec<_>, Vec<_>) = results.unwrap().into_iter().unzip();
        let copies: Vec<_> = copies.into_iter().flatten().collect();
        assert_eq!((agreed(norms), copies.len() >= ranks.min(2)), (3.0, true), "{words}");
        assert_eq!(agreed(copies), (-3.0f32).to_ne_bytes());
    }
}

#[cfg(feature = "pipeline")]
#[test]
fn one_infinity_in_one_shard_makes_every_rank_skip() {
    let run = |batches: &[[usize; 2]]| {
        let results = on_ranks(4, |group| {
            // Sample 2 has a negative slope, at which the second stage's last element overflows.
            let table = Table(vec![(1.0, 1.0, 0.5), (1.0, 1.0, 0.25), (1.0, 1.0, -0.5)]);
            let fragile = probe("b", 2048, |flowing, gradient| {
                gradient.fill(flowing[0]);
                gradient[2047] /= f32::from(flowing[0] > 0.0);
            });
            let config = config("stages=2 zero=1 micro-batch=1 precision=f16 warmup-steps=5");
            let mut trainer = Trainer::new(
                Mesh::new(&group, &config)?,
                vec![constant("a", 2048, [1.0, 2.0]), fragile],
            )?;
            let steps = batches
                .iter()
                .map(|batch| trainer.step(&table, batch, &table))
                .collect::<Result<Vec<_>>>()?;
            let steps: Vec<_> =
                steps.iter().map(|step| (step.applied, step.lr, step.loss_scale)).collect();
            Ok((steps, (trainer.steps(), trainer.updates()), weights(&mut trainer)?))
        });
        agreed(results.unwrap())
    };
    let (steps, counts, weights) = run(&[[0, 1], [0, 2], [1, 1]]);
    assert_eq!(steps, [(true, 0.002, 65536.0), (false, 0.004, 65536.0), (true, 0.004, 32768.0)]);
    assert_eq!(counts, (3, 2));
    // Any trace of the skipped step in the moments or in Adam's count would show in the next one.
    assert!(weights == run(&[[0, 1], [1, 1]]).2);
}

#[test]
fn a_long_run_of_skipped_steps_is_an_error_at_any_precision() {
    for precision in ["f32", "bf16", "f16"] {
        let result = on_ranks(2, |group| {
            let mut trainer = descent(
                &group,
                &format!("precision={precision}"),
                vec![constant("w", 1, [f32::NAN, 0.0])],
            )?;
            (0..166)
                .try_for_each(|_| trainer.step(&Table::ones(2), &[0, 1], &Table::ones(2)).map(drop))
        });
        assert_fails(result, "training has diverged");
    }
}

#[test]
fn frozen_weights_stay_and_stay_out_of_the_norm() {
    for words in ["", "zero=3"] {
        let results = on_ranks(2, |group| {
            let mut frozen = constant("frozen", 2, [5.0, 5.0]);
            frozen.0 =
                ParameterSpec::new("frozen", &[2], Init::Constant(7.0)).with_role(Role::Frozen);
            let mut trainer = descent(
                &group,
                &format!(r#"groups=[{{"paths":["*"],"weight-decay":0.5}}] {words}"#),
                vec![frozen, constant("w", 1, [2.0, 0.0])],
            )?;
            Ok((
                trainer.step(&Table::ones(2), &[0, 1], &Table::ones(2))?.gradient_norm,
                weights(&mut trainer)?,
            ))
        });
        assert_eq!(agreed(results.unwrap()), (2.0, vec![7.0, 7.0, -2.0]));
    }
}

#[test]
fn loaded_weights_are_the_ones_that_mixed_precision_computes_with() {
    use crate::harness::{Tokens, gpt_trainer, train};

    let results = on_ranks(1, |group| {
        let (mut source, mut saved) =
            (gpt_trainer(&group, &config("precision=bf16 seed=9"))?, Snapshot::default());
        source.visit_weights(|name, shape, values| {
            saved.tensor(name, shape, Placement::Replicated, values.to_vec())
        })?;
        let mut trainer = gpt_trainer(&group, &config("precision=bf16 lr=0"))?;
        trainer.load_weights(&Restore::new(&saved))?;
        let loss =
            |trainer: &mut Trainer| trainer.evaluate(&Tokens, &[1, 2], &dist_nn::CrossEntropy);
        assert_eq!(loss(&mut trainer)?, loss(&mut source)?);
        train(&mut trainer, 0..1)?;
        Ok(weights(&mut trainer)? == weights(&mut source)?)
    });
    assert_eq!(results.unwrap(), [true]);
}

/// Waits, for half a minute at most, until `condition` holds, and says whether it did.
pub(crate) fn eventually(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !condition() && start.elapsed() < Duration::from_secs(30) {
        std::thread::sleep(Duration::from_millis(1));
    }
    condition()
}

#[test]
fn a_bucket_is_reduced_while_the_backward_pass_still_runs() {
    static OVERLAPPED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
    let trained = on_ranks(2, |group| {
        let (rank, counted) = (group.rank(), crate::layouts::Watched::new(&group));
        let finished = counted.finished.clone();
        let before = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(usize::MAX));
        let (mark, count) = (before.clone(), finished.clone());
        // The first layer's backward pass comes last, and does not end until a collective has.
        let first = probe("first", 300, move |_, gradient| {
            gradient.fill(0.0);
            OVERLAPPED[rank].store(eventually(|| count.load(SeqCst) > mark.load(SeqCst)), SeqCst);
        });
        let mut trainer = descent(
            &Group::new(counted),
            "bucket-mb=0.001",
            vec![first, constant("last", 300, [1.0, 1.0])],
        )?;
        before.store(finished.load(SeqCst), SeqCst);
        trainer.step(&Table::ones(2), &[0, 1], &Table::ones(2))
    });
    assert!(trained.unwrap()[0].applied && OVERLAPPED.iter().all(|seen| seen.load(SeqCst)));
}
