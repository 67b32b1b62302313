//! Fine-tuning distilgpt2 on two ranks of one thread, beside `transformers` under PyTorch's DDP.

use std::io::Write;

use anyhow::{Context, Result};
use dist_benches::{Rounds, distkit, json_output, output, python, rounds, text, torchrun};

/// What both sides do. Each rank takes its four sequences in one pass.
const WORK: &str = "--steps 7 --batch 8 --context 128";
const OURS: &str = "train --json --ranks 2 --threads 1 --micro-batch 4 --dropout 0";
/// Only the steps are timed, and a short text keeps the validation at the end short.
const TEXT_BYTES: usize = 6000;
const SIDES: [&str; 3] = ["distkit, ZeRO-1", "PyTorch DDP", "distkit"];

const DOWNLOAD: &str = "from huggingface_hub import snapshot_download as download
files = ['config.json', 'tokenizer*.json', 'generation_config.json', 'model.safetensors']
print(download('distilbert/distilgpt2', allow_patterns=files))";

fn main() -> Result<()> {
    let model = output(python()?.args(["-c", DOWNLOAD]))?;
    let (whole, mut excerpt) = (std::fs::read_to_string(text()?)?, tempfile::NamedTempFile::new()?);
    excerpt.write_all(&whole.as_bytes()[..whole.floor_char_boundary(TEXT_BYTES)])?;

    let mut figures = Rounds::default();
    for _ in 0..rounds() {
        let (mut sharded, mut plain) = (distkit()?, distkit()?);
        sharded.args(OURS.split(' ')).arg("--zero=1");
        plain.args(OURS.split(' '));
        let mut theirs = torchrun(2, "finetune_torch.py")?;
        // Without these, glibc maps each large tensor afresh, and PyTorch faults its pages in.
        theirs.env("MALLOC_MMAP_MAX_", "0").env("MALLOC_TRIM_THRESHOLD_", (1u64 << 34).to_string());
        for (name, mut command) in SIDES.into_iter().zip([sharded, theirs, plain]) {
            // Huge pages speed up both sides.
            command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
            command.args(WORK.split(' ')).args(["--init", model.trim(), "--data"]);
            let report = json_output(command.arg(excerpt.path()))?;
            let figure = |key: &str| report[key].as_f64().with_context(|| format!("no {key}"));
            figures.record(name, figure("tokens_per_s")?);
            figures.record(format!("{name} memory"), figure("peak_rss_mb")?);
        }
    }
    println!("| | tokens/s | MiB per rank | against PyTorch |\n|---|---|---|---|");
    for name in SIDES {
        let (rate, memory) = (figures.median(name), figures.median(&format!("{name} memory")));
        println!("| {name} | {rate:.0} | {memory:.0} | {} |", figures.ratio(name, SIDES[1]));
    }
    Ok(())
}
