//! Each row's cross-entropy, from its logits or from the layer that would make them.

use std::sync::OnceLock;

use candle_core::{Result, bail};
use dist_core::kernels::{add, vectorize};
use dist_core::math::exp;
use rayon::prelude::*;

use super::math::exponentiate;
use super::operation::{Backward, Gradients, Kernel};
use super::product::{matrix, threaded_product};

/// The classes whose logits are in memory at a time.
const CLASSES: usize = 2048;

/// Takes the logits `[rows, classes]`. With a `width`, it takes in their place an input
/// `[rows, width]` and a weight `[classes, width]`.
pub(crate) struct CrossEntropy {
    /// A row with none has no loss.
    targets: Vec<Option<usize>>,
    classes: usize,
    width: Option<usize>,
    /// What the forward pass found for each row.
    totals: OnceLock<Vec<Total>>,
}

/// The sum of the exponentials of some logits is `sum` × e^`shift`.
#[derive(Clone, Copy)]
struct Total {
    shift: f32,
    sum: f32,
}

impl CrossEntropy {
    pub(crate) fn new(targets: Vec<Option<usize>>, classes: usize, width: Option<usize>) -> Self {
        Self { targets, classes, width, totals: OnceLock::new() }
    }

    /// The first class of each run of classes that is worked on at once, and how many it has.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let len = if self.width.is_some() { CLASSES } else { self.classes };
        (0..self.classes).step_by(len).map(move |first| (first, len.min(self.classes - first)))
    }

    /// Leaves the logits `[rows, len]` of one run in `logits`.
    fn fill(
        &self,
        inputs: &[&[f32]],
        first: usize,
        len: usize,
        logits: &mut Vec<f32>,
    ) -> Result<()> {
        logits.resize(self.targets.len() * len, 0.0);
        let Some(width) = self.width else {
            logits.copy_from_slice(inputs[0]);
            return Ok(());
        };
        let weight = matrix(&inputs[1][first * width..][..len * width], width)?;
        threaded_product(matrix(inputs[0], width)?, weight.t(), logits)
    }

    /// The place of a row's target in a run, if it lies there.
    fn target_in(&self, row: usize, first: usize, len: usize) -> Option<usize> {
        self.targets[row]?.checked_sub(first).filter(|&place| place < len)
    }

    /// Replaces the logits of one run with their gradient.
    fn differentiate(
        &self,
        first: usize,
        len: usize,
        of_losses: &[f32],
        logits: &mut [f32],
    ) -> Result<()> {
        let Some(totals) = self.totals.get() else {
            bail!("cross-entropy has had no forward pass")
        };
        logits.par_chunks_mut(len).enumerate().for_each(|(row, logits)| {
            let of_loss = self.targets[row].map_or(0.0, |_| of_losses[row]);
            let Total { shift, sum } = totals[row];
            vectorize(
                #[inline(always)]
                || {
                    for logit in logits.iter_mut() {
                        *logit = of_loss / sum * exp(*logit - shift);
                    }
                },
            );
            if let Some(place) = self.target_in(row, first, len) {
                logits[place] -= of_loss;
            }
        });
        Ok(())
    }
}

impl Kernel for CrossEntropy {
    fn forward(&self, inputs: &[&[f32]], losses: &mut [f32]) -> Result<()> {
        let mut totals = vec![Total { shift: f32::MIN, sum: 0.0 }; losses.len()];
        let mut of_targets = vec![0.0; losses.len()];
        let mut logits = Vec::new();
        for (first, len) in self.runs() {
            self.fill(inputs, first, len, &mut logits)?;
            let rows = (logits.par_chunks_mut(len), &mut totals, &mut of_targets).into_par_iter();
            rows.enumerate().for_each(|(row, (logits, total, of_target))| {
                if let Some(place) = self.target_in(row, first, len) {
                    *of_target = logits[place];
                }
                let (own_shift, own_sum) = vectorize(
                    #[inline(always)]
                    || exponentiate(logits),
                );
                let shift = total.shift.max(own_shift);
                let sum = total.sum * exp(total.shift - shift) + own_sum * exp(own_shift - shift);
                *total = Total { shift, sum };
            });
        }
        for (row, loss) in losses.iter_mut().enumerate() {
            let Total { shift, sum } = totals[row];
            *loss = self.targets[row].map_or(0.0, |_| shift - of_targets[row] + sum.ln());
        }
        self.totals.get_or_init(|| totals);
        Ok(())
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let mut of_logits = Vec::new();
        let Some(width) = self.width else {
            self.fill(pass.inputs, 0, self.classes, &mut of_logits)?;
            self.differentiate(0, self.classes, pass.gradient, &mut of_logits)?;
            return Ok(vec![Some(of_logits)]);
        };
        let [mut of_input, mut of_weight] =
            [0, 1].map(|input| pass.wanted[input].then(|| vec![0.0; pass.inputs[input].len()]));
        let mut term = vec![0.0; pass.inputs[0].len()];
        for (first, len) in self.runs() {
            self.fill(pass.inputs, first, len, &mut of_logits)?;
            self.differentiate(first, len, pass.gradient, &mut of_logits)?;
            let of_logits = matrix(&of_logits, len)?;
            let run = first * width..(first + len) * width;
            if let Some(of_input) = &mut of_input {
                threaded_product(
                    of_logits,
                    matrix(&pass.inputs[1][run.clone()], width)?,
                    &mut term,
                )?;
                add(of_input, &term);
            }
            if let Some(of_weight) = &mut of_weight {
                let input = matrix(pass.inputs[0], width)?;
                threaded_product(of_logits.t(), input, &mut of_weight[run])?;
            }
        }
        Ok(vec![of_input, of_weight])
    }
}
