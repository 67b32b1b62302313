//! What happens around a pass: dropout's seed, running statistics, and the `VarMap` under segments.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};
use candle_nn::{BatchNormConfig, Init, batch_norm};
use dist_candle::{DataParallel, Model, Segmented, nn};
use dist_core::Result;

use crate::common::{elements, rows, seeded, variable};
use crate::suite::{assert_fails, on_ranks, values};

const PLAIN_SGD: &str = "optimizer=sgd momentum=0 weight-decay=0 clip=0 micro-batch=1 lr=0.25";

#[test]
fn dropout_differs_between_calls_micro_batches_steps_and_seeds_but_not_between_layouts() {
    let masks = |ranks, words: &str| {
        let masks = std::sync::Mutex::new(BTreeSet::new());
        let result = on_ranks(ranks, &format!("{PLAIN_SGD} {words}"), |_, mesh| {
            let (vars, builder) = seeded(0, DType::F32);
            let weight = builder.get(200, "w").unwrap();
            let mut trainer = DataParallel::new(mesh, Model::new(&vars)?)?;
            for _ in 0..2 {
                trainer.step(&[0, 1, 2], |model, micro| {
                    for _ in 0..2 {
                        let mask = elements(&nn::ops::dropout(&weight.ones_like()?, 0.75)?);
                        let kept = Vec::from_iter(mask.iter().map(|&it| it as u8));
                        assert!((25..75).contains(&kept.iter().filter(|&&it| it == 4).count()));
                        masks.lock().unwrap().insert(kept);
                    }
                    model.backward(micro, weight.sum_all()?)
                })?;
            }
            Ok(())
        });
        result.map(|()| masks.into_inner().unwrap()).unwrap()
    };
    let alone = masks(1, "");
    assert_eq!(alone.len(), 12);
    assert!(alone == masks(3, "") && alone.is_disjoint(&masks(1, "seed=1")));
}

#[test]
fn a_batch_norm_that_sees_one_sample_keeps_the_variance_from_before() {
    let variance = |batch: &[usize], is_cut: bool| {
        let result = on_ranks(1, "", |_, mesh| {
            let (vars, builder) = seeded(0, DType::F32);
            let norm = batch_norm(3, BatchNormConfig::default(), builder).unwrap();
            let model = Model::new(&vars)?;
            let forward = move |x: Tensor, train| x.apply_t(&norm, train);
            if is_cut {
                let segments = vec![model.segment(&[""], forward)?];
                let task = model.task(|samples| Ok(rows(samples, 3)), |y: Tensor, _| y.mean_all());
                Segmented::new(mesh, model, segments)?.step(batch, &task)?;
            } else {
                DataParallel::new(mesh, model)?.step(batch, |model, micro| {
                    model.backward(micro, forward(rows(micro.samples, 3), true)?.mean_all()?)
                })?;
            }
            Ok(elements(&variable(&vars, "running_var")))
        });
        result.unwrap()
    };
    let of_two = variance(&[0, 1], false);
    assert!(of_two.iter().all(|value| value.is_finite() && *value != 1.0));
    assert_eq!(variance(&[0, 1, 2], false), of_two);
    assert_eq!(variance(&[0, 1, 2], true), of_two);
}

/// Trains `first + second`, which start at 1 and fall by 0.25 in each step, and returns what the
/// `VarMap` has of this rank's own weight and of the other.
fn read_after_steps(ranks: usize, words: &str, change: &str) -> Result<[Option<f64>; 2]> {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(ranks, &format!("{PLAIN_SGD} {words}"), |group, mesh| {
        let (mut vars, builder) = seeded(0, DType::F32);
        let names = ["first", "second"];
        let weights = names.map(|name| builder.get_with_hints(1, name, Init::Const(1.0)).unwrap());
        let model = Model::new(&vars)?;
        let segment = |(name, weight): (&str, Tensor)| {
            model.segment(&[name], move |x: Tensor, _| x + &weight)
        };
        let segments = names.into_iter().zip(weights).map(segment).collect::<Result<_>>()?;
        let task =
            model.task(|_| Tensor::zeros(1, DType::F32, &Device::Cpu), |y: Tensor, _| y.sum_all());
        let mut trainer = Segmented::new(mesh, model, segments)?;
        let mut directory = dist_ckpt::Directory::shared(folder.path(), group)?;
        let five = Tensor::new(&[5f32], &Device::Cpu).unwrap();

        trainer.step(&[0, 1], &task)?;
        directory.save(1, &trainer)?;
        match change {
            "declared" => {
                trainer.change_model(|_| Ok(vars.set(names.iter().map(|it| (it, &five)))?))?
            }
            "direct" | "saved" => vars.set_one("second", &five).unwrap(),
            _ => {}
        }
        if change == "saved" {
            directory.save(2, &trainer)?;
        }
        trainer.step(&[0, 1], &task)?;
        match change {
            "resumed" => drop(directory.resume(&mut trainer)?),
            "whole" => assert_eq!(values(&mut trainer.model()?.clone(), false)["first"], [0.5]),
            _ => {}
        }
        let read =
            |offset: usize| elements(&variable(&vars, names[(group.rank() + offset) % 2]))[0];
        Ok([0, 1].map(|offset| Some(read(offset)).filter(|value| !value.is_nan())))
    })
}

#[test]
fn under_segments_the_var_map_is_never_stale() {
    for (ranks, words) in [(1, ""), (2, "zero=3"), (2, "recompute=true precision=bf16")] {
        assert_eq!(read_after_steps(ranks, words, "").unwrap(), [Some(0.5); 2], "{words}");
    }
    assert_eq!(read_after_steps(2, "stages=2", "").unwrap(), [Some(0.5), None]);
    assert_eq!(read_after_steps(2, "stages=2", "whole").unwrap(), [Some(0.5); 2]);
    assert_eq!(read_after_steps(2, "", "resumed").unwrap(), [Some(0.75); 2]);
    assert_eq!(read_after_steps(2, "zero=3", "resumed").unwrap(), [None; 2]);
}

#[test]
fn under_segments_a_change_to_a_weight_is_taken_or_refused() {
    for words in ["", "zero=3", "stages=2"] {
        assert_eq!(read_after_steps(2, words, "declared").unwrap()[0], Some(4.75), "{words}");
        for change in ["direct", "saved"] {
            assert_fails(
                read_after_steps(2, words, change),
                "`second`: it was changed in the model",
            );
        }
    }
}
