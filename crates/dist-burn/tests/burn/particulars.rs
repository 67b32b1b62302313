use burn::module::{Param, ParamId};
use burn::nn::{BatchNormConfig, LinearConfig};
use burn::prelude::{Bool, Device, Int, Module, Tensor};
use burn::tensor::DType;
use dist_burn::{DataParallel, Model, Role};
use dist_core::{Parameters, Result};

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
