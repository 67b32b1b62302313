//! A model's loss and gradients in one process, with plain loops and no schedule.

use std::collections::BTreeMap;

use dist_amp::{MixedLayer, Precision, Weights};
use dist_core::{
    BufferPool, Context, Layer, Loss, LossSum, Mode, RandomKey, Real, Result, Stash, Tensor,
    ThreadPool,
};

pub(crate) type Layers<T> = Vec<Box<dyn Layer<T>>>;
pub(crate) type ByName<T> = BTreeMap<String, Vec<T>>;

/// `((0 + 1) + (2 + 3)) + ((4 + 5) + 6)`.
fn pairwise<T: Real>(terms: &[Vec<T>]) -> Vec<T> {
    if let [only] = terms {
        return only.clone();
    }
    let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
    pairwise(left).into_iter().zip(pairwise(right)).map(|(left, right)| left + right).collect()
}

/// Step 0 with seed 0, over `micro_batches` of inputs and targets.
pub(crate) fn one_process<T: Real>(
    layers: &Layers<T>,
    loss: &dyn Loss<T>,
    precision: Precision,
    micro_batches: Vec<(Vec<Tensor>, Vec<Tensor>)>,
) -> Result<(LossSum, ByName<T>)> {
    let (pool, threads) = (BufferPool::default(), ThreadPool::new(1)?);
    let specs: Vec<_> = layers.iter().map(|layer| layer.parameters()).collect();
    let mut values = ByName::new();
    for spec in specs.iter().flatten() {
        let mut drawn = vec![T::zero(); spec.shape.iter().product()];
        spec.init.fill(RandomKey::new(0).named("weights").named(&spec.name), 0, &mut drawn);
        values.insert(spec.name.clone(), drawn);
    }
    let weights = |layer: usize| -> Vec<_> {
        specs[layer].iter().map(|spec| Weights::Full(&values[&spec.name][..])).collect()
    };
    let rows: usize = micro_batches.iter().map(|(inputs, _)| inputs[0].shape()[0]).sum();
    let seed = T::of(1.0 / rows as f64);

    let mut context = Context::new(Mode::Train, &pool, &threads);
    context.key = RandomKey::new(0).named("layers").at(0);
    let (mut total, mut terms) = (LossSum::default(), BTreeMap::<_, Vec<_>>::new());
    for (mut flowing, targets) in micro_batches {
        let (size, mut stashes) = (flowing[0].shape()[0], Vec::new());
        for (index, layer) in layers.iter().enumerate() {
            let (layer, mut stash) = (MixedLayer::new(&**layer, precision)?, Stash::new());
            flowing =
                layer.forward(&context.for_layer(index), &weights(index), flowing, &mut stash)?;
            stashes.push((layer, stash));
        }
        let (part, slopes) =
            loss.evaluate(&context, precision.widen(&pool, flowing)?, &targets, seed)?;
        (total, flowing) = (total + part, precision.narrow(&pool, slopes)?);
        for (index, (layer, stash)) in stashes.into_iter().enumerate().rev() {
            let mut made: Vec<_> = specs[index].iter().map(|it| values[&it.name].clone()).collect();
            let mut slices: Vec<_> = made.iter_mut().map(Vec::as_mut_slice).collect();
            let context = context.for_layer(index);
            flowing = layer.backward(&context, &weights(index), flowing, stash, &mut slices)?;
            for (place, gradient) in made.into_iter().enumerate() {
                terms.entry((index, place)).or_default().push(gradient);
            }
        }
        context.first_sample += size;
    }

    let mut gradients = ByName::<T>::new();
    for ((layer, place), terms) in terms {
        let root = pairwise(&terms);
        let sum = gradients.entry(specs[layer][place].name.clone());
        sum.and_modify(|sum| *sum = pairwise(&[sum.clone(), root.clone()])).or_insert(root);
    }
    let factor = T::of(1.0 / (seed.as_f64() * total.weight));
    gradients.values_mut().flatten().for_each(|gradient| *gradient *= factor);
    Ok((total, gradients))
}
