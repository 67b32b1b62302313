//! A small GPT against the numbers that `fixtures/make_gpt.py` took from PyTorch.

use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Real, Result};
use dist_nn::CrossEntropy;
use dist_train::{Mesh, Step, Trainer};

use crate::harness::{Tokens, agreed, assert_close, config, gpt, on_ranks, weights};

fn expected(path: &str) -> Vec<f64> {
    let all: serde_json::Value =
        serde_json::from_str(include_str!("../fixtures/gpt.json")).unwrap();
    serde_json::from_value(all.pointer(path).unwrap().clone()).unwrap()
}

/// The steps, and the weights before and after them, on two ranks.
fn run<T: Real>(words: &str, steps: usize) -> (Vec<Step>, Vec<f64>, Vec<f64>) {
    let run = |group| -> Result<_> {
        let mut model = gpt();
        (model.blocks, model.heads, model.width, model.dropout) = (2, 2, 8, 0.0);
        let mut trainer = Trainer::<T>::new(Mesh::new(&group, &config(words))?, model.layers()?)?;
        let mut first = Snapshot::default();
        trainer.visit_weights(|name, shape, values| {
            let number = first.tensors().len();
            let value = |index: usize| {
                T::of(
                    (((index * index * 7 + index * 31 + number * 17) % 101) as f64 - 50.0) / 100.0,
                )
            };
            first.tensor(
                name,
                shape,
                Placement::Replicated,
                (0..values.len()).map(value).collect::<Vec<_>>(),
            )
        })?;
        trainer.load_weights(&Restore::new(&first))?;
        let before = weights(&mut trainer)?;
        let step =
            |step| trainer.step(&Tokens, &Vec::from_iter(step * 5..step * 5 + 5), &CrossEntropy);
        Ok(((0..steps).map(step).collect::<Result<_>>()?, before, weights(&mut trainer)?))
    };
    agreed(on_ranks(2, run).unwrap())
}

fn check_gradients<T: Real>(tolerance: f64) {
    // One step of plain descent at rate 1 subtracts exactly the gradient.
    let (_, before, after) = run::<T>("optimizer=sgd lr=1 clip=0", 1);
    let gradients: Vec<_> =
        before.iter().zip(after).map(|(before, after)| before - after).collect();
    assert_close("gradients", &gradients, &expected("/gradients"), tolerance);
}

#[test]
fn the_gradients_are_pytorchs() {
    check_gradients::<f64>(1e-9);
    check_gradients::<f32>(2e-7);
}

const SETTINGS: &str = "epsilon=1e-6 weight-decay=0.1 clip=0.3";
/// The keys' biases have a gradient of 0 but for rounding, which AdamW divides by its ε.
const MUON: &str = "optimizer=muon epsilon=1e-5";

/// Only matrices decay, unless a group says otherwise.
fn check_training<T: Real>(optimizer: &str, for_losses: f64, for_weights: f64) {
    let groups = serde_json::json!([
        {"paths": ["h.1"], "lr-factor": 0.5},
        {"paths": ["*.bias"], "weight-decay": 0.3},
        {"paths": ["h.?.mlp"], "optimizer": "sgd"},
        {"paths": ["wpe", "h.0.attn"], "frozen": true},
    ]);
    let choice = match optimizer {
        "groups" => format!("groups={groups}"),
        "muon" => MUON.into(),
        _ => format!("optimizer={optimizer}"),
    };
    let (steps, _, weights) = run::<T>(&format!("{SETTINGS} {choice}"), 10);
    let losses: Vec<_> = steps.iter().map(|step| step.loss.mean().unwrap()).collect();
    let norms: Vec<_> = steps.iter().map(|step| step.gradient_norm).collect();
    assert_close("losses", &losses, &expected(&format!("/{optimizer}/losses")), for_losses);
    assert_close("norms", &norms, &expected(&format!("/{optimizer}/norms")), for_losses);
    assert_close("weights", &weights, &expected(&format!("/{optimizer}/weights")), for_weights);
}

// PyTorch adds 10⁻⁶ to the norm that it clips by, which bounds the agreement in f64 too.

#[test]
fn ten_adamw_steps_are_pytorchs() {
    check_training::<f64>("adamw", 3e-7, 3e-7);
    check_training::<f32>("adamw", 2e-6, 2e-5);
}

#[test]
fn ten_sgd_steps_are_pytorchs() {
    check_training::<f64>("sgd", 3e-7, 3e-7);
    check_training::<f32>("sgd", 2e-6, 1e-6);
}

#[test]
fn ten_steps_with_parameter_groups_are_pytorchs() {
    check_training::<f64>("groups", 3e-7, 3e-7);
    check_training::<f32>("groups", 2e-6, 1e-5);
}

#[test]
fn ten_muon_steps_are_pytorchs() {
    check_training::<f64>("muon", 3e-7, 3e-7);
    check_training::<f32>("muon", 2e-6, 1e-5);
    // As it comes, PyTorch's rounds its direction to bf16. The weights move by up to 0.1.
    let (_, _, weights) = run::<f32>(&format!("{SETTINGS} {MUON}"), 10);
    assert_close("weights", &weights, &expected("/muon-bf16/weights"), 5e-3);
}
