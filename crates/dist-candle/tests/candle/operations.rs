//! Each operation of `dist_candle::nn` against candle's own slow form, in f64.

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::ops::{layer_norm_slow, rms_norm_slow, softmax};
use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
use dist_candle::nn::{self, loss, ops, rotary_emb};
use dist_core::ThreadPool;

use crate::common::{assert_close, elements, normal, seeded, texts, tiny_llama, token_rows};
use crate::plain_llama::{self, Fused};

type Operation<'a> = &'a (dyn Fn(&[Tensor]) -> Result<Tensor> + Sync);

/// The output, and then each input's gradient.
fn run(operation: Operation<'_>, shapes: &[&[usize]], dtype: DType) -> Vec<Tensor> {
    let input = |(shape, seed): (&&[usize], u64)| {
        Var::from_tensor(&normal(seed, *shape).to_dtype(dtype).unwrap()).unwrap().into_inner()
    };
    let inputs = Vec::from_iter(shapes.iter().zip(0..).map(input));
    let output = operation(&inputs).unwrap();
    let weights = normal(99, output.shape()).to_dtype(output.dtype()).unwrap();
    let gradients = (&output * weights).unwrap().sum_all().unwrap().backward().unwrap();
    [output].into_iter().chain(inputs.iter().map(|it| gradients.get(it).unwrap().clone())).collect()
}

/// f32 takes the CPU's kernels, and f64 the path that other devices take.
#[track_caller]
fn compare(shapes: &[&[usize]], ours: Operation<'_>, slow: Operation<'_>) {
    let expected = run(slow, shapes, DType::F64);
    let on = |threads| ThreadPool::new(threads).unwrap().run(|| run(ours, shapes, DType::F32));
    let alone = on(1);
    let composed = run(ours, shapes, DType::F64);
    let narrow = run(ours, shapes, DType::BF16);
    for (number, threaded) in on(3).iter().enumerate() {
        let what = format!("result {number} for {shapes:?}");
        assert_close(&alone[number], &expected[number], 1e-5, &what);
        assert_close(&composed[number], &expected[number], 1e-9, &format!("composed {what}"));
        assert_close(&narrow[number], &expected[number], 0.1, &format!("bf16 {what}"));
        assert!(elements(threaded) == elements(&alone[number]), "{what} depends on the threads");
    }
}

#[test]
fn norms_match() {
    let x: &[usize] = &[2, 250, 37];
    compare(&[x, &[37]], &|it| ops::rms_norm(&it[0], &it[1], 0.25), &|it| {
        rms_norm_slow(&it[0], &it[1], 0.25)
    });
    compare(
        &[x, &[37], &[37]],
        &|it| ops::layer_norm(&(&it[0] + 3.0)?, &it[1], &it[2], 0.25),
        &|it| layer_norm_slow(&(&it[0] + 3.0)?, &it[1], &it[2], 0.25),
    );
    compare(
        &[&[5, 3], &[5]],
        &|it| nn::LayerNorm::new_no_bias(it[1].clone(), 1e-5).forward(&it[0].t()?),
        &|it| candle_nn::LayerNorm::new_no_bias(it[1].clone(), 1e-5).forward(&it[0].t()?),
    );
}

#[test]
fn softmax_and_silu_match() {
    let x: &[usize] = &[3, 170, 35];
    compare(&[x], &|it| ops::softmax_last_dim(&it[0]), &|it| softmax(&it[0], D::Minus1));
    compare(&[x], &|it| ops::silu(&(&it[0] * 3.0)?), &|it| (&it[0] * 3.0)?.silu());
    let extreme = Tensor::new(&[1e30f32, f32::NEG_INFINITY, 1e30, -1e30], &Device::Cpu).unwrap();
    assert_eq!(elements(&ops::softmax_last_dim(&extreme).unwrap()), [0.5, 0.0, 0.5, 0.0]);
    // The loss scaler learns of an overflow only if it is passed on.
    for bad in [f32::NAN, f32::INFINITY] {
        let row = Tensor::new(&[0.0, bad], &Device::Cpu).unwrap();
        assert!(elements(&ops::softmax_last_dim(&row).unwrap())[0].is_nan());
    }
}

#[test]
fn linear_layers_match() {
    compare(
        &[&[3, 50, 128], &[170, 128], &[170]],
        &|it| nn::Linear::new(it[1].clone(), Some(it[2].clone())).forward(&it[0]),
        &|it| candle_nn::Linear::new(it[1].clone(), Some(it[2].clone())).forward(&it[0]),
    );
}

#[test]
fn each_rope_matches() {
    let x: &[usize] = &[2, 3, 5, 8];
    let angles = |like: &Tensor, sample: usize| {
        let angles = normal(7, (2, 6, 4)).get(sample)?.to_dtype(like.dtype())?;
        Result::Ok((angles.cos()?, angles.sin()?))
    };
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let thd: Rope =
        |x, cos, sin| rotary_emb::rope_thd(&x.transpose(1, 2)?, cos, sin)?.transpose(1, 2);
    let cases: [(Rope, Rope); 3] =
        [(rotary_emb::rope, rope_slow), (rotary_emb::rope_i, rope_i_slow), (thd, rope_slow)];
    for (ours, slow) in cases {
        let with = |rope: Rope, x: &Tensor, sample| {
            angles(x, sample).and_then(|(cos, sin)| rope(x, &cos, &sin))
        };
        compare(&[x], &|it| with(ours, &it[0], 0), &|it| with(slow, &it[0], 0));
        let each_its_own = |it: &[Tensor]| {
            let angles = normal(7, (2, 6, 4)).to_dtype(it[0].dtype())?;
            ours(&it[0], &angles.cos()?, &angles.sin()?)
        };
        let one_by_one = |it: &[Tensor]| {
            let sample = |index| with(slow, &it[0].narrow(0, index, 1)?, index);
            Tensor::cat(&[sample(0)?, sample(1)?], 0)
        };
        compare(&[x], &each_its_own, &one_by_one);
        // Angles that are trained need a gradient too.
        compare(&[x, &[5, 4], &[5, 4]], &|it| ours(&it[0], &it[1], &it[2]), &|it| {
            slow(&it[0], &it[1], &it[2])
        });
    }
}

fn slow_attention(
    it: &[Tensor],
    mask: Option<&Tensor>,
    is_causal: bool,
    cap: f64,
) -> Result<Tensor> {
    let (batch, heads, queries, _) = it[0].dims4()?;
    let (_, key_heads, keys, _) = it[1].dims4()?;
    let repeat =
        |x: &Tensor| Tensor::cat(&vec![x; heads / key_heads], 2)?.reshape((batch, heads, keys, ()));
    let mut scores = (it[0].matmul(&repeat(&it[1])?.t()?)? * 0.5)?;
    if cap != 1.0 {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(mask) = mask {
        scores = scores.broadcast_add(&mask.to_dtype(DType::F64)?)?;
    }
    if is_causal {
        let seen =
            Tensor::tril2(keys, DType::F64, &Device::Cpu)?.narrow(0, keys - queries, queries)?;
        scores = scores.broadcast_add(&seen.log()?)?;
    }
    softmax(&scores, 3)?.matmul(&repeat(&it[2])?)
}

#[test]
fn attention_matches() {
    let shapes: [&[usize]; 3] = [&[2, 4, 67, 6], &[2, 2, 70, 6], &[2, 2, 70, 5]];
    let padding =
        normal(5, (2, 1, 1, 70)).gt(0.0).unwrap().to_dtype(DType::F32).unwrap().log().unwrap();
    let bias = normal(6, (4, 67, 70));
    let cases = [
        (None, true, 1.0),
        (Some(&padding), false, 1.0),
        (Some(&bias), true, 1.0),
        (None, false, 2.0),
    ];
    for (mask, is_causal, cap) in cases {
        compare(
            &shapes,
            &|it| ops::sdpa(&it[0], &it[1], &it[2], mask, is_causal, 0.5, cap as f32),
            &|it| slow_attention(it, mask, is_causal, cap),
        );
    }
    let small: &[usize] = &[1, 2, 3, 4];
    compare(
        &[small, small, small, &[3, 3]],
        &|it| ops::sdpa(&it[0], &it[1], &it[2], Some(&it[3]), false, 0.5, 1.0),
        &|it| slow_attention(it, Some(&it[3]), false, 1.0),
    );
    let blind = Tensor::new(&[f32::NEG_INFINITY], &Device::Cpu).unwrap();
    for dtype in [DType::F32, DType::F64] {
        let results = run(
            &|it| ops::sdpa(&it[0], &it[1], &it[2], Some(&blind), false, 0.5, 1.0),
            &[small; 3],
            dtype,
        );
        assert!(results.iter().flat_map(elements).all(|value| value == 0.0));
    }
}

#[test]
fn cross_entropies_match() {
    let targets = Tensor::new(&[0, 2047, 2048, 4199, u32::MAX], &Device::Cpu).unwrap();
    let slow = |logits: &Tensor| candle_nn::loss::cross_entropy(logits, &targets);
    compare(&[&[5, 4200]], &|it| loss::cross_entropy(&it[0], &targets), &|it| slow(&it[0]));
    compare(
        &[&[5, 4], &[4200, 4]],
        &|it| loss::linear_cross_entropy(&it[0], &it[1], &targets),
        &|it| slow(&it[0].matmul(&it[1].t()?)?),
    );
}

#[test]
fn max_pooling_passes_its_whole_gradient_to_one_element() {
    let x = Var::new(&[[[[1f32, 5., 2., 2., 9.], [3., 4., 2., 2., 9.]]]], &Device::Cpu).unwrap();
    let pooled = ops::max_pool2d(&x, 2).unwrap();
    assert_eq!(elements(&pooled), [5.0, 2.0]);
    let gradient = elements(pooled.sum_all().unwrap().backward().unwrap().get(&x).unwrap());
    assert_eq!(gradient, [0., 1., 1., 0., 0., 0., 0., 0., 0., 0.]);

    // Once this fails, candle is repaired, and the gradient check need not spare its pooling.
    let own = x.narrow(3, 0, 2).unwrap().max_pool2d(2).unwrap().sum_all().unwrap();
    assert_eq!(elements(own.backward().unwrap().get(&x).unwrap())[1], 0.25);
}

#[test]
fn shapes_that_do_not_fit_are_errors() {
    let x = normal(0, (1, 2, 3, 4));
    let flat = normal(0, (2, 4));
    let short = normal(0, (2, 2));
    let classes = |numbers: &[i64]| Tensor::new(numbers, &Device::Cpu).unwrap();
    let cases = [
        (ops::rms_norm(&x, &normal(0, 3), 1e-5), "has a weight of the shape [3]"),
        (nn::Linear::new(short.clone(), None).forward(&x), "a linear layer of 2 inputs"),
        (rotary_emb::rope(&x, &short, &short), "do not fit [1, 2, 3, 4]"),
        (ops::sdpa(&x, &normal(0, (1, 3, 3, 4)), &x, None, false, 1.0, 1.0), "do not fit together"),
        (ops::sdpa(&x, &x, &x, Some(&flat), false, 1.0, 1.0), "cannot broadcast"),
        (ops::sdpa(&x, &x, &x, Some(&classes(&[1])), false, 1.0, 1.0), "give floats to add"),
        (ops::sdpa(&x, &x, &x, None, false, 1.0, 0.0), "softcapping is 0"),
        (loss::cross_entropy(&flat, &classes(&[0, -100])), "a target is -100"),
        (loss::linear_cross_entropy(&flat, &flat, &classes(&[0, 2])), "there are 2 classes"),
        (ops::dropout(&x, 1.0), "below 1"),
        (ops::max_pool2d(&x, 0), "squares of 0"),
    ];
    for (result, expected) in cases {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_llama_of_these_operations_has_the_gradients_of_candles_slow_forms() {
    let (vars, builder) = seeded(0, DType::F32);
    let ours = crate::llama::Llama::new(&tiny_llama(), builder.clone()).unwrap();
    let ours = ours.loss(&texts(&[0, 1])).unwrap().0.backward().unwrap();
    let slow = plain_llama::loss(&tiny_llama(), &builder, Fused::default(), &token_rows(&[0, 1]));
    let slow = slow.unwrap().backward().unwrap();
    for (name, var) in vars.data().lock().unwrap().iter() {
        assert_close(ours.get(var).unwrap(), slow.get(var).unwrap(), 1e-4, name);
    }
}
