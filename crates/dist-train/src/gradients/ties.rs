//! The last step of a tied weight's gradient: each use has had its own tree, and their roots are
//! added in the order of the blocks, alike on every pipeline rank that holds the weight.

use std::collections::BTreeSet;

use dist_comm::Group;
use dist_core::{Element, Result};

use super::Sums;
use crate::device::{DeviceBuffer, Transport, View};
use crate::layout::{Flat, Layout};

/// Collective: leaves each tied flat's whole gradient in its first use on this rank.
pub(crate) fn add_tied_uses<D: Transport>(
    device: &D,
    pipeline: &Group,
    layout: &Layout,
    sums: &mut Sums<D>,
) -> Result<()> {
    let parameters = layout.parameters.iter().enumerate();
    for (index, parameter) in parameters.filter(|(_, it)| it.is_tied() && it.is_trained()) {
        let holders = parameter.blocks.iter().map(|&block| layout.blocks[block].pipeline_rank);
        let mut flats = layout.trained_flats().map(|(_, flat)| flat);
        let flat = flats.find(|flat| flat.members[0].parameter == index);
        Tie { device, pipeline, holders: holders.collect(), flat }.add_up(sums)?;
    }
    Ok(())
}

/// One tied weight.
struct Tie<'a, D> {
    device: &'a D,
    pipeline: &'a Group,
    /// The pipeline rank of each of its uses in the whole model.
    holders: Vec<usize>,
    /// `None` if this rank is not among them.
    flat: Option<&'a Flat>,
}

impl<D: Transport> Tie<'_, D> {
    fn add_up(&self, sums: &mut Sums<D>) -> Result<()> {
        let uses = self.flat.map_or(&[][..], |flat| &flat.uses);
        let mut local = uses.iter();
        // The sum so far, while it is of roots that come before this rank's first.
        let mut earlier = None::<D::Buffer>;
        for &holder in &self.holders {
            let has_begun = local.len() < uses.len();
            let own = (holder == self.pipeline.rank()).then(|| local.next()).flatten();
            let received = self.pass_on(holder, own.map(|&used| sums.sum(used)).transpose()?)?;
            // Addition commutes, so it does not matter which of two terms takes the sum.
            let term = match (own, received) {
                // A root may be a model's largest tensor, so it is added where it lies.
                (Some(&used), _) if has_begun => {
                    sums.add(uses[0], used)?;
                    None
                }
                (Some(_), _) => earlier.take(),
                (None, root) => root,
            };
            match (term, &mut earlier) {
                (None, _) => {}
                (Some(term), _) if local.len() < uses.len() => {
                    self.device.add(sums.sum_mut(uses[0])?, term.view())?;
                }
                (Some(term), Some(earlier)) => self.device.add(earlier.view_mut(), term.view())?,
                (Some(term), None) => earlier = Some(term),
            }
        }
        Ok(())
    }

    /// Collective: gives the `root` that `holder` has to the other holders, which return it.
    fn pass_on(
        &self,
        holder: usize,
        root: Option<View<'_, D::Buffer>>,
    ) -> Result<Option<D::Buffer>> {
        let Self { device, pipeline, .. } = self;
        let len = self.flat.map_or(0, |flat| flat.updated.len());
        let nothing = device.scratch(D::Real::DTYPE, 0)?;
        let sent = root.unwrap_or(nothing.view());
        let only = |rank: usize, len: usize| {
            Vec::from_iter((0..pipeline.size()).map(|other| if other == rank { len } else { 0 }))
        };
        let mut copy = None;
        for &peer in BTreeSet::from_iter(&self.holders).into_iter().filter(|&&it| it != holder) {
            let is_for_this_rank = peer == pipeline.rank();
            let expected = if is_for_this_rank { len } else { 0 };
            let mut received = device.scratch(D::Real::DTYPE, expected)?;
            device.all_to_all(
                pipeline,
                sent.clone(),
                &only(peer, sent.range.len()),
                received.view_mut(),
                &only(holder, expected),
            )?;
            copy = copy.or(is_for_this_rank.then_some(received));
        }
        Ok(copy)
    }
}
