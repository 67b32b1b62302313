//! `burn_fashion_alone.rs` on any number of processes. Given a folder, it saves there and resumes.
//! Under `distkit run --nodes MIN:MAX` or `--max-restarts`, it outlives the loss of a rank or a host.
//!
//! ```sh
//! cargo build --release -p dist-burn --examples
//! distkit run -n 2 -- target/release/examples/burn_fashion [FOLDER]
//! ```

#[path = "shared/cnn.rs"]
mod cnn;
#[path = "shared/fashion.rs"]
mod fashion;

use std::process::ExitCode;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::{Device, Module};
use dist_burn::{Config, DataParallel, Mesh, Model, Options, StopSignal, run_elastic};
use dist_ckpt::Directory;

fn main() -> anyhow::Result<ExitCode> {
    let train = fashion::Fashion::read("train")?;
    let test = fashion::Fashion::read("t10k")?;
    let mut config = Config::default();
    config.lr = 1e-3;
    config.beta2 = 0.999;
    config.micro_batch = 32;
    let stop = StopSignal::catch()?;

    run_elastic(&Options::default(), |group, keeper| {
        let device = Device::flex().autodiff();
        let net = cnn::Cnn::new(16, &device);
        let loss = CrossEntropyLossConfig::new().init(&device);
        let trainer = DataParallel::new(Mesh::new(group, &config)?, Model::new(net)?)?;
        let trainer = keeper.keep(group, trainer)?;
        let folder = std::env::args().nth(1).map(|folder| Directory::shared(folder, group));
        let mut checkpoints = folder.transpose()?.map(|directory| directory.keep_last(2));
        if let Some(checkpoints) = checkpoints.as_mut().filter(|_| trainer.steps() == 0) {
            checkpoints.resume(trainer)?;
        }
        for step in trainer.steps()..1875 {
            trainer.step(&train.batch(step), |net, micro| {
                let (images, labels) = train.get(micro.samples, &device);
                net.backward(micro, loss.forward(net.forward(images), labels))
            })?;
            let is_stopped = stop.has_come(group)?;
            let is_due = is_stopped || trainer.steps() % 125 == 0;
            if let Some(checkpoints) = checkpoints.as_mut().filter(|_| is_due) {
                checkpoints.save(trainer.steps(), trainer)?;
            }
            if is_stopped {
                return Ok(stop.exit_code());
            }
        }
        if group.rank() == 0 {
            let net = trainer.model().valid();
            println!("accuracy {:.4}", test.accuracy(|images| net.forward(images)));
        }
        Ok(ExitCode::SUCCESS)
    })
}
