//! A Llama of SmolLM2-135M's shape on one GPU: under `DataParallel`, in candle's own loop, and in
//! PyTorch. `cargo xtask test --gpu` builds it. It takes the layers and the context as arguments.

#[path = "../../crates/dist-candle/examples/shared/llama.rs"]
mod llama;

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device};
use candle_nn::{AdamW, Optimizer, VarMap};
use dist_benches::{Rounds, figure, json_output, rounds};
use dist_candle::{Config, DataParallel, Group, Mesh, Model, Options, seeded_variables};
use dist_core::RandomKey;
use serde_json::{Value, json};

use self::llama::Llama;

const PYTORCH: &str = include_str!("../peers/llama_gpu_torch.py");
const SIDES: [&str; 3] = ["distkit", "candle", "PyTorch"];
const BATCH: usize = 4;
const WARM_UP_STEPS: usize = 2;
const STEPS: usize = 5;
const LR: f64 = 1e-5;

/// Tokens per second, once the device has finished.
fn time(device: &Device, context: usize, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..WARM_UP_STEPS).try_for_each(|_| step())?;
    device.synchronize()?;
    let start = Instant::now();
    (0..STEPS).try_for_each(|_| step())?;
    device.synchronize()?;
    Ok((STEPS * BATCH * context) as f64 / start.elapsed().as_secs_f64())
}

fn measure(side: &str, orders: &Value) -> Result<f64> {
    let shape: llama::Config = serde_json::from_value(orders.clone())?;
    let context = figure(orders, "context")? as usize;
    let group = Group::from_env(&Options::default())?;
    let device = dist_candle::device(&group)?;
    let vars = VarMap::new();
    let net = Llama::new(&shape, seeded_variables(&vars, 0, DType::F32, &device))?;
    let sample = |number: usize| {
        let token = |at| RandomKey::new(number as u64).below(at, shape.vocab_size as u64) as u32;
        (Vec::from_iter((0..=context as u64).map(token)), vec![true; context + 1])
    };
    let samples = Vec::from_iter((0..BATCH).map(sample));
    if side == "candle" {
        let mut optimizer = AdamW::new_lr(vars.all_vars(), LR)?;
        return time(&device, context, || Ok(optimizer.backward_step(&net.loss(&samples)?.0)?));
    }
    let mut config = Config::default();
    config.lr = LR;
    config.micro_batch = BATCH;
    let model = Model::new(&vars)?.with_state_on_host(false);
    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, model)?;
    time(&device, context, || {
        trainer.step(&Vec::from_iter(0..BATCH), |model, micro| {
            model.backward(micro, net.loss(&samples)?)
        })?;
        Ok(())
    })
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (layers, context): (usize, usize) = match &arguments[..] {
        [] => (30, 512),
        [side, orders] if SIDES.contains(&side.as_str()) => {
            println!("{}", json!({"speed": measure(side, &orders.parse()?)?}));
            return Ok(());
        }
        [layers, context] => {
            (layers.parse().context("LAYERS")?, context.parse().context("CONTEXT")?)
        }
        _ => bail!("usage: candle_gpu [LAYERS CONTEXT]"),
    };
    let device = if candle_core::utils::cuda_is_available() { "cuda" } else { "cpu" };
    let orders = json!({
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5, "rope_theta": 100000.0, "tie_word_embeddings": true,
        "device": device, "context": context, "batch": BATCH, "lr": LR,
        "warm_up_steps": WARM_UP_STEPS, "steps": STEPS,
    });
    let mut speeds = Rounds::default();
    for _ in 0..rounds(3) {
        for side in SIDES {
            let (program, arguments) = match side {
                "PyTorch" => ("python3".into(), vec!["-c", PYTORCH]),
                _ => (std::env::current_exe()?, vec![side]),
            };
            let report =
                json_output(Command::new(program).args(arguments).arg(orders.to_string()))?;
            speeds.record(side, figure(&report, "speed")?);
        }
    }
    println!(
        "{layers} layers in f32 on {device}, {BATCH} × {context} tokens a step; only distkit clips"
    );
    println!("distkit: {:.0} tokens/s", speeds.median("distkit"));
    for peer in &SIDES[1..] {
        let ratio = speeds.ratio("distkit", peer);
        println!("{peer}: {:.0} tokens/s; distkit over it: {ratio}", speeds.median(peer));
    }
    Ok(())
}
