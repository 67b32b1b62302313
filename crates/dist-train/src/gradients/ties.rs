//! The last step of a tied weight's gradient: each use has had its own tree, and their roots are
//! added in the order of the layers, alike on every pipeline rank that holds the weight.

use std::collections::BTreeSet;

use dist_comm::Group;
use dist_core::{Buffer, BufferPool, Real, Result, kernels};

use super::Gradients;
use crate::layout::Layout;

/// Leaves each tied segment's whole gradient in its first use on this rank.
pub(crate) fn add_tied_uses<T: Real>(
    pipeline: &Group,
    layout: &Layout,
    pool: &BufferPool,
    gradients: &mut Gradients<T>,
) -> Result<()> {
    let tied =
        layout.segments.iter().filter(|segment| !segment.uses.is_empty()).filter_map(|segment| {
            let index = segment.members[0].parameter;
            let holders =
                layout.parameters[index].layers.iter().map(|&layer| layout.layer_ranks[layer]);
            layout.parameters[index].is_tied().then_some((segment, index as u32, holders))
        });
    let copy = |gradients: &mut Gradients<T>, used: usize| -> Result<Buffer<T>> {
        let root = gradients.sum(used)?;
        let mut copy = pool.take(root.len())?;
        copy.copy_from_slice(root);
        Ok(copy)
    };

    // Everything is sent before anything is awaited, so no order of the ties can deadlock.
    let mut sends = Vec::new();
    for (segment, tag, holders) in tied.clone() {
        let peers: BTreeSet<_> = holders.filter(|&holder| holder != pipeline.rank()).collect();
        for (&peer, &used) in
            peers.iter().flat_map(|peer| segment.uses.iter().map(move |used| (peer, used)))
        {
            sends.push(pipeline.start_send(copy(gradients, used)?, peer, tag));
        }
    }
    for (segment, tag, holders) in tied {
        let (first, mut local) = (segment.uses[0], segment.uses.iter());
        // The sum so far, while it is of roots that come before this rank's first.
        let mut earlier = None::<Buffer<T>>;
        for holder in holders {
            let begun = local.len() < segment.uses.len();
            match (holder == pipeline.rank()).then(|| local.next()).flatten() {
                // A root may be a model's largest tensor, so it is added where it lies.
                Some(&used) if begun => gradients.add(first, used)?,
                // Addition commutes, so the bits are those of adding this root to the earlier ones.
                Some(_) => {
                    if let Some(earlier) = earlier.take() {
                        kernels::add(gradients.sum(first)?, &earlier);
                    }
                }
                None => {
                    let root = pipeline
                        .start_recv(pool.take(segment.updated.len())?, holder, tag)
                        .wait()?;
                    match &mut earlier {
                        _ if begun => kernels::add(gradients.sum(first)?, &root),
                        Some(earlier) => kernels::add(earlier, &root),
                        None => earlier = Some(root),
                    }
                }
            }
        }
    }
    sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?))
}
