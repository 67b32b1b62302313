use std::fmt;

use dist_comm::{Backend, Group, Options, run_ranks};
use dist_compress::{Call, CompressedSum, Compressor, Exchange, PayloadCodec, SumConfig};
use dist_core::state::{Restore, Snapshot};
use dist_core::{BufferPool, Float, RandomKey, Real, Result, State};

use crate::{SETTINGS, codec, distance, for_each_float, normal, to_f64};

/// Two tensors to compress, around one that is too small and one that is empty.
pub(crate) const TENSORS: [(&str, &[usize]); 4] =
    [("first", &[30, 21]), ("bias", &[7]), ("empty", &[0, 5]), ("last", &[11, 4, 9])];
pub(crate) const LEN: usize = 630 + 7 + 396;

pub(crate) fn on_ranks<R: Send>(ranks: usize, work: impl Fn(Group) -> Result<R> + Sync) -> Vec<R> {
    run_ranks(ranks, &Options::default(), work).unwrap()
}

/// No warm-up, and error feedback for every method.
pub(crate) fn eager(min_elements: usize) -> SumConfig {
    let mut config = SumConfig::default();
    (config.warmup_steps, config.min_elements) = (0, min_elements);
    config.error_feedback = Some(true);
    config
}

pub(crate) fn bucket<T: Real>(
    group: &Group,
    codec: PayloadCodec<T>,
    tensors: &[(&str, &[usize])],
) -> Result<CompressedSum<T>> {
    CompressedSum::new(group, codec, tensors, RandomKey::new(1), eager(10))
}

pub(crate) fn gradient<G: Float>(rank: usize, step: u64) -> Vec<G> {
    normal(100 * step + rank as u64, LEN)
}

/// The residuals of some buckets, laid out as [`TENSORS`] are.
pub(crate) fn residual<T: Real>(buckets: &[CompressedSum<T>]) -> Vec<f64> {
    let snapshots: Vec<_> = buckets.iter().map(|bucket| Snapshot::of(bucket).unwrap()).collect();
    let of_tensor = |(name, shape): (&str, &[usize])| {
        let mut saved = snapshots.iter().flat_map(Snapshot::tensors);
        match saved.find(|(saved, _)| *saved == format!("residual.{name}")) {
            Some((_, tensor)) => to_f64::<T>(bytemuck::cast_slice(&tensor.parts[0].1)),
            None => vec![0.0; shape.iter().product()],
        }
    };
    TENSORS.into_iter().flat_map(of_tensor).collect()
}

pub(crate) fn added(terms: impl IntoIterator<Item = Vec<f64>>) -> Vec<f64> {
    let add = |sum: Vec<f64>, term: Vec<f64>| sum.iter().zip(term).map(|(a, b)| a + b).collect();
    terms.into_iter().fold(vec![0.0; LEN], add)
}

/// Runs three steps, and checks that the ranks agree and that no part of any gradient was lost.
fn check_conservation<T: Real>(ranks: usize, codec: PayloadCodec<T>) {
    let results = on_ranks(ranks, |group| {
        let mut bucket = bucket(&group, codec.clone(), &TENSORS)?;
        let mut sums = Vec::new();
        for step in 0..3 {
            let mut values = gradient::<T>(group.rank(), step);
            bucket.sum(&group, &mut values, 1.0, step)?;
            bucket.commit();
            sums.push(to_f64(&values));
        }
        Ok((sums, residual(&[bucket])))
    });
    assert!(results.iter().all(|(sums, _)| *sums == results[0].0), "{codec:?} on {ranks}");
    let delivered = results[0].0.iter().chain(results.iter().map(|(_, residual)| residual));
    let owed = (0..3).flat_map(|step| (0..ranks).map(move |r| to_f64(&gradient::<T>(r, step))));
    let gap = distance(&added(delivered.cloned()), &added(owed));
    assert!(gap < 200.0 * T::epsilon().as_f64(), "{codec:?} on {ranks}: {gap:e}");
}

#[test]
fn ranks_get_the_same_sum_and_keep_all_that_it_left_out() {
    for setting in SETTINGS {
        for ranks in [1, 2, 3, 5] {
            check_conservation::<f32>(ranks, codec(setting));
        }
        check_conservation::<f64>(3, codec(setting));
    }
}

#[test]
fn a_fine_compressor_gives_nearly_the_exact_sum_in_every_type() {
    fn check<G: Float>(setting: &str, tolerance: f64) {
        let sums = on_ranks(3, |group| {
            let mut values = gradient::<G>(group.rank(), 0);
            bucket(&group, codec(setting), &TENSORS)?.sum(&group, &mut values, 1.0, 0)?;
            Ok(values)
        });
        let exact = added((0..3).map(|rank| to_f64(&gradient::<G>(rank, 0))));
        let rounding = if size_of::<G>() == 2 { 0.04 } else { 2e-6 };
        assert!(distance(&sums[2], &exact) < tolerance + rounding, "{setting} on {}", G::DTYPE);
    }
    let settings =
        [("none", 0.0), ("topk:1", 0.0), ("randk:1", 0.0), ("f16", 0.005), ("quant:8", 0.06)];
    for (setting, tolerance) in settings {
        for_each_float!(check(setting, tolerance));
    }
}

#[test]
fn top_k_is_chosen_over_the_bucket_and_small_tensors_go_whole() {
    let sums = on_ranks(2, |group| {
        let mut values = vec![1.0f32; LEN];
        (values[700], values[800 + group.rank()]) = (-5.0, 7.0);
        bucket(&group, codec("topk:count=2"), &TENSORS)?.sum(&group, &mut values, 1.0, 0)?;
        Ok(values)
    });
    let mut expected = vec![0.0; LEN];
    expected[630..637].fill(2.0);
    (expected[700], expected[800], expected[801]) = (-10.0, 7.0, 7.0);
    assert_eq!(sums[1], expected);
}

#[test]
fn fewer_values_than_ranks_and_ranks_with_zeros_are_summed() {
    for setting in ["f16", "quant:8", "topk:0.5", "randk:1", "powersgd:4"] {
        let sums = on_ranks(5, |group| {
            let key = RandomKey::new(0);
            let mut bucket =
                CompressedSum::new(&group, codec(setting), &[("w", [2])], key, eager(0))?;
            let mut values = [0.0f32, if group.rank() == 3 { 2.0 } else { 0.0 }];
            bucket.sum(&group, &mut values, 1.0, 0).map(|()| values)
        });
        assert_eq!(sums, [[0.0, 2.0]; 5], "{setting}");
    }
}

#[test]
fn warm_up_steps_are_exact() {
    on_ranks(2, |group| {
        let (key, mut config) = (RandomKey::new(0), SumConfig::default());
        config.min_elements = 0;
        let mut bucket = CompressedSum::new(&group, codec("topk:0.1"), &TENSORS, key, config)?;
        let exact = added((0..2).map(|rank| gradient(rank, 0)));
        for step in [0, 9, 10] {
            let mut values = gradient::<f64>(group.rank(), 0);
            bucket.sum(&group, &mut values, 1.0, step)?;
            assert_eq!([bucket.is_warming_up(step), values == exact], [step < 10; 2]);
        }
        Ok(())
    });
}

#[test]
fn an_overflow_on_one_rank_reaches_all_and_a_skip_or_a_new_scale_leaves_no_trace() {
    let run = |setting: &str, troubled: bool| {
        on_ranks(3, |group| {
            let (mut bucket, mut sums) = (bucket(&group, codec(setting), &TENSORS)?, Vec::new());
            for (step, (bad, place)) in
                (0..).zip([(f32::INFINITY, 3), (f32::NAN, 633), (-f32::NAN, 900)])
            {
                let scale = if troubled { 8.0 / 2f32.powi(step as i32) } else { 1.0 };
                // Clear of f16's subnormals, where scaling does change the rounding.
                let scaled = gradient::<f32>(group.rank(), step).into_iter();
                let mut values: Vec<f32> = scaled.map(|value| value * 256.0 * scale).collect();
                if troubled {
                    let mut attempt = values.clone();
                    attempt[place] = if group.rank() == 1 { bad } else { 0.0 };
                    bucket.sum(&group, &mut attempt, scale.into(), step)?;
                    assert!(attempt.iter().any(|value| !value.is_finite()), "{setting}");
                    bucket.discard();
                    bucket.commit();
                }
                bucket.sum(&group, &mut values, scale.into(), step)?;
                bucket.commit();
                sums.extend(values.iter().map(|value| value / scale));
            }
            Ok(sums)
        })
    };
    for setting in SETTINGS {
        assert!(run(setting, true) == run(setting, false), "{setting}");
    }
}

#[test]
fn power_sgd_wakes_from_zeros_and_converges_on_the_largest_component() {
    let entry = |at: usize, small: f32| match (at / 20, at % 20) {
        (2, 5) => 4.0,
        (7, 1) => small,
        _ => 0.0,
    };
    let sums = on_ranks(2, |group| {
        let (key, mut config) = (RandomKey::new(0), eager(0));
        config.error_feedback = Some(false);
        let tensors = [("w", [10, 20])];
        let mut bucket = CompressedSum::new(&group, codec("powersgd:1"), &tensors, key, config)?;
        let mut values = vec![0.0f32; 200];
        for step in 0..12 {
            bucket.sum(&group, &mut values, 1.0, step)?;
            bucket.commit();
            if step < 11 {
                values = (0..200).map(|at| entry(at, 1.0)).collect();
            }
        }
        Ok(values)
    });
    let expected: Vec<f32> = (0..200).map(|at| 2.0 * entry(at, 0.0)).collect();
    assert!(distance(&sums[0], &expected) < 1e-5);
}

#[test]
fn momentum_correction_averages_until_a_value_is_sent() {
    on_ranks(1, |group| {
        let fresh = |momentum| {
            let (codec, mut config) = (codec("topk:count=1"), eager(0));
            config.momentum = momentum;
            CompressedSum::new(&group, codec, &[("w", [2])], RandomKey::new(0), config)
        };
        assert!([1.0, -0.1, f64::NAN].into_iter().all(|momentum| fresh(momentum).is_err()));
        let (mut first, mut gradient) = (fresh(0.5)?, [16.0f32, 8.0]);
        first.sum(&group, &mut gradient, 2.0, 0)?;
        first.commit();
        assert_eq!(gradient, [8.0, 0.0]);

        // The second value is owed 2, and its velocity of 2 decays to 1. The first has no velocity.
        let (mut resumed, mut gradient) = (fresh(0.5)?, [5.0f32, 0.0]);
        resumed.load(&Restore::new(&Snapshot::of(&first)?))?;
        resumed.sum(&group, &mut gradient, 1.0, 1)?;
        assert_eq!(gradient, [0.0, 3.0]);
        Ok(())
    });
}

#[test]
fn an_unbiased_compressor_gets_no_error_feedback_by_default() {
    on_ranks(1, |group| {
        for (setting, residuals) in [("randk:0.1", 1), ("randk:0.1:unbiased", 0)] {
            let (key, config) = (RandomKey::new(0), SumConfig::default());
            let bucket =
                CompressedSum::<f32>::new(&group, codec(setting), &[("w", [1_024])], key, config)?;
            assert_eq!(Snapshot::of(&bucket)?.tensors().len(), residuals);
        }
        Ok(())
    });
}

/// Sends the values at even indices.
struct Evens(Exchange);

impl fmt::Display for Evens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("evens")
    }
}

impl Compressor for Evens {
    fn encode(&self, _: &Call<'_>, values: &[f32], body: &mut Vec<u8>) -> Result<()> {
        body.extend(values.iter().step_by(2).flat_map(|value| value.to_le_bytes()));
        Ok(())
    }

    fn decode(&self, _: &Call<'_>, body: &[u8], values: &mut [f32]) -> Result<()> {
        values.fill(0.0);
        for (value, bytes) in values.iter_mut().step_by(2).zip(body.as_chunks().0) {
            *value = f32::from_le_bytes(*bytes);
        }
        Ok(())
    }

    fn exchange(&self) -> Exchange {
        self.0
    }
}

#[test]
fn a_compressor_of_ones_own_works_with_each_collective() {
    for exchange in [Exchange::Gather, Exchange::Scatter, Exchange::Add] {
        check_conservation(3, PayloadCodec::new(Evens(exchange)));
    }
}

#[test]
fn ranks_that_disagree_all_get_an_error_that_names_them() {
    for difference in ["compressor", "key", "name", "step", "scale"] {
        let errors = on_ranks(3, |group| {
            let differs = |what| group.rank() == 2 && what == difference;
            let codec = codec(if differs("compressor") { "topk:0.1" } else { "randk:0.1" });
            let tensors = [(if differs("name") { "v" } else { "w" }, [20])];
            let key = RandomKey::new(differs("key").into());
            let mut bucket = CompressedSum::new(&group, codec, &tensors, key, eager(0))?;
            let (scale, step) = (1.0 + f64::from(differs("scale")), differs("step").into());
            Ok(bucket.sum(&group, &mut [1.0f32; 20], scale, step).unwrap_err().to_string())
        });
        assert!(errors.iter().all(|error| error.contains("but rank 2 is at step")), "{errors:?}");
    }
}

#[test]
fn a_bad_argument_on_one_rank_leaves_none_waiting() {
    let errors = on_ranks(2, |group| {
        assert!(bucket::<f32>(&group, codec("f16"), &[("w", &[1]), ("w", &[1])]).is_err());
        let mut values = vec![0.0f32; LEN - group.rank()];
        let result = bucket(&group, codec("f16"), &TENSORS)?.sum(&group, &mut values, 1.0, 0);
        Ok(result.unwrap_err().to_string())
    });
    assert!(errors.iter().all(|error| error.ends_with("expected 1033, got 1032")), "{errors:?}");
}

/// The bytes that the busiest rank sends over TCP in one steady step of a GPT of 834,304 parameters.
/// No rank may take new memory in that step.
fn steady_bytes(ranks: usize, setting: &str) -> f64 {
    let norm: [&[usize]; 2] = [&[128], &[128]];
    let attention: [&[usize]; 4] = [&[128, 384], &[384], &[128, 128], &[128]];
    let perceptron: [&[usize]; 4] = [&[128, 512], &[512], &[512, 128], &[128]];
    let blocks = [&norm[..], &attention, &norm, &perceptron].concat().repeat(4);
    let shapes = [&[&[256, 128][..], &[64, 128]][..], &blocks, &norm].concat();
    let tensors: Vec<_> = (0..).map(|number: u32| number.to_string()).zip(shapes).collect();
    let mut options = Options::default();
    options.backend = Backend::Tcp;
    let sent = run_ranks(ranks, &options, |group| -> Result<_> {
        let (pool, key) = (BufferPool::default(), RandomKey::new(group.rank() as u64));
        let codec = codec(setting).with_buffers(pool.clone());
        let mut bucket =
            CompressedSum::new(&group, codec, &tensors, RandomKey::new(0), SumConfig::default())?;
        let mut values: Vec<f32> = (0..834_304).map(|at| key.uniform(at) as f32 - 0.5).collect();
        let mut counts = Vec::new();
        for step in 10..13 {
            bucket.sum(&group, &mut values, 1.0, step)?;
            bucket.commit();
            counts.push((group.stats().bytes_sent, pool.stats().allocations));
        }
        assert_eq!(counts[2].1, counts[1].1, "{setting} allocated");
        Ok(counts[2].0 - counts[1].0)
    });
    sent.unwrap().into_iter().max().unwrap() as f64
}

#[test]
fn only_compressed_bytes_cross_the_wire() {
    let on_two = [
        ("quant:8", 3.6),
        ("topk:0.01", 20.0),
        ("powersgd:4", 15.0),
        ("randk:0.01", 50.0),
        ("bf16", 1.95),
    ];
    for (ranks, targets) in [(2, &on_two[..]), (4, &on_two[..1])] {
        let whole = steady_bytes(ranks, "none");
        let ring = 2.0 * 4.0 * 834_304.0 * (1.0 - 1.0 / ranks as f64);
        assert!((1.0..1.01).contains(&(whole / ring)), "{whole} bytes on {ranks} ranks");
        for (setting, target) in targets {
            let fall = whole / steady_bytes(ranks, setting);
            assert!(fall >= *target, "{setting} on {ranks} ranks: {fall:.2} times");
        }
    }
}
