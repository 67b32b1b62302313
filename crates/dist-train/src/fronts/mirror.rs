//! A model in which segments compute, while the engine holds the weights that count. Its user can
//! read it and write to it between steps, so it must never look current when it is not.

use std::collections::{BTreeMap, BTreeSet};

use dist_core::device::{Array, Operation};
use dist_core::{DType, Error, Parameters, Result};

use crate::device::{Device, DeviceBuffer, ModelBuffer, ModelDevice};
use crate::engine::Lent;
use crate::layout::parameter_error;
use crate::storage::{Storage, WEIGHTS};

/// What shows a change to each trained weight, by its number, as the trainer left it.
#[derive(Default)]
pub(super) struct Mirror(BTreeMap<usize, Mark>);

enum Mark {
    Checksum(u64),
    /// The sums of runs of up to 1,024 elements, which stay on the model's device. They miss a
    /// change that is smaller than their own rounding.
    Sums(Array),
}

/// It is for accidents, not for attacks, and runs at about the speed of memory. Each lane is a
/// bijection of any one word, so a change to one element always shows.
fn checksum(values: &[f32]) -> u64 {
    let mix =
        |sum: u64, word: u64| (sum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (body, tail) = bytemuck::cast_slice::<f32, u8>(values).as_chunks::<32>();
    let mut lanes = [0; 4];
    for run in body {
        for (lane, word) in lanes.iter_mut().zip(run.as_chunks().0) {
            *lane = mix(*lane, u64::from_ne_bytes(*word));
        }
    }
    lanes.into_iter().chain(tail.iter().map(|&byte| byte.into())).fold(0, mix)
}

impl Mark {
    fn of(weights: &Lent<'_, ModelDevice>) -> Result<Self> {
        let array = match weights {
            Lent::OnHost(values) => return Ok(Self::Checksum(checksum(values))),
            Lent::OnDevice(view) => view.view().array()?,
        };
        let Some(array) = array else { return Ok(Self::Checksum(0)) };
        let width = 1 << array.len().trailing_zeros().min(10);
        let rows = array.len() / width;
        array.reshape(&[rows, width])?.apply(Operation::SumRows).map(Self::Sums)
    }
}

/// One number, which is 0 if each of the `sums` is as it was `before`, or NaN in both.
fn distance(sums: Array, before: &Array) -> Result<Array> {
    let is_number = |array: &Array| array.share().equals(array.share());
    let numbers = is_number(&sums)?.plus(is_number(before)?)?;
    let distances = numbers.minus(sums.equals(before.share())?.scale(2.0)?)?;
    distances.reshape(&[1, before.len()])?.apply(Operation::SumRows)
}

fn fill_with_nan(device: &ModelDevice, weights: &mut Lent<'_, ModelDevice>) -> Result<()> {
    match weights {
        Lent::OnHost(values) => values.fill(f32::NAN),
        Lent::OnDevice(view) => {
            if let Some(old) = view.view().array()? {
                let blank = ModelBuffer::of(old.apply(Operation::Shift(f32::NAN))?);
                device.copy(blank.view(), view.reborrow())?;
            }
        }
    }
    Ok(())
}

impl Mirror {
    /// Notes the model's trained weights. If only some are `current`, the others become NaN first.
    pub(super) fn of<M: Parameters>(
        storage: &mut Storage<M, f32>,
        current: Option<&BTreeSet<&str>>,
    ) -> Result<Self> {
        let is_current = |name: &str| current.is_none_or(|current| current.contains(name));
        let is_current =
            Vec::from_iter(storage.entries(WEIGHTS).map(|it| is_current(&it.spec.name)));
        let device = storage.device.clone();
        let mut marks = BTreeMap::new();
        storage.lend(&mut |number, mut weights| {
            if !is_current[number] {
                fill_with_nan(&device, &mut weights)?;
            }
            marks.insert(number, Mark::of(&weights)?);
            Ok(())
        })?;
        Ok(Self(marks))
    }

    pub(super) fn refuse_changes<M: Parameters>(
        &self,
        storage: &mut Storage<M, f32>,
    ) -> Result<()> {
        let device = storage.device.clone();
        // One number for each weight, so that the host waits for a device only once.
        let mut distances = device.zeros(DType::F32, storage.entries(WEIGHTS).count())?;
        storage.lend(&mut |number, weights| {
            let place = distances.view_mut().slice(number..number + 1);
            match (Mark::of(&weights)?, self.0.get(&number)) {
                (Mark::Checksum(now), Some(Mark::Checksum(before))) if now == *before => Ok(()),
                (Mark::Sums(now), Some(Mark::Sums(before))) => {
                    device.copy(ModelBuffer::of(distance(now, before)?).view(), place)
                }
                _ => device.upload(&[1f32], place),
            }
        })?;
        let distances = device.download::<f32>(distances.view())?;
        let mut entries = storage.entries(WEIGHTS).zip(distances.iter());
        entries
            .find(|(_, distance)| **distance != 0.0)
            .map_or(Ok(()), |(entry, _)| Err(changed(&entry.spec.name)))
    }
}

fn changed(name: &str) -> Error {
    let reason = "it was changed in the model, which has only a copy of the trainer's weights; \
                  make the change within `Segmented::change_model`";
    parameter_error(name, reason)
}
