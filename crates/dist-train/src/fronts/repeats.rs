//! Checks that a segment which is computed again gives the same outputs. If it did not, its
//! gradient would be that of another loss.

use std::collections::HashMap;

use dist_core::device::{Elements, Value};
use dist_core::{Result, kernels};

/// How far two passes on an accelerator may lie apart, as a share of the first one's norm.
const TOLERANCE: f64 = 0.01;

/// What is kept of one segment's outputs, for the micro-batches that have had one forward pass.
pub(super) enum Repeats {
    /// A hash of each one's, by its first position.
    OnHost(HashMap<usize, blake3::Hash>),
    /// An accelerator's kernels may not repeat their bits, and a copy to the host stalls it. So one
    /// micro-batch is compared, once, by its values.
    OnDevice(Option<(usize, Vec<f32>)>),
    Checked,
}

impl Repeats {
    pub(super) fn new(is_on_accelerator: bool) -> Self {
        if is_on_accelerator { Self::OnDevice(None) } else { Self::OnHost(HashMap::new()) }
    }

    /// Comes before each step.
    pub(super) fn forget(&mut self) {
        match self {
            Self::OnHost(hashes) => hashes.clear(),
            // No second pass has come, as for a segment before the first that is trained.
            Self::OnDevice(Some(_)) => *self = Self::Checked,
            Self::OnDevice(None) | Self::Checked => {}
        }
    }

    /// Whether `outputs` are those of the first pass over the micro-batch at `position`, or are the
    /// first.
    pub(super) fn agrees(&mut self, position: usize, outputs: &[Value]) -> Result<bool> {
        match self {
            Self::OnHost(hashes) => {
                let hash = hash_of(outputs)?;
                Ok(*hashes.entry(position).or_insert(hash) == hash)
            }
            Self::OnDevice(first @ None) => {
                *first = Some((position, finite_values(outputs)?));
                Ok(true)
            }
            Self::OnDevice(Some((watched, first))) if *watched == position => {
                let second = finite_values(outputs)?;
                let gaps = Vec::from_iter(first.iter().zip(&second).map(|(a, b)| a - b));
                let is_near =
                    kernels::sum_squares(&gaps) <= TOLERANCE.powi(2) * kernels::sum_squares(first);
                *self = Self::Checked;
                Ok(is_near)
            }
            _ => Ok(true),
        }
    }
}

fn hash_of(outputs: &[Value]) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    let mut add = |bytes: &[u8]| {
        hasher.update(bytes);
        Ok(())
    };
    outputs.iter().try_for_each(|output| match output {
        Value::Host(tensor) => add(tensor.as_bytes()),
        Value::Device(array) => array.share().read(&mut add),
    })?;
    Ok(hasher.finalize())
}

/// The elements of the floating-point ones, with 0 for a mask's −∞.
fn finite_values(outputs: &[Value]) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for output in outputs.iter().filter(|output| output.dtype().is_float()) {
        let elements = match output {
            Value::Host(tensor) => Elements::Host(tensor.as_slice()?),
            Value::Device(array) => Elements::Device(array.share()),
        };
        elements.read(|values| {
            all.extend(values.iter().map(|&value| if value.is_finite() { value } else { 0.0 }));
            Ok(())
        })?;
    }
    Ok(all)
}
