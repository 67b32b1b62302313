//! Replaces the tensors of a module's weights.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::prelude::Tensor;
use dist_core::device::{Array, Elements};
use dist_core::{DType, Error, Result};

use crate::array::{Native, floats_of, moved};
use crate::host::{leaf, without_values};
use crate::table::{Known, Table};

/// Puts a stand-in in the place of each weight that is `chosen`.
pub(crate) fn release<M: Module>(module: M, chosen: impl Fn(ParamId) -> bool) -> M {
    struct Release<F>(F);

    impl<F: Fn(ParamId) -> bool> ModuleMapper for Release<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if self.0(param.id) { without_values(param) } else { param }
        }
    }

    module.map(&mut Release(chosen))
}

/// Makes each weight in `table` a new leaf on the same memory, so that the micro-batches under way
/// share no graph.
pub(crate) fn detach<M: Module>(module: M, table: &Table) -> M {
    struct Detach<'a>(&'a Table);

    impl ModuleMapper for Detach<'_> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if !self.0.contains_key(&param.id) {
                return param;
            }
            param.map(|old| {
                let tracked = old.is_require_grad();
                leaf(old.detach(), tracked)
            })
        }
    }

    module.map(&mut Detach(table))
}

/// Gives the module the `weights`, which are in `table`. It comes back after an error too.
pub(crate) fn load<M: Module>(
    module: M,
    table: &Table,
    weights: HashMap<ParamId, Elements<'_>>,
) -> (M, Result<()>) {
    let mut loader = Loader { table, weights, loaded: HashMap::new(), outcome: Ok(()) };
    (module.map(&mut loader), loader.outcome)
}

struct Loader<'a, 'b> {
    table: &'a Table,
    weights: HashMap<ParamId, Elements<'b>>,
    /// A `Tensor<D>` for each parameter so far, which its other uses get too if it is tied.
    loaded: HashMap<ParamId, Box<dyn std::any::Any>>,
    outcome: Result<()>,
}

impl ModuleMapper for Loader<'_, '_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if let Some(values) = self.weights.remove(&id).filter(|_| self.outcome.is_ok()) {
            match new_tensor(&param, &self.table[&id], values) {
                Ok(tensor) => _ = self.loaded.insert(id, Box::new(tensor)),
                Err(error) => self.outcome = Err(error),
            }
        }
        match self.loaded.get(&id).and_then(|loaded| loaded.downcast_ref::<Tensor<D>>()) {
            Some(tensor) => param.map(|_| tensor.clone()),
            None => param,
        }
    }
}

/// A leaf with these values, to take the place of `old`.
fn new_tensor<const D: usize>(
    old: &Tensor<D>,
    known: &Known,
    values: Elements<'_>,
) -> Result<Tensor<D>> {
    let what = format_args!("elements of parameter `{}`", known.name);
    Error::expect_equal(what, known.shape.iter().product(), values.len())?;
    let array: Array = match values {
        Elements::Device(array) => array,
        Elements::Host(values) => {
            let device = old.device().without_autodiff();
            Box::new(Native::upload(
                DType::F32,
                &known.shape,
                bytemuck::cast_slice(values),
                &device,
            )?)
        }
    };
    in_place_of(old, array.cast(known.storage)?, &known.shape)
}

/// `array` as a leaf of this shape, with the autodiff of `old`.
pub(crate) fn in_place_of<const D: usize>(
    old: &Tensor<D>,
    array: Array,
    shape: &[usize],
) -> Result<Tensor<D>> {
    let shape: [usize; D] = shape.try_into().map_err(Error::external)?;
    let new = moved!(floats_of(array)?.reshape(shape), &old.device());
    Ok(leaf(new, old.is_require_grad()))
}
