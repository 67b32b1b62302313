//! A small GPT, cut into segments, learns this file. Each process is one stage of a pipeline.
//!
//! ```sh
//! cargo build --release -p dist-candle --examples
//! distkit run -n 2 -- target/release/examples/candle_pipeline
//! ```

#[path = "shared/gpt.rs"]
mod gpt;

use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap, loss::cross_entropy};
use dist_candle::{Config, Group, Mesh, Model, Options, Sampler, Segmented};

const TEXT: &[u8] = include_bytes!("candle_pipeline.rs");
const CONTEXT: usize = 32;

/// The bytes that start `shift` after each sample's position.
fn rows(samples: &[usize], shift: usize) -> candle_core::Result<Tensor> {
    let bytes = samples.iter().flat_map(|&sample| &TEXT[sample + shift..][..CONTEXT]);
    Tensor::from_iter(bytes.map(|&byte| u32::from(byte)), &Device::Cpu)?.reshape(((), CONTEXT))
}

fn main() -> anyhow::Result<()> {
    let vars = VarMap::new();
    let net =
        gpt::Gpt::new(4, 64, CONTEXT, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
    let model = Model::new(&vars)?;

    // The first and the last segment both name `tokens`, which ties it across their stages.
    let (first, last) = (net.clone(), net.clone());
    let mut segments = vec![model.segment(&["tokens", "positions"], move |x, _| first.embed(&x))?];
    for (index, block) in net.blocks.into_iter().enumerate() {
        let path = format!("blocks.{index}");
        segments.push(model.segment(&[&path], move |x: Tensor, _| x.apply(&block))?);
    }
    segments.push(model.segment(&["norm", "tokens"], move |x, _| last.predict(&x))?);
    let task = model.task(
        |samples| rows(samples, 0),
        |logits, samples| cross_entropy(&logits, &rows(samples, 1)?.flatten_all()?),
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
