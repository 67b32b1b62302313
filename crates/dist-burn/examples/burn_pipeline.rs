//! A small GPT, cut into segments, learns this file. Each process is one stage of a pipeline.
//!
//! ```sh
//! cargo build --release -p dist-burn --examples
//! distkit run -n 2 -- target/release/examples/burn_pipeline
//! ```

#[path = "shared/gpt.rs"]
mod gpt;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::{Device, Int, Tensor, TensorData};
use dist_burn::{Config, Group, Mesh, Model, Options, Sampler, Segmented};

const TEXT: &[u8] = include_bytes!("burn_pipeline.rs");
const CONTEXT: usize = 32;

/// The bytes that start `shift` after each sample's position.
fn rows(samples: &[usize], shift: usize, device: &Device) -> Tensor<2, Int> {
    let bytes = samples.iter().flat_map(|&sample| &TEXT[sample + shift..][..CONTEXT]);
    let tokens = Vec::from_iter(bytes.map(|&byte| i32::from(byte)));
    Tensor::from_data(TensorData::new(tokens, [samples.len(), CONTEXT]), device)
}

fn main() -> anyhow::Result<()> {
    let device = Device::flex().autodiff();
    let model = Model::new(gpt::Gpt::new(4, 64, CONTEXT, 0.1, &device))?;

    // The tables and the head hold clones of one embedding, which ties it across their stages.
    let mut segments = vec![model.segment(model.tables.clone(), gpt::Tables::forward)?];
    for block in &model.blocks {
        segments.push(model.segment(block.clone(), gpt::causal)?);
    }
    segments.push(model.segment(model.head.clone(), gpt::Head::forward)?);
    let loss = CrossEntropyLossConfig::new().init(&device);
    let task = model.task(
        |samples| Ok(rows(samples, 0, &device)),
        |logits, samples| Ok(loss.forward(logits, rows(samples, 1, &device).flatten(0, 1))),
    );

    let (group, mut config) = (Group::from_env(&Options::default())?, Config::default());
    config.stages = group.size();
    let mut trainer = Segmented::new(Mesh::new(&group, &config)?, model, segments)?;
    let sampler = Sampler::new(TEXT.len() - CONTEXT, 16, config.seed)?;
    for step in 0..100 {
        let loss = trainer.step(&sampler.batch(step), &task)?.loss;
        if group.rank() == 0 && step % 10 == 9 {
            println!("step {:3}: loss {:.3}", step + 1, loss.sum / loss.weight);
        }
    }
    Ok(())
}
