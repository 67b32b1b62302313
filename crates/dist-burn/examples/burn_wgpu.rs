//! A small GPT learns the bytes of a text file, with each rank on its own GPU.
//!
//! ```sh
//! cargo build --release -p dist-burn --features wgpu --example burn_wgpu
//! distkit run -n 2 -- target/release/examples/burn_wgpu TEXT_FILE
//! ```

#[path = "shared/gpt.rs"]
mod gpt;

use anyhow::{Context, ensure};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::{Int, Tensor, TensorData};
use dist_burn::{Config, DataParallel, Group, Mesh, Model, Options, Sampler};

const CONTEXT: usize = 32;
const BATCH: usize = 16;
const STEPS: u64 = 50;

fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).context("usage: burn_wgpu TEXT_FILE")?;
    let text = std::fs::read(&path).with_context(|| path.clone())?;
    ensure!(text.len() > CONTEXT, "{path} must have more than {CONTEXT} bytes");

    let group = Group::from_env(&Options::default())?;
    let device = dist_burn::gpu(&group).autodiff();
    let mut config = Config::default();
    config.micro_batch = BATCH / 2;
    config.zero = 1;
    device.seed(config.seed);
    let model = Model::new(gpt::Gpt::new(2, 64, CONTEXT, 0.1, &device))?;
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);
    // The bytes that start `shift` after each sample's position.
    let rows = |samples: &[usize], shift: usize| -> Tensor<2, Int> {
        let bytes = samples.iter().flat_map(|&sample| &text[sample + shift..][..CONTEXT]);
        let tokens = Vec::from_iter(bytes.map(|&byte| i32::from(byte)));
        Tensor::from_data(TensorData::new(tokens, [samples.len(), CONTEXT]), &device)
    };

    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, model)?;
    let sampler = Sampler::new(text.len() - CONTEXT, BATCH, config.seed)?;
    for step in 0..STEPS {
        let outcome = trainer.step(&sampler.batch(step), |net, micro| {
            let embedded = net.tables.forward(rows(micro.samples, 0));
            let hidden = net.blocks.iter().fold(embedded, |x, block| gpt::causal(block, x));
            let targets = rows(micro.samples, 1).flatten(0, 1);
            net.backward(micro, cross_entropy.forward(net.head.forward(hidden), targets))
        })?;
        if group.rank() == 0 && step % 10 == 9 {
            println!("step {}: loss {:.3}", step + 1, outcome.loss.sum / outcome.loss.weight);
        }
    }
    if group.rank() == 0 {
        println!(
            "{} bytes came to the host in each step",
            trainer.stats().bytes_from_device / STEPS
        );
    }
    Ok(())
}
