//! Frozen weights cost their own bytes and nothing else, and roles may change between runs.

use dist_ckpt::{Checkpoint, Directory};
use dist_core::state::{Placement, Restore, Snapshot, Source, State, TensorInfo};
use dist_core::{Context, DType, Layer, ParameterSpec, Result, Stash, Tensor, bf16};
use dist_nn::CrossEntropy;
use dist_train::{Mesh, Sampler, Segmented, Trainer};

use crate::fronts::{Front, Own, on_each_front};
use crate::harness::{Tokens, agreed, config, gpt, on_ranks, train, weights};

const ONLY_THE_END: &str =
    r#"groups=[{"paths":["*"],"frozen":true},{"paths":["h.3.mlp"],"frozen":false}]"#;
/// The parameters of one feed-forward layer of width 24.
const TRAINED: usize = 2 * 24 * 96 + 96 + 24;

/// The bytes that two ranks send in a step of `rounds` micro-batches each.
fn traffic<F: Front>(words: &str, rounds: usize) -> f64 {
    let mut gpt = gpt();
    gpt.tied = false;
    let sent = on_ranks(2, |group| {
        let mut front = F::build(&group, &config(words), gpt)?;
        front.step(&mut Sampler::new(29, 4 * rounds, 0)?)?;
        Ok(front.stats().bytes_sent as f64)
    });
    sent.unwrap().into_iter().sum()
}

#[test]
fn frozen_weights_have_no_state_and_no_traffic() {
    fn check<F: Front>() {
        for words in ["", "zero=1", "zero=2"] {
            // Each trained weight crosses once each way, and the step's totals take about 4 KB.
            let extra =
                traffic::<F>(&format!("{ONLY_THE_END} {words}"), 1) - (2 * 4 * TRAINED) as f64;
            assert!((0.0..6000.0).contains(&extra), "{}, {words}: {extra}", F::NAME);
        }
        let sizes = on_ranks(1, |group| {
            let mut front = F::build(&group, &config(ONLY_THE_END), gpt())?;
            let all = front.weights()?.len();
            let snapshot = Snapshot::of(&front)?;
            let floats = |is_constant: bool| -> usize {
                let tensors = snapshot
                    .tensors()
                    .filter(|(_, it)| it.dtype == DType::F32 && it.is_constant == is_constant);
                tensors.map(|(_, tensor)| tensor.shape.iter().product::<usize>()).sum()
            };
            Ok((floats(false), all - floats(true)))
        });
        assert_eq!(sizes.unwrap(), [(3 * TRAINED, TRAINED)], "{}", F::NAME);
    }
    on_each_front!(check);
}

#[test]
fn zero_3_gathers_a_block_once_for_each_pass_that_needs_it() {
    const ROUNDS: usize = 4;
    // ZeRO-2 moves the same gradients, and gathers all the weights once.
    fn gathers<F: Front>() -> f64 {
        let all = traffic::<Trainer>("zero=2", 2) - traffic::<Trainer>("zero=2", 1);
        1.0 + (traffic::<F>("zero=3", ROUNDS) - traffic::<F>("zero=2", ROUNDS)) / all
    }
    let layers = gathers::<Trainer>();
    assert!(layers > ROUNDS as f64 && layers < 2.0 * ROUNDS as f64, "{layers}");
    let segments = gathers::<Segmented<Own>>();
    assert!((segments - 1.0).abs() < 0.01, "{segments}");
}

#[test]
fn a_parameter_that_is_unfrozen_resumes_with_fresh_state() {
    fn check<F: Front>() {
        let folder = tempfile::tempdir().unwrap();
        let leg = |ranks: usize, words: &str, save_as: u64| {
            let results = on_ranks(ranks, |group| {
                let mut front = F::build(&group, &config(&format!("clip=0 {words}")), gpt())?;
                let mut directory = Directory::shared(folder.path(), &group)?;
                directory.resume(&mut front)?;
                let before = front.weights()?;
                front.step(&mut Sampler::new(29, 13, 0)?)?;
                directory.save(save_as, &front)?;
                Ok(Vec::from_iter(
                    front
                        .weights()?
                        .iter()
                        .zip(before)
                        .map(|(after, before)| (after - before).abs()),
                ))
            });
            agreed(results.unwrap())
        };
        // The first parameter by name is `h.0.attn.c_attn.bias`, whose last third is the values'.
        let biases = 48..72;
        leg(1, "", 1);
        assert!(
            leg(2, &format!("{ONLY_THE_END} zero=1"), 2)[biases.clone()]
                .iter()
                .all(|&moved| moved == 0.0)
        );
        // Only Adam's first update moves every weight by exactly the rate.
        let moved = leg(3, "zero=1", 3);
        assert!(moved[biases].iter().all(|moved| (moved - 0.01).abs() < 1e-5), "{}", F::NAME);
        let saved = Checkpoint::open(folder.path()).unwrap();
        let mut counts =
            saved.tensor::<u64>("optimizer.counts").unwrap().into_iter().collect::<Vec<_>>();
        counts.dedup();
        assert_eq!(counts, [1, 3, 1]);
    }
    on_each_front!(check);
}

/// A snapshot as version 0.1.0 wrote it, with one optimizer's name and no rule per parameter.
struct FirstRelease<'a>(Snapshot<'a>);

impl Source for FirstRelease<'_> {
    fn value(&self, name: &str) -> Result<Option<String>> {
        match name {
            "optimizer.rules" => Ok(None),
            "optimizer.kind" => Ok(Some(r#""sgd""#.into())),
            _ => Source::value(&self.0, name),
        }
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        self.0.describe(name)
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        self.0.read(name, placement, bytes)
    }
}

#[test]
fn a_parameter_that_the_first_release_had_frozen_is_unfrozen_alike() {
    let same = on_ranks(1, |group| {
        let mut first =
            Trainer::build(&group, &config(&format!("optimizer=sgd {ONLY_THE_END}")), gpt())?;
        train(&mut first, 0..2)?;
        let resumed = |source: &dyn Source| {
            let mut trainer = Trainer::build(&group, &config("optimizer=sgd"), gpt())?;
            trainer.load(&Restore::new(source))?;
            train(&mut trainer, 2..4)?;
            weights(&mut trainer)
        };
        Ok(resumed(&FirstRelease(Snapshot::of(&first)?))? == resumed(&Snapshot::of(&first)?)?)
    });
    assert_eq!(same.unwrap(), [true]);
}

/// A layer whose frozen weights are held in bf16, and which knows nothing else of freezing.
struct Narrow(Box<dyn Layer>);

impl Layer for Narrow {
    fn parameters(&self) -> Vec<ParameterSpec> {
        self.0.parameters().into_iter().map(|spec| spec.with_frozen_storage(DType::BF16)).collect()
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[f32]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.0.forward(context, weights, inputs, stash)
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[f32]],
        flowing: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.0.backward_input(context, weights, flowing, stash)
    }

    fn backward_weights(
        &self,
        context: &Context<'_>,
        stash: Stash,
        gradients: &mut [&mut [f32]],
    ) -> Result<()> {
        assert!(gradients.iter().all(|gradient| !gradient.is_empty()));
        self.0.backward_weights(context, stash, gradients)
    }
}

#[test]
fn frozen_weights_in_bf16_are_saved_so_and_train_as_their_f32_values_do() {
    let frozen = r#"groups=[{"paths":["h.1","*.c_fc.weight"],"frozen":true}]"#;
    let folder = tempfile::tempdir().unwrap();
    let run = |ranks: usize, words: &str, is_narrow: bool| {
        let results = on_ranks(ranks, |group| {
            let wrap = |layer| if is_narrow { Box::new(Narrow(layer)) as _ } else { layer };
            let layers = gpt().layers()?.into_iter().map(wrap).collect();
            let mut trainer =
                Trainer::new(Mesh::new(&group, &config(&format!("{frozen} {words}")))?, layers)?;
            let mut directory = Directory::shared(folder.path(), &group)?;
            if directory.resume(&mut trainer)?.is_none() {
                directory.save(0, &trainer)?;
            }
            train(&mut trainer, 0..3)?;
            Ok((trainer.evaluate(&Tokens, &[40, 41], &CrossEntropy)?, weights(&mut trainer)?))
        });
        agreed(results.unwrap())
    };
    let narrow = run(3, "zero=3", true);
    let saved = Checkpoint::open(folder.path()).unwrap();
    assert!(
        saved
            .tensor::<bf16>("model.h.0.mlp.c_fc.weight")
            .unwrap()
            .iter()
            .any(|&it| it != bf16::ZERO)
    );
    assert!(saved.tensor::<f32>("model.h.0.mlp.c_fc.bias").is_ok());
    assert!(run(2, "", true) == narrow && run(1, "", false) == narrow);
}

#[test]
fn a_host_holds_pretrained_frozen_weights_once_until_one_rank_changes_them() {
    /// Where this rank holds a frozen parameter.
    fn address(trainer: &Trainer) -> Result<usize> {
        let snapshot = Snapshot::of(trainer)?;
        let (_, tensor) = snapshot.tensors().find(|(name, _)| *name == "model.wpe.weight").unwrap();
        Ok(tensor.parts[0].1.as_ptr().addr())
    }
    let results = on_ranks(2, |group| {
        let mut original = Trainer::build(&group, &config("seed=1"), gpt())?;
        let expected = weights(&mut original)?;
        let other = Trainer::build(&group, &config("seed=2"), gpt())?;
        let [original, other] = [Snapshot::of(&original)?, Snapshot::of(&other)?];
        let mut trainer = Trainer::build(&group, &config(ONLY_THE_END), gpt())?;
        trainer.load_pretrained(&Restore::new(&original).nest("model"), |_| true)?;
        assert!(weights(&mut trainer)? == expected);
        let shared = address(&trainer)?;
        trainer.load_weights(&Restore::new(&original).nest("model"))?;
        assert_eq!(address(&trainer)?, shared);

        let source = if group.rank() == 0 { &other } else { &original };
        trainer.load_weights(&Restore::new(source).nest("model"))?;
        group.barrier()?;
        let values = |snapshot: &Snapshot<'_>| {
            snapshot.tensors().find(|(name, _)| *name == "model.wpe.weight").unwrap().1.parts[0]
                .1
                .to_vec()
        };
        assert!(values(&Snapshot::of(&trainer)?) == values(source));
        Ok((shared, address(&trainer)? == shared))
    });
    let results = results.unwrap();
    assert_eq!(results, [(results[0].0, false), (results[0].0, true)]);
}
