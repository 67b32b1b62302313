//! The device of a model that keeps its own storage: the host's memory, or a framework's
//! accelerator. Which one is known only when the model is at hand.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::Ordering;

use dist_comm::{Group, SumPlan};
use dist_core::device::{Array, Links, Value};
use dist_core::{BufferPool, DType, Error, Float, Parameters, Real, Result, Tensor};

use super::arrays::{ArrayBuffer, Arrays, array_rule};
use super::transport::{
    all_gather_through_host, all_to_all_through_host, shard, sum_by_all_to_all,
};
use super::{Cpu, CpuBuffer, Device, DeviceBuffer, Transport, View, ViewMut};
use crate::rules::{Update, UpdateRule};

#[derive(Clone)]
pub(crate) struct ModelDevice<T = f32> {
    host: Cpu<T>,
    /// If the buffers are on an accelerator.
    arrays: Option<Arrays>,
}

#[derive(Debug)]
pub(crate) enum ModelBuffer {
    Host(CpuBuffer),
    Device(ArrayBuffer),
}

impl ModelBuffer {
    /// A buffer on an array of one axis.
    pub(crate) fn of(array: Array) -> Self {
        Self::Device(ArrayBuffer::of(array))
    }

    /// Its array, if it is on an accelerator and has elements.
    pub(crate) fn array(&mut self) -> Option<&mut Array> {
        match self {
            Self::Host(_) => None,
            Self::Device(buffer) => buffer.array.as_mut(),
        }
    }
}

impl DeviceBuffer for ModelBuffer {
    fn dtype(&self) -> DType {
        match self {
            Self::Host(buffer) => buffer.dtype(),
            Self::Device(buffer) => buffer.dtype,
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Host(buffer) => buffer.len(),
            Self::Device(buffer) => buffer.array.as_ref().map_or(0, |array| array.len()),
        }
    }
}

/// The two ways to open a view, of which a device only ever takes its own.
macro_rules! open_views {
    ($view:ident) => {
        impl<'a> $view<'a, ModelBuffer> {
            pub(crate) fn on_host(self) -> $view<'a, CpuBuffer> {
                let ModelBuffer::Host(buffer) = self.buffer else { unreachable!("{MIXED}") };
                $view { buffer, range: self.range }
            }

            fn on_device(self) -> $view<'a, ArrayBuffer> {
                let ModelBuffer::Device(buffer) = self.buffer else { unreachable!("{MIXED}") };
                $view { buffer, range: self.range }
            }
        }
    };
}
const MIXED: &str = "all the buffers of a device are of one kind";
open_views!(View);
open_views!(ViewMut);

impl View<'_, ModelBuffer> {
    /// The elements as an array, if they are on an accelerator and there are any.
    pub(crate) fn array(&self) -> Result<Option<Array>> {
        match self.buffer {
            ModelBuffer::Host(_) => Ok(None),
            ModelBuffer::Device(_) => self.clone().on_device().array(),
        }
    }
}

impl<T: Real> ModelDevice<T> {
    pub(crate) fn of(model: &mut impl Parameters<T>) -> Result<Self> {
        let accelerator = model.on_device().map(|model| model.accelerator());
        if accelerator.is_some() {
            Error::expect_equal("type that a model on a device computes in", DType::F32, T::DTYPE)?;
        }
        let arrays =
            accelerator.map(|accelerator| Arrays { accelerator, downloaded: <_>::default() });
        Ok(Self { host: Cpu::default(), arrays })
    }

    pub(crate) fn is_accelerator(&self) -> bool {
        self.arrays.is_some()
    }

    /// The bytes that have come from the accelerator so far.
    pub(crate) fn downloaded_bytes(&self) -> u64 {
        self.arrays.as_ref().map_or(0, |arrays| arrays.downloaded.load(Ordering::Relaxed))
    }

    /// Counts bytes that have come from the accelerator in another way than a download.
    pub(crate) fn count_download(&self, bytes: usize) {
        self.arrays.iter().for_each(|arrays| arrays.count(bytes));
    }

    fn links(&self, group: &Group) -> Result<Option<(&Arrays, Box<dyn Links>)>> {
        let Some(arrays) = self.arrays.as_ref().filter(|_| group.size() > 1) else {
            return Ok(None);
        };
        Ok(arrays.accelerator.links(group)?.map(|links| (arrays, links)))
    }
}

impl<T: Real> Device for ModelDevice<T> {
    type Real = T;
    type Buffer = ModelBuffer;
    type Tensor = Value;

    fn zeros(&self, dtype: DType, len: usize) -> Result<ModelBuffer> {
        match &self.arrays {
            None => self.host.zeros(dtype, len).map(ModelBuffer::Host),
            Some(arrays) => arrays.zeros(dtype, len).map(ModelBuffer::Device),
        }
    }

    fn scratch(&self, dtype: DType, len: usize) -> Result<ModelBuffer> {
        match &self.arrays {
            None => self.host.scratch(dtype, len).map(ModelBuffer::Host),
            Some(_) => self.zeros(dtype, len),
        }
    }

    fn copy(&self, from: View<'_, ModelBuffer>, to: ViewMut<'_, ModelBuffer>) -> Result<()> {
        match &self.arrays {
            None => self.host.copy(from.on_host(), to.on_host()),
            Some(_) => from.array()?.map_or(Ok(()), |from| to.on_device().write(|| Ok(from))),
        }
    }

    fn clear(&self, values: ViewMut<'_, ModelBuffer>) -> Result<()> {
        match &self.arrays {
            None => self.host.clear(values.on_host()),
            Some(arrays) => arrays.clear(values.on_device()),
        }
    }

    fn add(&self, sum: ViewMut<'_, ModelBuffer>, term: View<'_, ModelBuffer>) -> Result<()> {
        match &self.arrays {
            None => self.host.add(sum.on_host(), term.on_host()),
            Some(_) => add_array(sum, term.array()?),
        }
    }

    fn add_within(&self, sum: ViewMut<'_, ModelBuffer>, term: Range<usize>) -> Result<()> {
        if self.arrays.is_none() {
            return self.host.add_within(sum.on_host(), term);
        }
        let term = sum.buffer.view().slice(term).array()?;
        add_array(sum, term)
    }

    fn sum_squares(
        &self,
        views: &[View<'_, ModelBuffer>],
        run: usize,
        each: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let views = views.iter().cloned();
        match &self.arrays {
            None => self.host.sum_squares(&Vec::from_iter(views.map(View::on_host)), run, each),
            Some(arrays) => {
                arrays.sum_squares(&Vec::from_iter(views.map(View::on_device)), run, each)
            }
        }
    }

    fn download<'a, E: Float>(&self, from: View<'a, ModelBuffer>) -> Result<Cow<'a, [E]>> {
        match &self.arrays {
            None => self.host.download(from.on_host()),
            Some(arrays) => arrays.download(from.on_device()),
        }
    }

    fn upload<E: Float>(&self, values: &[E], to: ViewMut<'_, ModelBuffer>) -> Result<()> {
        match &self.arrays {
            None => self.host.upload(values, to.on_host()),
            Some(arrays) => to.on_device().write(|| arrays.upload(values)),
        }
    }

    fn in_place<'a, E: Float>(&self, buffer: &'a mut ModelBuffer) -> Option<&'a mut [E]> {
        match buffer {
            ModelBuffer::Host(buffer) => self.host.in_place(buffer),
            ModelBuffer::Device(_) => None,
        }
    }

    fn update(
        &self,
        rule: &dyn UpdateRule<T>,
        update: &Update<'_>,
        weights: ViewMut<'_, ModelBuffer>,
        gradient_factor: f64,
        gradient: View<'_, ModelBuffer>,
        state: &mut [ModelBuffer],
    ) -> Result<()> {
        let Some((summed, apply)) = gradient.array()?.zip(array_rule(rule, update)) else {
            return self.update_on_host(rule, update, weights, gradient_factor, gradient, state);
        };
        let Some(old) = weights.view().array()? else { return Ok(()) };
        let mut state = Vec::from_iter(state.iter_mut().filter_map(ModelBuffer::array));
        let new = apply(old, summed.scale(gradient_factor)?, &mut state)?;
        weights.on_device().write(|| Ok(new))
    }

    fn duplicate(&self, value: &Value) -> Result<Value> {
        value.duplicate(self.host_buffers())
    }

    fn tensor_bytes(&self, value: &Value) -> usize {
        value.shape().iter().product::<usize>() * value.dtype().size()
    }

    fn download_tensor(&self, value: Value) -> Result<Tensor> {
        if let Value::Device(array) = &value {
            self.count_download(array.bytes());
        }
        value.into_host(self.host_buffers())
    }

    /// The segment that gets it knows its device, and uploads it.
    fn upload_tensor(&self, tensor: Tensor) -> Result<Value> {
        Ok(Value::Host(tensor))
    }

    fn host_buffers(&self) -> &BufferPool {
        self.host.host_buffers()
    }

    fn fence(&self) -> Result<()> {
        self.arrays.as_ref().map_or(Ok(()), |arrays| arrays.accelerator.fence())
    }
}

fn add_array(sum: ViewMut<'_, ModelBuffer>, term: Option<Array>) -> Result<()> {
    let Some((old, term)) = sum.view().array()?.zip(term) else { return Ok(()) };
    sum.on_device().write(|| old.plus(term))
}

/// The elements, or one that is not used if there are none.
fn array_or_placeholder(arrays: &Arrays, view: &View<'_, ModelBuffer>) -> Result<Array> {
    view.array()?.map_or_else(|| arrays.accelerator.zeros(view.buffer.dtype(), 1), Ok)
}

impl<T: Real> Transport for ModelDevice<T> {
    fn sum_buffer(&self, group: &Group, len: usize) -> Result<ModelBuffer> {
        match &self.arrays {
            None => self.host.sum_buffer(group, len).map(ModelBuffer::Host),
            Some(_) => self.zeros(T::DTYPE, len),
        }
    }

    fn all_gather(
        &self,
        group: &Group,
        all: ViewMut<'_, ModelBuffer>,
        lengths: &[usize],
    ) -> Result<()> {
        let Some((arrays, links)) = self.links(group)? else {
            return all_gather_through_host(self, group, all, lengths);
        };
        let own = array_or_placeholder(arrays, &all.view().slice(shard(lengths, group.rank())))?;
        let gathered = links.all_gather(own, lengths)?;
        all.on_device().write(|| Ok(gathered))
    }

    fn all_to_all(
        &self,
        group: &Group,
        sent: View<'_, ModelBuffer>,
        sent_lengths: &[usize],
        received: ViewMut<'_, ModelBuffer>,
        received_lengths: &[usize],
    ) -> Result<()> {
        let Some((arrays, links)) = self.links(group)? else {
            return all_to_all_through_host(
                self,
                group,
                sent,
                sent_lengths,
                received,
                received_lengths,
            );
        };
        let sent = array_or_placeholder(arrays, &sent)?;
        let arrived = links.all_to_all(sent, sent_lengths, received_lengths)?;
        received.on_device().write(|| Ok(arrived))
    }

    fn sum(
        &self,
        group: &Group,
        plan: &SumPlan,
        first: ViewMut<'_, ModelBuffer>,
        rest: &[View<'_, ModelBuffer>],
        shards: Option<&[usize]>,
    ) -> Result<()> {
        if self.arrays.is_some() {
            return sum_by_all_to_all(self, group, plan, first, rest, shards);
        }
        let rest = Vec::from_iter(rest.iter().cloned().map(View::on_host));
        self.host.sum(group, plan, first.on_host(), &rest, shards)
    }

    fn sum_in_any_order(&self, group: &Group, values: ViewMut<'_, ModelBuffer>) -> Result<()> {
        if self.arrays.is_none() {
            return self.host.sum_in_any_order(group, values.on_host());
        }
        // One order is as good as any, and this one stays on the device.
        let one_leaf_each = Vec::from_iter((0..group.size()).map(|rank| rank..rank + 1));
        self.sum(group, &SumPlan::new(&one_leaf_each)?, values, &[], None)
    }
}
