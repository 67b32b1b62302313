//! What users can write themselves: update rules, schedules and sources of batches.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dist_ckpt::Directory;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{BufferPool, Error, Result, Tensor};
use dist_nn::CrossEntropy;
use dist_train::{
    Batch, Batches, Config, Dataset, LrSchedule, Mesh, ParameterGroup, Rule, StateSpec, Trainer,
    Update, UpdateRule,
};

use crate::harness::{
    Tokens, agreed, assert_close, assert_fails, config, gpt_trainer, on_ranks, train, weights,
};
use crate::lion::{self, Lion};
use crate::rules::{Table, constant};

#[test]
fn the_lion_example_learns_and_resumes_on_other_ranks() {
    let run = |legs: &[(usize, u64)]| {
        let folder = tempfile::tempdir().unwrap();
        let results = legs.iter().map(|&(ranks, last)| {
            let results = on_ranks(ranks, |group| {
                let mut trainer = lion::train(&group, folder.path(), last, None)?;
                Ok((lion::accuracy(&mut trainer)?, weights(&mut trainer)?))
            });
            agreed(results.unwrap())
        });
        let result = results.collect::<Vec<_>>().pop().unwrap();
        (result, std::fs::read_to_string(folder.path().join("log.jsonl")).unwrap())
    };
    let ((accuracy, weights), log) = run(&[(1, 60)]);
    assert!(accuracy > 0.8 && log.lines().count() == 60, "{accuracy}");
    assert!(run(&[(2, 20), (3, 60)]) == ((accuracy, weights), log));
}

#[test]
fn a_rule_gets_the_clipped_mean_gradient_and_its_groups_scheduled_rate() {
    let mut config = config("lr=1 clip=1 micro-batch=1 zero=1");
    config.lr_schedule = Some(LrSchedule::new(|updates| 0.5f64.powi(updates as i32)));
    let lion = Rule::new(Lion { beta1: 0.9, beta2: 0.5 });
    config.groups = vec![
        ParameterGroup::new(["w"]).with_rule(lion).with_lr_factor(0.25).with_weight_decay(2.0),
    ];
    let results = on_ranks(2, |group| {
        let mut trainer =
            Trainer::new(Mesh::new(&group, &config)?, vec![constant("w", 2, [3.0, -4.0])])?;
        for _ in 0..2 {
            trainer.step(&Table::ones(3), &[0, 1, 2], &Table::ones(3))?;
        }
        let snapshot = Snapshot::of(&trainer)?;
        let average = snapshot.tensors().find(|(name, _)| *name == "optimizer.average.w");
        let average =
            average.map(|(_, it)| bytemuck::pod_collect_to_vec::<u8, f32>(&it.parts[0].1));
        Ok((weights(&mut trainer)?, average))
    });
    let (weights, averages): (Vec<_>, Vec<_>) = results.unwrap().into_iter().unzip();
    // The first step moves each weight by 0.25, and the second by 0.125 × (1 − 2 × 0.25).
    assert_eq!(agreed(weights), [-0.3125, 0.3125]);
    let averages = Vec::from_iter(averages.into_iter().flatten().flatten().map(f64::from));
    assert_close("averages", &averages, &[0.75 * 0.6, 0.75 * -0.8], 1e-6);
}

/// Divides each row's gradient by the root of that row's squares so far.
struct RowAdagrad {
    is_whole: bool,
}

impl UpdateRule for RowAdagrad {
    fn name(&self) -> &str {
        "row-adagrad"
    }

    fn state(&self, shape: &[usize]) -> Vec<StateSpec> {
        vec![StateSpec::with_shape("rows", &shape[..1])]
    }

    fn needs_whole_tensors(&self) -> bool {
        self.is_whole
    }

    fn apply(
        &self,
        update: &Update<'_>,
        weights: &mut [f32],
        gradient: &[f32],
        state: &mut [&mut [f32]],
    ) {
        assert_eq!(weights.len(), update.shape.iter().product::<usize>());
        let width = weights.len() / state[0].len();
        for ((weights, gradient), squares) in
            weights.chunks_mut(width).zip(gradient.chunks(width)).zip(&mut *state[0])
        {
            *squares += gradient.iter().map(|value| value * value).sum::<f32>();
            let rate = update.lr as f32 / (squares.sqrt() + 1e-6);
            weights
                .iter_mut()
                .zip(gradient)
                .for_each(|(weight, gradient)| *weight -= rate * gradient);
        }
    }
}

fn with_rule(words: &str, is_whole: bool) -> Config {
    let mut config = config(words);
    config.rule = Some(Rule::new(RowAdagrad { is_whole }));
    config
}

#[test]
fn state_of_another_shape_is_sharded_and_resumed() {
    let run = |legs: &[(usize, &str, u64)]| {
        let folder = tempfile::tempdir().unwrap();
        let results = legs.iter().map(|&(ranks, words, last)| {
            let results = on_ranks(ranks, |group| {
                let mut trainer = gpt_trainer(&group, &with_rule(words, true))?;
                let mut directory = Directory::shared(folder.path(), &group)?;
                directory.resume(&mut trainer)?;
                let first = trainer.steps();
                train(&mut trainer, first..last)?;
                directory.save(last, &trainer)?;
                weights(&mut trainer)
            });
            agreed(results.unwrap())
        });
        results.collect::<Vec<_>>().pop().unwrap()
    };
    assert!(
        run(&[(3, "zero=3", 1), (4, "stages=2 zero=1", 2), (3, "servers=2", 3)])
            == run(&[(1, "", 3)])
    );
}

#[test]
fn rules_and_schedules_that_cannot_work_are_refused() {
    let step = |ranks: usize, config: &(dyn Fn(usize) -> Config + Sync)| {
        on_ranks(ranks, |group| train(&mut gpt_trainer(&group, &config(group.rank()))?, 0..1))
    };
    let scheduled = |words: &str, factor: f64| {
        let mut config = config(words);
        config.lr_schedule = Some(LrSchedule::new(move |_| factor));
        config
    };
    assert_fails(step(1, &|_| with_rule("", false)), "only a rule that needs whole tensors");
    assert_fails(step(1, &|_| with_rule("optimizer=sgd", true)), "takes the optimizer's place");
    assert_fails(step(2, &|_| config("optimizer=muon tensor=2")), "`muon` needs the whole tensor");
    assert_fails(
        step(2, &|rank| if rank == 0 { config("") } else { with_rule("", true) }),
        "row-adagrad",
    );
    assert_fails(
        step(1, &|_| scheduled("warmup-steps=2", 1.0)),
        "a schedule of your own takes their place",
    );
    assert_fails(step(1, &|_| scheduled("", f64::NAN)), "learning rate after 0 updates");
    assert_fails(step(2, &|rank| scheduled("", 1.0 + rank as f64)), "learning rates");
    for (groups, expected) in [
        (r#"[{"paths":["h.1","h.10"],"frozen":true}]"#, "pattern `h.10`: it matches none"),
        (r#"[{"paths":["c_fc"],"frozen":true}]"#, "names like `h.0.mlp.c_fc.bias`"),
        (r#"[{"paths":["*"],"frozen":true}]"#, "no parameter to train"),
        (r#"[{"paths":["h"]}]"#, "it sets none of"),
        (r#"[{"paths":["h"],"lr-factor":-1}]"#, "groups.lr-factor: expected a finite number"),
    ] {
        assert_fails(step(1, &|_| config(&format!("groups={groups}"))), expected);
    }
    let wide = on_ranks(1, |group| {
        Trainer::<f64>::new(Mesh::new(&group, &with_rule("", true))?, dist_nn::mlp(1, 2)).map(drop)
    });
    assert_fails(wide, "`Rule::of::<f64>`");
}

/// Records that can only be read in order, in batches of 3, 4, 5 and so on.
#[derive(Default)]
struct Stream {
    /// The step that is prepared, and the records before it.
    position: (u64, usize),
    reads: AtomicUsize,
}

impl Batch for Stream {
    type Sample = String;

    fn size(&self) -> usize {
        3 + self.position.0 as usize
    }

    fn read(&self, positions: Range<usize>) -> Result<Cow<'_, [String]>> {
        self.reads.fetch_add(positions.len(), SeqCst);
        Ok(positions.map(|position| (self.position.1 + position).to_string()).collect())
    }

    fn fingerprint(&self) -> u64 {
        self.position.1 as u64
    }
}

impl Batches for Stream {
    fn prepare(&mut self, step: u64) -> Result<()> {
        if step == self.position.0 + 1 {
            self.position = (step, self.position.1 + self.size());
        }
        Error::expect_equal("the stream's step", self.position.0, step)
    }
}

impl State for Stream {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        to.value("stream", &self.position)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        from.value("stream").map(|position| self.position = position)
    }
}

struct Records;

fn numbers(records: &[String]) -> Vec<usize> {
    records.iter().map(|record| record.parse().unwrap()).collect()
}

impl Dataset<String> for Records {
    fn inputs(&self, records: &[String], pool: &BufferPool) -> Result<Vec<Tensor>> {
        Tokens.inputs(&numbers(records), pool)
    }

    fn targets(&self, records: &[String], pool: &BufferPool) -> Result<Vec<Tensor>> {
        Tokens.targets(&numbers(records), pool)
    }

    fn nominal_weight(&self) -> f64 {
        Tokens.nominal_weight()
    }
}

#[test]
fn a_stream_of_records_is_read_in_parts_and_resumes_at_its_place() {
    let folder = tempfile::tempdir().unwrap();
    let leg = |ranks: usize| {
        let results = on_ranks(ranks, |group| {
            let mut trainer = gpt_trainer(&group, &config("zero=1"))?;
            let mut stream = Stream::default();
            let mut directory = Directory::shared(folder.path(), &group)?;
            directory.resume(&mut (&mut trainer, &mut stream))?;
            for _ in 0..2 {
                trainer.step_from(&Records, &mut stream, &CrossEntropy)?;
            }
            directory.save(trainer.steps(), &(&mut trainer, &mut stream))?;
            Ok((weights(&mut trainer)?, stream.reads.into_inner()))
        });
        let (weights, reads): (Vec<_>, Vec<usize>) = results.unwrap().into_iter().unzip();
        (agreed(weights), reads.into_iter().sum::<usize>())
    };
    leg(2);
    let expected = on_ranks(1, |group| {
        let mut trainer = gpt_trainer(&group, &config(""))?;
        for batch in [0..3, 3..7, 7..12, 12..18] {
            trainer.step(&Tokens, &Vec::from_iter(batch), &CrossEntropy)?;
        }
        weights(&mut trainer)
    });
    // Over all ranks, a record is read once for its input and once for its target.
    assert!(leg(3) == (agreed(expected.unwrap()), 2 * 11));
}

/// The tokens, but for a failure at one sample's targets.
struct FailsAt(usize);

impl Dataset for FailsAt {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        Tokens.inputs(samples, pool)
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        if samples.contains(&self.0) {
            Err(Error::invalid("reading", "the disk is gone"))
        } else {
            Tokens.targets(samples, pool)
        }
    }
}

#[test]
fn a_step_that_fails_changes_nothing_on_any_rank() {
    let compressed =
        r#"bucket-mb=0.004 compress=topk:0.1 compression={"warmup-steps":0,"min-elements":64}"#;
    for words in ["precision=f16 bucket-mb=0.004", "zero=3", "stages=2", compressed] {
        let unchanged = on_ranks(2, |group| {
            let mut trainer = gpt_trainer(&group, &config(words))?;
            train(&mut trainer, 0..2)?;
            let before = format!("{:?}", Snapshot::of(&trainer)?);
            group.barrier()?;
            assert_fails(
                trainer.step(&FailsAt(7), &Vec::from_iter(0..8), &CrossEntropy),
                "the disk is gone",
            );
            Ok(format!("{:?}", Snapshot::of(&trainer)?) == before)
        });
        assert_eq!(unchanged.unwrap(), [true; 2], "{words}");
    }
}
