//! Moving a device's buffers between ranks.

use std::ops::Range;

use dist_comm::{Group, ReduceOp, SumPlan};
use dist_core::{Element, Float, Result, TreeSum};

use super::host::{modify, with_element};
use super::{Device, DeviceBuffer, View, ViewMut};

/// The collectives that move a [`Device`]'s buffers between ranks. They only move them, so the
/// order of additions stays the engine's.
///
/// Every method has a default that goes through the host, on any group, so an empty `impl` is a
/// whole one. A device with links of its own overrides `all_gather` and `all_to_all`. A *shard*
/// is one rank's run of a buffer, and shards lie in the order of the ranks.
pub trait Transport: Device {
    /// Collective: allocates a buffer of `len` zeros that [`Transport::sum`] will be called on in
    /// `group`.
    fn sum_buffer(&self, group: &Group, len: usize) -> Result<Self::Buffer> {
        let _ = group;
        self.zeros(Self::Real::DTYPE, len)
    }

    /// Collective: lets the ranks of `group`, which are on one host, keep one copy of a buffer
    /// that is not expected to change. A later write must still affect the writer's alone.
    fn share(&self, group: &Group, buffer: &mut Self::Buffer) -> Result<()> {
        let _ = (group, buffer);
        Ok(())
    }

    /// Collective: fills in the other ranks' shards of `all`, which have these `lengths`.
    fn all_gather(
        &self,
        group: &Group,
        all: ViewMut<'_, Self::Buffer>,
        lengths: &[usize],
    ) -> Result<()> {
        all_gather_through_host(self, group, all, lengths)
    }

    /// Collective: sends shard `r` of `sent` to rank `r`, and fills shard `r` of `received` from
    /// it.
    fn all_to_all(
        &self,
        group: &Group,
        sent: View<'_, Self::Buffer>,
        sent_lengths: &[usize],
        received: ViewMut<'_, Self::Buffer>,
        received_lengths: &[usize],
    ) -> Result<()> {
        all_to_all_through_host(self, group, sent, sent_lengths, received, received_lengths)
    }

    /// Collective: sums all ranks' terms, `first` and then `rest`, into `first` in the order of
    /// `plan`, as [`Group::ordered_sum`] does. Given the lengths of `shards`, each rank gets only
    /// its shard of the sum, as from [`Group::ordered_reduce_scatter`]. The leaves of `plan` lie in
    /// the order of the ranks.
    ///
    /// By default each rank receives its shard of every term, and adds them on the device.
    fn sum(
        &self,
        group: &Group,
        plan: &SumPlan,
        first: ViewMut<'_, Self::Buffer>,
        rest: &[View<'_, Self::Buffer>],
        shards: Option<&[usize]>,
    ) -> Result<()> {
        sum_by_all_to_all(self, group, plan, first, rest, shards)
    }

    /// Collective: replaces `values` with their sum over the ranks, added in any order that gives
    /// every rank the same bits. Only [`unordered_sum`](crate::Config::unordered_sum) uses it.
    fn sum_in_any_order(&self, group: &Group, values: ViewMut<'_, Self::Buffer>) -> Result<()> {
        if group.size() == 1 {
            return Ok(());
        }
        modify(self, values, |values: &mut [Self::Real]| {
            Ok(group.all_reduce(values, ReduceOp::Sum)?)
        })
    }
}

pub(super) fn shard(lengths: &[usize], rank: usize) -> Range<usize> {
    let start: usize = lengths[..rank].iter().sum();
    start..start + lengths[rank]
}

/// The default of [`Transport::all_gather`].
pub(super) fn all_gather_through_host<D: Device>(
    device: &D,
    group: &Group,
    all: ViewMut<'_, D::Buffer>,
    lengths: &[usize],
) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    with_element!(all.buffer.dtype(), E => all_gather_as::<_, E>(device, group, all, lengths))
}

fn all_gather_as<D: Device, E: Float>(
    device: &D,
    group: &Group,
    mut all: ViewMut<'_, D::Buffer>,
    lengths: &[usize],
) -> Result<()> {
    if let Some(values) = device.in_place::<E>(all.buffer) {
        return Ok(group.all_gather_in_place(&mut values[all.range], lengths)?);
    }
    let own = shard(lengths, group.rank());
    let mut values = device.host_buffers().take::<E>(all.range.len())?;
    values[own.clone()].copy_from_slice(&device.download(all.view().slice(own.clone()))?);
    group.all_gather_in_place(&mut values, lengths)?;
    for others in [0..own.start, own.end..values.len()] {
        device.upload(&values[others.clone()], all.reborrow().slice(others))?;
    }
    Ok(())
}

/// The default of [`Transport::all_to_all`]. A rank's shard for itself never leaves its device.
pub(super) fn all_to_all_through_host<D: Device>(
    device: &D,
    group: &Group,
    sent: View<'_, D::Buffer>,
    sent_lengths: &[usize],
    mut received: ViewMut<'_, D::Buffer>,
    received_lengths: &[usize],
) -> Result<()> {
    if group.size() == 1 {
        return device.copy(sent, received);
    }
    if let Some(all) = device.in_place::<D::Real>(received.buffer) {
        let sent = device.download(sent)?;
        let received = &mut all[received.range];
        return Ok(group.all_to_all_uneven(&sent, sent_lengths, received, received_lengths)?);
    }
    let kept = shard(sent_lengths, group.rank());
    let place = shard(received_lengths, group.rank());
    let before = device.download::<D::Real>(sent.slice(0..kept.start))?;
    let after = device.download(sent.slice(kept.end..sent.range.len()))?;
    let len = received.range.len();
    let mut arrived = device.host_buffers().take::<D::Real>(len - place.len())?;
    let [sent_lengths, received_lengths] = [sent_lengths, received_lengths].map(|lengths| {
        let mut to_others = lengths.to_vec();
        to_others[group.rank()] = 0;
        to_others
    });
    let leaving = [before, after].concat();
    group.all_to_all_uneven(&leaving, &sent_lengths, &mut arrived, &received_lengths)?;
    device.upload(&arrived[..place.start], received.reborrow().slice(0..place.start))?;
    device.upload(&arrived[place.start..], received.reborrow().slice(place.end..len))?;
    device.copy(sent.slice(kept), received.slice(place))
}

/// The default of [`Transport::sum`].
pub(super) fn sum_by_all_to_all<D: Transport>(
    device: &D,
    group: &Group,
    plan: &SumPlan,
    mut first: ViewMut<'_, D::Buffer>,
    rest: &[View<'_, D::Buffer>],
    shards: Option<&[usize]>,
) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    let edge = |rank: usize| first.range.len() * rank / group.size();
    let even: Vec<_> = (0..group.size()).map(|rank| edge(rank + 1) - edge(rank)).collect();
    let lengths = shards.unwrap_or(&even);
    let terms: Vec<_> = std::iter::once(first.view()).chain(rest.iter().cloned()).collect();
    let sum = sum_own_shard(device, group, plan, &terms, lengths)?;
    let own = shard(lengths, group.rank());
    device.copy(sum.view().slice(0..own.len()), first.reborrow().slice(own))?;
    if shards.is_some() { Ok(()) } else { device.all_gather(group, first, lengths) }
}

/// Collective: a buffer that starts with this rank's shard of the sum of all ranks' `terms`.
fn sum_own_shard<D: Transport>(
    device: &D,
    group: &Group,
    plan: &SumPlan,
    terms: &[View<'_, D::Buffer>],
    lengths: &[usize],
) -> Result<D::Buffer> {
    let ranks = 0..group.size();
    let len = lengths[group.rank()];
    let count_of = |rank: usize| plan.subtrees(rank).len();
    let mut received =
        device.scratch(D::Real::DTYPE, ranks.clone().map(count_of).sum::<usize>() * len)?;

    // Every rank's first term arrives, then every rank's second, and so on.
    let mut arrived = Vec::new();
    let nothing = vec![0; group.size()];
    for level in 0..ranks.clone().map(count_of).max().unwrap_or(0) {
        let start = arrived.len() * len;
        let mut expected = nothing.clone();
        for rank in ranks.clone().filter(|&rank| level < count_of(rank)) {
            expected[rank] = len;
            arrived.push((plan.subtrees(rank)[level], arrived.len() * len));
        }
        let (sent, sent_lengths) = match level < count_of(group.rank()) {
            true => (terms[level].clone(), lengths),
            false => (terms[0].slice(0..0), &nothing[..]),
        };
        let place = received.view_mut().slice(start..arrived.len() * len);
        device.all_to_all(group, sent, sent_lengths, place, &expected)?;
    }

    // Each sum replaces its left term, so the root ends where the first term lay.
    arrived.sort_by_key(|(subtree, _)| subtree.leaves().start);
    let mut sum = TreeSum::new(arrived.last().map_or(0, |(subtree, _)| subtree.leaves().end));
    for (subtree, start) in arrived {
        sum.push(subtree, start, |left, right| {
            device.add_within(received.view_mut().slice(left..left + len), right..right + len)?;
            Ok(left)
        })?;
    }
    Ok(received)
}
