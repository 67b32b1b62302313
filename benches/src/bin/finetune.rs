//! Fine-tuning distilgpt2 on two ranks of one thread, beside `transformers` under PyTorch's DDP.

use anyhow::Result;
use dist_benches::{
    BEST_ALLOCATOR, HUGE_PAGES, Rounds, Section, any_text, distkit, figure, json_output, output,
    python, rounds, torchrun,
};

/// What both sides do. Each rank takes its four sequences in one pass.
const WORK: &str = "--steps 7 --batch 8 --context 128";
const OURS: &str = "train --json --ranks 2 --threads 1 --micro-batch 4 --dropout 0";
const SIDES: [&str; 3] = ["distkit, ZeRO-1", "PyTorch DDP", "distkit"];

const DOWNLOAD: &str = "from huggingface_hub import snapshot_download as download
files = ['config.json', 'tokenizer*.json', 'generation_config.json', 'model.safetensors']
print(download('distilbert/distilgpt2', allow_patterns=files))";

fn main() -> Result<()> {
    let model = output(python()?.args(["-c", DOWNLOAD]))?;
    let (text, mut figures, mut section) =
        (any_text()?, Rounds::default(), Section::new(rounds(3)));
    for _ in 0..section.rounds() {
        let (mut sharded, mut plain) = (distkit()?, distkit()?);
        sharded.args(OURS.split(' ')).arg("--zero=1");
        plain.args(OURS.split(' '));
        let mut theirs = torchrun(2, "finetune_torch.py")?;
        theirs.envs(BEST_ALLOCATOR);
        for (name, mut command) in SIDES.into_iter().zip([sharded, theirs, plain]) {
            // Huge pages speed up both sides.
            command.envs([HUGE_PAGES]);
            command.args(WORK.split(' ')).args(["--init", model.trim(), "--data"]);
            let report = json_output(command.arg(text.path()))?;
            figures.record(name, figure(&report, "tokens_per_s")?);
            figures.record(format!("{name} memory"), figure(&report, "peak_rss_mb")?);
        }
    }
    section.table("distilgpt2 | tokens/s | MiB per rank | against PyTorch");
    for name in [SIDES[2], SIDES[0], SIDES[1]] {
        let (rate, memory) = (figures.median(name), figures.median(&format!("{name} memory")));
        let ratio = if name == SIDES[1] {
            String::new()
        } else {
            figures.ratio(name, SIDES[1]).to_string()
        };
        section.row(format!("{name} | {rate:.0} | {memory:.0} | {ratio}"));
    }
    section.publish()
}
