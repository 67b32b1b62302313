//! Fashion-MNIST with burn alone, in one process. `burn_fashion.rs` is the same on many.

#[path = "shared/cnn.rs"]
mod cnn;
#[path = "shared/fashion.rs"]
mod fashion;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::{Device, Module};

fn main() -> anyhow::Result<()> {
    let train = fashion::Fashion::read("train")?;
    let test = fashion::Fashion::read("t10k")?;
    let device = Device::flex().autodiff();
    let mut net = cnn::Cnn::new(16, &device);
    let loss = CrossEntropyLossConfig::new().init(&device);

    let mut optimizer = AdamWConfig::new().init();
    for step in 0..1875 {
        let (images, labels) = train.get(&train.batch(step), &device);
        let gradients = loss.forward(net.forward(images), labels).backward();
        let gradients = GradientsParams::from_grads(gradients, &net);
        net = optimizer.step(1e-3, net, gradients);
    }
    let net = net.valid();
    println!("accuracy {:.4}", test.accuracy(|images| net.forward(images)));
    Ok(())
}
