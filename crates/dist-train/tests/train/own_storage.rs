//! `DataParallel`, on a model that keeps its parameters in a hash map.

use std::collections::{BTreeMap, HashMap};

use dist_ckpt::Directory;
use dist_comm::Group;
use dist_core::{BoxError, LossSum, Parameter, Parameters, RandomKey, Result, Role, Visitor};
use dist_train::{DataParallel, Mesh, MicroBatch};

use crate::harness::{agreed, assert_fails, config, on_ranks};

struct Entry {
    values: Vec<f32>,
    role: Role,
}

/// Each `HashMap` has its own order, so no two ranks list the parameters alike.
struct Model(HashMap<String, Entry>);

impl Parameters for Model {
    fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
        self.0.iter_mut().try_for_each(|(name, Entry { values, role })| {
            visitor(Parameter::new(name, &[values.len()], values).with_role(*role))
        })
    }
}

impl Model {
    fn new(entries: impl IntoIterator<Item = (String, usize, Role)>, first: f32) -> Self {
        let entry = |(name, len, role)| (name, Entry { values: vec![first; len], role });
        Self(entries.into_iter().map(entry).collect())
    }

    /// Pulls each element towards a number that depends on the sample, if `reaches` says so.
    fn pass(
        &self,
        micro: &mut MicroBatch<'_>,
        reaches: impl Fn(&str, usize) -> bool,
    ) -> Result<LossSum, BoxError> {
        for (name, Entry { values, .. }) in &self.0 {
            for &sample in micro.samples.iter().filter(|&&sample| reaches(name, sample)) {
                let key = RandomKey::new(sample as u64).named(name);
                let pulls = values.iter().zip(0..).map(|(value, at)| value - key.normal(at) as f32);
                micro.add_gradient(
                    name,
                    &Vec::from_iter(pulls.map(|pull| micro.loss_factor * pull)),
                )?;
            }
        }
        Ok(LossSum { sum: 0.0, weight: micro.samples.len() as f64 })
    }

    fn values(self) -> BTreeMap<String, Vec<f32>> {
        self.0.into_iter().map(|(name, entry)| (name, entry.values)).collect()
    }
}

fn parallel(group: &Group, words: &str, model: Model) -> Result<DataParallel<Model>> {
    DataParallel::new(Mesh::new(group, &config(words))?, model)
}

#[test]
fn any_order_of_parameters_gives_the_same_bits_and_resumes_on_other_ranks() {
    let run = |legs: &[(usize, &str, u64)]| {
        let folder = tempfile::tempdir().unwrap();
        let results = legs.iter().map(|&(ranks, words, until)| {
            let results = on_ranks(ranks, |group| {
                let role = |index| if index == 3 { Role::Frozen } else { Role::Trained };
                // Only the broadcast makes the ranks' first weights equal.
                let model = Model::new(
                    (0..9).map(|index| (format!("p{index}"), index * 500, role(index))),
                    1.0 + group.rank() as f32,
                );
                let (mut parallel, mut directory) =
                    (parallel(&group, words, model)?, Directory::shared(folder.path(), &group)?);
                directory.resume(&mut parallel)?;
                while parallel.steps() < until {
                    let batch = Vec::from_iter(
                        (0..11).map(|sample| sample + 11 * parallel.steps() as usize),
                    );
                    parallel.step(&batch, |model, micro| model.pass(micro, |_, _| true))?;
                }
                directory.save(until, &parallel)?;
                Ok(parallel.into_model().values())
            });
            agreed(results.unwrap())
        });
        results.collect::<Vec<_>>().pop().unwrap()
    };
    let alone = run(&[(1, "", 4)]);
    assert!(alone["p3"] == [1.0; 1500] && alone["p4"].iter().all(|&value| value != 1.0));
    assert!(run(&[(3, "bucket-mb=0.01", 4)]) == alone);
    assert!(
        run(&[(2, "zero=1", 1), (3, "servers=1", 2), (4, "zero=1 bucket-mb=0.01", 4)]) == alone
    );
}

#[test]
fn ranks_that_would_scale_their_gradients_differently_are_refused() {
    let result = on_ranks(2, |group| {
        parallel(&group, "", Model::new([("a".into(), 1, Role::Trained)], 0.0))?
            .with_nominal_weight(60.0 + group.rank() as f64)
            .step(&[0, 1, 2, 3, 4], |model, micro| model.pass(micro, |_, _| true))
    });
    assert_fails(result, "nominal weights");
}

#[test]
fn models_that_differ_between_ranks_are_named_at_the_start() {
    let start = |odd: (&str, usize)| {
        on_ranks(3, |group| {
            let (name, len) = if group.rank() == 2 { odd } else { ("b", 2) };
            let entries = [("a".into(), 1, Role::Trained), (name.into(), len, Role::Trained)];
            parallel(&group, "", Model::new(entries, 0.0)).map(drop)
        })
    };
    assert_fails(
        start(("b", 3)),
        "different models: `b` is f32[2] (Trained, adamw, in blocks [0]) on rank 0 and f32[3]",
    );
    assert_fails(start(("c", 2)), "on rank 0 and absent on rank 2");
}

/// One step of two samples on two ranks, in which only `reached` samples give "rare" a gradient.
fn step_with_rare(role: Role, reached: &[usize]) -> Result<Vec<f32>> {
    let results = on_ranks(2, |group| {
        let model =
            Model::new([("common".into(), 1, Role::Trained), ("rare".into(), 1, role)], 1.0);
        let decay = r#"groups=[{"paths":["*"],"weight-decay":0.25}]"#;
        let mut parallel =
            parallel(&group, &format!("micro-batch=1 optimizer=sgd lr=1 clip=0 {decay}"), model)?;
        parallel.step(&[0, 1], |model, micro| {
            model.pass(micro, |name, sample| name != "rare" || reached.contains(&sample))
        })?;
        Ok(parallel.into_model().values()["rare"].clone())
    });
    results.map(agreed)
}

#[test]
fn a_missing_gradient_is_zero_from_one_rank_and_an_error_from_all() {
    let pull = 1.0 - RandomKey::new(1).named("rare").normal(0) as f32;
    assert_eq!(step_with_rare(Role::Trained, &[1]).unwrap(), [1.0 - (0.25 + pull / 2.0)]);
    assert_fails(
        step_with_rare(Role::Trained, &[]),
        "parameter `rare`: it got no gradient on any rank",
    );
    assert_eq!(step_with_rare(Role::Optional, &[]).unwrap(), [1.0]);
    assert_eq!(step_with_rare(Role::Frozen, &[0, 1]).unwrap(), [1.0]);
}

#[test]
fn a_model_that_changes_under_way_is_named() {
    let result = on_ranks(2, |group| {
        let model =
            Model::new([("a".into(), 1, Role::Trained), ("b".into(), 1, Role::Trained)], 0.0);
        let mut parallel = parallel(&group, "micro-batch=1", model)?;
        parallel.model().0.retain(|name, _| name == "a" || group.rank() == 0);
        parallel.step(&[0, 1], |model, micro| model.pass(micro, |_, _| true))
    });
    assert_fails(result, "parameter `b`: the model no longer lists it");
}

#[test]
fn a_gradient_of_another_name_or_length_is_named() {
    let step = |name: &str, len: usize| {
        on_ranks(1, |group| {
            let model = Model::new([("a".into(), 2, Role::Trained)], 0.0);
            parallel(&group, "", model)?.step(&[0], |_, micro| {
                micro.add_gradient(name, &vec![1.0; len])?;
                Ok(LossSum { sum: 0.0, weight: 1.0 })
            })
        })
    };
    assert_fails(step("b", 2), "parameter `b`: the model has no weight of this name");
    assert_fails(step("a", 3), "elements of the gradient of `a`: expected 2, got 3");
}

#[test]
fn statistics_are_the_mean_over_the_ranks_that_moved_them_and_survive_a_skipped_step() {
    let results = on_ranks(3, |group| {
        let statistic = |name: &str| (name.to_owned(), 2, Role::Statistic);
        let entries = [("w".into(), 1, Role::Trained), statistic("moved"), statistic("still")];
        let mut parallel = parallel(&group, "micro-batch=1", Model::new(entries, 0.1))?;
        // Two micro-batches leave one rank with none.
        for gradient in [1.0, f32::INFINITY] {
            parallel.step(&[1, 4], |model, micro| {
                let moved = gradient * micro.samples[0] as f32;
                model.0.get_mut("moved").unwrap().values = vec![moved, -2.0 * moved];
                micro.add_gradient("w", &[gradient])?;
                Ok(LossSum { sum: 0.0, weight: 1.0 })
            })?;
        }
        Ok((parallel.updates(), parallel.into_model().values()))
    });
    let (updates, values) = agreed(results.unwrap());
    assert_eq!(
        (updates, &values["moved"][..], &values["still"][..]),
        (1, &[2.5, -5.0][..], &[0.1; 2][..])
    );
}

#[test]
fn settings_that_could_not_take_effect_are_refused() {
    let start = |ranks, words: &str| {
        on_ranks(ranks, |group| {
            let entries = [("w".into(), 1, Role::Trained), ("mean".into(), 1, Role::Statistic)];
            parallel(&group, words, Model::new(entries, 0.0)).map(drop)
        })
    };
    assert_fails(start(1, "precision=bf16"), "computes in the type of its own weights");
    assert_fails(start(2, "servers=1 staleness=1"), "staleness with running statistics");
}
