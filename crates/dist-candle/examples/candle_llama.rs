//! Fine-tunes SmolLM2 for one epoch on text or conversations: every weight, or with a rank, LoRA.
//!
//! ```sh
//! cargo build --release -p dist-candle --examples
//! distkit run -n 2 -- target/release/examples/candle_llama DATA NEW_FOLDER [LORA_RANK]
//! ```

#[path = "shared/llama.rs"]
mod llama;
#[path = "shared/pretrained.rs"]
mod pretrained;

use std::path::Path;

use anyhow::{Context, Result, bail};
use dist_candle::nn::VarMap;
use dist_candle::{
    Config, DataParallel, Group, Lora, Mesh, Model, Options, Sampler, pretrained_variables,
};
use dist_data::{Corpus, Source};
use dist_hf::{Adapter, AdapterConfig, Base, Tokenizer};

use self::llama::Llama;
use self::pretrained::Pretrained;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const CONTEXT: usize = 512;
const BATCH: usize = 8;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (data, output, rank) = match &arguments[..] {
        [data, output] => (data, Path::new(output), None),
        [data, output, rank] => (data, Path::new(output), Some(rank.parse().context("LORA_RANK")?)),
        _ => bail!("usage: candle_llama DATA NEW_FOLDER [LORA_RANK]"),
    };
    let group = Group::from_env(&Options::default())?;
    let device = dist_candle::device(&group)?;
    let pretrained = Pretrained::fetch(MODEL)?;
    let tokenizer = Tokenizer::open(&pretrained.folder)?;
    let samples = Corpus::prepare(&Source::new([data]), &tokenizer)?.samples(CONTEXT)?;
    if group.rank() == 0 {
        std::fs::create_dir(output).with_context(|| output.display().to_string())?;
        println!("{}", samples.summary());
    }

    let mut config = Config::default();
    config.lr = if rank.is_some() { 2e-4 } else { 2e-5 };
    config.micro_batch = 2;
    config.zero = 1;
    let base = Base { name: MODEL.into(), revision: None };
    let adapter = rank.map(|rank| AdapterConfig::new(base, rank, 2.0 * rank as f64));
    let lora = adapter.as_ref().map(|it| Lora::new(it.rank, it.alpha)).transpose()?;
    let vars = VarMap::new();
    let builder = match &lora {
        Some(lora) => lora.builder(pretrained.weights(&device)?, config.seed),
        None => pretrained_variables(&vars, pretrained.weights(&device)?),
    };
    let net = Llama::new(&pretrained.config()?, builder)?;
    let model = lora.as_ref().map_or_else(|| Model::new(&vars), Lora::model)?;

    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, model)?;
    let sampler = Sampler::new(samples.len(), BATCH, config.seed)?;
    for step in 0..sampler.steps_per_epoch() {
        let outcome = trainer.step(&sampler.batch(step), |model, micro| {
            let read = |&number: &usize| samples.get(number).map(|it| (it.tokens, it.has_loss));
            let samples = micro.samples.iter().map(read).collect::<Result<Vec<_>, _>>()?;
            model.backward(micro, net.loss(&samples)?)
        })?;
        if group.rank() == 0 {
            println!("step {}: loss {:.4}", step + 1, outcome.loss.sum / outcome.loss.weight);
        }
    }

    match lora.zip(adapter) {
        _ if group.rank() > 0 => {}
        Some((lora, adapter)) => {
            let matrices = lora.matrices()?;
            let matrices = Vec::from_iter(matrices.iter().map(|(name, it)| (name.clone(), it)));
            Adapter::write(output, &adapter, &matrices, &lora.layers(), trainer.steps())?;
        }
        None => pretrained.export(&vars, output)?,
    }
    Ok(())
}
