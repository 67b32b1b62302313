//! Learns exclusive or, with no trainer: the layers own nothing, so the loop holds the weights.

use dist_core::{
    BufferPool, Context, Layer, Loss, Mode, RandomKey, Result, Stash, Tensor, ThreadPool,
};
use dist_nn::{CrossEntropy, Gelu, Linear, Sequential};

fn main() -> Result<()> {
    let model: Sequential =
        Sequential::new().then(Linear::new("in", 2, 8)).then(Gelu).then(Linear::new("out", 8, 2));
    let mut weights = Vec::new();
    for spec in model.parameters() {
        let mut values = vec![0.0f32; spec.shape.iter().product()];
        spec.init.fill(RandomKey::new(0).named(&spec.name), 0, &mut values);
        weights.push(values);
    }
    let mut gradients = weights.clone();

    let buffers = BufferPool::default();
    let threads = ThreadPool::new(1)?;
    let context = Context::new(Mode::Train, &buffers, &threads);
    let labels = [Tensor::from_slice(&buffers, &[4], &[0u32, 1, 1, 0])?];
    for step in 0..=200 {
        let inputs = Tensor::from_slice(&buffers, &[4, 2], &[0.0f32, 0., 0., 1., 1., 0., 1., 1.])?;
        let lent = Vec::from_iter(weights.iter().map(Vec::as_slice));
        let mut stash = Stash::new();
        let logits = model.forward(&context, &lent, vec![inputs], &mut stash)?;
        let (loss, slopes) = CrossEntropy.evaluate(&context, logits, &labels, 0.25f32)?;
        let mut overwritten = Vec::from_iter(gradients.iter_mut().map(Vec::as_mut_slice));
        model.backward(&context, &lent, slopes, stash, &mut overwritten)?;
        for (weight, gradient) in weights.iter_mut().flatten().zip(gradients.iter().flatten()) {
            *weight -= 0.5 * gradient;
        }
        if step % 50 == 0 {
            println!("step {step:3}  loss {:.4}", loss.sum / loss.weight);
        }
    }
    Ok(())
}
