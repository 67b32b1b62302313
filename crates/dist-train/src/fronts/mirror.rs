//! A model in which segments compute, while the engine holds the weights that count. Its user can
//! read it and write to it between steps, so it must never look current when it is not.

use std::collections::{BTreeMap, BTreeSet};

use dist_core::{Parameters, Result};

use crate::layout::parameter_error;
use crate::storage::{Storage, UPDATED};

/// A checksum of each trained weight, by its number, as the trainer left it.
#[derive(Default)]
pub(super) struct Mirror(BTreeMap<usize, u64>);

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

impl Mirror {
    /// Notes the model's trained weights. If only some are `current`, the others become NaN first.
    pub(super) fn of<M: Parameters>(
        storage: &mut Storage<M, f32>,
        current: Option<&BTreeSet<&str>>,
    ) -> Result<Self> {
        let mut checksums = BTreeMap::new();
        storage.visit(UPDATED, |number, entry, values| {
            if current.is_some_and(|current| !current.contains(entry.spec.name.as_str())) {
                values.fill(f32::NAN);
            }
            checksums.insert(number, checksum(values));
            Ok(())
        })?;
        Ok(Self(checksums))
    }

    pub(super) fn refuse_changes<M: Parameters>(
        &self,
        storage: &mut Storage<M, f32>,
    ) -> Result<()> {
        storage.visit(UPDATED, |number, entry, values| {
            if self.0.get(&number) == Some(&checksum(values)) {
                return Ok(());
            }
            let reason = "it was changed in the model, which has only a copy of the trainer's \
                          weights; make the change within `Segmented::change_model`";
            Err(parameter_error(&entry.spec.name, reason))
        })
    }
}
