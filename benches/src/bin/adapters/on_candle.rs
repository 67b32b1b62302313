#[path = "../../../../crates/dist-candle/examples/shared/cnn.rs"]
mod cnn;
#[path = "../../../../crates/dist-candle/examples/shared/gpt.rs"]
mod gpt;

use anyhow::Result;
use candle_core::{DType, Device, Module, ModuleT, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss::cross_entropy};
use dist_candle::{DataParallel, Mesh, Model};

use crate::{GPT, Stepper, numbers};

fn stepper(
    mesh: Option<Mesh>,
    vars: &VarMap,
    loss: impl Fn(&[usize]) -> candle_core::Result<Tensor> + 'static,
) -> Result<Stepper> {
    let Some(mesh) = mesh else {
        let mut optimizer = AdamW::new_lr(vars.all_vars(), 1e-3)?;
        return Ok(Box::new(move |batch| Ok(optimizer.backward_step(&loss(batch)?)?)));
    };
    let mut trainer = DataParallel::new(mesh, Model::new(vars)?)?;
    Ok(Box::new(move |batch| {
        Ok(trainer
            .step(batch, |model, micro| model.backward(micro, loss(micro.samples)?))
            .map(drop)?)
    }))
}

fn rows(samples: &[usize], each: usize, bound: u64) -> candle_core::Result<Tensor> {
    Tensor::from_vec(numbers(samples, each, bound), (samples.len(), each), &Device::Cpu)
}

pub(crate) fn cnn(mesh: Option<Mesh>) -> Result<Stepper> {
    let vars = VarMap::new();
    let net = cnn::Cnn::new(16, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
    stepper(mesh, &vars, move |samples| {
        let images = rows(samples, 28 * 28, 2)?.to_dtype(DType::F32)?.reshape(((), 1, 28, 28))?;
        cross_entropy(&net.forward_t(&images, true)?, &rows(samples, 1, 10)?.flatten_all()?)
    })
}

pub(crate) fn gpt(mesh: Option<Mesh>) -> Result<Stepper> {
    let (vars, [layers, width, context]) = (VarMap::new(), GPT);
    let net = gpt::Gpt::new(
        layers,
        width,
        context,
        VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu),
    )?;
    stepper(mesh, &vars, move |samples| {
        let targets = rows(samples, context, 255)?.flatten_all()?;
        cross_entropy(&net.forward(&rows(samples, context, 256)?)?, &targets)
    })
}
