//! What each method sends of a gradient, and how error feedback makes up for the rest over time.

use dist_compress::{Compression, ErrorFeedback, PayloadCodec};
use dist_core::{RandomKey, Result, kernels};

const SHAPE: [usize; 2] = [64, 64];
const LEN: usize = SHAPE[0] * SHAPE[1];
const STEPS: u64 = 300;

fn main() -> Result<()> {
    let gradient: Vec<f32> =
        (0..LEN as u64).map(|at| RandomKey::new(1).normal(at) as f32).collect();
    let relative_error = |total: &[f32], steps: u64| {
        let errors = total.iter().zip(&gradient).map(|(total, exact)| total / steps as f32 - exact);
        (kernels::sum_squares(&errors.collect::<Vec<_>>()) / kernels::sum_squares(&gradient)).sqrt()
    };
    println!("method     bytes  error of one step  of the mean of {STEPS}");
    for method in ["none", "bf16", "quant:8", "topk:0.05"] {
        let codec = PayloadCodec::<f32>::new(method.parse::<Compression>()?);
        let mut sender = ErrorFeedback::new(codec.clone(), &SHAPE, 0, 1)?;
        let mut payload = Vec::new();
        let mut received = [0.0; LEN];
        let mut total = [0.0; LEN];
        let mut errors = Vec::new();
        for step in 1..=STEPS {
            sender.compress(&gradient, 1.0, step, &mut payload)?;
            sender.commit();
            codec.decompress_into(&payload, &SHAPE, &mut received)?;
            kernels::add(&mut total, &received);
            errors.push(relative_error(&total, step));
        }
        let (first, last) = (errors[0], errors[errors.len() - 1]);
        println!("{method:9}  {:5}  {first:17.4}  {last:18.4}", payload.len());
    }
    Ok(())
}
