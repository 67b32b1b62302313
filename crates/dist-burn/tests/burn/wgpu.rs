//! The suite on wgpu. Where there is no GPU, Mesa's lavapipe gives wgpu a device in software, on
//! which every kernel takes long to compile. So the network is a small one.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::{Device, Tensor, TensorData};
use dist_burn::Model;
use dist_core::{BoxError, LossSum, Result};
use dist_train::{MicroBatch, Segment, Task};

use crate::suite::{self, Net};

/// Not a multiple of any vector's width, and more than one run of the norm in a matrix.
const WIDTH: usize = 45;

struct Perceptron;

fn device() -> Device {
    Device::wgpu(Default::default()).autodiff()
}

fn inputs(samples: &[usize]) -> Tensor<2> {
    let rows = samples.iter().flat_map(|&sample| suite::pixels(&[sample]).into_iter().take(WIDTH));
    Tensor::from_data(TensorData::new(rows.collect(), [samples.len(), WIDTH]), &device())
}

fn layer(linear: &Linear, x: Tensor<2>) -> Tensor<2> {
    linear.forward(x).tanh()
}

fn loss(outputs: Tensor<2>) -> Tensor<1> {
    (outputs - 0.5).square().mean()
}

fn whole_loss(layers: &[Linear; 2], samples: &[usize]) -> Tensor<1> {
    loss(layers.iter().fold(inputs(samples), |x, linear| layer(linear, x)))
}

impl Net for Perceptron {
    type Model = Model<[Linear; 2]>;

    fn build(_: bool) -> (Self, Self::Model) {
        let layers = [(); 2].map(|()| LinearConfig::new(WIDTH, WIDTH).init(&device()));
        (Self, Model::new(layers).unwrap())
    }

    fn pass(&self, net: &Self::Model, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        net.backward(micro, whole_loss(net, micro.samples))
    }

    fn cut(&self, net: &Self::Model) -> Result<(Vec<Box<dyn Segment>>, Task<'static>)> {
        let segments = net.iter().map(|linear| net.segment(linear.clone(), layer));
        let task = net.task(|samples| Ok(inputs(samples)), |outputs, _| Ok(loss(outputs)));
        Ok((segments.collect::<Result<_>>()?, task))
    }

    fn own_loop(&self, model: Self::Model) -> (Vec<f32>, Self::Model) {
        crate::nets::own_loop(model, |_| (), whole_loss)
    }
}

adapter_tests!(perceptron, super::Perceptron:
    #[ignore = "system: needs a Vulkan driver"] same_bits_on_any_ranks
    #[ignore = "system: needs a Vulkan driver"] close_to_the_frameworks_own_loop
    #[ignore = "system: needs a Vulkan driver"] segments_give_the_same_bits_on_any_layout
    #[ignore = "system: needs a Vulkan driver"] a_step_moves_only_scalars_and_exchanged_shards_to_the_host
);
