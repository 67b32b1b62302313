//! SmolLM2-135M in candle, on the operations of `dist_candle::nn` and on candle's own `_slow` forms.

#[path = "../../../crates/dist-candle/examples/shared/llama.rs"]
mod llama;
#[path = "../../../crates/dist-candle/tests/candle/plain_llama.rs"]
mod plain_llama;
#[expect(dead_code, reason = "nothing is exported here")]
#[path = "../../../crates/dist-candle/examples/shared/pretrained.rs"]
mod pretrained;

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use dist_benches::{BEST_ALLOCATOR, Rounds, Section, figure, json_output, rounds};
use dist_candle::{Config, DataParallel, Group, Mesh, Model, Options, pretrained_variables};
use dist_hf::Tokenizer;
use serde_json::json;

use self::llama::Llama;
use self::pretrained::Pretrained;

const CONTEXT: usize = 128;
const BATCH: usize = 2;
/// The first warms up, and the second is timed.
const STEPS: usize = 2;
/// The last has the gradient check in its first step.
const SIDES: [&str; 3] = ["slow", "drop-in", "checked"];

fn peak_mib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

fn measure(side: &str) -> Result<()> {
    let pretrained = Pretrained::fetch("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let text = Tokenizer::open(&pretrained.folder)?.encode(include_str!("../../../LICENSE"))?;
    let shape = pretrained.config()?;
    let vars = VarMap::new();
    let net = Llama::new(&shape, pretrained_variables(&vars, pretrained.weights(&Device::Cpu)?))?;
    let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);

    let mut config = Config::default();
    config.lr = 1e-5;
    config.micro_batch = BATCH;
    let model = Model::new(&vars)?;
    let model = if side == "checked" { model } else { model.without_gradient_check() };
    let group = Group::from_env(&Options::default())?;
    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, model)?;
    let mut seconds = Vec::new();
    for step in 0..STEPS {
        let start = Instant::now();
        trainer.step(&Vec::from_iter(step * BATCH..(step + 1) * BATCH), |model, micro| {
            let windows =
                micro.samples.iter().map(|sample| text[sample * CONTEXT..][..=CONTEXT].to_vec());
            let loss = if side == "slow" {
                let tokens = Tensor::new(Vec::from_iter(windows), &Device::Cpu)?;
                plain_llama::loss(&shape, &builder, Default::default(), &tokens)?
            } else {
                net.loss(&Vec::from_iter(windows.map(|it| (it, vec![true; CONTEXT + 1]))))?.0
            };
            model.backward(micro, loss)
        })?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    let speed = (BATCH * CONTEXT) as f64 / seconds[STEPS - 1];
    println!("{}", json!({"speed": speed, "memory": peak_mib()?, "first": seconds[0]}));
    Ok(())
}

fn main() -> Result<()> {
    if let Some(side) = std::env::args().nth(1) {
        return measure(&side);
    }
    let mut figures = Rounds::default();
    let mut section = Section::new(rounds(3));
    for _ in 0..section.rounds() {
        for side in SIDES {
            let mut child = Command::new(std::env::current_exe()?);
            let report = json_output(child.envs(BEST_ALLOCATOR).arg(side))?;
            for key in ["speed", "memory", "first"] {
                figures.record(format!("{side} {key}"), figure(&report, key)?);
            }
        }
    }
    let median = |name| figures.median(name);
    section.table("SmolLM2-135M | `dist_candle::nn` | candle's slow forms | ratio");
    for (label, key) in [("tokens/s", "speed"), ("peak MiB", "memory")] {
        let [ours, slow] = ["drop-in", "slow"].map(|side| format!("{side} {key}"));
        let ratio = figures.ratio(&ours, &slow);
        section.row(format!(
            "{label} | {:.0} | {:.0} | {ratio}",
            figures.median(&ours),
            figures.median(&slow)
        ));
    }
    section.paragraph(format!(
        "With the gradient check, the first step takes {:.1} s in place of {:.1} s, and the run peaks at {:.0} MiB.",
        median("checked first"),
        median("drop-in first"),
        median("checked memory"),
    ));
    section.publish()
}
