//! The gradient check: what it must find, and what it must let pass.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{BatchNormConfig, batch_norm, linear, ops, rotary_emb};
use dist_candle::{DataParallel, Model, Role, Segmented, nn, stop_gradient};
use dist_core::Result;

use crate::common::{normal, rows, seeded, tiny_llama, token_rows};
use crate::plain_llama::{self, Fused};
use crate::suite::{assert_fails, on_ranks, values};

const WIDTH: usize = 32;

type Branch = fn(&Tensor) -> candle_core::Result<Tensor>;

/// One step of `last(x + branch(x))` with `x = first(input)`, in which every weight gets a gradient.
fn step(branch: Branch, dtype: DType, seed: u64) -> Result<bool> {
    on_ranks(2, if dtype == DType::F16 { "precision=f16" } else { "" }, |_, mesh| {
        let (vars, builder) = seeded(seed, dtype);
        let first = nn::linear(4, WIDTH, builder.pp("first")).unwrap();
        let last = nn::linear(WIDTH, 3, builder.pp("last")).unwrap();
        let step = DataParallel::new(mesh, Model::new(&vars)?)?.step(&[0, 1, 2], |model, micro| {
            let x = rows(micro.samples, 4).to_dtype(dtype)?.apply(&first)?;
            let y = (&x + branch(&x)?.reshape(x.shape())?)?.apply(&last)?;
            model.backward(micro, y.to_dtype(DType::F32)?.sqr()?.mean_all()?)
        });
        step.map(|_| true)
    })
}

fn fused_norm(x: &Tensor) -> candle_core::Result<Tensor> {
    ops::rms_norm(x, &Tensor::ones(WIDTH, x.dtype(), x.device())?, 1e-5)
}

#[test]
fn every_operation_without_a_backward_pass_is_found_behind_a_residual() {
    fn turn(
        x: &Tensor,
        rope: fn(&Tensor, &Tensor, &Tensor) -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Tensor> {
        let angles = normal(1, (2, 4));
        rope(&x.reshape(((), 2, 2, 8))?, &angles.cos()?, &angles.sin()?)
    }
    let branches: [Branch; 10] = [
        fused_norm,
        |x| ops::layer_norm(x, &normal(1, WIDTH), &normal(2, WIDTH), 1e-5),
        |x| ops::softmax_last_dim(x)? * 20.0,
        |x| turn(x, rotary_emb::rope),
        |x| turn(x, rotary_emb::rope_i),
        |x| turn(x, rotary_emb::rope_thd),
        |x| Ok(KvCache::new(0, 8).append(x, x)?.0),
        |x| {
            QMatMul::from_qtensor(QTensor::quantize(&normal(1, (WIDTH, WIDTH)), GgmlDType::Q8_0)?)?
                .forward(x)
        },
        |x| Ok(x.detach()),
        |x| nn::ops::dropout(&fused_norm(x)?, 0.5),
    ];
    for (number, branch) in branches.into_iter().enumerate() {
        let error = step(branch, DType::F32, 0).err().unwrap_or_else(|| panic!("{number} passed"));
        let error = error.to_string();
        assert!(error.contains("between `first.bias` and `last.weight`"), "{number}: {error}");
        assert!(error.contains("use dist_candle::nn as candle_nn;"), "{error}");
    }
    assert_fails(step(|x| x.detach() * 3.0, DType::F16, 0), "the gradient of the model is cut");
}

#[test]
fn sound_models_pass_whatever_their_kinks_jumps_noise_and_type() {
    let branches: [Branch; 8] = [
        |x| nn::ops::rms_norm(x, &Tensor::ones(WIDTH, x.dtype(), x.device())?, 1e-5),
        |x| (x.relu()? - 0.5)?.abs(),
        |x| x.gather(&x.argmax_keepdim(D::Minus1)?, D::Minus1)?.broadcast_as(x.shape()),
        // It jumps wherever an element crosses 0, as a mixture's routing does.
        |x| x.gt(0.0)?.where_cond(&(x + 1.0)?, &x.neg()?),
        |x| ops::dropout(x, 0.1),
        |x| nn::ops::dropout(x, 0.1),
        |x| stop_gradient(&(x.round()? - x)?),
        |x| x * stop_gradient(x)?,
    ];
    for (number, branch) in branches.into_iter().enumerate() {
        for (dtype, seeds) in [(DType::F32, 4), (DType::F16, 2), (DType::BF16, 2)] {
            for seed in 0..seeds {
                step(branch, dtype, seed)
                    .unwrap_or_else(|it| panic!("{number} {dtype:?} {seed}: {it}"));
            }
        }
    }
    // A declared stop does not blind the check to another cut.
    assert_fails(step(|x| stop_gradient(x)? + fused_norm(x)?, DType::F32, 0), "is cut");
}

fn llama_step(fused: Fused, words: &str, role: Role) -> Result<bool> {
    on_ranks(1, words, |_, mesh| {
        let (vars, builder) = seeded(0, DType::F32);
        let loss = |samples: &[usize]| {
            plain_llama::loss(&tiny_llama(), &builder, fused, &token_rows(samples))
        };
        loss(&[0]).unwrap();
        let mut trainer = DataParallel::new(mesh, Model::new(&vars)?.with_role("", role)?)?;
        Ok(trainer
            .step(&[0, 1], |model, micro| model.backward(micro, loss(micro.samples)?))?
            .applied)
    })
}

#[test]
fn a_llama_with_fused_operations_is_told_which() {
    let none = Fused::default();
    assert!(llama_step(none, "", Role::Trained).unwrap());
    let stock = Fused { block_norms: true, last_norm: true, rope: true, softmax: true };
    for role in [Role::Trained, Role::Optional] {
        assert_fails(llama_step(stock, "", role), "19 of its 20 trained tensors get no gradient");
        assert_fails(
            llama_step(stock, "", role),
            "cut in `model.norm`, most likely by candle_nn::RmsNorm",
        );
    }
    for half in [Fused { rope: true, ..none }, Fused { softmax: true, ..none }] {
        let expected = "cut in `model.layers.*.self_attn`, most likely by ops::softmax_last_dim or a rotary_emb::rope";
        assert_fails(llama_step(half, "", Role::Trained), expected);
    }
    // With its norms frozen, every trained weight gets a gradient, though a wrong one.
    let frozen = r#"groups=[{"paths":["*norm*"],"frozen":true}]"#;
    let result = llama_step(Fused { block_norms: true, ..none }, frozen, Role::Trained);
    assert_fails(
        result,
        "`model.layers.1.self_attn.o_proj.weight` and `model.layers.1.mlp.gate_proj.weight`. The likely cause is a fused RmsNorm",
    );
}

#[test]
fn the_check_changes_no_bit_and_marks_its_trials() {
    let train = |checks: bool| {
        on_ranks(1, "", |_, mesh| -> Result<_> {
            let (vars, builder) = seeded(0, DType::F32);
            let first = linear(4, 6, builder.pp("first")).unwrap();
            let norm = batch_norm(6, BatchNormConfig::default(), builder.pp("norm")).unwrap();
            let model = Model::new(&vars)?;
            let model = if checks { model } else { model.without_gradient_check() };
            let mut trainer = DataParallel::new(mesh, model)?;
            let mut calls = [0; 2];
            for _ in 0..2 {
                trainer.step(&[0, 1, 2, 3], |model, micro| {
                    calls[usize::from(micro.is_trial())] += 1;
                    let x = nn::ops::dropout(&rows(micro.samples, 4).apply(&first)?, 0.2)?;
                    model.backward(micro, x.apply_t(&norm, true)?.exp()?.mean_all()?)
                })?;
            }
            Ok((calls, values(trainer.model(), false), values(trainer.model(), true)))
        })
    };
    let checked = train(true).unwrap();
    let unchecked = train(false).unwrap();
    assert_eq!((checked.0, unchecked.0), ([4, 8], [4, 0]));
    assert!(checked.1 == unchecked.1 && checked.2 == unchecked.2);
}

#[test]
fn segments_and_their_loss_are_checked() {
    let step = |in_segment: Branch, in_loss: Branch| {
        on_ranks(2, "stages=2", |_, mesh| {
            let (vars, builder) = seeded(0, DType::F32);
            let first = linear(4, WIDTH, builder.pp("first")).unwrap();
            let last = linear(WIDTH, WIDTH, builder.pp("last")).unwrap();
            let model = Model::new(&vars)?;
            let segments = vec![
                model.segment(&["first"], move |x: Tensor, _| x.apply(&first))?,
                model
                    .segment(&["last"], move |x: Tensor, _| (&x + in_segment(&x)?)?.apply(&last))?,
            ];
            let loss = |y: Tensor, _: &[usize]| (&y + in_loss(&y)?)?.sin()?.mean_all();
            let task = model.task(|samples| Ok(rows(samples, 4)), loss);
            Ok(Segmented::new(mesh, model, segments)?.step(&[0, 1, 2], &task)?.applied)
        })
    };
    assert!(step(Tensor::tanh, Tensor::tanh).unwrap());
    assert_fails(
        step(fused_norm, Tensor::tanh),
        r#"the gradient of the segment of ["last"] is cut"#,
    );
    assert_fails(step(fused_norm, Tensor::tanh), "between `input 0` and `last.weight`");
    assert_fails(step(Tensor::tanh, fused_norm), "the gradient of the loss is cut");
}

#[test]
fn parameters_without_a_gradient_are_counted_and_optional_ones_are_listed() {
    let step = |role: Role| {
        on_ranks(2, "", |_, mesh| {
            let (vars, builder) = seeded(0, DType::F32);
            let [used, ..] = ["used", "spare.0", "spare.1", "spare.2"]
                .map(|name| linear(4, 1, builder.pp(name)).unwrap());
            let mut trainer =
                DataParallel::new(mesh, Model::new(&vars)?.with_role("spare", role)?)?;
            trainer.step(&[0], |model, micro| {
                let x = Tensor::ones((1, 4), DType::F32, &Device::Cpu)?;
                model.backward(micro, used.forward(&x)?.sum_all()?)
            })?;
            Ok(trainer.never_updated().len())
        })
    };
    assert_fails(
        step(Role::Trained),
        "`spare.1.weight` and 2 more, which makes 6 of the 8 that are trained",
    );
    assert_eq!(step(Role::Optional).unwrap(), 6);
}
