//! Lends a module's floating-point parameters to a trainer, which may change them.

use std::any::Any;
use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::prelude::Tensor;
use dist_core::device::ArrayVisitor;
use dist_core::{Parameter, Result, Role, Visitor};

use crate::array::Native;
use crate::table::{Known, storage_of};
use crate::{host, weights};

/// What is known of a parameter, if this visit is for it.
type Chosen<'a> = &'a dyn Fn(ParamId) -> Option<&'a Known>;

pub(crate) enum Borrower<'a, 'b> {
    OnHost(Visitor<'a>),
    OnDevice(ArrayVisitor<'b>),
}

/// Returns the module with what `borrower` left in its parameters, after an error too.
pub(crate) fn lend<M: Module>(
    module: M,
    chosen: Chosen<'_>,
    borrower: Borrower<'_, '_>,
) -> (M, Result<()>) {
    let mut untie = Untie { chosen, seen: HashSet::new() };
    let mut lender = Lender { chosen, borrower, done: HashMap::new(), outcome: Ok(()) };
    (module.map(&mut untie).map(&mut lender), lender.outcome)
}

/// Takes a tied weight's tensor from all its uses but the first, so that lending it needs no copy.
struct Untie<'a> {
    chosen: Chosen<'a>,
    seen: HashSet<ParamId>,
}

impl ModuleMapper for Untie<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // The clones of a running statistic are one cell.
        let is_weight = (self.chosen)(param.id).is_some_and(|it| it.role != Role::Statistic);
        match is_weight && !self.seen.insert(param.id) {
            true => param.map(|tensor| host::stand_in(&tensor.device())),
            false => param,
        }
    }
}

struct Lender<'a, 'b, 'c> {
    chosen: Chosen<'a>,
    borrower: Borrower<'b, 'c>,
    /// The new tensor of each parameter so far, which its other uses get too if it is tied.
    done: HashMap<ParamId, Box<dyn Any>>,
    outcome: Result<()>,
}

impl Borrower<'_, '_> {
    /// Returns the tensor as the borrower has left it, after an error too.
    fn borrow<const D: usize>(
        &mut self,
        known: &Known,
        tensor: Tensor<D>,
    ) -> (Tensor<D>, Result<()>) {
        let shape = tensor.dims();
        let storage = storage_of(&known.name, tensor.dtype());
        match (self, storage) {
            (_, Err(error)) => (tensor, Err(error)),
            (Self::OnHost(visitor), Ok(storage)) => host::lend(tensor, &mut |values| {
                let parameter = Parameter::new(&known.name, &shape, values);
                visitor(parameter.with_role(known.role).with_storage(storage))
            }),
            (Self::OnDevice(visitor), Ok(_)) => {
                let changed = Native::float(tensor.clone()).and_then(|array| {
                    let mut array = array.flatten()?;
                    visitor(&known.name, &mut array)?;
                    weights::in_place_of(&tensor, array, &shape)
                });
                changed.map_or_else(|error| (tensor, Err(error)), |changed| (changed, Ok(())))
            }
        }
    }
}

impl ModuleMapper for Lender<'_, '_, '_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if let Some(tied) = self.done.get(&id).and_then(|done| done.downcast_ref::<Tensor<D>>()) {
            return param.map(|_| tied.clone());
        }
        let Some(known) = (self.chosen)(id) else { return param };
        param.map(|mut tensor| {
            if self.outcome.is_ok() {
                (tensor, self.outcome) = self.borrower.borrow(known, tensor);
            }
            self.done.insert(id, Box::new(tensor.clone()));
            tensor
        })
    }
}
