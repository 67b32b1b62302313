//! The compression, cast and unscale kernels beside PyTorch's, on one thread and one 25 MiB bucket.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use dist_amp::{LossScaler, ScalerConfig};
use dist_benches::{
    BEST_ALLOCATOR, Rounds, Section, json_output, median_seconds, peer_file, python, rounds,
};
use dist_compress::{Call, Compression, Compressor, PayloadCodec};
use dist_core::{Buffer, BufferPool, Float, Init, RandomKey, bf16, f16};

const VALUES: usize = 6_553_600;
const REPEATS: usize = 7;

/// The encoder alone, which writes the bytes to send: indices and values, or scales and codes.
fn encode_seconds(setting: &str, values: &[f32]) -> Result<f64> {
    let (compression, mut body) = (setting.parse::<Compression>()?, Vec::new());
    let buffers = BufferPool::default();
    median_seconds(REPEATS, || {
        body.clear();
        Ok(compression.encode(&Call::new(&[VALUES], 0, &buffers), black_box(values), &mut body)?)
    })
}

/// The encoder, and the header and checksum that make a payload.
fn compress_seconds(setting: &str, values: &[f32]) -> Result<f64> {
    let (codec, mut payload) = (PayloadCodec::new(setting.parse::<Compression>()?), Vec::new());
    median_seconds(REPEATS, || Ok(codec.compress(&[VALUES], black_box(values), 0, &mut payload)?))
}

fn cast_seconds<From, To>(
    cast: fn(&[From], &mut [To]),
    from: &[From],
    to: &mut [To],
) -> Result<f64> {
    median_seconds(REPEATS, || {
        cast(black_box(from), black_box(to));
        Ok(())
    })
}

/// Our seconds for each kernel, under the peer's name for it and, after a comma, any extra work.
fn measure(values: &[f32]) -> Result<[(&'static str, f64); 8]> {
    let (mut halves, mut brains) = (Buffer::zeros(VALUES)?, Buffer::zeros(VALUES)?);
    let mut gradient = Buffer::zeros(VALUES)?;
    let scaler = LossScaler::new(ScalerConfig::fixed(black_box(1.0)))?;
    Ok([
        ("top-k of 1%", encode_seconds("topk:0.01", values)?),
        ("8-bit quantization", encode_seconds("quant:8", values)?),
        ("8-bit quantization, plus our checksum", compress_seconds("quant:8", values)?),
        ("f32 to f16", cast_seconds(f16::narrow, values, &mut halves)?),
        ("f32 to bf16", cast_seconds(bf16::narrow, values, &mut brains)?),
        ("f16 to f32", cast_seconds(f16::widen, &halves, &mut gradient)?),
        ("bf16 to f32", cast_seconds(bf16::widen, &brains, &mut gradient)?),
        ("unscale and check", {
            median_seconds(REPEATS, || {
                ensure!(scaler.unscale(black_box(&mut gradient[..])), "the gradient overflowed");
                Ok(())
            })?
        }),
    ])
}

fn main() -> Result<()> {
    let mut values = Buffer::zeros(VALUES)?;
    Init::Normal { std: 1.0 }.fill(RandomKey::new(0), 0, &mut values);
    let (mut times, mut kernels) = (Rounds::default(), Vec::new());
    let mut section = Section::new(rounds(5));
    for _ in 0..section.rounds() {
        let arguments = [VALUES.to_string(), REPEATS.to_string()];
        let peer = json_output(
            python()?.envs(BEST_ALLOCATOR).arg(peer_file("kernels_torch.py")).args(arguments),
        )?;
        kernels.clear();
        for (kernel, seconds) in measure(&values)? {
            let name = kernel.split(',').next().unwrap_or(kernel);
            let theirs = peer[name].as_f64().with_context(|| format!("no time for {kernel}"))?;
            times.record(format!("our {kernel}"), seconds);
            times.record(format!("their {kernel}"), theirs);
            kernels.push(kernel);
        }
    }
    section.table("kernel | distkit, ms | PyTorch, ms | times as fast");
    for kernel in kernels {
        let (ours, theirs) = (format!("our {kernel}"), format!("their {kernel}"));
        let [our_ms, their_ms] = [&ours, &theirs].map(|name| 1e3 * times.median(name));
        let ratio = times.ratio(&theirs, &ours);
        section.row(format!("{kernel} | {our_ms:.2} | {their_ms:.2} | {ratio}"));
        section.bar(kernel, ratio);
    }
    section.plot_bars("times as fast as PyTorch")?;
    section.publish()
}
