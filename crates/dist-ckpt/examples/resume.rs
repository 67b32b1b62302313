//! A loop that saves its own struct in the background, is cut short, and goes on from its last save.

use std::path::Path;

use dist_ckpt::{Checkpoint, Directory, Result, ndarray::Array2};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Training {
    step: u64,
    weights: Array2<f32>,
}

fn train(folder: &Path, last_step: u64) -> Result<()> {
    let mut directory = Directory::new(folder).keep_last(2);
    let mut state = match directory.resume_struct()? {
        Some((state, _)) => state,
        None => Training { step: 0, weights: Array2::zeros((256, 256)) },
    };
    println!("training from step {} to {last_step}", state.step);
    while state.step < last_step {
        state.weights += 0.5;
        state.step += 1;
        if state.step.is_multiple_of(10) {
            directory.save_struct_in_background(state.step, &state)?;
        }
    }
    directory.wait()?;
    println!("steps on the disk: {:?}", directory.steps()?);
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    train(folder.path(), 25)?;
    train(folder.path(), 40)?;
    let corner = Checkpoint::open(folder.path())?.slice::<f32>("weights", &[0..1, 0..3])?;
    println!("three weights, read without the rest: {corner}");
    Ok(())
}
