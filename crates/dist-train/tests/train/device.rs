//! The engine on a device whose memory the host cannot reach, with the default transport.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dist_ckpt::Directory;
use dist_core::{
    BufferPool, DType, Float, Layer, Loss, LossSum, Real, Result, Stash, Tensor, bf16, kernels,
};
use dist_nn::CrossEntropy;
use dist_train::engine::{
    Block, Declaration, Device, DeviceBuffer, Engine, Gradients, Holding, Objective, Pass,
    Transport, View, ViewMut,
};
use dist_train::{Batch, Dataset, Mesh, Sampler, Sgd, Trainer, Update, UpdateRule};

use crate::fronts::backward;
use crate::harness::{Tokens, agreed, config, gpt, on_ranks};
use crate::table;

/// It counts the elements that cross to or from the host. Scratch is poisoned.
#[derive(Clone, Default)]
struct Remote {
    pool: BufferPool,
    crossed: Arc<AtomicUsize>,
}

struct Memory(DType, Vec<f32>);

/// A tensor that is of no use to the host as it is.
struct Sealed(Tensor);

impl DeviceBuffer for Memory {
    fn dtype(&self) -> DType {
        self.0
    }

    fn len(&self) -> usize {
        self.1.len()
    }
}

fn slice<'a>(view: &View<'a, Memory>) -> &'a [f32] {
    &view.buffer.1[view.range.clone()]
}

fn slice_mut(view: ViewMut<'_, Memory>) -> &mut [f32] {
    &mut view.buffer.1[view.range]
}

impl Device for Remote {
    type Real = f32;
    type Buffer = Memory;
    type Tensor = Sealed;

    fn zeros(&self, dtype: DType, len: usize) -> Result<Memory> {
        Ok(Memory(dtype, vec![0.0; len]))
    }

    fn scratch(&self, dtype: DType, len: usize) -> Result<Memory> {
        Ok(Memory(dtype, vec![f32::NAN; len]))
    }

    fn copy(&self, from: View<'_, Memory>, to: ViewMut<'_, Memory>) -> Result<()> {
        let is_narrow = to.buffer.0 == DType::BF16;
        let to = slice_mut(to);
        to.copy_from_slice(slice(&from));
        to.iter_mut()
            .filter(|_| is_narrow)
            .for_each(|value| *value = bf16::from_f32(*value).to_f32());
        Ok(())
    }

    fn clear(&self, values: ViewMut<'_, Memory>) -> Result<()> {
        slice_mut(values).fill(0.0);
        Ok(())
    }

    fn add(&self, sum: ViewMut<'_, Memory>, term: View<'_, Memory>) -> Result<()> {
        kernels::add(slice_mut(sum), slice(&term));
        Ok(())
    }

    fn sum_squares(
        &self,
        views: &[View<'_, Memory>],
        run: usize,
        each: &mut dyn FnMut(f64),
    ) -> Result<()> {
        views
            .iter()
            .rev()
            .flat_map(|view| slice(view).chunks(run))
            .map(kernels::sum_squares)
            .for_each(each);
        Ok(())
    }

    fn download<'a, E: Float>(&self, from: View<'a, Memory>) -> Result<Cow<'a, [E]>> {
        assert_eq!(from.buffer.0, E::DTYPE);
        self.crossed.fetch_add(from.range.len(), Relaxed);
        Ok(slice(&from).iter().map(|&value| E::from_wide(Real::of(value.into()))).collect())
    }

    fn upload<E: Float>(&self, values: &[E], to: ViewMut<'_, Memory>) -> Result<()> {
        assert_eq!((to.buffer.0, to.range.len()), (E::DTYPE, values.len()));
        self.crossed.fetch_add(values.len(), Relaxed);
        slice_mut(to)
            .iter_mut()
            .zip(values)
            .for_each(|(to, value)| *to = value.to_wide().as_f64() as f32);
        Ok(())
    }

    fn duplicate(&self, tensor: &Sealed) -> Result<Sealed> {
        tensor.0.duplicate(&self.pool).map(Sealed)
    }

    fn tensor_bytes(&self, tensor: &Sealed) -> usize {
        tensor.0.as_bytes().len()
    }

    fn download_tensor(&self, tensor: Sealed) -> Result<Tensor> {
        Ok(tensor.0)
    }

    fn upload_tensor(&self, tensor: Tensor) -> Result<Sealed> {
        Ok(Sealed(tensor))
    }

    fn host_buffers(&self) -> &BufferPool {
        &self.pool
    }

    /// It knows SGD, and leaves the other rules to the host.
    fn update(
        &self,
        rule: &dyn UpdateRule,
        update: &Update<'_>,
        weights: ViewMut<'_, Memory>,
        factor: f64,
        gradient: View<'_, Memory>,
        state: &mut [Memory],
    ) -> Result<()> {
        let Some(sgd) = (rule as &dyn std::any::Any).downcast_ref::<Sgd>() else {
            return self.update_on_host(rule, update, weights, factor, gradient, state);
        };
        let gradient = Vec::from_iter(slice(&gradient).iter().map(|value| value * factor as f32));
        sgd.apply(update, slice_mut(weights), &gradient, &mut [&mut state[0].1]);
        Ok(())
    }
}

impl Transport for Remote {}

fn open(tensors: Vec<Sealed>) -> Vec<Tensor> {
    tensors.into_iter().map(|tensor| tensor.0).collect()
}

fn seal(tensors: Vec<Tensor>) -> Vec<Sealed> {
    tensors.into_iter().map(Sealed).collect()
}

struct Kernel(Box<dyn Layer>);

impl Block<Remote> for Kernel {
    fn declare(&self) -> Declaration {
        Declaration::new(self.0.parameters(), Holding::Borrowed)
    }

    fn forward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, Memory>],
        inputs: Vec<Sealed>,
        tape: &mut Stash,
    ) -> Result<Vec<Sealed>> {
        self.0
            .forward(&pass.context, &Vec::from_iter(weights.iter().map(slice)), open(inputs), tape)
            .map(seal)
    }

    fn backward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, Memory>],
        flowing: Vec<Sealed>,
        tape: Stash,
        gradients: &mut Gradients<'_, Remote>,
    ) -> Result<Vec<Sealed>> {
        let mut numbers = 0..;
        let sink = &mut |_: &str, gradient: &[f32]| {
            gradients.add(numbers.next().unwrap(), Memory(DType::F32, gradient.to_vec()).view())
        };
        let weights = Vec::from_iter(weights.iter().map(slice));
        backward(&*self.0, &pass.context, &weights, open(flowing), tape, sink).map(seal)
    }
}

struct NextTokens(Vec<usize>);

impl Objective<Remote> for NextTokens {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn fingerprint(&self) -> u64 {
        self.0.fingerprint()
    }

    fn nominal_weight(&self) -> f64 {
        Tokens.nominal_weight()
    }

    fn inputs(&mut self, pass: &Pass<'_>) -> Result<Vec<Sealed>> {
        Tokens.inputs(&self.0[pass.positions.clone()], pass.context.buffers).map(seal)
    }

    fn loss(&mut self, pass: &Pass<'_>, outputs: Vec<Sealed>) -> Result<(LossSum, Vec<Sealed>)> {
        let targets = Tokens.targets(&self.0[pass.positions.clone()], pass.context.buffers)?;
        let (loss, gradients) = CrossEntropy.evaluate(
            &pass.context,
            open(outputs),
            &targets,
            pass.loss_factor as f32,
        )?;
        Ok((loss, seal(gradients)))
    }
}

/// The weights after four steps with a checkpoint in the middle, and what the steps moved on rank 0.
fn run(ranks: usize, words: &str) -> (Vec<f64>, usize) {
    let folder = tempfile::tempdir().unwrap();
    let mut legs = [2, 4].map(|last| {
        let results = on_ranks(ranks, |group| {
            let device = Remote::default();
            let mut blocks = Vec::from_iter(gpt().layers()?.into_iter().map(Kernel));
            let mut engine =
                Engine::new(Mesh::new(&group, &config(words))?, device.clone(), &blocks)?;
            let mut directory = Directory::shared(folder.path(), &group)?;
            directory.resume(&mut engine)?;
            device.crossed.store(0, Relaxed);
            for step in engine.steps()..last {
                engine.step(&mut blocks, &mut NextTokens(Sampler::new(29, 13, 0)?.batch(step)))?;
                engine.settle(&mut blocks)?;
            }
            let crossed = device.crossed.load(Relaxed);
            directory.save(last, &engine)?;
            let mut weights = Vec::new();
            engine.visit_weights(|_, _, values| {
                weights.extend(values.iter().map(|&value| f64::from(value)));
                Ok(())
            })?;
            Ok((weights, crossed))
        });
        let (weights, crossed): (Vec<_>, Vec<_>) = results.unwrap().into_iter().unzip();
        (agreed(weights), crossed[0])
    });
    std::mem::take(&mut legs[1])
}

#[test]
fn another_device_gives_the_hosts_bits_on_any_layout() {
    let layouts = [
        (1, ""),
        (3, "bucket-mb=0.004"),
        (8, ""),
        (3, "zero=1"),
        (3, "zero=2 recompute=true"),
        (4, "stages=2 zero=3 schedule=zero-bubble"),
        (4, "servers=2 staleness=1"),
    ];
    for numerics in ["", "optimizer=muon"] {
        let on_host = table::run::<Trainer>(numerics, &[(1, "")]).unwrap().weights;
        for (ranks, words) in layouts {
            assert!(
                run(ranks, &format!("{numerics} {words}")).0 == on_host,
                "{numerics}, {ranks} ranks, {words}"
            );
        }
    }
    assert!(run(3, "precision=bf16 zero=3").0 == run(1, "precision=bf16").0);
}

#[test]
fn a_step_on_one_rank_moves_nothing_to_the_host_if_the_device_knows_the_rule() {
    let on_host = table::run::<Trainer>("optimizer=sgd", &[(1, "")]).unwrap().weights;
    for words in ["optimizer=sgd", "optimizer=sgd zero=3"] {
        assert!(run(1, words) == (on_host.clone(), 0), "{words}");
    }
    assert!(run(1, "").1 > on_host.len());
}
