use burn::module::{Param, ParamId};
use burn::nn::{BatchNormConfig, LinearConfig};
use burn::prelude::{Bool, Device, Int, Module, Tensor};
use burn::tensor::DType;
use dist_burn::{DataParallel, Model, Role};
use dist_core::{Parameters, Result};

use crate::memory;
use crate::nets::device;
use crate::suite::{assert_fails, on_ranks, values};

const PLAIN_SGD: &str = "optimizer=sgd momentum=0 weight-decay=0 clip=0 micro-batch=1";

fn one(dtype: DType) -> Param<Tensor<1>> {
    Param::from_tensor(Tensor::from_data([1f32], (&device(), dtype)))
}

#[test]
fn parameters_are_named_by_path_and_statistics_are_told_from_frozen_weights() {
    let frozen = LinearConfig::new(2, 2).with_bias(false).init(&device()).no_grad();
    let mut model = Model::new((frozen, vec![BatchNormConfig::new(2).init(&device())])).unwrap();
    let mut roles = Vec::new();
    let visit = model.visit(&mut |it| {
        roles.push(format!("{} {:?}", it.name, it.role));
        Ok(())
    });
    visit.unwrap();
    let expected = "0.weight Frozen, 1.0.gamma Trained, 1.0.beta Trained, \
        1.0.running_mean Statistic, 1.0.running_var Statistic";
    assert_eq!(roles.join(", "), expected);
    assert_fails(model.with_role("2", Role::Frozen), "path `2`: the module has no parameter there");
}

#[test]
fn modules_that_cannot_be_trained_are_refused_by_name() {
    assert_fails(Model::new(LinearConfig::new(2, 2).init(&Device::flex())), "device.autodiff()");
    assert_fails(
        Model::new([one(DType::F64)]),
        "parameter `0`: expected f32, bf16 or f16, got f64",
    );
    let student = one(DType::F32);
    let both = [student.clone(), student.no_grad()];
    assert_fails(Model::new(both), "parameters `0` and `1`: they share an id");
    let stranger = Model::new([one(DType::F32)])
        .unwrap()
        .segment(one(DType::F32), |w, x: Tensor<1>| x * w.val());
    assert_fails(stranger, "it has a parameter that the model lacks");
}

#[test]
fn micro_batches_count_by_their_weight_and_an_unused_parameter_is_named() {
    let step = |role: Role| {
        on_ranks(2, &format!("{PLAIN_SGD} lr=1"), |_, mesh| {
            let model = Model::new([one(DType::F32), one(DType::F32)])?.with_role("1", role)?;
            let mut trainer = DataParallel::new(mesh, model)?;
            let step = trainer.step(&[0, 1, 2], |model, micro| {
                let (mean, tokens) = [(4.0, 1.0), (2.0, 9.0), (f64::NAN, 0.0)][micro.samples[0]];
                model.backward(micro, (model[0].val() * mean, tokens))
            })?;
            Ok((step.loss.mean(), values(trainer.model(), false)))
        })
    };
    let (loss, weights) = step(Role::Optional).unwrap();
    assert!(loss == Some(2.2) && (weights["0"][0] + 1.2).abs() < 1e-6 && weights["1"] == [1.0]);
    assert_fails(step(Role::Trained), "parameter `1`: it got no gradient");
}

#[test]
fn sixteen_bit_parameters_have_full_precision_behind_them() {
    for (dtype, words) in [(DType::BF16, "zero=1"), (DType::F16, "precision=f16")] {
        let words = format!("{PLAIN_SGD} lr={} {words}", 0.5f64.powi(13));
        let crept = on_ranks(2, &words, |_, mesh| -> Result<_> {
            let mut trainer = DataParallel::new(mesh, Model::new([one(dtype)])?)?;
            while trainer.updates() < 64 {
                trainer.step(&[0], |model, micro| model.backward(micro, model[0].val()))?;
            }
            let weight = trainer.model()[0].val();
            Ok((weight.dtype(), weight.into_scalar::<f32>()))
        });
        assert_eq!(crept.unwrap(), (dtype, 1.0 - 0.5f32.powi(7)));
    }
}

#[test]
fn other_kinds_of_parameter_start_as_rank_0s_and_come_back_from_a_checkpoint() {
    fn constant<T: burn::module::Parameter>(tensor: T) -> Param<T> {
        Param::initialized(ParamId::new(), tensor)
    }
    let build = |number: i32| {
        let order = Tensor::<1, Int>::from_data([number, 1, 2, -number], &Device::flex());
        let mask = order.clone().greater_elem(5);
        let quantized = order.clone().float().quantize_dynamic(&Default::default());
        (one(DType::F32), constant(order), constant(mask), constant(quantized))
    };
    let contents = |(_, order, mask, quantized): &(
        _,
        Param<Tensor<1, Int>>,
        Param<Tensor<1, Bool>>,
        Param<Tensor<1>>,
    )| {
        [order.val().into_data(), mask.val().into_data(), quantized.val().dequantize().into_data()]
    };
    let folder = tempfile::tempdir().unwrap();
    for (ranks, first) in [(2, 5), (3, 70)] {
        let held = on_ranks(ranks, "", |group, mesh| -> Result<_> {
            let model = Model::new(build(first + group.rank() as i32))?;
            let mut trainer = DataParallel::new(mesh, model)?;
            let mut directory = dist_ckpt::Directory::shared(folder.path(), group)?;
            directory.resume(&mut trainer)?;
            directory.save(0, &trainer)?;
            Ok(contents(trainer.model()))
        });
        assert_eq!(held.unwrap(), contents(&build(5)));
    }
}

#[test]
fn segments_measure_sums_of_their_outputs() {
    let sums = on_ranks(2, PLAIN_SGD, |_, mesh| {
        let model = Model::new([one(DType::F32)])?;
        let segments = vec![model.segment(model[0].clone(), |w, x: Tensor<1>| x + w.val())?];
        let input =
            |samples: &[usize]| Ok(Tensor::<1>::from_data([samples[0] as f32], &Device::flex()));
        let task = model.task(input, |y: Tensor<1>, _| Ok(y));
        let measure = model.measure(|y: Tensor<1>, samples: &[usize], sums| {
            sums[samples[0] % 2] += f64::from(y.into_scalar::<f32>());
            Ok(())
        });
        dist_burn::Segmented::new(mesh, model, segments)?.evaluate_sums(&(0..5), &task, 2, measure)
    });
    assert_eq!(sums.unwrap(), [1.0 + 3.0 + 5.0, 2.0 + 4.0]);
}

#[test]
fn a_segments_frozen_weight_keeps_its_sixteen_bits() {
    let loss = on_ranks(1, PLAIN_SGD, |_, mesh| {
        let model = Model::new([one(DType::BF16).no_grad(), one(DType::F32)])?;
        let segment = model.segment((*model).clone(), |[base, gain], x: Tensor<1>| {
            assert_eq!(base.val().dtype(), DType::BF16);
            (x + base.val().cast(burn::tensor::FloatDType::F32)) * gain.val()
        })?;
        let input = |_: &[usize]| Ok(Tensor::<1>::from_data([2f32], &Device::flex()));
        let task = model.task(input, |y: Tensor<1>, _| Ok(y));
        Ok(dist_burn::Segmented::new(mesh, model, vec![segment])?.step(&[0], &task)?.loss.mean())
    });
    assert_eq!(loss.unwrap(), Some(3.0));
}

#[test]
fn a_task_that_uses_a_weight_is_refused_unless_that_is_made_a_constant() {
    let step = |place: &'static str| {
        on_ranks(2, PLAIN_SGD, |_, mesh| {
            let model = Model::new([one(DType::F32)])?;
            let segments = vec![model.segment(model[0].clone(), |w, x: Tensor<1>| x * w.val())?];
            let weight = model[0].val();
            let factor = |here: &str| match here == place {
                true => weight.clone(),
                false => weight.clone().detach().set_require_grad(false),
            };
            let task =
                model.task(|_| Ok(factor("inputs")), |y: Tensor<1>, _| Ok(y * factor("loss")));
            Ok(dist_burn::Segmented::new(mesh, model, segments)?.step(&[0, 1], &task)?.applied)
        })
    };
    assert!(step("neither").unwrap());
    assert_fails(step("loss"), "closure for the loss uses a tensor that requires a gradient");
    assert_fails(step("inputs"), "closure for the inputs uses a tensor that requires a gradient");
}

#[test]
fn under_segments_a_weight_is_drawn_only_when_the_trainer_takes_it() {
    let trained = on_ranks(2, &format!("{PLAIN_SGD} lr=0.25 stages=2"), |_, mesh| {
        let lazy = |value: f32, is_trained: bool| {
            let draw = move |device: &Device, tracked| {
                Tensor::<1>::from_data([value], device).set_require_grad(tracked)
            };
            Param::uninitialized(ParamId::new(), draw, device(), is_trained, [1].into())
        };
        let model = Model::new([lazy(2.0, false), lazy(3.0, true)])?;
        let scale = |w: &Param<Tensor<1>>, x: Tensor<1>| x * w.val();
        let segments = model.iter().map(|w| model.segment(w.clone(), scale));
        let segments = segments.collect::<Result<_>>()?;
        assert!(model.iter().all(|weight| !weight.is_initialized()));
        let task = model.task(|_| Ok(Tensor::<1>::ones([1], &device())), |y: Tensor<1>, _| Ok(y));
        let mut trainer = dist_burn::Segmented::new(mesh, model, segments)?;
        trainer.step(&[0], &task)?;
        let read = |w: &Param<Tensor<1>>| (w.val().into_scalar::<f32>(), w.is_require_grad());
        Ok(trainer.model()?.each_ref().map(read))
    });
    assert_eq!(trained.unwrap(), [(2.0, false), (2.5, true)]);
}

#[test]
fn a_devices_gradient_checkpointing_is_kept() {
    for on_host in [true, false] {
        let weight = on_ranks(1, &format!("{PLAIN_SGD} lr=0.25"), |_, mesh| {
            let device = device().gradient_checkpointing();
            let weight = || Param::from_tensor(Tensor::<1>::ones([1], &device));
            let model = Model::new([weight(), weight()])?.with_state_on_host(on_host);
            let scale = |w: &Param<Tensor<1>>, x: Tensor<1>| x * w.val();
            let segments = model.iter().map(|w| model.segment(w.clone(), scale));
            let segments = segments.collect::<Result<_>>()?;
            let ones = || Tensor::<1>::ones([1], &device);
            let task = model.task(|_| Ok(ones()), |y: Tensor<1>, _| Ok(y * ones()));
            let mut trainer = dist_burn::Segmented::new(mesh, model, segments)?;
            trainer.step(&[0], &task)?;
            let weight = trainer.model()?[0].val();
            assert_eq!(
                weight.gradient_checkpointing_strategy(),
                device.gradient_checkpointing_strategy()
            );
            Ok(weight.into_scalar::<f32>())
        });
        assert_eq!(weight.unwrap(), 0.75);
    }
}

#[test]
#[ignore = "system: takes a minute, and Linux's count of a process's memory"]
fn stages_and_zero_3_save_memory() {
    fn layer(linear: &burn::nn::Linear, x: Tensor<2>) -> Tensor<2> {
        linear.forward(x).tanh()
    }
    memory::stages_and_zero_3_save_memory(|mesh, is_cut| {
        device().seed(0);
        let square = LinearConfig::new(memory::WIDTH, memory::WIDTH).with_bias(false);
        let model =
            Model::new(Vec::from_iter((0..memory::LAYERS).map(|_| square.init(&device()))))?;
        let inputs = |samples: &[usize]| {
            Tensor::<2>::full([samples.len(), memory::WIDTH], samples[0] as f32 + 1.0, &device())
        };
        let mut last = Default::default();
        if is_cut {
            let segments = model.iter().map(|linear| model.segment(linear.clone(), layer));
            let segments = segments.collect::<Result<_>>()?;
            let task = model.task(|it| Ok(inputs(it)), |y: Tensor<2>, _| Ok(y.abs().mean()));
            let mut trainer = dist_burn::Segmented::new(mesh, model, segments)?;
            for _ in 0..memory::STEPS {
                last = trainer.step(&memory::BATCH, &task)?.loss;
            }
            return Ok(last.sum);
        }
        let mut trainer = DataParallel::new(mesh, model)?;
        for _ in 0..memory::STEPS {
            let step = trainer.step(&memory::BATCH, |model, micro| {
                let y = model.iter().fold(inputs(micro.samples), |x, linear| layer(linear, x));
                model.backward(micro, y.abs().mean())
            });
            last = step?.loss;
        }
        Ok(last.sum)
    });
}
