//! The same bits on every processor. `cargo xtask test --arm` runs this program on 64-bit Arm too.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use dist_comm::{Backend, Group, Options};
use dist_core::kernels::instruction_sets;
use dist_core::{BufferPool, RandomKey, Result, Tensor};
use dist_nn::{CrossEntropy, Gpt, Llama, OwnLoss};
use dist_train::{Config, Dataset, Mesh, Trainer};

/// Each run's model, precision and optimizer, and the start of the hash of its losses and weights.
/// Users compare such hashes between machines, so a change to one belongs in the changelog.
const PINNED: [(&str, &str, &str, &str); 5] = [
    ("gpt-tiny", "f32", "adamw", "eafd54e8577660ed"),
    ("gpt-tiny", "bf16", "adamw", "da284405c5cd67b4"),
    ("llama", "f32", "muon", "e57c7d2f91861a18"),
    ("llama", "bf16", "adamw", "6a5250a8238cb281"),
    ("llama", "f16", "sgd", "ce8d84350ce33ffe"),
];
/// Odd, so that every kernel has a tail, and short, since an emulator runs this.
const LENGTH: usize = 13;
const DROPOUT: f64 = 0.1;

/// Random bytes, in the form that a Llama takes or in a GPT's.
struct Noise {
    is_for_llama: bool,
}

fn tokens(sample: usize) -> [u32; LENGTH + 1] {
    std::array::from_fn(|at| RandomKey::new(sample as u64).below(at as u64, 256) as u32)
}

fn windows(samples: &[usize], shift: usize, pool: &BufferPool) -> Result<Vec<Tensor>> {
    let rows = samples.iter().flat_map(|&sample| tokens(sample)[shift..][..LENGTH].to_vec());
    Ok(vec![Tensor::from_slice(pool, &[samples.len(), LENGTH], &Vec::from_iter(rows))?])
}

impl Dataset for Noise {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        if !self.is_for_llama {
            return windows(samples, 0, pool);
        }
        let rows = Vec::from_iter(samples.iter().map(|&sample| tokens(sample)));
        Llama::inputs(rows.iter().map(|row| (&row[..], &[true; LENGTH + 1][..])), pool)
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        if self.is_for_llama { Ok(Vec::new()) } else { windows(samples, 1, pool) }
    }
}

fn train(group: &Group, model: &str, precision: &str, optimizer: &str) -> Result<String> {
    let config = serde_json::json!({
        "threads": 1, "micro-batch": 1, "lr": 0.01, "weight-decay": 0.1, "clip": 1.0,
        "decay": "cosine", "decay-steps": 7, "precision": precision, "optimizer": optimizer,
        "scaler": {"initial-scale": 64.0},
    });
    let config: Config = serde_json::from_value(config).unwrap();
    let data = Noise { is_for_llama: model == "llama" };
    let layers = if data.is_for_llama {
        let mut llama = Llama::tiny();
        llama.attention_dropout = DROPOUT;
        llama.layers()?
    } else {
        let mut gpt = Gpt::tiny();
        gpt.dropout = DROPOUT;
        gpt.layers()?
    };
    let mut trainer: Trainer = Trainer::new(Mesh::new(group, &config)?, layers)?;
    let mut hasher = blake3::Hasher::new();
    for batch in [[0, 1], [2, 3], [4, 5]] {
        let step = match data.is_for_llama {
            true => trainer.step(&data, &batch, &OwnLoss)?,
            false => trainer.step(&data, &batch, &CrossEntropy)?,
        };
        assert!(step.applied, "{model} in {precision} overflowed");
        hasher.update(&step.loss.sum.to_le_bytes());
    }
    trainer.visit_weights(|_, _, values| {
        hasher.update(bytemuck::cast_slice(values));
        Ok(())
    })?;
    Ok(hasher.finalize().to_hex()[..16].into())
}

/// It runs alone, or as one rank of the job that the environment describes.
#[test]
fn runs_end_with_the_pinned_hashes() {
    let group = Group::from_env(&Options::from(Backend::Tcp)).unwrap();
    let run =
        |(model, precision, optimizer, _)| train(&group, model, precision, optimizer).unwrap();
    assert_eq!(PINNED.map(run), PINNED.map(|(.., hash)| hash));
}

fn pinned_runs_on(set: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "runs_end_with_the_pinned_hashes"]).env("DISTKIT_SIMD", set);
    command.stdout(Stdio::piped());
    command
}

#[test]
fn each_instruction_set_gives_them_alone_and_in_a_job_with_another() {
    let sets = Vec::from_iter(instruction_sets().into_iter().map(|(name, _)| name));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut commands = Vec::from_iter(sets.iter().map(|set| pinned_runs_on(set)));
    for (rank, set) in [("0", sets[0]), ("1", sets[sets.len() - 1])] {
        let mut command = pinned_runs_on(set);
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
        command.env("MASTER_PORT", &port);
        commands.push(command);
    }
    let children = Vec::from_iter(commands.iter_mut().map(|command| command.spawn().unwrap()));
    let outputs = Vec::from_iter(children.into_iter().map(|it| it.wait_with_output().unwrap()));
    for (command, output) in commands.iter().zip(outputs) {
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{command:?}: {report}");
    }
    println!("the hashes hold on {}", sets.join(", "));
}

#[test]
fn an_instruction_set_that_the_processor_lacks_is_refused() {
    let output = pinned_runs_on("mmx").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success());
    assert!(["DISTKIT_SIMD", "portable", "mmx"].iter().all(|it| report.contains(it)), "{report}");
}
