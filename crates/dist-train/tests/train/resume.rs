//! A checkpoint from any layout resumes in any other.

use std::ops::Range;
use std::path::Path;

use dist_ckpt::Directory;
use dist_core::Result;
use dist_train::{Mesh, Step, Trainer};

use crate::harness::{
    agreed, assert_close, assert_fails, config, gpt, gpt_trainer, on_ranks, train, weights,
};

/// Resumes from `folder` if it has a checkpoint, trains through `steps`, and saves there.
fn leg(
    folder: &Path,
    ranks: usize,
    words: &str,
    steps: Range<u64>,
) -> Result<(Vec<Step>, Vec<f64>)> {
    let mut results = on_ranks(ranks, |group| {
        let (mut trainer, mut directory) =
            (gpt_trainer(&group, &config(words))?, Directory::shared(folder, &group)?);
        directory.resume(&mut trainer)?;
        assert_eq!(trainer.steps(), steps.start);
        let taken = train(&mut trainer, steps.clone())?;
        directory.save(steps.end, &trainer)?;
        Ok((taken, weights(&mut trainer)?))
    })?;
    let weights = agreed(results.iter().map(|(_, weights)| weights.clone()).collect());
    Ok((results.swap_remove(0).0, weights))
}

#[test]
fn a_step_from_before_a_divergence_outlives_the_pruning_and_is_resumed() {
    for precision in ["f32", "f16"] {
        let folder = tempfile::tempdir().unwrap();
        let run = |words: &str, last: u64| {
            let config = config(&format!("precision={precision} optimizer=sgd {words}"));
            let ranks = on_ranks(2, |group| {
                let mut trainer = gpt_trainer(&group, &config)?;
                let mut directory = Directory::shared(folder.path(), &group)?.keep_last(2);
                directory.resume(&mut trainer)?;
                for step in trainer.steps()..last {
                    train(&mut trainer, step..step + 1)?;
                    directory.save(step + 1, &trainer)?;
                }
                Ok((directory.steps()?, weights(&mut trainer)?))
            });
            agreed(ranks.unwrap())
        };
        run("", 8);
        assert_eq!(run("clip=0 lr=1e4", 20).0, [8, 19, 20]);
        let (steps, resumed) = run("", 10);
        assert_eq!(steps, [9, 10]);
        std::fs::remove_dir_all(folder.path()).unwrap();
        assert!(resumed == run("", 10).1);
    }
}

#[test]
fn a_run_that_changes_its_layout_at_every_step_ends_with_the_same_bits() {
    let mut layouts = vec![
        (2, ""),
        (3, "zero=1 bucket-mb=0.004"),
        (4, "zero=3"),
        (3, "servers=2"),
        (5, "zero=2"),
        (1, ""),
    ];
    if cfg!(feature = "pipeline") {
        layouts.extend([
            (3, "stages=3"),
            (4, "stages=2 zero=3 schedule=zero-bubble-v"),
            (2, "zero=1"),
        ]);
    }
    for numerics in ["warmup-steps=3 decay=cosine decay-steps=8", "precision=f16 optimizer=sgd"] {
        let (straight, winding) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let legs = layouts.iter().zip(0..).map(|((ranks, words), step)| {
            leg(winding.path(), *ranks, &format!("{numerics} {words}"), step..step + 1).unwrap().1
        });
        let last = legs.collect::<Vec<_>>().pop().unwrap();
        assert!(
            last == leg(straight.path(), 1, numerics, 0..layouts.len() as u64).unwrap().1,
            "{numerics}"
        );
    }
}

#[test]
fn tensor_parallel_checkpoints_load_at_another_degree() {
    let (straight, winding) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut weights = leg(winding.path(), 4, "optimizer=sgd tensor=2 zero=3", 0..2).unwrap().1;
    for (step, (ranks, words)) in
        (2..).zip([(4, "tensor=4"), (1, ""), (6, "tensor=2 zero=1"), (3, "zero=3")])
    {
        let words = format!("optimizer=sgd {words}");
        assert!(leg(winding.path(), ranks, &words, step..step).unwrap().1 == weights, "{words}");
        weights = leg(winding.path(), ranks, &words, step..step + 1).unwrap().1;
    }
    assert_close(
        "weights",
        &weights,
        &leg(straight.path(), 1, "optimizer=sgd", 0..6).unwrap().1,
        1e-6,
    );
}

#[cfg(feature = "compress")]
#[test]
fn dropout_random_compression_and_an_overflow_survive_a_restart() {
    for method in ["randk:0.1", "topk:0.1", "powersgd:2", "quant:4"] {
        // The scale doubles at every clean step, until it overflows.
        let words = format!(
            r#"precision=f16 compress={method} compression={{"warmup-steps":2,"min-elements":64}} scaler={{"growth-interval":1,"initial-scale":1024}}"#
        );
        let (straight, winding) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (steps, expected) = leg(straight.path(), 2, &words, 0..20).unwrap();
        assert!(
            steps.iter().any(|step| !step.applied) && steps[10..].iter().any(|step| step.applied)
        );
        leg(winding.path(), 2, &words, 0..10).unwrap();
        assert!(leg(winding.path(), 2, &words, 10..20).unwrap().1 == expected, "{method}");
        leg(winding.path(), 3, &words, 20..22).unwrap();
        leg(
            winding.path(),
            4,
            &format!("{words} zero=1 stages={}", 1 + usize::from(cfg!(feature = "pipeline"))),
            22..24,
        )
        .unwrap();
    }
}

#[test]
fn another_model_or_optimizer_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    leg(folder.path(), 1, "", 0..1).unwrap();
    assert_fails(
        leg(folder.path(), 2, "optimizer=sgd", 1..2),
        "the checkpoint's optimizer for it is adamw, and this run's is sgd",
    );
    let shallower = on_ranks(1, |group| {
        let mut model = gpt();
        model.blocks = 3;
        let mut trainer = Trainer::<f32>::new(Mesh::new(&group, &config(""))?, model.layers()?)?;
        Ok(Directory::new(folder.path()).resume(&mut trainer)?)
    });
    assert_fails(
        shallower,
        "another model: `h.3.attn.c_attn.bias` is f32[72] there and absent here",
    );
}
