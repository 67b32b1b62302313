//! One small GPT behind each of the three fronts.

use std::collections::BTreeMap;
use std::sync::Arc;

use dist_comm::Group;
use dist_core::{
    BoxError, BufferPool, Context, DType, Layer, Loss, LossSum, Mode, Parameter, Parameters,
    RandomKey, Result, Stash, State, Tensor, ThreadPool, Visitor, bf16,
};
use dist_nn::{CrossEntropy, Gpt};
use dist_train::{
    Backward, Config, DataParallel, Dataset, Mesh, MicroBatch, Precision, Sampler, Segment,
    Segmented, Step, Task, Trainer,
};

use crate::harness::{CONTEXT, Tokens, VOCABULARY, weights};

pub(crate) const HELD_OUT: std::ops::Range<usize> = 30..41;

pub(crate) trait Front: State + Sized {
    const NAME: &str;

    fn build(group: &Group, config: &Config, gpt: Gpt) -> Result<Self>;
    fn step(&mut self, batches: &mut Sampler) -> Result<Step>;
    fn settle(&mut self) -> Result<Option<Step>>;
    /// The held-out loss, and what `measure` sums.
    fn evaluate(&mut self) -> Result<(LossSum, Vec<f64>)>;
    /// In name order.
    fn weights(&mut self) -> Result<Vec<f64>>;
    fn stats(&self) -> dist_train::Stats;
}

/// A bit for each sample, and then the sum of each token's logits.
const SUMS: usize = 1 + VOCABULARY;

fn measure(outputs: &[Tensor], samples: &[usize], sums: &mut [f64]) -> Result<()> {
    sums[0] += samples.iter().map(|sample| f64::from(1 << (sample - HELD_OUT.start))).sum::<f64>();
    for (at, &logit) in outputs[0].as_slice::<f32>()?.iter().enumerate() {
        sums[1 + at % VOCABULARY] += f64::from(logit);
    }
    Ok(())
}

impl Front for Trainer {
    const NAME: &str = "Trainer";

    fn build(group: &Group, config: &Config, gpt: Gpt) -> Result<Self> {
        let mesh = Mesh::new(group, config)?;
        let layers = gpt.split_layers(mesh.tensor_group())?;
        Trainer::new(mesh, layers)
    }

    fn step(&mut self, batches: &mut Sampler) -> Result<Step> {
        self.step_from(&Tokens, batches, &CrossEntropy)
    }

    fn settle(&mut self) -> Result<Option<Step>> {
        self.settle()
    }

    fn evaluate(&mut self) -> Result<(LossSum, Vec<f64>)> {
        let loss = self.evaluate(&Tokens, &Vec::from_iter(HELD_OUT), &CrossEntropy)?;
        let measure =
            |outputs: &_, _: &_, samples: &_, sums: &mut _| measure(outputs, samples, sums);
        Ok((loss, self.evaluate_sums(&Tokens, &HELD_OUT, SUMS, measure)?))
    }

    fn weights(&mut self) -> Result<Vec<f64>> {
        weights(self)
    }

    fn stats(&self) -> dist_train::Stats {
        self.stats()
    }
}

/// The GPT as a framework would hold it, with the first weights of a `Trainer`.
pub(crate) struct Own {
    layers: Vec<Arc<dyn Layer>>,
    weights: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    storage: DType,
    pool: BufferPool,
    threads: ThreadPool,
}

impl Parameters for Own {
    fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
        self.weights.iter_mut().try_for_each(|(name, (shape, values))| {
            visitor(Parameter::new(name, shape, values).with_storage(self.storage))
        })
    }
}

impl Own {
    fn new(gpt: Gpt, storage: DType) -> Result<Self> {
        let layers: Vec<Arc<dyn Layer>> = gpt.layers()?.into_iter().map(Arc::from).collect();
        let weights = layers.iter().flat_map(|layer| layer.parameters()).map(|spec| {
            let mut values = vec![0.0; spec.shape.iter().product()];
            spec.init.fill(RandomKey::new(0).named("weights").named(&spec.name), 0, &mut values);
            if storage == DType::BF16 {
                values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
            }
            (spec.name, (spec.shape, values))
        });
        let weights = weights.collect();
        Ok(Self {
            layers,
            weights,
            storage,
            pool: BufferPool::default(),
            threads: ThreadPool::new(1)?,
        })
    }

    fn of(&self, layer: &dyn Layer) -> Vec<&[f32]> {
        layer.parameters().iter().map(|spec| &self.weights[&spec.name].1[..]).collect()
    }

    fn forward(
        &self,
        context: &Context<'_>,
        samples: &[usize],
    ) -> Result<(Vec<Tensor>, Vec<Stash>)> {
        let mut flowing = Tokens.inputs(samples, &self.pool)?;
        let mut stashes = Vec::from_iter(self.layers.iter().map(|_| Stash::new()));
        for (index, (layer, stash)) in self.layers.iter().zip(&mut stashes).enumerate() {
            flowing =
                layer.forward(&context.for_layer(index), &self.of(&**layer), flowing, stash)?;
        }
        Ok((flowing, stashes))
    }

    fn train(&self, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        let mut context = Context::new(Mode::Train, &self.pool, &self.threads);
        context.key = micro.key;
        let (outputs, stashes) = self.forward(&context, micro.samples)?;
        let (loss, mut flowing) = judge(&context, outputs, micro.samples, micro.loss_factor)?;
        for (index, (layer, stash)) in self.layers.iter().zip(stashes).enumerate().rev() {
            let sink = &mut |name: &str, gradient: &[f32]| micro.add_gradient(name, gradient);
            flowing = backward(
                &**layer,
                &context.for_layer(index),
                &self.of(&**layer),
                flowing,
                stash,
                sink,
            )?;
        }
        Ok(loss)
    }

    fn values(&self) -> Vec<f64> {
        self.weights.values().flat_map(|(_, values)| values).map(|&value| value.into()).collect()
    }
}

fn judge(
    context: &Context<'_>,
    outputs: Vec<Tensor>,
    samples: &[usize],
    factor: f32,
) -> Result<(LossSum, Vec<Tensor>)> {
    CrossEntropy.evaluate(context, outputs, &Tokens.targets(samples, context.buffers)?, factor)
}

pub(crate) fn backward(
    layer: &dyn Layer,
    context: &Context<'_>,
    weights: &[&[f32]],
    flowing: Vec<Tensor>,
    stash: Stash,
    sink: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let mut gradients = Vec::from_iter(weights.iter().map(|weights| vec![0.0; weights.len()]));
    let slices = &mut Vec::from_iter(gradients.iter_mut().map(|gradient| &mut gradient[..]));
    let flowing = layer.backward(context, weights, flowing, stash, slices)?;
    layer
        .parameters()
        .iter()
        .zip(&gradients)
        .try_for_each(|(spec, gradient)| sink(&spec.name, gradient))?;
    Ok(flowing)
}

impl Front for DataParallel<Own> {
    const NAME: &str = "DataParallel";

    fn build(group: &Group, config: &Config, gpt: Gpt) -> Result<Self> {
        let storage = if config.precision == Precision::BF16 { DType::BF16 } else { DType::F32 };
        let trainer = DataParallel::new(Mesh::new(group, config)?, Own::new(gpt, storage)?)?;
        Ok(trainer.with_nominal_weight(CONTEXT as f64))
    }

    fn step(&mut self, batches: &mut Sampler) -> Result<Step> {
        self.step_from(batches, |model, micro| model.train(micro))
    }

    fn settle(&mut self) -> Result<Option<Step>> {
        self.settle()
    }

    fn evaluate(&mut self) -> Result<(LossSum, Vec<f64>)> {
        let loss = self.evaluate(&Vec::from_iter(HELD_OUT), |model, samples| {
            let context = Context::new(Mode::Evaluate, &model.pool, &model.threads);
            Ok(judge(&context, model.forward(&context, samples)?.0, samples, 1.0)?.0)
        })?;
        let sums = self.evaluate_sums(&HELD_OUT, SUMS, |model, samples, sums| {
            let context = Context::new(Mode::Evaluate, &model.pool, &model.threads);
            Ok(measure(&model.forward(&context, samples)?.0, samples, sums)?)
        })?;
        Ok((loss, sums))
    }

    fn weights(&mut self) -> Result<Vec<f64>> {
        Ok(self.model().values())
    }

    fn stats(&self) -> dist_train::Stats {
        self.stats()
    }
}

#[derive(Clone)]
struct Piece {
    layer: Arc<dyn Layer>,
    weights: Arc<Vec<Vec<f32>>>,
    can_load_changed: bool,
}

impl Piece {
    fn slices(&self) -> Vec<&[f32]> {
        self.weights.iter().map(Vec::as_slice).collect()
    }
}

impl Segment for Piece {
    fn weights(&self) -> Vec<String> {
        self.layer.parameters().into_iter().map(|spec| spec.name).collect()
    }

    fn load(&mut self, weights: &[&[f32]]) -> Result<()> {
        self.weights = Arc::new(weights.iter().map(|weights| weights.to_vec()).collect());
        Ok(())
    }

    fn can_load_changed(&self) -> bool {
        self.can_load_changed
    }

    fn load_changed(&mut self, weights: &[Option<&[f32]>]) -> Result<()> {
        let held = Arc::make_mut(&mut self.weights);
        held.resize(weights.len(), Vec::new());
        for (held, weights) in held.iter_mut().zip(weights) {
            weights.iter().for_each(|weights| *held = weights.to_vec());
        }
        Ok(())
    }

    fn forward(
        &mut self,
        context: &Context<'_>,
        inputs: Vec<Tensor>,
    ) -> Result<(Vec<Tensor>, Box<dyn Backward>)> {
        let mut stash = Stash::new();
        let outputs = self.layer.forward(context, &self.slices(), inputs, &mut stash)?;
        Ok((outputs, Box::new(Graph(self.clone(), stash))))
    }
}

struct Graph(Piece, Stash);

impl Backward for Graph {
    fn run(
        self: Box<Self>,
        context: &Context<'_>,
        flowing: Vec<Tensor>,
        sink: &mut dyn FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<Vec<Option<Tensor>>> {
        let Self(piece, stash) = *self;
        let flowing = backward(&*piece.layer, context, &piece.slices(), flowing, stash, sink)?;
        Ok(flowing.into_iter().map(Some).collect())
    }
}

fn task() -> Task<'static> {
    let task = Task::new(
        |samples, pool| Tokens.inputs(samples, pool),
        |context, outputs, samples, factor| {
            let (loss, gradients) =
                judge(context, vec![outputs[0].duplicate(context.buffers)?], samples, factor)?;
            Ok((loss, gradients.into_iter().map(Some).collect()))
        },
    );
    task.with_nominal_weight(CONTEXT as f64)
}

impl Front for Segmented<Own> {
    const NAME: &str = "Segmented";

    /// The segments of an odd number of ranks take all their weights at every step.
    fn build(group: &Group, config: &Config, gpt: Gpt) -> Result<Self> {
        let model = Own::new(gpt, DType::F32)?;
        let can_load_changed = group.size().is_multiple_of(2);
        let piece = |layer: &Arc<dyn Layer>| Piece {
            layer: layer.clone(),
            weights: Arc::default(),
            can_load_changed,
        };
        let segments = model.layers.iter().map(|layer| Box::new(piece(layer)) as _).collect();
        Segmented::new(Mesh::new(group, config)?, model, segments)
    }

    fn step(&mut self, batches: &mut Sampler) -> Result<Step> {
        self.step_from(batches, &task())
    }

    fn settle(&mut self) -> Result<Option<Step>> {
        self.settle()
    }

    fn evaluate(&mut self) -> Result<(LossSum, Vec<f64>)> {
        let loss = self.evaluate(&Vec::from_iter(HELD_OUT), &task())?;
        let pool = dist_core::BufferPool::default();
        let sums = self.evaluate_sums(&HELD_OUT, &task(), SUMS, |mut outputs, samples, sums| {
            measure(&[outputs.remove(0).into_host(&pool)?], samples, sums)
        })?;
        Ok((loss, sums))
    }

    fn weights(&mut self) -> Result<Vec<f64>> {
        Ok(self.model()?.values())
    }

    fn stats(&self) -> dist_train::Stats {
        self.stats()
    }
}

/// Calls a generic function once for each front.
macro_rules! on_each_front {
    ($test:ident $(, $argument:expr)*) => {
        $test::<dist_train::Trainer>($($argument),*);
        $test::<dist_train::DataParallel<$crate::fronts::Own>>($($argument),*);
        $test::<dist_train::Segmented<$crate::fronts::Own>>($($argument),*);
    };
}
pub(crate) use on_each_front;
