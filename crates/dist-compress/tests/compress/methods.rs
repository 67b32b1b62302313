use dist_core::{DType, Float, RandomKey, bf16, f16};
use proptest::prelude::*;

use crate::{
    SETTINGS, distance, for_each_float, from_f64, normal, payload, round_trip, seeded, to_f64,
};

fn flat<T: Float>(setting: &str, values: &[T]) -> Vec<T> {
    round_trip(setting, &[values.len()], values, 0)
}

/// The most that rounding a number of this size to `T` can move it.
fn rounding_error<T: Float>(magnitude: f64) -> f64 {
    let (significant_bits, least) = match T::DTYPE {
        DType::BF16 => (8, 2f64.powi(-133)),
        DType::F16 => (11, 2f64.powi(-24)),
        DType::F32 => (24, 2f64.powi(-149)),
        _ => (53, f64::from_bits(1)),
    };
    (magnitude * 2f64.powi(-significant_bits)).max(least)
}

#[test]
fn casts_round_as_single_values_do() {
    fn check<T: Float>() {
        let values = normal::<T>(0, 2_500);
        let expect = |round: fn(f32) -> f32| -> Vec<T> {
            to_f64(&values).iter().map(|&value| from_f64(round(value as f32).into())).collect()
        };
        assert_eq!(flat("none", &values), values);
        assert_eq!(flat("f16", &values), expect(|value| f16::from_f32(value).into()));
        assert_eq!(flat("bf16", &values), expect(|value| bf16::from_f32(value).into()));
    }
    for_each_float!(check());
}

#[test]
fn top_k_goes_by_magnitude_and_always_sends_something() {
    assert_eq!(flat("topk:count=1", &[-9.0f32, 1.0, 2.0]), [-9.0, 0.0, 0.0]);
    assert_eq!(flat("topk:count=9", &[-9.0f32, 1.0, 2.0]), [-9.0, 1.0, 2.0]);
    let sent = flat("topk:0.01", &normal::<f32>(0, 10));
    assert_eq!(sent.iter().filter(|&&value| value != 0.0).count(), 1);

    let mut long = vec![f16::ONE; 70_000];
    long[69_999] = f16::from_f32(2.0);
    let sent = flat("topk:count=1", &long);
    assert_eq!(sent.iter().position(|&value| value != f16::ZERO), Some(69_999));
}

#[test]
fn zeros_stay_zeros_under_every_method() {
    for setting in SETTINGS {
        let zeros = [0.0f32; 40_000];
        assert!(round_trip(setting, &[200, 200], &zeros, 1) == zeros, "{setting}");
    }
}

#[test]
fn a_value_that_is_not_finite_is_not_hidden() {
    for setting in SETTINGS.iter().filter(|setting| !setting.starts_with("randk")) {
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut values = normal::<f32>(0, 40_000);
            values[31_111] = bad;
            assert!(!round_trip(setting, &[200, 200], &values, 1)[31_111].is_finite(), "{setting}");
        }
    }
}

fn check_top_k<T: Float>(values: &[f64], k: usize) {
    let values: Vec<T> = values.iter().map(|&value| from_f64(value)).collect();
    let wide = to_f64(&values);
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&left, &right| wide[right].abs().total_cmp(&wide[left].abs()));
    let mut expected = vec![T::default(); values.len()];
    order.iter().take(k).for_each(|&index| expected[index] = values[index]);
    assert!(flat(&format!("topk:count={k}"), &values) == expected, "{}", T::DTYPE);
}

#[test]
fn top_k_is_exact_when_its_sample_misleads() {
    // Large values just where the sample looks set the bar too high.
    let mut values = normal::<f64>(0, 64_000);
    for run in 0..1_000 {
        values[(64 * run + RandomKey::new(0).below(run, 64)) as usize] = 100.0 + run as f64;
    }
    check_top_k::<f32>(&values, 2_000);
}

fn check_error_bound<T: Float>(values: &[f64], bits: u32, stochastic: bool) {
    let values: Vec<T> = values.iter().map(|&value| from_f64(value)).collect();
    let setting = format!("quant:{bits}{}", if stochastic { ":stochastic" } else { "" });
    for (block, restored) in values.chunks(256).zip(flat(&setting, &values).chunks(256)) {
        let largest = distance(block, &vec![0.0; block.len()]);
        let spacings = if bits == 1 { 0.5 } else { 2f64.powi(bits as i32 - 1) - 1.0 };
        let share = if stochastic { 1.0 } else { 0.5 } / spacings;
        let bound = largest * share + 4.0 * rounding_error::<T>(largest);
        let error = distance(block, restored);
        assert!(error <= bound, "{setting} on {}: {error:e} > {bound:e}", T::DTYPE);
    }
}

#[test]
fn quantization_holds_at_the_ends_of_the_range() {
    for bits in 1..=32 {
        let values = |size: f64| [size, -size, size / 3.0, 0.0];
        for size in [f32::MAX.into(), f32::MIN_POSITIVE.into(), 1e-44] {
            check_error_bound::<f32>(&values(size), bits, false);
        }
        for size in [f64::MAX, f64::MIN_POSITIVE, 1e-322] {
            check_error_bound::<f64>(&values(size), bits, false);
        }
        check_error_bound::<f16>(&values(65_504.0), bits, true);
    }
}

#[test]
fn one_bit_sends_signs_at_the_mean_magnitude() {
    assert_eq!(flat("quant:1", &[1.0f32, -2.0, 3.0, -6.0]), [3.0, -3.0, 3.0, -3.0]);
}

#[test]
fn payloads_are_as_small_as_their_methods_allow() {
    let values = normal::<f32>(0, 102_400);
    let body = |setting: &str, expected: usize| {
        let len = payload(setting, &[400, 256], &values, 0).len();
        assert!((expected..expected + 40).contains(&len), "{setting}: {len} bytes");
    };
    body("none", 4 * 102_400);
    body("f16", 2 * 102_400);
    body("randk:0.01", 4 * 1_024);
    body("powersgd:4", 4 * 4 * (400 + 256));
    (1..=32).for_each(|bits| body(&format!("quant:{bits}"), 400 * (4 + 32 * bits)));
    assert!(payload("topk:0.01", &[400, 256], &values, 0).len() < 1_024 * 11 / 2);
}

#[test]
fn power_sgd_recovers_a_matrix_of_its_rank_and_sends_small_ones_whole() {
    fn check<T: Float>(true_rank: usize) {
        let (left, right) = (normal::<f64>(1, 50 * 3), normal::<f64>(2, 42 * 3));
        let entry = |at: usize| -> f64 {
            (0..true_rank).map(|term| left[at / 42 * 3 + term] * right[at % 42 * 3 + term]).sum()
        };
        let matrix: Vec<T> = (0..50 * 42).map(|at| from_f64(entry(at))).collect();
        let error = distance(&round_trip("powersgd:3", &[50, 6, 7], &matrix, 5), &matrix);
        assert!(error < 8.0 * rounding_error::<T>(16.0), "{}: {error:e}", T::DTYPE);

        let small = normal::<T>(0, 6);
        for shape in [&[2, 3][..], &[6]] {
            assert_eq!(round_trip("powersgd:4", shape, &small, 0), small);
        }
    }
    for true_rank in 1..=3 {
        for_each_float!(check(true_rank));
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn top_k_matches_a_stable_sort(
        len in prop_oneof![1usize..200, 10_000usize..40_000],
        share in prop_oneof![0.0..0.05, 0.0..1.0],
        texture in 0..5,
        seed: u64,
    ) {
        let shaped = |(index, value): (usize, f64)| match texture {
            0 => value.round(),
            1 if value.abs() < 2.5 => 0.0,
            2 => index as f64,
            3 if index % 64 == 7 => value * 100.0,
            _ => value,
        };
        let values: Vec<f64> = normal(seed, len).into_iter().enumerate().map(shaped).collect();
        for_each_float!(check_top_k(&values, 1 + (len as f64 * share) as usize));
    }

    #[test]
    fn quantization_errs_by_half_a_level_or_by_one_if_stochastic(
        len in 1usize..700,
        exponent in -12..12,
        stochastic: bool,
        seed: u64,
    ) {
        let values: Vec<f64> = normal(seed, len).iter().map(|v: &f64| v * 2f64.powi(exponent)).collect();
        for bits in 1..=32 {
            for_each_float!(check_error_bound(&values, bits, stochastic));
        }
    }

    #[test]
    fn random_k_sends_k_distinct_values_that_the_seed_picks(
        len in 1usize..500,
        k in 1usize..500,
        seed: u64,
    ) {
        let (setting, values) = (format!("randk:count={k}"), normal::<f32>(0, len));
        let sent = round_trip(&setting, &[len], &values, seed);
        prop_assert!(sent.iter().zip(&values).all(|(sent, value)| *sent == 0.0 || sent == value));
        prop_assert_eq!(sent.iter().filter(|&&sent| sent != 0.0).count(), k.min(len));
        prop_assert_eq!(sent, round_trip(&setting, &[len], &values, seed));
    }
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn unbiased_methods_are_right_on_average(len in 2usize..24, bits in 1u32..9, seed: u32) {
        const TRIALS: u64 = 8_000;
        let values = normal::<f64>(seed.into(), len);
        for setting in [format!("quant:{bits}:stochastic"), "randk:0.3:unbiased".to_owned()] {
            let (mut errors, mut squares) = (vec![0.0; len], vec![0.0; len]);
            for trial in 0..TRIALS {
                let restored = round_trip(&setting, &[len], &values, trial + u64::from(seed));
                for at in 0..len {
                    errors[at] += restored[at] - values[at];
                    squares[at] += (restored[at] - values[at]).powi(2);
                }
            }
            // Five standard errors, with slack for a value so near a level that it seldom moves.
            let slack = 5.0 * distance(&values, &vec![0.0; len]) / 2f64.powi(bits as i32 - 2);
            for (error, square) in errors.iter().zip(squares) {
                prop_assert!(error.abs() <= 5.0 * square.sqrt() + slack, "{}", setting);
            }
        }
    }
}
