//! Under ZeRO-3, the whole weights of the block at work, and those of the next on their way.

use std::sync::Arc;

use dist_comm::Group;
use dist_core::Result;

use super::Held;
use crate::background::Background;
use crate::device::{DeviceBuffer, Transport};
use crate::layout::Layout;
use crate::mesh::Mesh;

/// A block's flats, each with its number, in the type that the passes read.
type Flats<B> = Vec<(usize, B)>;

pub(super) struct Gathered<D: Transport> {
    group: Group,
    overlaps: bool,
    /// Each with the number of its block.
    current: Option<(usize, Flats<D::Buffer>)>,
    next: Option<(usize, Background<Flats<D::Buffer>>)>,
}

impl<D: Transport> Gathered<D> {
    pub(super) fn new(mesh: &Mesh) -> Self {
        Self { group: mesh.data.clone(), overlaps: mesh.config.overlap, current: None, next: None }
    }

    /// Collective: gathers `block`, unless it is still here from the pass before, and starts on
    /// `next`.
    pub(super) fn fetch(
        &mut self,
        device: &D,
        layout: &Arc<Layout>,
        held: &[Held<D::Buffer>],
        block: usize,
        next: Option<usize>,
    ) -> Result<()> {
        if self.current.as_ref().is_none_or(|(current, _)| *current != block) {
            self.current = None;
            let started = match self.next.take() {
                Some((coming, started)) if coming == block => started,
                _ => self.start(device, layout, held, block)?,
            };
            self.current = Some((block, started.wait()?));
        }
        if let Some(next) = next.filter(|_| self.overlaps) {
            self.next = Some((next, self.start(device, layout, held, next)?));
        }
        Ok(())
    }

    fn start(
        &self,
        device: &D,
        layout: &Arc<Layout>,
        held: &[Held<D::Buffer>],
        block: usize,
    ) -> Result<Background<Flats<D::Buffer>>> {
        let mut flats: Flats<D::Buffer> = Vec::new();
        for number in layout.blocks[block].slots.iter().filter_map(|slot| slot.flat) {
            if flats.iter().all(|(known, _)| *known != number) {
                let shard = held[number].for_passes();
                let mut whole = device.scratch(shard.dtype(), layout.flats[number].len)?;
                device.copy(shard.view(), whole.view_mut().slice(held[number].range.clone()))?;
                flats.push((number, whole));
            }
        }
        let layout = layout.clone();
        Ok(Background::start(device, &self.group, flats, move |device, group, flats| {
            flats.iter_mut().try_for_each(|(number, whole)| {
                device.all_gather(group, whole.view_mut(), &layout.flats[*number].shards)
            })
        }))
    }

    /// A flat of the block last fetched.
    pub(super) fn flat(&self, number: usize) -> Option<&D::Buffer> {
        let (_, flats) = self.current.as_ref()?;
        flats.iter().find(|(known, _)| *known == number).map(|(_, whole)| whole)
    }

    pub(super) fn release(&mut self) {
        self.current = None;
        self.next = None;
    }
}
