//! What dist-candle and dist-burn cost against each framework's own loop, and how they scale.
//!
//! Two processes of one thread take the sides in turn, a step at a time, so that the machine's
//! drift meets all sides alike. Where a side has one rank, the other process sleeps.

mod on_burn;
mod on_candle;

use std::time::Instant;

use anyhow::Result;
use dist_benches::{Rounds, Section, distkit, output, rounds};
use dist_comm::{Group, Options};
use dist_core::RandomKey;
use dist_train::{Config, Mesh};

/// `gpt-tiny`'s layers, width and context.
const GPT: [usize; 3] = [4, 128, 64];
const TURNS: usize = 20;

/// Trains one step on these samples.
type Stepper = Box<dyn FnMut(&[usize]) -> Result<()>>;
/// Builds a fresh network, with the adapter on a mesh, or else with the framework's optimizer.
type Builder = fn(Option<Mesh>) -> Result<Stepper>;

/// `each` numbers below `bound` for every sample.
fn numbers(samples: &[usize], each: usize, bound: u64) -> Vec<u32> {
    let of = |&sample| {
        (0..each as u64).map(move |at| RandomKey::new(sample as u64).below(at, bound) as u32)
    };
    samples.iter().flat_map(of).collect()
}

fn measure(group: &Group, name: &str, build: Builder, batch: usize) -> Result<()> {
    let (alone, samples) = (group.split(group.rank(), 0)?, Vec::from_iter(0..batch));
    let adapter = |group: &Group, micro_batch: usize| {
        let mut config = Config::default();
        (config.threads, config.micro_batch) = (1, micro_batch);
        build(Some(Mesh::new(group, &config)?))
    };
    // Each side's name, how many processes work, its samples, and its step.
    let mut sides = [
        ("own", 1, batch, build(None)?),
        ("adapter", 1, batch, adapter(&alone, batch)?),
        ("one", 1, batch, adapter(&alone, batch / 2)?),
        ("two", 2, batch, adapter(group, batch / 2)?),
        ("unconnected", 2, batch / 2, adapter(&alone, batch / 2)?),
    ];
    let mut seconds = Rounds::default();
    for turn in 0..=rounds(TURNS) {
        for (side, processes, count, step) in &mut sides {
            let start = Instant::now();
            if group.rank() < *processes {
                step(&samples[..*count])?;
            }
            group.barrier()?;
            if turn > 0 {
                seconds.record(*side, start.elapsed().as_secs_f64());
            }
        }
    }
    if group.rank() == 0 {
        let [own, two] = ["own", "two"].map(|side| batch as f64 / seconds.median(side));
        let ratios = [("adapter", "own"), ("one", "two"), ("one", "unconnected")];
        let ratios =
            ratios.map(|(above, below)| seconds.ratio(above, below).to_string()).join(" | ");
        println!("{name} | {own:.0} | {two:.0} | {ratios}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let group = Group::from_env(&Options::default())?;
    if group.size() == 1 {
        let mut job = distkit()?;
        job.env("RAYON_NUM_THREADS", "1")
            .args(["run", "-n", "2", "--no-prefix", "--"])
            .arg(std::env::current_exe()?);
        let mut section = Section::new(rounds(TURNS));
        section.table("model | own loop, samples/s | two ranks, samples/s | time of the adapter ÷ own loop | two ranks ÷ one | unconnected ÷ one");
        output(&mut job)?.lines().for_each(|row| section.row(row));
        return section.publish();
    }
    measure(&group, "candle, CNN", on_candle::cnn, 64)?;
    measure(&group, "candle, GPT", on_candle::gpt, 32)?;
    measure(&group, "burn, CNN", on_burn::cnn, 64)?;
    measure(&group, "burn, GPT", on_burn::gpt, 32)
}
