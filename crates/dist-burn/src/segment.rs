use std::collections::HashSet;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::prelude::Device;
use dist_core::device::{Elements, Value};
use dist_core::{Context, Error, Mode, Result, Role};
use dist_train::{DeviceBackward, DeviceSegment, Segment, WeightCopy};

use crate::boundary::{enter, leave};
use crate::table::{self, Table};
use crate::{Boundary, Model, weights};

struct Piece<S, I, O> {
    module: S,
    /// Its weights alone, and their order.
    table: Arc<Table>,
    order: Vec<ParamId>,
    device: Device,
    forward: fn(&S, I) -> O,
}

impl<M: Module> Model<M> {
    /// Makes one piece of the model, for a [`Segmented`](crate::Segmented). `module` is a clone of
    /// the part of the model that it needs, or a tuple of such clones; a parameter that the model
    /// lacks is an error. `forward` takes that and the previous piece's output. It cannot capture
    /// anything, so no weight can pass unseen.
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
    /// let group = Group::from_env(&Options::default())?;
    /// let config = Config::default();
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
        let module = weights::release(module, |id| table.contains_key(&id));
        Ok(Box::new(Piece { module, table: Arc::new(table), order, device, forward }))
    }
}

impl<S: Module + 'static, I: Boundary, O: Boundary> DeviceSegment for Piece<S, I, O> {
    fn weight_names(&self) -> Vec<String> {
        self.order.iter().map(|id| self.table[id].name.clone()).collect()
    }

    fn weight_copy(&self) -> WeightCopy {
        WeightCopy::Releasable
    }

    fn is_on_accelerator(&self) -> bool {
        crate::device::is_accelerator(&self.device)
    }

    fn load_elements(&mut self, values: Vec<Option<Elements<'_>>>) -> Result<()> {
        let given = self.order.iter().zip(values).filter_map(|(&id, values)| Some((id, values?)));
        let (module, outcome) = weights::load(self.module.clone(), &self.table, given.collect());
        self.module = module;
        outcome
    }

    fn release(&mut self) -> Result<()> {
        self.module = weights::release(self.module.clone(), |id| self.table.contains_key(&id));
        Ok(())
    }

    fn forward_values(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Value>,
    ) -> Result<(Vec<Value>, DeviceBackward)> {
        let train = context.mode == Mode::Train;
        let (module, device) = match train {
            true => (weights::detach(self.module.clone(), &self.table), self.device.clone()),
            false => (self.module.valid(), self.device.clone().without_autodiff()),
        };
        device.seed(context.key.bits(context.first_sample as u64));
        let tracked = train && context.needs_input_gradients;
        let (input, inputs) = enter(inputs, &device, tracked, context.buffers)?;
        let (values, outputs) = leave((self.forward)(&module, input))?;
        let table = self.table.clone();
        let backward: DeviceBackward = Box::new(move |context, output_gradients, sink| {
            let mut store = outputs.backward(output_gradients, context.buffers)?;
            if let Some(store) = &mut store {
                table::hand_over((&module, &table), store, sink)?;
            }
            inputs.gradients(store)
        });
        Ok((values, backward))
    }
}
