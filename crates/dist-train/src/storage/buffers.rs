//! The tensors of a model that are not floating-point. As with PyTorch's buffers, every rank starts
//! with rank 0's, and a checkpoint has rank 0's.

use std::collections::BTreeMap;

use dist_comm::Group;
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Error, Parameters, Real, Result};

use crate::agreement::same_everywhere;
use crate::layout::parameter_error;

const PREFIX: &str = "buffers";
const RANK_0: Placement = Placement::PerRank(0);

/// Collective.
pub(super) fn start_equal<T: Real>(model: &mut impl Parameters<T>, world: &Group) -> Result<()> {
    // Ranks may visit in different orders, so no collective can run inside a visit.
    let mut all = BTreeMap::new();
    model.visit_buffers(&mut |name, bytes| match all.insert(name.to_owned(), bytes.to_vec()) {
        Some(_) => Err(parameter_error(name, "the model lists it twice")),
        None => Ok(()),
    })?;
    let sizes = all.iter().map(|(name, bytes)| (name.clone(), format!("{} bytes", bytes.len())));
    same_everywhere(world, "buffers", &sizes.collect())?;
    all.values_mut().try_for_each(|bytes| world.broadcast(bytes, 0))?;
    model.visit_buffers(&mut |name, bytes| {
        let first = all.get(name).map_or(&[][..], Vec::as_slice);
        Error::expect_equal(format_args!("bytes of buffer `{name}`"), first.len(), bytes.len())?;
        bytes.copy_from_slice(first);
        Ok(())
    })
}

/// Only rank 0 calls this.
pub(super) fn save<T: Real>(model: &mut impl Parameters<T>, to: &mut Snapshot<'_>) -> Result<()> {
    to.nest(PREFIX, |to| {
        model.visit_buffers(&mut |name, bytes| {
            to.tensor(name, &[bytes.len()], RANK_0, bytes.to_vec())
        })
    })
}

/// A buffer that the checkpoint lacks keeps its bytes, since version 0.1.0 saved none.
pub(super) fn load<T: Real>(model: &mut impl Parameters<T>, from: &Restore<'_>) -> Result<()> {
    let from = from.nest(PREFIX);
    model.visit_buffers(&mut |name, bytes| match from.describe(name)? {
        Some(_) => from.tensor(name, &[bytes.len()], &RANK_0, bytes),
        None => Ok(()),
    })
}
