//! Runs several collectives of one kind as one.
//!
//! A buffer has either one *block*, or one per rank. The fused buffer's block `r` is every part's
//! block `r`, one after another, so one packing serves all the collectives.

use std::any::Any;
use std::fmt;

use crossbeam_channel::Sender;
use dist_core::{DType, Number};

use super::Operation;
use crate::{Error, Group, Result};

/// A queued operation, with its element type erased.
pub(super) struct Part {
    operation: Operation,
    dtype: DType,
    len: usize,
    slot: Box<dyn Any + Send>,
    run: fn(&Group, Operation, Vec<&mut Part>) -> Result<()>,
}

struct Slot<T> {
    data: Vec<T>,
    result: Sender<Vec<T>>,
}

impl Part {
    pub(super) fn new<T: Number>(
        operation: Operation,
        data: Vec<T>,
        result: Sender<Vec<T>>,
    ) -> Self {
        let (len, slot) = (data.len(), Box::new(Slot { data, result }));
        Self { operation, dtype: T::DTYPE, len, slot, run: run_typed::<T> }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (self.operation, self.dtype) == (other.operation, other.dtype)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {} x {}", self.operation, self.dtype, self.len)
    }
}

/// `parts` are all alike.
pub(super) fn run(group: &Group, parts: Vec<&mut Part>) -> Result<()> {
    let Some(first) = parts.first() else { return Ok(()) };
    (first.run)(group, first.operation, parts)
}

fn run_typed<T: Number>(group: &Group, operation: Operation, parts: Vec<&mut Part>) -> Result<()> {
    use Operation::{AllToAll, ReduceScatter, Scatter};
    let takes_shares = matches!(operation, ReduceScatter { .. } | Scatter { .. } | AllToAll);
    let blocks = if takes_shares { group.size() } else { 1 };
    if let Some(part) = parts.iter().find(|part| !part.len.is_multiple_of(blocks)) {
        return Err(Error::invalid(part, format_args!("that is not {blocks} equal shares")));
    }
    let widths: Vec<_> = parts.iter().map(|part| part.len / blocks).collect();
    let slots = parts.into_iter().filter_map(|part| part.slot.downcast_mut::<Slot<T>>());
    let mut slots: Vec<_> = slots.collect();
    if let [slot] = &mut slots[..] {
        _ = slot.result.send(call(group, operation, std::mem::take(&mut slot.data))?);
        return Ok(());
    }

    let fused_width: usize = widths.iter().sum();
    let mut input = Vec::with_capacity(fused_width * blocks);
    for block in 0..blocks {
        for (slot, &width) in slots.iter().zip(&widths) {
            input.extend_from_slice(&slot.data[block * width..][..width]);
        }
    }
    let output = call(group, operation, input)?;
    let mut offset = 0;
    for (slot, width) in slots.into_iter().zip(widths) {
        let mut result = std::mem::take(&mut slot.data);
        result.clear();
        for block in output.chunks(fused_width.max(1)) {
            result.extend_from_slice(&block[offset..][..width]);
        }
        offset += width;
        _ = slot.result.send(result);
    }
    Ok(())
}

fn call<T: Number>(group: &Group, operation: Operation, mut data: Vec<T>) -> Result<Vec<T>> {
    let (len, size) = (data.len(), group.size());
    let filled = |len, fill: &dyn Fn(&mut [T]) -> Result<()>| {
        let mut output = vec![T::default(); len];
        fill(&mut output).map(|()| output)
    };
    match operation {
        Operation::AllReduce { op } => group.all_reduce(&mut data, op).map(|()| data),
        Operation::Reduce { op, root } => group.reduce(&mut data, op, root).map(|()| data),
        Operation::Broadcast { root } => group.broadcast(&mut data, root).map(|()| data),
        Operation::AllGather => filled(len * size, &|all| group.all_gather(&data, all)),
        Operation::ReduceScatter { op } => {
            filled(len / size, &|mine| group.reduce_scatter(&data, mine, op))
        }
        Operation::Gather { root } => {
            let len = if group.rank() == root { len * size } else { 0 };
            filled(len, &|all| group.gather(&data, all, root))
        }
        Operation::Scatter { root } => filled(len / size, &|mine| group.scatter(&data, mine, root)),
        Operation::AllToAll => filled(len, &|output| group.all_to_all(&data, output)),
    }
}
