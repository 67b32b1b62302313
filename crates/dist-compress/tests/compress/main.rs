//! Tests of the compressors, alone and across ranks, through the public API.

mod feedback;
mod methods;
mod payloads;
#[cfg(feature = "comm")]
mod ranks;
#[cfg(feature = "comm")]
mod resume;

use dist_compress::{Compression, PayloadCodec};
use dist_core::{Float, RandomKey, Real};
use proptest::test_runner::{Config, RngSeed};

/// One setting of every form.
const SETTINGS: [&str; 12] = [
    "none",
    "f16",
    "bf16",
    "topk:0.1",
    "topk:count=3",
    "randk:0.1",
    "randk:0.5:unbiased",
    "quant:1",
    "quant:8",
    "quant:19",
    "quant:4:stochastic",
    "powersgd:2",
];

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

fn codec<T: Float>(setting: &str) -> PayloadCodec<T> {
    PayloadCodec::new(setting.parse::<Compression>().unwrap())
}

fn from_f64<T: Float>(value: f64) -> T {
    T::from_wide(T::Wide::of(value))
}

fn to_f64<T: Float>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_wide().as_f64()).collect()
}

fn normal<T: Float>(seed: u64, len: usize) -> Vec<T> {
    (0..len as u64).map(|index| from_f64(RandomKey::new(seed).normal(index))).collect()
}

fn payload<T: Float>(setting: &str, shape: &[usize], values: &[T], seed: u64) -> Vec<u8> {
    let mut payload = vec![0xff; 3];
    codec(setting).compress(shape, values, seed, &mut payload).unwrap();
    payload
}

/// `values` after compression and decompression, by separate codecs.
fn round_trip<T: Float>(setting: &str, shape: &[usize], values: &[T], seed: u64) -> Vec<T> {
    let mut restored = vec![from_f64(f64::NAN); values.len()];
    let payload = payload(setting, shape, values, seed);
    codec(setting).decompress_into(&payload, shape, &mut restored).unwrap();
    restored
}

/// The greatest difference between two slices, or NaN if there is one.
fn distance<T: Float, U: Float>(left: &[T], right: &[U]) -> f64 {
    assert_eq!(left.len(), right.len());
    let gaps =
        to_f64(left).into_iter().zip(to_f64(right)).map(|(left, right)| (left - right).abs());
    gaps.max_by(f64::total_cmp).unwrap_or(0.0)
}

/// Calls a generic function once for each float type.
macro_rules! for_each_float {
    ($function:ident($($argument:expr),*)) => {
        $function::<f32>($($argument),*);
        $function::<f64>($($argument),*);
        $function::<dist_core::f16>($($argument),*);
        $function::<dist_core::bf16>($($argument),*);
    };
}
use for_each_float;
