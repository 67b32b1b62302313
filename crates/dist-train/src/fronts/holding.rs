//! Who holds the weights of a model in segments: the model, the engine, or a segment for one pass.

use std::collections::{BTreeMap, BTreeSet};

use dist_core::{Parameters, Result, Role};

use super::repeats::Repeats;
use super::segment::{DeviceSegment, WeightCopy};
use super::segment_block::SegmentBlock;
use crate::config::Config;
use crate::engine::Holding;
use crate::layout::parameter_error;
use crate::storage::{STATISTICS, Storage, WEIGHTS};

/// Which weights are left to the model. The engine holds the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ModelKeeps {
    /// It has released them all.
    Nothing,
    /// It has been given them all back, until the next pass.
    Returned,
    /// It has them all, but only the frozen ones count.
    Frozen,
    /// It has them all, and none counts.
    Copies,
}

/// A block for each segment. Together they must declare every weight.
pub(super) fn blocks<M: Parameters>(
    config: &Config,
    storage: &Storage<M, f32>,
    segments: Vec<Box<dyn DeviceSegment>>,
    keeps: ModelKeeps,
) -> Result<Vec<SegmentBlock>> {
    let known: BTreeMap<_, _> =
        storage.entries(WEIGHTS).map(|entry| (&entry.spec.name, entry)).collect();
    let mut unused: BTreeSet<_> = known.keys().copied().collect();
    // A second forward pass would move running statistics again.
    let can_recompute = storage.entries(STATISTICS).next().is_none();
    let mut blocks = Vec::new();
    for (index, mut segment) in segments.into_iter().enumerate() {
        let entries = segment.weight_names().into_iter().map(|name| {
            unused.remove(&name);
            let unknown = || {
                parameter_error(
                    &name,
                    format_args!("segment {index} names it, but the model has no such weight"),
                )
            };
            known.get(&name).copied().ok_or_else(unknown)
        });
        let entries = entries.collect::<Result<Vec<_>>>()?;
        segment.set_trained(&Vec::from_iter(entries.iter().map(|it| it.role != Role::Frozen)));
        let specs =
            entries.iter().map(|it| it.spec.clone().with_frozen_storage(it.dtype)).collect();
        let copy = segment.weight_copy();
        let is_borrowed = keeps == ModelKeeps::Returned
            && config.zero == 3
            && (copy == WeightCopy::Refillable || copy == WeightCopy::Releasable && can_recompute);
        let holding = match keeps {
            ModelKeeps::Frozen => Holding::CopiedIfTrained,
            _ if is_borrowed => Holding::Borrowed,
            _ => Holding::Copied,
        };
        let is_recomputed = config.recompute || is_borrowed && copy == WeightCopy::Releasable;
        let is_on_accelerator = storage.device.is_accelerator() || segment.is_on_accelerator();
        let repeats = is_recomputed.then(|| Repeats::new(is_on_accelerator));
        blocks.push(SegmentBlock {
            segment,
            device: storage.device.clone(),
            index,
            specs,
            holding,
            precision: config.precision,
            repeats,
            is_on_accelerator,
        });
    }
    unused.first().map_or(Ok(blocks), |name| Err(parameter_error(name, "no segment has it")))
}
