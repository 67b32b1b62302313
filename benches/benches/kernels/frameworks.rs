//! A step of one linear layer in `dist-candle` and in `dist-burn`. Its product is small, so most of
//! the time is the adapter's own.

use anyhow::Result;
use criterion::Criterion;
use dist_comm::{Group, Options};
use dist_train::{Config, Mesh};

use crate::{random, time};

const WIDTH: usize = 512;
const BATCH: [usize; 4] = [0, 1, 2, 3];

fn alone() -> Result<Mesh> {
    Ok(Mesh::new(&Group::from_env(&Options::default())?, &Config::default())?)
}

fn candle(criterion: &mut Criterion) -> Result<()> {
    use candle_core::{DType, Device, Module, Tensor};
    use candle_nn::{VarBuilder, VarMap};
    use dist_candle::{DataParallel, Model, nn};

    let vars = VarMap::new();
    let layer = nn::linear(WIDTH, WIDTH, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
    let input = Tensor::from_vec(random(BATCH.len() * WIDTH), (BATCH.len(), WIDTH), &Device::Cpu)?;
    let mut trainer = DataParallel::new(alone()?, Model::new(&vars)?)?;
    time(criterion, "candle/step", || {
        trainer.step(&BATCH, |model, micro| {
            model.backward(micro, layer.forward(&input)?.sqr()?.mean_all()?)
        })
    });
    Ok(())
}

fn burn(criterion: &mut Criterion) -> Result<()> {
    use burn::nn::LinearConfig;
    use burn::prelude::{Device, Tensor};
    use dist_burn::{DataParallel, Model};

    let device = Device::flex().autodiff();
    let layer = LinearConfig::new(WIDTH, WIDTH).init(&device);
    let input = Tensor::<1>::from_data(&random(BATCH.len() * WIDTH)[..], &device);
    let input = input.reshape([BATCH.len(), WIDTH]);
    let mut trainer = DataParallel::new(alone()?, Model::new(layer)?)?;
    time(criterion, "burn/step", || {
        trainer.step(&BATCH, |layer, micro| {
            layer.backward(micro, layer.forward(input.clone()).square().mean())
        })
    });
    Ok(())
}

pub(crate) fn all(criterion: &mut Criterion) -> Result<()> {
    candle(criterion)?;
    burn(criterion)
}
