use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::prelude::{Device, Tensor};
use burn::tensor::FloatDType;
use dist_core::{Context, DType, Error, Mode, Result, Role};
use dist_train::{Backward, Segment};

use crate::boundary::{Floats, enter, leave};
use crate::host::{leaf, stand_in, upload};
use crate::table::{self, Table};
use crate::{Boundary, Model};

struct Piece<S, I, O> {
    module: S,
    /// Its weights alone, and their order.
    table: Arc<Table>,
    order: Vec<ParamId>,
    device: Device,
    forward: fn(&S, I) -> O,
}

struct Graph<S> {
    module: S,
    table: Arc<Table>,
    inputs: Floats,
    outputs: Floats,
}

impl<M: Module> Model<M> {
    /// One piece of the model, for a [`Segmented`](crate::Segmented). `module` is a clone of the
    /// part of the model that it needs, or a tuple of such clones. `forward` takes that and the
    /// previous piece's output; it cannot capture anything, so no weight can pass unseen.
    ///
    /// ```
    /// # use burn::nn::{Linear, LinearConfig};
    /// # use burn::prelude::{Device, Tensor};
    /// # use dist_burn::{Config, Group, Mesh, Model, Options, Segmented};
    /// let device = Device::flex().autodiff();
    /// let model = Model::new([(1, 8), (8, 1)].map(|(a, b)| LinearConfig::new(a, b).init(&device)))?;
    /// let segments = vec![
    ///     model.segment(model[0].clone(), |hidden: &Linear, x: Tensor<2>| hidden.forward(x).tanh())?,
    ///     model.segment(model[1].clone(), Linear::forward::<2>)?,
    /// ];
    /// let points = |samples: &[usize]| -> Tensor<2> {
    ///     let x = Vec::from_iter(samples.iter().map(|&sample| sample as f32 / 8.0));
    ///     Tensor::<1>::from_data(&x[..], &Device::flex()).unsqueeze_dim(1)
    /// };
    /// let task = model.task(
    ///     |samples| Ok(points(samples)),
    ///     |y: Tensor<2>, samples| Ok((y - points(samples).sin()).square().mean()),
    /// );
    ///
    /// // With `config.stages = 2` and two ranks, each would run one segment.
    /// let (group, config) = (Group::from_env(&Options::default())?, Config::default());
    /// let mut trainer = Segmented::new(Mesh::new(&group, &config)?, model, segments)?;
    /// let batch = [0, 1, 2, 3, 4, 5, 6, 7];
    /// let before = trainer.step(&batch, &task)?.loss;
    /// assert!(trainer.evaluate(&batch, &task)?.sum < before.sum);
    /// # Ok::<(), dist_core::Error>(())
    /// ```
    pub fn segment<S: Module + 'static, I: Boundary + 'static, O: Boundary + 'static>(
        &self,
        module: S,
        forward: fn(&S, I) -> O,
    ) -> Result<Box<dyn Segment>> {
        let (mut table, mut order) = (Table::new(), Vec::new());
        let all: HashSet<_> = table::ids(&**self).into_iter().collect();
        for id in table::ids(&module) {
            if !all.contains(&id) {
                let reason =
                    "it has a parameter that the model lacks; pass a clone of a part of the model";
                return Err(Error::invalid("a segment's module", reason));
            }
            let weight = self.table.get(&id).filter(|known| known.role != Role::Statistic);
            if weight.is_some_and(|known| table.insert(id, known.clone()).is_none()) {
                order.push(id);
            }
        }
        let device =
            module.devices().into_iter().next().map_or(self.device.clone(), Device::autodiff);
        // Only the ranks that run the segment ever load it, so the others need no copy.
        let module = module.map(&mut Change(&table, How::Forget));
        Ok(Box::new(Piece { module, table: Arc::new(table), order, device, forward }))
    }
}

impl<S: Module + 'static, I: Boundary, O: Boundary> Segment for Piece<S, I, O> {
    fn weights(&self) -> Vec<String> {
        self.order.iter().map(|id| self.table[id].name.clone()).collect()
    }

    fn load(&mut self, weights: &[&[f32]]) -> Result<()> {
        self.load_changed(&Vec::from_iter(weights.iter().copied().map(Some)))
    }

    fn can_load_changed(&self) -> bool {
        true
    }

    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
        let weights =
            self.order.iter().zip(weights).filter_map(|(&id, &weights)| Some((id, weights?)));
        let weights = weights.collect();
        self.module = self.module.clone().map(&mut Change(&self.table, How::Load(weights)));
        Ok(())
    }

    fn forward(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<dist_core::Tensor>,
    ) -> Result<(Vec<dist_core::Tensor>, Box<dyn Backward>)> {
        let train = context.mode == Mode::Train;
        let (module, device) = match train {
            true => (
                self.module.clone().map(&mut Change(&self.table, How::Detach)),
                self.device.clone(),
            ),
            false => (self.module.valid(), self.device.clone().without_autodiff()),
        };
        device.seed(context.key.bits(context.first_sample as u64));
        let (input, inputs) = enter(&inputs, &device, train && context.needs_input_gradients)?;
        let (tensors, outputs) = leave((self.forward)(&module, input), context.buffers)?;
        Ok((tensors, Box::new(Graph { module, table: self.table.clone(), inputs, outputs })))
    }
}

impl<S: Module> Backward for Graph<S> {
    fn run(
        self: Box<Self>,
        context: &Context<'_>,
        output_gradients: Vec<dist_core::Tensor>,
        weights: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<Vec<Option<dist_core::Tensor>>> {
        let mut store = self.outputs.backward(&output_gradients)?;
        if let Some(store) = &mut store {
            table::hand_over((&self.module, &self.table), store, weights)?;
        }
        self.inputs.gradients(store, context.buffers)
    }
}

/// Replaces the tensor of each weight in the table.
struct Change<'a>(&'a Table, How<'a>);

enum How<'a> {
    /// With one element.
    Forget,
    /// With these values, where it has some.
    Load(HashMap<ParamId, &'a [f32]>),
    /// With a new leaf on the same memory, so that the micro-batches under way share no graph.
    Detach,
}

impl ModuleMapper for Change<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let Some(known) = self.0.get(&id) else { return param };
        param.map(|old| {
            let tracked = old.is_require_grad();
            let new = match &self.1 {
                How::Forget => stand_in(&old.device()),
                How::Load(weights) => match weights.get(&id) {
                    Some(values) => {
                        upload(values, &known.shape, &old.device()).cast(float_type(known.storage))
                    }
                    None => return old,
                },
                How::Detach => old.detach(),
            };
            leaf(new, tracked)
        })
    }
}

/// Only a frozen weight of a segment can have 16 bits.
fn float_type(storage: DType) -> FloatDType {
    match storage {
        DType::BF16 => FloatDType::BF16,
        DType::F16 => FloatDType::F16,
        _ => FloatDType::F32,
    }
}
