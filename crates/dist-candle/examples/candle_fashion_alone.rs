//! Fashion-MNIST with candle alone, in one process. `candle_fashion.rs` is the same on many.

#[path = "shared/cnn.rs"]
mod cnn;
#[path = "shared/fashion.rs"]
mod fashion;

use candle_core::{DType, Device, ModuleT};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss::cross_entropy};

fn main() -> anyhow::Result<()> {
    let train = fashion::Fashion::read("train")?;
    let test = fashion::Fashion::read("t10k")?;
    let vars = VarMap::new();
    let net = cnn::Cnn::new(16, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;

    let mut optimizer = AdamW::new_lr(vars.all_vars(), 1e-3)?;
    for step in 0..1875 {
        let (images, labels) = train.get(&train.batch(step))?;
        optimizer.backward_step(&cross_entropy(&net.forward_t(&images, true)?, &labels)?)?;
    }
    println!("accuracy {:.4}", test.accuracy(&net)?);
    Ok(())
}
