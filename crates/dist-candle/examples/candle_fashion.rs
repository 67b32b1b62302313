//! `candle_fashion_alone.rs` on any number of processes. Given a folder, it saves there and resumes.
//! Under `distkit run --nodes MIN:MAX` or `--max-restarts`, it outlives the loss of a rank or a host.
//!
//! ```sh
//! cargo build --release -p dist-candle --examples
//! distkit run -n 2 -- target/release/examples/candle_fashion [FOLDER]
//! ```

#[path = "shared/cnn.rs"]
mod cnn;
#[path = "shared/fashion.rs"]
mod fashion;

use std::process::ExitCode;

use candle_core::{DType, Device, ModuleT};
use candle_nn::{VarBuilder, VarMap, loss::cross_entropy};
use dist_candle::{Config, DataParallel, Mesh, Model, Options, StopSignal, run_elastic};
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
        let vars = VarMap::new();
        let net = cnn::Cnn::new(16, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
        let trainer = DataParallel::new(Mesh::new(group, &config)?, Model::new(&vars)?)?;
        let trainer = keeper.keep(group, trainer)?;
        let folder = std::env::args().nth(1).map(|folder| Directory::shared(folder, group));
        let mut checkpoints = folder.transpose()?.map(|directory| directory.keep_last(2));
        if let Some(checkpoints) = checkpoints.as_mut().filter(|_| trainer.steps() == 0) {
            checkpoints.resume(trainer)?;
        }
        for step in trainer.steps()..1875 {
            trainer.step(&train.batch(step), |model, micro| {
                let (images, labels) = train.get(micro.samples)?;
                model.backward(micro, cross_entropy(&net.forward_t(&images, true)?, &labels)?)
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
            println!("accuracy {:.4}", test.accuracy(&net)?);
        }
        Ok(ExitCode::SUCCESS)
    })
}
