//! Fine-tuning SmolLM2-135M on two ranks of one thread, beside `transformers` and PEFT under DDP.

use std::path::Path;

use anyhow::Result;
use dist_benches::{
    BEST_ALLOCATOR, Rounds, Section, distkit, figure, json_output, rounds, torchrun,
};
use serde_json::json;

const LICENSE: &str = include_str!("../../../LICENSE");
/// What both sides do.
const WORK: &str = "--init HuggingFaceTB/SmolLM2-135M-Instruct --batch 8";
/// Each is a name, whether its data is conversations, the options of both sides, and our own.
const CASES: [(&str, bool, &str, &str); 3] = [
    ("LoRA on a text", false, "--steps 5 --context 128 --lora 8", ""),
    ("every weight on a text", false, "--steps 5 --context 128", "--zero 1"),
    ("LoRA on conversations", true, "--steps 6 --lora 8", ""),
];
/// PyTorch is faster with one allocator and smaller with the other, so each ratio takes its best.
const SIDES: [&str; 3] = ["distkit", "tuned PyTorch", "plain PyTorch"];

/// Questions of 5 to 40 words, with answers of 10 to 170.
fn write_conversations(path: &Path) -> Result<()> {
    let words = Vec::from_iter(LICENSE.split_whitespace());
    let conversation = |number: usize| {
        let text = |len: usize| words[20 * number..][..len].join(" ");
        let question = json!({"role": "user", "content": text(5 + number * 11 % 36)});
        let answer =
            json!({"role": "assistant", "content": text(10 + (number * 7 % 41).pow(2) / 10)});
        format!("{}\n", json!({"messages": [question, answer]}))
    };
    Ok(std::fs::write(path, String::from_iter((0..64).map(conversation)))?)
}

fn main() -> Result<()> {
    // Long enough that no step is an epoch's last, whose batch would be short.
    let text = tempfile::NamedTempFile::new()?;
    std::fs::write(&text, LICENSE.repeat(3))?;
    let conversations = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
    write_conversations(conversations.path())?;
    let mut figures = Rounds::default();
    let mut section = Section::new(rounds(3));
    for _ in 0..section.rounds() {
        for (case, is_chat, shared, own) in CASES {
            let mut ours = distkit()?;
            ours.args(["train", "--json", "--ranks=2", "--threads=1"]).args(own.split_whitespace());
            let mut tuned = torchrun(2, "llama_torch.py")?;
            tuned.envs(BEST_ALLOCATOR);
            for (side, mut command) in
                SIDES.into_iter().zip([ours, tuned, torchrun(2, "llama_torch.py")?])
            {
                command.args(WORK.split(' ')).args(shared.split(' ')).arg("--data");
                let report = json_output(command.arg(if is_chat {
                    conversations.path()
                } else {
                    text.path()
                }))?;
                figures.record(format!("{case} {side}"), figure(&report, "tokens_per_s")?);
                figures.record(format!("{case} {side} memory"), figure(&report, "peak_rss_mb")?);
            }
        }
    }
    section.table("SmolLM2-135M | tokens/s | PyTorch's, tuned and plain | times as fast | MiB per rank | PyTorch's, tuned and plain | share of its memory");
    for (case, ..) in CASES {
        let columns = |kind: &str, is_better: fn(&f64, &f64) -> bool| {
            let names = SIDES.map(|side| format!("{case} {side}{kind}"));
            let [ours, tuned, plain] = names.each_ref().map(|name| figures.median(name));
            let best = &names[if is_better(&tuned, &plain) { 1 } else { 2 }];
            format!("{ours:.0} | {tuned:.0}, {plain:.0} | {}", figures.ratio(&names[0], best))
        };
        section.row(format!("{case} | {} | {}", columns("", f64::gt), columns(" memory", f64::lt)));
    }
    section.publish()
}
