//! The weights that the engine holds: master weights, their 16-bit copies, and frozen weights.

mod gathered;

use std::ops::Range;
use std::sync::Arc;

use dist_comm::ReduceOp;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Buffer, DType, Init, RandomKey, Result, element_count};

use self::gathered::Gathered;
use crate::device::{
    DeviceBuffer, Transport, View, ViewMut, download_real, with_element, write_real,
};
use crate::layout::{Layout, Part};
use crate::mesh::Mesh;
use crate::stats::Meter;

/// Elements that are loaded at a time. Changing their type takes several copies of them.
const WINDOW: usize = 1 << 21;

/// The weights of one flat.
struct Held<B> {
    /// Which of its elements: all, under ZeRO-3 this rank's shard, or none if its block has them.
    range: Range<usize>,
    master: B,
    /// What the passes read under a 16-bit precision. A frozen flat has only its master.
    working: Option<B>,
}

impl<B: DeviceBuffer> Held<B> {
    fn for_passes(&self) -> &B {
        self.working.as_ref().unwrap_or(&self.master)
    }

    /// A range of the flat, as a range of what is held.
    fn place_of(&self, range: &Range<usize>) -> Range<usize> {
        range.start - self.range.start..range.end - self.range.start
    }
}

pub(crate) struct Store<D: Transport> {
    device: D,
    layout: Arc<Layout>,
    /// One per flat.
    held: Vec<Held<D::Buffer>>,
    /// Under ZeRO-3 alone.
    gathered: Option<Gathered<D>>,
    /// Whether the blocks' copies are known to have these weights. Any change clears it.
    pub(crate) is_copied: bool,
}

impl<D: Transport> Store<D> {
    /// Collective: draws the first weights.
    pub(crate) fn new(mesh: &Mesh, layout: &Arc<Layout>, device: &D) -> Result<Self> {
        let is_sharded = mesh.config.zero == 3;
        let working_type = Some(mesh.config.precision.dtype()).filter(|&dtype| dtype != DType::F32);
        if layout.flats.iter().any(|flat| flat.is_held) {
            mesh.config.precision.check_model::<D::Real>()?;
        }
        let held = layout.flats.iter().map(|flat| {
            let range = match (flat.is_held, is_sharded) {
                (false, _) => 0..0,
                (true, true) => flat.own.clone(),
                (true, false) => 0..flat.len,
            };
            let working_type = working_type.filter(|_| flat.is_held && flat.is_trained());
            let working = working_type.map(|dtype| device.zeros(dtype, range.len())).transpose()?;
            Ok(Held { master: device.zeros(flat.dtype, range.len())?, working, range })
        });
        let mut store = Self {
            device: device.clone(),
            layout: layout.clone(),
            held: held.collect::<Result<_>>()?,
            gathered: is_sharded.then(|| Gathered::new(mesh)),
            is_copied: false,
        };
        store.initialize(mesh).map(|()| store)
    }

    /// Each rank draws its shard and gets the rest, so replicas start equal even if their hosts'
    /// maths libraries round differently.
    fn initialize(&mut self, mesh: &Mesh) -> Result<()> {
        let key = RandomKey::new(mesh.config.seed).named("weights");
        let layout = self.layout.clone();
        let device = self.device.clone();
        for (number, flat) in layout.flats.iter().enumerate().filter(|(_, flat)| flat.is_held) {
            // Zeros take no memory until they are written, which matters if they will be shared.
            let mut inits = flat.members.iter().map(|it| layout.parameters[it.parameter].spec.init);
            if inits.all(|init| init == Init::Constant(0.0)) {
                continue;
            }
            for part in layout.parts(flat, &flat.own) {
                write_real(
                    &device,
                    self.master(number, &flat.own).slice(part.of_range),
                    |values| {
                        part.parameter.initialize(key, part.of_parameter, values);
                        Ok(())
                    },
                )?;
            }
            if self.gathered.is_none() {
                device.all_gather(&mesh.data, self.master(number, &(0..flat.len)), &flat.shards)?;
            }
            self.refresh(number)?;
        }
        Ok(())
    }

    /// A range of a flat's master weights. After changing them, call [`Store::refresh`].
    pub(crate) fn master(&mut self, flat: usize, range: &Range<usize>) -> ViewMut<'_, D::Buffer> {
        let held = &mut self.held[flat];
        let place = held.place_of(range);
        held.master.view_mut().slice(place)
    }

    /// Brings a flat's 16-bit copy up to date.
    pub(crate) fn refresh(&mut self, flat: usize) -> Result<()> {
        self.is_copied = false;
        let Held { master, working, .. } = &mut self.held[flat];
        working
            .as_mut()
            .map_or(Ok(()), |working| self.device.copy(master.view(), working.view_mut()))
    }

    /// Makes `block`'s weights ready for [`Store::of`], and starts on those of `next`. Under ZeRO-3
    /// it is collective.
    pub(crate) fn fetch(&mut self, meter: &Meter, block: usize, next: Option<usize>) -> Result<()> {
        let Self { device, layout, held, gathered, .. } = self;
        gathered.as_mut().map_or(Ok(()), |gathered| {
            meter.wait("gather", || gathered.fetch(device, layout, held, block, next))
        })
    }

    /// Drops what has been fetched, since the weights may change before the next pass.
    pub(crate) fn release(&mut self) {
        self.gathered.iter_mut().for_each(Gathered::release);
    }

    /// One view per parameter of the block last fetched, and `None` for one that the block holds.
    pub(crate) fn of(&self, block: usize) -> impl Iterator<Item = Option<View<'_, D::Buffer>>> {
        self.layout.blocks[block].slots.iter().map(|slot| {
            let flat = slot.flat.filter(|&flat| self.layout.flats[flat].is_held)?;
            let whole = match &self.gathered {
                Some(gathered) => gathered.flat(flat)?,
                None => self.held[flat].for_passes(),
            };
            Some(whole.view().slice(slot.range.clone()))
        })
    }

    /// Collective: the whole of one parameter, on every rank.
    pub(crate) fn assemble(&self, mesh: &Mesh, index: usize) -> Result<Buffer<D::Real>> {
        let parameter = &self.layout.parameters[index];
        let mut whole = Buffer::zeros(element_count(&parameter.spec.shape)?)?;
        let flats =
            self.layout.flats.iter().zip(&self.held).filter(|_| self.layout.speaks_for(parameter));
        for (flat, held) in flats {
            for part in self.layout.parts(flat, &flat.own).filter(|part| part.index == index) {
                let own = held.master.view().slice(held.place_of(&flat.own));
                let values = download_real(&self.device, own.slice(part.of_range))?;
                for run in parameter.runs(part.of_parameter) {
                    whole[run.logical_start..][..run.held.len()].copy_from_slice(&values[run.held]);
                }
            }
        }
        // One rank has each element and the others have zeros, so a sum of the bits loses none.
        mesh.world.all_reduce::<u32>(bytemuck::cast_slice_mut(&mut whole), ReduceOp::Sum)?;
        Ok(whole)
    }

    /// Lets `fill` overwrite each held part of the parameters that are `chosen`, by their numbers.
    pub(crate) fn overwrite(
        &mut self,
        chosen: impl Fn(usize) -> bool,
        mut fill: impl FnMut(&Part<'_>, &mut [D::Real]) -> Result<()>,
    ) -> Result<()> {
        (0..self.held.len()).try_for_each(|flat| self.overwrite_flat(flat, &chosen, &mut fill))
    }

    fn overwrite_flat(
        &mut self,
        number: usize,
        chosen: &impl Fn(usize) -> bool,
        fill: &mut impl FnMut(&Part<'_>, &mut [D::Real]) -> Result<()>,
    ) -> Result<()> {
        self.is_copied = false;
        let Self { device, layout, held, .. } = self;
        let held = &mut held[number];
        for start in held.range.clone().step_by(WINDOW) {
            let window = start..held.range.end.min(start + WINDOW);
            let first = held.place_of(&window).start;
            let parts = layout.parts(&layout.flats[number], &window);
            for part in parts.filter(|part| chosen(part.index) && !part.of_range.is_empty()) {
                let place = first + part.of_range.start..first + part.of_range.end;
                write_real(device, held.master.view_mut().slice(place.clone()), |values| {
                    fill(&part, values)
                })?;
                if let Some(working) = &mut held.working {
                    device.copy(
                        held.master.view().slice(place.clone()),
                        working.view_mut().slice(place),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Collective: loads the `chosen` parameters. Each frozen flat is shared as soon as it is
    /// loaded, so that a host never has more than one of them several times.
    pub(crate) fn load_shared(
        &mut self,
        mesh: &Mesh,
        from: &Restore<'_>,
        chosen: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let host = mesh.data.split(mesh.data.node(), 0)?;
        for number in 0..self.held.len() {
            self.overwrite_flat(number, &chosen, &mut |part, values| {
                part.parameter.load(from, part.of_parameter.clone(), values)
            })?;
            if !self.layout.flats[number].is_trained() && self.gathered.is_none() {
                self.device.share(&host, &mut self.held[number].master)?;
            }
        }
        Ok(())
    }
}

impl<D: Transport> State for Store<D> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        for (flat, held) in
            self.layout.flats.iter().zip(&self.held).filter(|(flat, _)| flat.is_held)
        {
            let save = |to: &mut Snapshot<'a>| {
                self.layout.parts(flat, &held.range).try_for_each(|part| {
                    let view = held.master.view().slice(part.of_range);
                    with_element!(flat.dtype, E => {
                        part.parameter.save::<E>(to, part.of_parameter, self.device.download(view)?)
                    })
                })
            };
            if flat.is_trained() { save(to)? } else { to.constants(save)? }
        }
        Ok(())
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.overwrite(
            |_| true,
            |part, values| part.parameter.load(from, part.of_parameter.clone(), values),
        )
    }
}
