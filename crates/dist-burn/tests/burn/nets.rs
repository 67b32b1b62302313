use std::marker::PhantomData;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::TransformerEncoderLayer;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::{Bool, Device, Int, Module, Tensor, TensorData};
use dist_burn::Model;
use dist_core::{BoxError, LossSum, Result};
use dist_train::{MicroBatch, Segment, Task};

use crate::cnn::{Classifier, Cnn, Features};
use crate::gpt::{Gpt, Head, Tables, causal};
use crate::suite::{self, ADAMW, CONTEXT, MICRO_BATCH, Net, STEPS};

type Cut = (Vec<Box<dyn Segment>>, Task<'static>);

pub(crate) struct Convolutional;
pub(crate) struct Transformer<P = Cpu>(PhantomData<P>);

/// Where a network and its trainer's state are.
pub(crate) trait Place {
    fn device() -> Device {
        device()
    }

    fn place<M: Module>(model: Model<M>) -> Model<M> {
        model
    }
}

pub(crate) struct Cpu;
impl Place for Cpu {}

/// On the CPU, but with the state in burn's tensors, as on a GPU.
pub(crate) struct BurnsTensors;

impl Place for BurnsTensors {
    fn place<M: Module>(model: Model<M>) -> Model<M> {
        model.with_state_on_host(false)
    }
}

pub(crate) fn device() -> Device {
    Device::flex().autodiff()
}

fn images(samples: &[usize]) -> Tensor<4> {
    Tensor::from_data(
        TensorData::new(suite::pixels(samples), [samples.len(), 1, 28, 28]),
        &device(),
    )
}

fn tokens<P: Place>(samples: &[usize]) -> Tensor<2, Int> {
    Tensor::from_data(
        TensorData::new(suite::tokens(samples, 0), [samples.len(), CONTEXT]),
        &P::device(),
    )
}

fn cross_entropy(logits: Tensor<2>, targets: &[u32]) -> Tensor<1> {
    let device = logits.device();
    CrossEntropyLossConfig::new().init(&device).forward(logits, Tensor::from_data(targets, &device))
}

fn token_loss<P: Place>(net: &Gpt, samples: &[usize]) -> Tensor<1> {
    let x = net
        .blocks
        .iter()
        .fold(net.tables.forward(tokens::<P>(samples)), |x, block| causal(block, x));
    cross_entropy(net.head.forward(x), &suite::tokens(samples, 1))
}

fn own_loop<M: Module>(
    model: Model<M>,
    tie: fn(&mut M),
    loss: impl Fn(&M, &[usize]) -> Tensor<1>,
) -> (Vec<f32>, Model<M>) {
    let [_, beta1, beta2, epsilon, decay] = ADAMW.map(|setting| setting as f32);
    let settings = AdamWConfig::new().with_beta_1(beta1).with_beta_2(beta2).with_epsilon(epsilon);
    let (mut optimizer, mut losses) = (settings.with_weight_decay(decay).init(), Vec::new());
    let mut net = model.into_module();
    for step in 0..STEPS {
        let loss = loss(&net, &suite::batch(step));
        let gradients = GradientsParams::from_grads(loss.backward(), &net);
        net = optimizer.step(ADAMW[0], net, gradients);
        tie(&mut net);
        losses.push(loss.into_scalar());
    }
    (losses, Model::new(net).unwrap())
}

impl Net for Convolutional {
    type Model = Model<Cnn>;

    fn build(_: bool) -> (Self, Model<Cnn>) {
        (Self, Model::new(Cnn::new(2, &device())).unwrap())
    }

    fn pass(&self, net: &Model<Cnn>, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        let logits = net.forward(images(micro.samples));
        net.backward(micro, cross_entropy(logits, &suite::labels(micro.samples)))
    }

    fn cut(&self, net: &Model<Cnn>) -> Result<Cut> {
        let segments = vec![
            net.segment(net.features.clone(), Features::forward)?,
            net.segment(net.classifier.clone(), Classifier::forward)?,
        ];
        let loss = |logits, samples: &[usize]| Ok(cross_entropy(logits, &suite::labels(samples)));
        Ok((segments, net.task(|samples| Ok(images(samples)), loss)))
    }

    fn own_loop(&self, model: Model<Cnn>) -> (Vec<f32>, Model<Cnn>) {
        // A batch norm sees one micro-batch at a time.
        own_loop(
            model,
            |_| (),
            |net, batch| {
                let parts = batch.chunks(MICRO_BATCH).map(|part| net.forward(images(part)));
                cross_entropy(Tensor::cat(parts.collect(), 0), &suite::labels(batch))
            },
        )
    }
}

impl<P: Place + 'static> Net for Transformer<P> {
    type Model = Model<Gpt>;

    fn build(dropout: bool) -> (Self, Model<Gpt>) {
        let dropout = if dropout { 0.1 } else { 0.0 };
        let model = Model::new(Gpt::new(2, 16, CONTEXT, dropout, &P::device())).unwrap();
        (Self(PhantomData), P::place(model))
    }

    fn pass(&self, net: &Model<Gpt>, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        net.backward(micro, token_loss::<P>(net, micro.samples))
    }

    fn cut(&self, net: &Model<Gpt>) -> Result<Cut> {
        // A padding mask, which masks nothing, travels beside the activations.
        type Masked = (Tensor<3>, Tensor<2, Bool>);
        let segments = vec![
            net.segment(net.tables.clone(), |tables: &Tables, tokens: Tensor<2, Int>| {
                (tables.forward(tokens.clone()), tokens.lower_elem(0))
            })?,
            net.segment(net.blocks[0].clone(), |block, (x, padding): Masked| {
                (causal(block, x), padding)
            })?,
            net.segment(
                (net.blocks[1].clone(), net.head.clone()),
                |(block, head): &(TransformerEncoderLayer, Head), (x, padding): Masked| {
                    head.forward(causal(block, x).mask_fill(padding.unsqueeze_dim(2), 0.0))
                },
            )?,
        ];
        let loss =
            |logits, samples: &[usize]| Ok(cross_entropy(logits, &suite::tokens(samples, 1)));
        Ok((segments, net.task(|samples| Ok(tokens::<P>(samples)), loss)))
    }

    fn own_loop(&self, model: Model<Gpt>) -> (Vec<f32>, Model<Gpt>) {
        // burn's optimizer updates only the first use of a tied parameter.
        own_loop(model, |net| net.head.tokens = net.tables.tokens.clone(), token_loss::<P>)
    }
}
