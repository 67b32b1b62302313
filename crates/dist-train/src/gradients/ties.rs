//! The last step of a tied weight's gradient: each use has had its own tree, and their roots are
//! added in the order of the blocks, alike on every pipeline rank that holds the weight.

use std::collections::BTreeSet;

use dist_comm::Group;
use dist_core::{Element, Result};

use super::Sums;
use crate::device::{DeviceBuffer, Transport};
use crate::layout::Layout;

/// Leaves each tied flat's whole gradient in its first use on this rank.
pub(crate) fn add_tied_uses<D: Transport>(
    device: &D,
    pipeline: &Group,
    layout: &Layout,
    sums: &mut Sums<D>,
) -> Result<()> {
    let tied = layout.trained_flats().filter_map(|(_, flat)| {
        let index = flat.members[0].parameter;
        let parameter = &layout.parameters[index];
        let holders = parameter.blocks.iter().map(|&block| layout.blocks[block].pipeline_rank);
        parameter.is_tied().then_some((flat, index as u32, holders))
    });

    // Everything is sent before anything is awaited, so no order of the ties can deadlock.
    let mut sends = Vec::new();
    for (flat, tag, holders) in tied.clone() {
        for peer in holders.filter(|&holder| holder != pipeline.rank()).collect::<BTreeSet<_>>() {
            for &used in &flat.uses {
                sends.push(device.start_send(pipeline, sums.sum(used)?, peer, tag)?);
            }
        }
    }
    for (flat, tag, holders) in tied {
        let first = flat.uses[0];
        let mut local = flat.uses.iter();
        // The sum so far, while it is of roots that come before this rank's first.
        let mut earlier = None::<D::Buffer>;
        for holder in holders {
            let has_begun = local.len() < flat.uses.len();
            match (holder == pipeline.rank()).then(|| local.next()).flatten() {
                // A root may be a model's largest tensor, so it is added where it lies.
                Some(&used) if has_begun => sums.add(first, used)?,
                // Addition commutes, so the bits are those of adding this root to the earlier ones.
                Some(_) => {
                    if let Some(earlier) = earlier.take() {
                        device.add(sums.sum_mut(first)?, earlier.view())?;
                    }
                }
                None => {
                    let mut root = device.scratch(D::Real::DTYPE, flat.updated.len())?;
                    device.recv(pipeline, root.view_mut(), holder, tag)?;
                    match &mut earlier {
                        _ if has_begun => device.add(sums.sum_mut(first)?, root.view())?,
                        Some(earlier) => device.add(earlier.view_mut(), root.view())?,
                        None => earlier = Some(root),
                    }
                }
            }
        }
    }
    sends.into_iter().try_for_each(|wait| wait())
}
