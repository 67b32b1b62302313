//! Writing text with SmolLM2-135M, as `distkit sample` does, beside llama.cpp on the same weights.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use dist_benches::{Rounds, Section, figure, output, peer_file, peers_folder, python, rounds};
use dist_hf::Tokenizer;
use dist_hf::hub::{self, Files};
use dist_recipes::{Generator, Sampling};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PROMPT_TOKENS: usize = 256;
const NEW_TOKENS: usize = 64;
const TASKS: [&str; 2] = ["reading a prompt", "writing after it"];

/// Tokens per second for each of [`TASKS`].
fn ours(generator: &Generator, prompt: &str, threads: usize) -> Result<[f64; 2]> {
    let mut sampling = Sampling::default();
    // The first token comes with the prompt.
    sampling.tokens = NEW_TOKENS + 1;
    sampling.temperature = 0.0;
    sampling.threads = threads;
    let mut times = Vec::new();
    let start = Instant::now();
    generator.write(prompt, &sampling, &mut |_| {
        times.push(start.elapsed().as_secs_f64());
        Ok(())
    })?;
    ensure!(times.len() > sampling.tokens, "the model stopped early");
    Ok([PROMPT_TOKENS as f64 / times[0], NEW_TOKENS as f64 / (times[NEW_TOKENS] - times[0])])
}

fn theirs(folder: &Path, threads: usize) -> Result<[f64; 2]> {
    let speed = |task: String| {
        let mut command = Command::new(folder.join("llama-bench"));
        command.arg("--model").arg(folder.join("model.gguf")).args(task.split(' '));
        // The faster of its two kinds of attention counts.
        command.args(["--flash-attn", "0,1", "--repetitions", "1", "--output", "jsonl"]);
        let lines = output(command.args(["--threads", &threads.to_string()]))?;
        let speeds = lines.lines().map(|line| figure(&serde_json::from_str(line)?, "avg_ts"));
        anyhow::Ok(speeds.collect::<Result<Vec<_>>>()?.into_iter().fold(f64::NAN, f64::max))
    };
    Ok([
        speed(format!("--n-prompt {PROMPT_TOKENS} --n-gen 0"))?,
        speed(format!("--n-prompt 0 --n-depth {PROMPT_TOKENS} --n-gen {NEW_TOKENS}"))?,
    ])
}

fn main() -> Result<()> {
    let model = hub::locate(Path::new(MODEL), Files::WithWeights)?;
    let peer = peers_folder()?.join("llama.cpp");
    output(Command::new(peer_file("llama_cpp")).arg(&peer))?;
    output(python()?.arg(peer_file("to_gguf.py")).arg(&model).arg(peer.join("model.gguf")))?;
    // The model goes on repeating the word, and so never stops early.
    let prompt = " the".repeat(PROMPT_TOKENS);
    ensure!(Tokenizer::open(&model)?.encode_prompt(&prompt)?.len() == PROMPT_TOKENS);
    let generator = Generator::open(&model)?;
    // llama-bench warms up too.
    ours(&generator, &prompt, 2)?;

    let mut figures = Rounds::default();
    let mut section = Section::new(rounds(5));
    for _ in 0..section.rounds() {
        for threads in [1, 2] {
            let sides = [ours(&generator, &prompt, threads)?, theirs(&peer, threads)?];
            for (side, speeds) in ["ours", "theirs"].into_iter().zip(sides) {
                for (task, speed) in TASKS.into_iter().zip(speeds) {
                    figures.record(format!("{side} {task} {threads}"), speed);
                }
            }
        }
    }
    let version = std::fs::read_to_string(peer.join("version"))?;
    section.table(format!(
        "SmolLM2-135M | threads | distkit, tokens/s | llama.cpp {} | times as fast",
        version.trim()
    ));
    for task in TASKS {
        for threads in [1, 2] {
            let [ours, theirs] = ["ours", "theirs"].map(|side| format!("{side} {task} {threads}"));
            section.row(format!(
                "{task} | {threads} | {:.0} | {:.0} | {}",
                figures.median(&ours),
                figures.median(&theirs),
                figures.ratio(&ours, &theirs)
            ));
        }
    }
    section.publish()
}
