use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Init, LayerNorm, Linear, VarMap, layer_norm, linear};
use dist_candle::{DataParallel, Model, Role, Segmented};
use dist_core::Result;

use crate::nets::build;
use crate::suite::{assert_fails, on_ranks, values};

const PLAIN_SGD: &str = "optimizer=sgd momentum=0 weight-decay=0 clip=0 micro-batch=1";

fn points(samples: &[usize]) -> candle_core::Result<Tensor> {
    let rows = samples.iter().flat_map(|&sample| [1.0, sample as f32, -2.0]);
    Tensor::from_iter(rows, &Device::Cpu)?.reshape(((), 3))
}

fn sandwich() -> ((Linear, LayerNorm, Linear), VarMap) {
    build(DType::F32, |vars| {
        Ok((
            linear(3, 3, vars.pp("first"))?,
            layer_norm(3, 1e-5, vars.pp("norm"))?,
            linear(3, 1, vars.pp("last"))?,
        ))
    })
}

/// One variable, `w`, that starts at 1.
fn single(dtype: DType) -> (Tensor, VarMap) {
    build(dtype, |vars| vars.get_with_hints(1, "w", Init::Const(1.0)))
}

#[test]
fn a_variable_behind_a_fused_operation_is_named_unless_it_is_frozen() {
    let step = |frozen: &[&str]| {
        on_ranks(2, "", |_, mesh| {
            let ((first, norm, last), vars) = sandwich();
            let model = frozen
                .iter()
                .try_fold(Model::new(&vars)?, |it, path| it.with_role(path, Role::Frozen))?;
            let step = DataParallel::new(mesh, model)?.step(&[0, 1, 2], |model, micro| {
                let outputs = points(micro.samples)?.apply(&first)?.apply(&norm)?.apply(&last)?;
                model.backward(micro, outputs.mean_all()?)
            });
            Ok(step?.applied)
        })
    };
    assert_fails(step(&[]), "cut in `norm`, most likely by candle_nn::LayerNorm");
    assert!(step(&["first", "norm"]).unwrap());
    assert_fails(step(&["fir"]), "path `fir`: the model has no variable there");
}

#[test]
fn micro_batches_count_by_their_weight() {
    let result = on_ranks(2, &format!("{PLAIN_SGD} lr=1"), |_, mesh| {
        let (w, vars) = single(DType::F32);
        let mut trainer = DataParallel::new(mesh, Model::new(&vars)?)?;
        let step = trainer.step(&[0, 1, 2], |model, micro| {
            let (mean, tokens) = [(4.0, 1.0), (2.0, 9.0), (f64::NAN, 0.0)][micro.samples[0]];
            model.backward(micro, ((&w * mean)?, tokens))
        })?;
        Ok((step.loss.mean(), values(trainer.model(), false)["w"][0]))
    });
    let (loss, weight) = result.unwrap();
    assert!(loss == Some(2.2) && (weight - (1.0 - 2.2)).abs() < 1e-6, "{loss:?} {weight}");
}

/// The weight after 64 updates that 16 bits cannot hold, and after one more from a new value.
fn creep(dtype: DType, words: &str, on_host: bool) -> Result<[f32; 2]> {
    on_ranks(2, &format!("{PLAIN_SGD} lr={} {words}", 0.5f64.powi(13)), |_, mesh| {
        let (w, mut vars) = single(dtype);
        let mut trainer = DataParallel::new(mesh, Model::new(&vars)?.with_state_on_host(on_host))?;
        let mut train_until = |updates| -> Result<f32> {
            while trainer.updates() < updates {
                trainer.step(&[0], |model, micro| model.backward(micro, w.clone()))?;
            }
            Ok(values(trainer.model(), false)["w"][0])
        };
        let crept = train_until(64)?;
        vars.set_one("w", Tensor::new(&[3f32], &Device::Cpu).unwrap().to_dtype(dtype).unwrap())
            .unwrap();
        Ok([crept, train_until(65)?])
    })
}

#[test]
fn sixteen_bit_variables_have_full_precision_behind_them() {
    let expected = [1.0 - 0.5f32.powi(7), 3.0];
    for on_host in [true, false] {
        assert_eq!(creep(DType::BF16, "zero=1", on_host).unwrap(), expected);
        // The first loss scale overflows f16, so this also skips a step.
        assert_eq!(creep(DType::F16, "precision=f16", on_host).unwrap(), expected);
    }
    assert_fails(creep(DType::F16, "", true), "parameter `w`: it is f16");
    assert_fails(creep(DType::F64, "", true), "variable `w`: expected f32, bf16 or f16, got f64");
}

#[test]
fn a_variable_under_two_names_is_updated_once_and_a_late_one_is_refused() {
    let step = |late: bool| {
        on_ranks(1, &format!("{PLAIN_SGD} lr=0.25"), |_, mesh| {
            let (w, vars) = single(DType::F32);
            let alias = |name: &str| {
                vars.data().lock().unwrap().insert(name.into(), Var::from_tensor(&w).unwrap())
            };
            alias("tied");
            let mut trainer = DataParallel::new(mesh, Model::new(&vars)?)?;
            late.then(|| alias("late"));
            trainer.step(&[0], |model, micro| model.backward(micro, w.clone()))?;
            Ok(w.to_vec1::<f32>().unwrap())
        })
    };
    assert_eq!(step(false).unwrap(), [0.75]);
    assert_fails(step(true), "variables in the VarMap since Model::new: expected 2, got 3");
}

#[test]
fn mistakes_in_cutting_are_named() {
    let step = |paths: [&[&str]; 2], mistake: &'static str| {
        on_ranks(1, "", |_, mesh| {
            let ((first, norm, last), vars) = sandwich();
            let (model, bias) =
                (Model::new(&vars)?.with_role("norm", Role::Frozen)?, last.bias().cloned());
            let segments = vec![
                model.segment(paths[0], move |x: Tensor, _| first.forward(&x))?,
                model.segment(paths[1], move |x: Tensor, _| match mistake {
                    "fused" => x.apply(&norm)?.apply(&last),
                    "unused" => Ok(x),
                    _ => last.forward(&x),
                })?,
            ];
            let task = model.task(points, move |y: Tensor, _| match mistake {
                "loss" => y.broadcast_add(bias.as_ref().unwrap())?.mean_all(),
                "shape" => Ok(y),
                _ => y.mean_all(),
            });
            Segmented::new(mesh, model, segments)?.step(&[0, 1], &task).map(|step| step.applied)
        })
    };
    let right: [&[&str]; 2] = [&["first"], &["norm", "last"]];
    assert!(step(right, "").unwrap());
    assert_fails(step([&["first"], &["norm"]], ""), "`last.bias`: no segment has it");
    assert_fails(
        step([&["first", "last"], &["norm"]], ""),
        r#"`last.bias`: a segment uses it, and was given only ["norm"]"#,
    );
    // With nothing to train, the first segment has no backward pass that could show it.
    assert_fails(step([&[], &["first", "norm", "last"]], ""), "`first.bias`: a segment uses it");
    assert_fails(step(right, "unused"), "`last.bias`: it got no gradient in segment 1");
    assert_fails(step(right, "fused"), "get no gradient, though they change the result: `input 0`");
    assert_fails(step(right, "loss"), "`last.bias`: the loss uses it");
    assert_fails(step(right, "shape"), "the loss: expected one number, got [2, 1]");
}

#[test]
fn an_integer_variable_starts_as_rank_0s_and_comes_back_from_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let run = |ranks, first: i64| {
        on_ranks(ranks, "", |group, mesh| -> Result<_> {
            let (_, vars) = single(DType::F32);
            let order = [first + group.rank() as i64, i64::MAX - first];
            let order = Var::new(&order, &Device::Cpu).unwrap();
            vars.data().lock().unwrap().insert("order".into(), order.clone());
            let mut trainer = DataParallel::new(mesh, Model::new(&vars)?)?;
            let mut directory = dist_ckpt::Directory::shared(folder.path(), group)?;
            directory.resume(&mut trainer)?;
            directory.save(0, &trainer)?;
            Ok(order.to_vec1::<i64>().unwrap())
        })
    };
    assert_eq!(run(2, 5).unwrap(), [5, i64::MAX - 5]);
    assert_eq!(run(3, 70).unwrap(), [5, i64::MAX - 5]);
}

#[test]
fn segments_are_recomputed_unless_their_dropout_cannot_be_repeated() {
    let train = |words: &str, dropout: f32| {
        on_ranks(2, &format!("{PLAIN_SGD} lr=0.25 {words}"), |_, mesh| {
            let (w, vars) = single(DType::F32);
            let model = Model::new(&vars)?;
            let forward = move |x: Tensor, train| {
                let wide = x.broadcast_mul(&w)?.repeat((1, 20))?;
                if train { candle_nn::ops::dropout(&wide, dropout) } else { Ok(wide) }
            };
            let segments = vec![model.segment(&["w"], forward)?];
            let task = model.task(points, |y: Tensor, _| y.mean_all());
            let measure = model.measure(|y: Tensor, samples: &[usize], sums| {
                sums[samples[0]] += f64::from(y.max_all()?.to_scalar::<f32>()?);
                Ok(())
            });
            let mut trainer = Segmented::new(mesh, model, segments)?;
            trainer.step(&[4, 10], &task)?;
            trainer.evaluate_sums(&(1..4), &task, 4, measure)
        })
    };
    // The mean input is 2, which takes the weight from 1 to 0.5.
    for words in ["", "recompute=true"] {
        let sums = train(words, 0.0).unwrap();
        assert!(
            sums.iter().zip([0.0, 0.5, 1.0, 1.5]).all(|(sum, it)| (sum - it).abs() < 1e-5),
            "{sums:?}"
        );
    }
    assert_fails(train("recompute=true", 0.5), "segment 0 gave other outputs when it ran again");
}

#[test]
fn an_optional_weight_that_a_step_does_not_reach_stays_under_segments() {
    let weights = on_ranks(2, "micro-batch=1 optimizer=sgd lr=0.5 clip=0", |_, mesh| {
        let ((w, rare), vars) = build(DType::F32, |vars| {
            Ok((
                vars.get_with_hints(1, "w", Init::Const(1.0))?,
                vars.get_with_hints(1, "rare", Init::Const(1.0))?,
            ))
        });
        let model = Model::new(&vars)?.with_role("rare", Role::Optional)?;
        let forward = move |x: Tensor, _| match x.max_all()?.to_scalar::<f32>()? {
            5.0 => &w + &rare,
            _ => &w * 1.0,
        };
        let segments = vec![model.segment(&[""], forward)?];
        let task = model.task(points, |y: Tensor, _| y.mean_all());
        let mut trainer = Segmented::new(mesh, model, segments)?;
        trainer.step(&[0, 5], &task)?;
        // Momentum would move it on, if it were given zeros.
        trainer.step(&[0, 1], &task)?;
        Ok(values(&mut trainer.into_model()?, false)["rare"].clone())
    });
    assert_eq!(weights.unwrap(), [0.75]);
}
