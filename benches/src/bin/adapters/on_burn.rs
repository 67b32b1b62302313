#[path = "../../../../crates/dist-burn/examples/shared/cnn.rs"]
mod cnn;
#[path = "../../../../crates/dist-burn/examples/shared/gpt.rs"]
mod gpt;

use anyhow::Result;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::{Device, Int, Module, Tensor, TensorData};
use dist_burn::{DataParallel, Mesh, Model};

use crate::{GPT, Stepper, numbers};

fn device() -> Device {
    Device::flex().autodiff()
}

fn stepper<M: Module + 'static>(
    mesh: Option<Mesh>,
    net: M,
    loss: fn(&M, &[usize]) -> Tensor<1>,
) -> Result<Stepper> {
    let Some(mesh) = mesh else {
        let (mut optimizer, mut net) = (AdamWConfig::new().init(), Some(net));
        return Ok(Box::new(move |batch| {
            net = net.take().map(|net| {
                let gradients = GradientsParams::from_grads(loss(&net, batch).backward(), &net);
                optimizer.step(1e-3, net, gradients)
            });
            Ok(())
        }));
    };
    let mut trainer = DataParallel::new(mesh, Model::new(net)?)?;
    Ok(Box::new(move |batch| {
        Ok(trainer
            .step(batch, |net, micro| net.backward(micro, loss(net, micro.samples)))
            .map(drop)?)
    }))
}

fn rows(samples: &[usize], each: usize, bound: u64) -> Tensor<2, Int> {
    Tensor::from_data(
        TensorData::new(numbers(samples, each, bound), [samples.len(), each]),
        &device(),
    )
}

fn cross_entropy(logits: Tensor<2>, targets: Tensor<2, Int>) -> Tensor<1> {
    CrossEntropyLossConfig::new().init(&device()).forward(logits, targets.flatten(0, 1))
}

pub(crate) fn cnn(mesh: Option<Mesh>) -> Result<Stepper> {
    stepper(mesh, cnn::Cnn::new(16, &device()), |net, samples| {
        let images = rows(samples, 28 * 28, 2).float().reshape([samples.len(), 1, 28, 28]);
        cross_entropy(net.forward(images), rows(samples, 1, 10))
    })
}

pub(crate) fn gpt(mesh: Option<Mesh>) -> Result<Stepper> {
    let [layers, width, context] = GPT;
    stepper(mesh, gpt::Gpt::new(layers, width, context, 0.0, &device()), |net, samples| {
        let embedded = net.tables.forward(rows(samples, GPT[2], 256));
        let x = net.blocks.iter().fold(embedded, |x, block| gpt::causal(block, x));
        cross_entropy(net.head.forward(x), rows(samples, GPT[2], 255))
    })
}
