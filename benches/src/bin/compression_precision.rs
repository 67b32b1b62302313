//! What 16 bits save and cost: gpt-tiny's saved activations, and the time of its two passes.

use anyhow::{Context as _, Result};
use dist_amp::{MixedLayer, Precision, WorkingCopy};
use dist_benches::{Rounds, median_seconds, rounds};
use dist_core::{
    BufferPool, Context, Layer, Loss, Mode, RandomKey, Stash, Tensor, ThreadPool, element_count,
};
use dist_nn::{CrossEntropy, Gpt};

const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::BF16, Precision::F16];
const MICRO_BATCH: [usize; 2] = [4, 64];

/// A layer with storage for its parameters.
struct Stage {
    layer: Box<dyn Layer>,
    weights: Vec<(Vec<f32>, WorkingCopy)>,
    gradients: Vec<Vec<f32>>,
}

fn model(precision: Precision) -> Result<Vec<Stage>> {
    let stage = |layer: Box<dyn Layer>| {
        let (mut weights, mut gradients) = (Vec::new(), Vec::new());
        for parameter in layer.parameters() {
            let mut master = vec![0.0; element_count(&parameter.shape)?];
            gradients.push(master.clone());
            parameter.init.fill(RandomKey::new(0).named(&parameter.name), 0, &mut master);
            let working = WorkingCopy::new(precision, &master)?;
            weights.push((master, working));
        }
        Ok(Stage { layer, weights, gradients })
    };
    Gpt::tiny().layers()?.into_iter().map(stage).collect()
}

/// Runs one micro-batch forward and backward, and returns the bytes saved between the two.
fn both_passes(model: &mut [Stage], precision: Precision, context: &Context<'_>) -> Result<usize> {
    let tokens = |seed| {
        let values: Vec<u32> =
            (0..256).map(|at| RandomKey::new(seed).below(at, 256) as u32).collect();
        Tensor::from_slice(context.buffers, &MICRO_BATCH, &values)
    };
    let (mut tensors, mut stashes) = (vec![tokens(0)?], Vec::new());
    for Stage { layer, weights, .. } in &*model {
        let weights: Vec<_> = weights.iter().map(|(master, copy)| copy.weights(master)).collect();
        let (layer, mut stash) = (MixedLayer::new(&**layer, precision)?, Stash::new());
        tensors = layer.forward(context, &weights, tensors, &mut stash)?;
        stashes.push(stash);
    }
    let saved = stashes.iter().map(Stash::bytes).sum();
    let logits = precision.widen(context.buffers, tensors)?;
    let (_, slopes) = CrossEntropy.evaluate(context, logits, &[tokens(1)?], 32f32)?;
    tensors = precision.narrow(context.buffers, slopes)?;
    for Stage { layer, weights, gradients } in model.iter_mut().rev() {
        let weights: Vec<_> = weights.iter().map(|(master, copy)| copy.weights(master)).collect();
        let mut gradients: Vec<_> = gradients.iter_mut().map(Vec::as_mut_slice).collect();
        let (layer, stash) =
            (MixedLayer::new(&**layer, precision)?, stashes.pop().context("stash")?);
        tensors = layer.backward(context, &weights, tensors, stash, &mut gradients)?;
    }
    Ok(saved)
}

fn main() -> Result<()> {
    let (threads, mut figures) = (ThreadPool::new(1)?, Rounds::default());
    for _ in 0..rounds() {
        for precision in PRECISIONS {
            let (buffers, mut model) = (BufferPool::default(), model(precision)?);
            let context = Context::new(Mode::Train, &buffers, &threads);
            let mut passes = || both_passes(&mut model, precision, &context);
            figures.record(format!("{precision} bytes"), passes()? as f64);
            figures
                .record(format!("{precision} passes"), median_seconds(15, || passes().map(drop))?);
        }
    }
    println!("| precision | saved bytes | against f32 | both passes, ms | against f32 |");
    println!("|---|---|---|---|---|");
    for precision in PRECISIONS {
        let (bytes, passes) = (format!("{precision} bytes"), format!("{precision} passes"));
        let (saved, ms) = (figures.median(&bytes), 1e3 * figures.median(&passes));
        let share = 100.0 * saved / figures.median("f32 bytes");
        let cost = figures.ratio(&passes, "f32 passes");
        println!("| {precision} | {saved} | {share:.1}% | {ms:.1} | {cost} |");
    }
    Ok(())
}
