use candle_core::{DType, Device, Module, ModuleT, Tensor};
use candle_nn::loss::cross_entropy;
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use dist_candle::Model;
use dist_core::{BoxError, LossSum, Result};
use dist_train::{MicroBatch, Segment, Task};

use crate::cnn::Cnn;
use crate::gpt::Gpt;
use crate::suite::{self, ADAMW, CONTEXT, MICRO_BATCH, Net, STEPS};

type Cut = (Vec<Box<dyn Segment>>, Task<'static>);

pub(crate) fn build<N>(
    dtype: DType,
    new: impl Fn(VarBuilder) -> candle_core::Result<N>,
) -> (N, VarMap) {
    let vars = VarMap::new();
    (new(VarBuilder::from_varmap(&vars, dtype, &Device::Cpu)).unwrap(), vars)
}

fn images(samples: &[usize]) -> candle_core::Result<Tensor> {
    Tensor::from_vec(suite::pixels(samples), (samples.len(), 1, 28, 28), &Device::Cpu)
}

fn label_loss(logits: Tensor, samples: &[usize]) -> candle_core::Result<Tensor> {
    cross_entropy(&logits, &Tensor::new(suite::labels(samples), &Device::Cpu)?)
}

fn tokens(samples: &[usize]) -> candle_core::Result<Tensor> {
    Tensor::from_vec(suite::tokens(samples, 0), (samples.len(), CONTEXT), &Device::Cpu)
}

fn token_loss(logits: Tensor, samples: &[usize]) -> candle_core::Result<Tensor> {
    cross_entropy(&logits, &Tensor::new(suite::tokens(samples, 1), &Device::Cpu)?)
}

fn own_loop(vars: &VarMap, loss: impl Fn(&[usize]) -> candle_core::Result<Tensor>) -> Vec<f32> {
    let [lr, beta1, beta2, eps, weight_decay] = ADAMW;
    let settings = ParamsAdamW { lr, beta1, beta2, eps, weight_decay };
    let mut optimizer = AdamW::new(vars.all_vars(), settings).unwrap();
    Vec::from_iter((0..STEPS).map(|step| {
        let loss = loss(&suite::batch(step)).unwrap();
        optimizer.backward_step(&loss).unwrap();
        loss.to_scalar().unwrap()
    }))
}

impl Net for (Cnn, VarMap) {
    type Model = Model;

    fn build(_: bool) -> (Self, Model) {
        let net = build(DType::F32, |vars| Cnn::new(2, vars));
        let model = Model::new(&net.1).unwrap();
        (net, model)
    }

    fn pass(&self, model: &Model, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        let logits = self.0.forward_t(&images(micro.samples)?, true)?;
        model.backward(micro, label_loss(logits, micro.samples)?)
    }

    fn cut(&self, model: &Model) -> Result<Cut> {
        let (front, back) = (self.0.clone(), self.0.clone());
        let segments = vec![
            model
                .segment(&["first", "norm", "second"], move |x, train| front.features(&x, train))?,
            model.segment(&["hidden", "head"], move |x, _| back.classify(&x))?,
        ];
        Ok((segments, model.task(images, label_loss)))
    }

    fn own_loop(&self, model: Model) -> (Vec<f32>, Model) {
        // A batch norm sees one micro-batch at a time.
        let losses = own_loop(&self.1, |batch| {
            let parts =
                batch.chunks(MICRO_BATCH).map(|part| self.0.forward_t(&images(part)?, true));
            label_loss(Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 0)?, batch)
        });
        (losses, model)
    }
}

impl Net for (Gpt, VarMap) {
    type Model = Model;

    fn build(_: bool) -> (Self, Model) {
        let net = build(DType::F32, |vars| Gpt::new(2, 16, CONTEXT, vars));
        let model = Model::new(&net.1).unwrap();
        (net, model)
    }

    fn pass(&self, model: &Model, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        model.backward(micro, token_loss(self.0.forward(&tokens(micro.samples)?)?, micro.samples)?)
    }

    fn cut(&self, model: &Model) -> Result<Cut> {
        let [first, middle, last] = [(); 3].map(|()| self.0.clone());
        // The middle segments pass on a pair, with an integer tensor in it.
        let segments = vec![
            model
                .segment(&["tokens", "positions"], move |x: Tensor, _| Ok((first.embed(&x)?, x)))?,
            model.segment(&["blocks.0"], move |(x, kept): (Tensor, Tensor), _| {
                Ok((kept, x.apply(&middle.blocks[0])?))
            })?,
            model
                .segment(&["blocks.1", "norm", "tokens"], move |(_, x): (Tensor, Tensor), _| {
                    last.predict(&x.apply(&last.blocks[1])?)
                })?,
        ];
        Ok((segments, model.task(tokens, token_loss)))
    }

    fn own_loop(&self, model: Model) -> (Vec<f32>, Model) {
        (own_loop(&self.1, |batch| token_loss(self.0.forward(&tokens(batch)?)?, batch)), model)
    }
}
