use std::collections::HashMap;

use dist_amp::Weights;
use dist_comm::Group;
use dist_core::{
    Buffer, BufferPool, Error, Layer, ParameterSpec, RandomKey, Real, Result, Role, Subtree,
    TreeSum, element_count, kernels,
};

use crate::links::TAG;

/// The whole model as every rank knows it, with values only for this rank's stages.
pub(super) struct Model<T: Real> {
    pub(super) layers: Vec<Box<dyn Layer<T>>>,
    /// In the order of their first uses.
    pub(super) parameters: Vec<Slot<T>>,
    /// Each layer's parameters, as places in `parameters`.
    declared: Vec<Vec<usize>>,
}

/// One parameter. It is tied if it has several uses.
pub(super) struct Slot<T> {
    pub(super) spec: ParameterSpec,
    /// In the order of the layers.
    pub(super) uses: Vec<Use>,
    /// Present on the ranks that use it.
    pub(super) values: Option<Buffer<T>>,
    pub(super) gradient: Option<Buffer<T>>,
}

pub(super) struct Use {
    pub(super) rank: usize,
    layer: usize,
    /// Its place among the layer's parameters.
    place: usize,
}

/// The sum of the micro-batches' gradients for each use on this rank, by layer and place.
pub(super) type Sums<T> = HashMap<(usize, usize), TreeSum<Buffer<T>>>;

impl<T: Real> Model<T> {
    /// `ranks` says where each layer lives.
    pub(super) fn new(
        layers: Vec<Box<dyn Layer<T>>>,
        ranks: impl Iterator<Item = usize>,
        own_rank: usize,
        key: RandomKey,
    ) -> Result<Self> {
        let (mut parameters, mut by_name) = (Vec::<Slot<T>>::new(), HashMap::new());
        let mut declared = vec![Vec::new(); layers.len()];
        for (layer, rank) in ranks.enumerate() {
            for (place, spec) in layers[layer].parameters().into_iter().enumerate() {
                if spec.role == Role::Statistic {
                    let reason =
                        "a layer cannot change what it borrows, so it can have no statistic";
                    return Err(Error::invalid(format_args!("parameter `{}`", spec.name), reason));
                }
                let index = *by_name.entry(spec.name.clone()).or_insert_with(|| {
                    let spec = spec.clone();
                    parameters.push(Slot { spec, uses: Vec::new(), values: None, gradient: None });
                    parameters.len() - 1
                });
                let slot = &mut parameters[index];
                let what = format_args!("tied parameter `{}` in layer {layer}", spec.name);
                Error::expect_equal(what, &slot.spec, &spec)?;
                if rank == own_rank && slot.values.is_none() {
                    let values = slot.values.insert(Buffer::zeros(element_count(&spec.shape)?)?);
                    spec.init.fill(key.named(&spec.name), 0, values);
                }
                slot.uses.push(Use { rank, layer, place });
                declared[layer].push(index);
            }
        }
        Ok(Self { layers, parameters, declared })
    }

    /// The parameters of one of this rank's layers, with their values.
    fn of_layer(&self, layer: usize) -> impl Iterator<Item = (&ParameterSpec, &[T])> {
        let slots = self.declared[layer].iter().map(|&index| &self.parameters[index]);
        slots.map(|slot| (&slot.spec, slot.values.as_deref().unwrap_or_default()))
    }

    pub(super) fn weights(&self, layer: usize) -> Vec<Weights<'_, T>> {
        self.of_layer(layer).map(|(_, values)| Weights::Full(values)).collect()
    }

    /// Lets `write` overwrite one micro-batch's gradients of `layer`, and adds them to `sums`.
    pub(super) fn add_gradients<R>(
        &self,
        sums: &mut Sums<T>,
        pool: &BufferPool,
        layer: usize,
        (micro_batch, total): (usize, usize),
        write: impl FnOnce(&mut [&mut [T]]) -> Result<R>,
    ) -> Result<R> {
        let leaves = self.of_layer(layer).map(|(_, values)| pool.take::<T>(values.len()));
        let mut leaves = leaves.collect::<Result<Vec<_>>>()?;
        let result = write(&mut leaves.iter_mut().map(|leaf| &mut leaf[..]).collect::<Vec<_>>())?;
        for (place, ((spec, _), leaf)) in self.of_layer(layer).zip(leaves).enumerate() {
            if spec.role == Role::Frozen {
                continue;
            }
            let sum = sums.entry((layer, place)).or_insert_with(|| TreeSum::new(total));
            sum.push(Subtree::leaf(micro_batch), leaf, |left, mut right| {
                kernels::add(&mut right, &left);
                Ok(right)
            })?;
        }
        Ok(result)
    }

    /// Collective: gives each parameter `factor` × the sum of its uses' roots. Every rank that
    /// holds a tied parameter adds the same terms in the same order, so the copies stay identical.
    pub(super) fn finish_gradients(
        &mut self,
        group: &Group,
        pool: &BufferPool,
        mut sums: Sums<T>,
        factor: T,
    ) -> Result<()> {
        let mut sends = Vec::new();
        for slot in self.parameters.iter_mut().filter(|slot| slot.spec.role != Role::Frozen) {
            let Some(len) = slot.values.as_deref().map(<[T]>::len) else { continue };
            let holds = |&rank: &usize| slot.uses.iter().any(|it| it.rank == rank);
            for it in &slot.uses {
                let root = match sums.remove(&(it.layer, it.place)).and_then(TreeSum::into_root) {
                    Some(root) => {
                        for peer in (0..group.size()).filter(|&peer| peer != it.rank).filter(holds)
                        {
                            let mut copy = pool.take::<T>(len)?;
                            copy.copy_from_slice(&root);
                            sends.push(group.start_send(copy, peer, TAG));
                        }
                        root
                    }
                    None => group.start_recv(pool.take::<T>(len)?, it.rank, TAG).wait()?,
                };
                match &mut slot.gradient {
                    Some(gradient) => kernels::add(gradient, &root),
                    None => slot.gradient = Some(root),
                }
            }
            slot.gradient.iter_mut().for_each(|gradient| kernels::scale(gradient, factor));
        }
        Ok(sends.into_iter().try_for_each(|send| send.wait().map(drop))?)
    }
}
