//! Trains with an optimizer and a schedule that distkit does not have: Lion, and a rate that falls
//! as one over the root of the step. It keeps a log, saves when a signal asks it to end, and goes on
//! from there on any number of ranks, to the same weights.
//!
//! ```sh
//! cargo build --release -p dist-train --example lion
//! distkit run -n 2 -- target/release/examples/lion run 300
//! distkit run -n 3 -- target/release/examples/lion run 600
//! ```

use std::path::Path;

use dist_ckpt::Directory;
use dist_comm::{Group, Options, StopSignal};
use dist_core::{BoxError, BufferPool, RandomKey, Result, Tensor};
use dist_log::{Log, Position};
use dist_nn::CrossEntropy;
use dist_train::{
    Config, Dataset, LrSchedule, Mesh, Rule, Sampler, StateSpec, Trainer, Update, UpdateRule,
};

const TRAINING_POINTS: usize = 4000;
const HELD_OUT_POINTS: usize = 1000;

/// Lion (Chen et al., 2023) steps by the sign of a mix of the gradient and its moving average.
pub(crate) struct Lion {
    pub(crate) beta1: f32,
    pub(crate) beta2: f32,
}

impl UpdateRule for Lion {
    fn name(&self) -> &str {
        "lion"
    }

    fn state(&self, _shape: &[usize]) -> Vec<StateSpec> {
        vec![StateSpec::per_weight("average")]
    }

    fn apply(
        &self,
        update: &Update<'_>,
        weights: &mut [f32],
        gradient: &[f32],
        state: &mut [&mut [f32]],
    ) {
        let lr = update.lr as f32;
        let decay = update.weight_decay as f32;
        for ((weight, gradient), average) in weights.iter_mut().zip(gradient).zip(&mut *state[0]) {
            let mix = self.beta1 * *average + (1.0 - self.beta1) * gradient;
            let sign = if mix == 0.0 { 0.0 } else { mix.signum() };
            *weight -= lr * (sign + decay * *weight);
            *average = self.beta2 * *average + (1.0 - self.beta2) * gradient;
        }
    }
}

/// Points in a square, each labelled with the one of three rings that it lies in.
struct Rings;

fn point(sample: usize) -> [f32; 2] {
    [0, 1].map(|axis| 2.0 * RandomKey::new(sample as u64).uniform(axis) as f32 - 1.0)
}

impl Dataset for Rings {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        let points = Vec::from_iter(samples.iter().flat_map(|&sample| point(sample)));
        Ok(vec![Tensor::from_slice(pool, &[samples.len(), 2], &points)?])
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        let ring = |[x, y]: [f32; 2]| ((x * x + y * y) * 2.0).min(2.0) as u32;
        let rings = Vec::from_iter(samples.iter().map(|&sample| ring(point(sample))));
        Ok(vec![Tensor::from_slice(pool, &[samples.len()], &rings)?])
    }
}

/// Trains up to step `last`, from the newest checkpoint in `folder` if it has one.
pub(crate) fn train(
    group: &Group,
    folder: &Path,
    last: u64,
    stop: Option<&StopSignal>,
) -> Result<Trainer> {
    let mut config = Config::default();
    config.rule = Some(Rule::new(Lion { beta1: 0.9, beta2: 0.99 }));
    config.lr = 0.003;
    config.lr_schedule =
        Some(LrSchedule::new(|updates| (1.0 + updates as f64 / 20.0).sqrt().recip()));
    config.weight_decay = 0.1;
    config.micro_batch = 16;
    // Each rank keeps only its shard of Lion's averages.
    config.zero = 1;
    let mut trainer = Trainer::new(Mesh::new(group, &config)?, dist_nn::mlp(2, 3))?;
    let mut batches = Sampler::new(TRAINING_POINTS, 96, config.seed)?;

    let mut directory = Directory::shared(folder, group)?.keep_last(2);
    directory.claim()?;
    directory.resume(&mut (&mut trainer, &mut batches))?;
    let position = Some(Position::after(trainer.steps()));
    let mut log =
        (group.rank() == 0).then(|| Log::open(folder.join("log.jsonl"), position)).transpose()?;

    while trainer.steps() < last {
        let step = trainer.step_from(&Rings, &mut batches, &CrossEntropy)?;
        if let Some(warning) = log.as_mut().and_then(|log| log.append(trainer.steps(), &step)) {
            eprintln!("warning: {warning}");
        }
        if stop.map_or(Ok(false), |stop| stop.has_come(group))? {
            break;
        }
    }
    directory.save(trainer.steps(), &(&mut trainer, &mut batches))?;
    Ok(trainer)
}

/// The share of the held-out points whose ring has the highest score.
pub(crate) fn accuracy(trainer: &mut Trainer) -> Result<f64> {
    let held_out = TRAINING_POINTS..TRAINING_POINTS + HELD_OUT_POINTS;
    let sums = trainer.evaluate_sums(&Rings, &held_out, 1, |outputs, targets, _, sums| {
        let scores = outputs[0].as_slice::<f32>()?.chunks(3);
        for (scores, &ring) in scores.zip(targets[0].as_slice::<u32>()?) {
            sums[0] += f64::from(scores.iter().all(|&score| score <= scores[ring as usize]));
        }
        Ok(())
    })?;
    Ok(sums[0] / HELD_OUT_POINTS as f64)
}

fn main() -> Result<(), BoxError> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, last] = &arguments[..] else { return Err("usage: lion FOLDER STEPS".into()) };
    let stop = StopSignal::catch()?;
    let group = Group::from_env(&Options::default())?;
    let mut trainer = train(&group, folder.as_ref(), last.parse()?, Some(&stop))?;
    let accuracy = accuracy(&mut trainer)?;
    if group.rank() == 0 {
        println!("{:.1}% right after step {}", 100.0 * accuracy, trainer.steps());
    }
    Ok(())
}
