//! A step whose loss sees the whole batch, by the method of GradCache.

use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use dist_core::{BoxError, Error, LossSum, RandomKey, Result};
use dist_train::{DataParallel, MicroBatch, Step};

use crate::host::{External, read};
use crate::{Model, pass};

/// Training with a loss that compares samples with each other, as one with in-batch negatives does.
pub trait WholeBatchLoss {
    /// Collective: one step whose `loss` sees the embeddings of all of `batch`, from all ranks.
    ///
    /// `encode` gives a tensor with one row per sample along its first axis, and the same other
    /// axes every time. It runs twice on each micro-batch, so only one is in memory at a time:
    /// first for the embeddings, and then for the weights' gradient. `loss` gets all the rows in
    /// the batch's order, as f32, and returns their mean loss. It may use a weight, such as a
    /// temperature.
    ///
    /// ```
    /// use candle_core::{DType, Device, IndexOp, Module, Tensor};
    /// use dist_candle::{Config, DataParallel, Group, Mesh, Model, Options, WholeBatchLoss, nn};
    ///
    /// let vars = nn::VarMap::new();
    /// let builder = dist_candle::seeded_variables(&vars, 0, DType::F32, &Device::Cpu);
    /// let words = nn::embedding(20, 8, builder)?;
    /// let group = Group::from_env(&Options::default())?;
    /// let mesh = Mesh::new(&group, &Config::default())?;
    /// let mut trainer = DataParallel::new(mesh, Model::new(&vars)?)?;
    /// trainer.step_on_whole_batch(
    ///     &[0, 1, 2, 3, 4, 5],
    ///     |samples| {
    ///         let pairs = samples.iter().flat_map(|&sample| [sample as u32, sample as u32 + 10]);
    ///         Ok(Tensor::from_iter(pairs, &Device::Cpu)?.reshape(((), 2))?.apply(&words)?)
    ///     },
    ///     |pairs| {
    ///         let scores = pairs.i((.., 0))?.matmul(&pairs.i((.., 1))?.t()?)?;
    ///         Ok(nn::loss::cross_entropy(&scores, &Tensor::arange(0u32, 6, &Device::Cpu)?)?)
    ///     },
    /// )?;
    /// # Ok::<(), dist_core::BoxError>(())
    /// ```
    fn step_on_whole_batch(
        &mut self,
        batch: &[usize],
        encode: impl FnMut(&[usize]) -> Result<Tensor, BoxError>,
        loss: impl FnMut(&Tensor) -> Result<Tensor, BoxError>,
    ) -> Result<Step>;
}

impl WholeBatchLoss for DataParallel<Model> {
    fn step_on_whole_batch(
        &mut self,
        batch: &[usize],
        mut encode: impl FnMut(&[usize]) -> Result<Tensor, BoxError>,
        mut loss: impl FnMut(&Tensor) -> Result<Tensor, BoxError>,
    ) -> Result<Step> {
        let rows = self.gather_rows(batch, |_, samples| {
            Ok(read(&encode(samples)?, |values| Ok(values.to_vec()))?)
        })?;
        // Every rank computes the loss, and must draw the same random numbers for it.
        let loss_key = RandomKey::new(self.steps()).named("loss of the whole batch");
        let mut judged = None;
        self.step(batch, |model, micro| {
            let embeddings = encode(micro.samples)?.to_dtype(DType::F32)?;
            // A rank without a micro-batch never needs the loss, nor learns the rows' shape.
            let judged = match &mut judged {
                Some(judged) => judged,
                none => {
                    let all = stack(&rows, batch.len(), &embeddings, micro.samples.len())?;
                    let loss = &mut |all: &Tensor| {
                        pass::seed(loss_key);
                        loss(all).map_err(Error::external)
                    };
                    none.insert(Judged::new(model, micro, all, loss)?)
                }
            };
            judged.backward(model, micro, &embeddings)
        })
    }
}

/// All the batch's `rows` as a variable, each shaped as the `samples` rows of `example` are.
fn stack(rows: &[f32], batch: usize, example: &Tensor, samples: usize) -> Result<Var> {
    let mut shape = example.dims().to_vec();
    Error::expect_equal("rows of a micro-batch's embeddings", Some(&samples), shape.first())?;
    shape[0] = batch;
    Error::expect_equal("elements of the embeddings", rows.len(), shape.iter().product())?;
    Var::from_slice(rows, shape, example.device()).external()
}

/// The loss of the whole batch, and its gradients.
struct Judged {
    embeddings: Var,
    mean: f64,
    /// Of the summed loss.
    gradients: GradStore,
}

impl Judged {
    fn new(
        model: &Model,
        micro: &MicroBatch<'_>,
        embeddings: Var,
        loss: &mut dyn FnMut(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let batch = embeddings.dim(0).external()? as f64;
        let mean = loss(&embeddings)?.to_dtype(DType::F32).external()?;
        let value = read(&mean, |values| match values {
            &[value] => Ok(f64::from(value)),
            _ => Err(Error::mismatch("the loss", "one number", format_args!("{:?}", mean.dims()))),
        })?;
        let gradients = (mean * batch).and_then(|sum| sum.backward()).external()?;
        if micro.positions.start == 0 && model.is_check_due() {
            let inputs = [embeddings.as_tensor().clone()];
            model.check("the loss", &inputs, &[], &mut || Ok(vec![loss(&embeddings)?]))?;
        }
        Ok(Self { embeddings, mean: value, gradients })
    }

    /// Sends the gradient of one micro-batch's rows back through `embeddings`, their second copy.
    fn backward(
        &self,
        model: &Model,
        micro: &mut MicroBatch<'_>,
        embeddings: &Tensor,
    ) -> Result<LossSum, BoxError> {
        let Range { start, end } = micro.positions;
        let Some(gradient) = self.gradients.get(&self.embeddings) else {
            return Err(Error::invalid("the loss", "no gradient reaches the embeddings").into());
        };
        if !micro.is_trial() {
            require_same(&self.embeddings.narrow(0, start, end - start)?, embeddings)?;
        }
        if start == 0 {
            // The weights that the loss itself uses count once, with the first micro-batch.
            let factor = micro.loss_factor;
            model.hand_over(&self.gradients, &mut |name, gradient| {
                gradient.read(|gradient| {
                    micro.add_gradient(name, &Vec::from_iter(gradient.iter().map(|it| it * factor)))
                })
            })?;
        }
        // The gradient of this sum of products for the embeddings is the loss's.
        let stand_in =
            (embeddings * gradient.narrow(0, start, end - start)?.detach())?.sum_all()?;
        model.backward(micro, (stand_in, 1.0))?;
        let weight = (end - start) as f64;
        Ok(LossSum { sum: self.mean * weight, weight })
    }
}

/// A second pass that differs from the first would give the gradient of another loss.
fn require_same(first: &Tensor, second: &Tensor) -> Result<()> {
    Error::expect_equal("shape of a micro-batch's embeddings", first.dims(), second.dims())?;
    let differ = |first: &[f32], second: &[f32]| {
        let largest = first.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
        // A GPU may add in another order each time.
        let slack = 1e-3 * largest;
        Ok(first.iter().zip(second).any(|(first, second)| (first - second).abs() > slack))
    };
    if read(first, |first| read(second, |second| differ(first, second)))? {
        let reason = "they differ when `encode` runs again; for dropout use dist_candle::nn's, \
                      which draws the same mask twice";
        return Err(Error::invalid("a micro-batch's embeddings", reason));
    }
    Ok(())
}
