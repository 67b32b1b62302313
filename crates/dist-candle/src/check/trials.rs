//! Moves the leaves, and measures what that does to the outputs.

use std::collections::HashMap;

use candle_core::{DType, Tensor};
use dist_core::{Error, RandomKey, Result, kernels};

use super::{Forward, Leaf, graph};
use crate::host::{External, lend, read};
use crate::pass;

/// Random numbers repeat along a leaf with this period, so that few are drawn. It is a prime.
const PERIOD: usize = 16_381;
/// How far a point lies from the leaves' own values, as a share of their size. At their own, a zero
/// may hide a cut, as LoRA's second matrix does, or lie on a kink. No step is longer.
const DISTANCE: f32 = 0.05;
/// The random directions along which a gradient is tested.
const DIRECTIONS: u64 = 3;
/// For a short step. Kinks can fake a small error, so that must last over a much shorter step.
const FINE: Standard = Standard { tolerance: 0.03, shortening: 4.0, margin: 4.0 };
/// For the longest step. Only large errors count, and a much shorter step would be lost in
/// rounding.
const COARSE: Standard = Standard { tolerance: 0.25, shortening: 2.0, margin: 2.5 };
/// Keeps the small gradients of f16 from vanishing.
const GRADIENT_SCALE: f32 = 64.0;

pub(super) struct Trials<'a> {
    leaves: &'a [Leaf],
    forward: Forward<'a>,
    originals: Vec<Vec<f32>>,
    /// The typical magnitude of each leaf's elements.
    sizes: Vec<f32>,
}

/// What is known at one point. Several outputs count as one number: their sum, with random signs.
pub(super) struct Point {
    key: RandomKey,
    value: f64,
    /// About how much one rounding changes that value.
    rounding: f64,
    is_16_bit: bool,
    /// For each leaf, the sums of its gradient's elements that lie whole periods apart.
    gradients: Vec<Vec<f32>>,
    /// The leaves that got no gradient.
    pub(super) unreached: Vec<usize>,
    /// Those that got one that can be checked, in the order in which the forward pass uses them.
    pub(super) order: Vec<usize>,
    pub(super) has_max_pool: bool,
}

/// When a gradient counts as wrong.
struct Standard {
    /// The share by which it may be off.
    tolerance: f64,
    /// What the step is divided by to measure a second time.
    shortening: f32,
    /// How many times larger the error must be than the gap between the two measurements.
    margin: f64,
}

/// How a gradient compares with the change over one length of step.
pub(super) enum Comparison {
    Agrees,
    /// They differ, but so do the changes over two lengths.
    Unclear,
    /// By this share.
    Off(f64),
}

impl Point {
    pub(super) fn is_finite(&self) -> bool {
        self.value.is_finite() && self.gradients.iter().flatten().all(|it| it.is_finite())
    }
}

/// Numbers of either sign whose magnitudes lie between 0.5 and 1.5.
fn pattern(key: RandomKey, leaf: usize, len: usize) -> impl Iterator<Item = f32> {
    let key = key.at(leaf as u64);
    (0..len.min(PERIOD) as u64).map(move |index| {
        let centred = 2.0 * key.uniform(index) - 1.0;
        (centred + 0.5f64.copysign(centred)) as f32
    })
}

/// The sign with which each of an output's elements is counted.
fn signs(output: usize) -> impl Iterator<Item = f32> {
    let key = RandomKey::new(output as u64);
    (0..).map(move |index| if key.bits(index) & 1 == 0 { 1.0 } else { -1.0 })
}

/// The outputs as one number, and the root of the sum of their squares.
fn measure(outputs: &[Tensor]) -> Result<(f64, f64)> {
    let mut value = 0.0;
    let mut squares = 0.0;
    for (number, output) in outputs.iter().enumerate() {
        read(output, |elements| {
            // A segment may pass on a mask, which has −∞ in it.
            let counted = elements.iter().zip(signs(number));
            for (&element, sign) in counted.filter(|(it, _)| **it != f32::NEG_INFINITY) {
                value += f64::from(element * sign);
                squares += f64::from(element).powi(2);
            }
            Ok(())
        })?;
    }
    Ok((value, squares.sqrt()))
}

/// The same number × [`GRADIENT_SCALE`], in candle's graph.
fn total(outputs: &[Tensor]) -> candle_core::Result<Tensor> {
    let mut total: Option<Tensor> = None;
    for (number, output) in outputs.iter().enumerate() {
        let factors = signs(number).take(output.elem_count()).map(|sign| sign * GRADIENT_SCALE);
        let factors = Tensor::from_iter(factors, output.device())?.reshape(output.shape())?;
        let term = (output.to_dtype(DType::F32)? * factors)?.sum_all()?;
        total = Some(total.map_or(Ok(term.clone()), |sum| sum + term)?);
    }
    total.ok_or_else(|| candle_core::Error::msg("it gave no loss"))
}

fn root_mean_square(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

impl<'a> Trials<'a> {
    pub(super) fn new(leaves: &'a [Leaf], forward: Forward<'a>) -> Result<Self> {
        let copies = leaves.iter().map(|leaf| read(&leaf.var, |values| Ok(values.to_vec())));
        let originals = copies.collect::<Result<Vec<_>>>()?;
        let size = |values: &Vec<f32>| {
            let mean_square = kernels::sum_squares(values) / values.len().max(1) as f64;
            // Zeros must move too, and a mask's −∞ says nothing of its other elements.
            if mean_square < 1e8 { (mean_square.sqrt() as f32).max(0.02) } else { 1.0 }
        };
        Ok(Self { leaves, forward, sizes: originals.iter().map(size).collect(), originals })
    }

    pub(super) fn put_back(self) -> Result<()> {
        self.leaves.iter().zip(&self.originals).try_for_each(|(leaf, original)| {
            lend(&leaf.var, &mut |values| {
                values.copy_from_slice(original);
                Ok(())
            })
        })
    }

    /// Puts the `chosen` leaves `step` along a direction from the point that has this key.
    fn place(&self, key: RandomKey, chosen: &[usize], direction: u64, step: f32) -> Result<()> {
        chosen.iter().try_for_each(|&leaf| {
            let original = &self.originals[leaf];
            let moves = pattern(key, leaf, original.len());
            let moves = moves.zip(pattern(key.named("direction").at(direction), leaf, PERIOD));
            let shift =
                |(point, along): (f32, f32)| self.sizes[leaf] * (DISTANCE * point + step * along);
            let shifts = Vec::from_iter(moves.map(shift));
            lend(&self.leaves[leaf].var, &mut |values| {
                values.copy_from_slice(original);
                values.chunks_mut(PERIOD).for_each(|run| kernels::add(run, &shifts[..run.len()]));
                Ok(())
            })
        })
    }

    /// Goes to the point of this number, and takes the gradient there.
    pub(super) fn visit(&mut self, number: u64) -> Result<Point> {
        let key = RandomKey::new(number).named("gradient check");
        let all = Vec::from_iter(0..self.leaves.len());
        self.place(key, &all, 0, 0.0)?;
        pass::record_stopped();
        let outputs = (self.forward)()?;
        let (value, magnitude) = measure(&outputs)?;
        let total = total(&outputs).external()?;

        let mut nodes = total.sorted_nodes();
        nodes.reverse();
        let has = |dtype| nodes.iter().copied().chain(&outputs).any(|node| node.dtype() == dtype);
        let precision = match (has(DType::BF16), has(DType::F16)) {
            (true, _) => 0.5f64.powi(8),
            (false, true) => 0.5f64.powi(11),
            (false, false) => f32::EPSILON.into(),
        };
        let pooled = graph::before_max_pool(&nodes).external()?;
        let numbers: HashMap<_, _> = self.leaves.iter().map(|it| it.var.id()).zip(0..).collect();
        let checked = graph::variables_by_use(&nodes).into_iter().filter(|id| !pooled.contains(id));
        let order = checked.filter_map(|id| numbers.get(&id).copied()).collect();

        let store = total.backward().external()?;
        let mut gradients = Vec::new();
        for leaf in self.leaves {
            let mut sums = vec![0.0; leaf.var.elem_count().min(PERIOD)];
            if let Some(gradient) = store.get(&leaf.var) {
                read(gradient, |values| {
                    values.chunks(PERIOD).for_each(|run| kernels::add(&mut sums[..run.len()], run));
                    Ok(())
                })?;
            }
            kernels::scale(&mut sums, GRADIENT_SCALE.recip());
            gradients.push(sums);
        }
        Ok(Point {
            key,
            value,
            // A loss near 0 may be a difference of larger numbers.
            rounding: precision * magnitude.max(1.0),
            is_16_bit: precision > f32::EPSILON.into(),
            gradients,
            unreached: all
                .into_iter()
                .filter(|&it| store.get(&self.leaves[it].var).is_none())
                .collect(),
            order,
            has_max_pool: !pooled.is_empty(),
        })
    }

    fn value(&mut self) -> Result<f64> {
        pass::replay_stopped();
        let (value, _) = measure(&(self.forward)()?)?;
        match value.is_finite() {
            true => Ok(value),
            false => Err(Error::external("its outputs were not finite")),
        }
    }

    /// Whether another pass at `point` gives its value again.
    pub(super) fn repeats(&mut self, point: &Point) -> Result<bool> {
        Ok((self.value()? - point.value).abs() <= 2.0 * point.rounding)
    }

    /// The value one `step` along a direction of the `chosen` leaves, less that one step back.
    fn change(
        &mut self,
        point: &Point,
        chosen: &[usize],
        direction: u64,
        step: f32,
    ) -> Result<f64> {
        self.place(point.key, chosen, direction, step)?;
        let ahead = self.value()?;
        self.place(point.key, chosen, direction, -step)?;
        Ok(ahead - self.value()?)
    }

    /// Whether the outputs depend on the `chosen` leaves at all.
    pub(super) fn matter(&mut self, point: &Point, chosen: &[usize]) -> Result<bool> {
        let mut matter = false;
        for direction in (0..DIRECTIONS).filter(|_| !chosen.is_empty()) {
            // Only the fact of a change counts, so the step can be long.
            matter = self.change(point, chosen, direction, 0.5)?.abs() > 16.0 * point.rounding;
            if matter {
                break;
            }
        }
        self.place(point.key, chosen, 0, 0.0).map(|()| matter)
    }

    /// Tests the gradient of the `chosen` leaves.
    pub(super) fn test(&mut self, point: &Point, chosen: &[usize]) -> Result<Comparison> {
        if chosen.is_empty() {
            return Ok(Comparison::Agrees);
        }
        let squares = |&leaf: &usize| {
            f64::from(self.sizes[leaf]).powi(2) * kernels::sum_squares(&point.gradients[leaf])
        };
        let typical_slope = chosen.iter().map(squares).sum::<f64>().sqrt();
        // The step is as short as will still lift the change well above the rounding.
        let step = ((5000.0 * point.rounding / typical_slope) as f32).clamp(1e-4, DISTANCE);
        let mut comparison = Comparison::Unclear;
        if !point.is_16_bit {
            comparison = self.compare(point, chosen, typical_slope, step, &FINE)?;
        }
        // The longest step also gets over coarser rounding, as of a quantized product's inputs.
        if matches!(comparison, Comparison::Unclear) {
            comparison = self.compare(point, chosen, typical_slope, DISTANCE, &COARSE)?;
        }
        self.place(point.key, chosen, 0, 0.0).map(|()| comparison)
    }

    fn compare(
        &mut self,
        point: &Point,
        chosen: &[usize],
        typical_slope: f64,
        step: f32,
        standard: &Standard,
    ) -> Result<Comparison> {
        let span = 2.0 * f64::from(step);
        let mut changes = Vec::new();
        let mut errors = Vec::new();
        for direction in 0..DIRECTIONS {
            let change = self.change(point, chosen, direction, step)?;
            changes.push(change);
            errors.push(change - span * self.slope(point, chosen, direction));
        }
        let error = root_mean_square(&errors);
        if error <= (standard.tolerance * span * typical_slope).max(8.0 * point.rounding) {
            return Ok(Comparison::Agrees);
        }
        // A wrong gradient is as wrong over a shorter step. Curves, kinks and rounding are not.
        let mut doubts = Vec::new();
        for (direction, change) in (0..).zip(&changes) {
            let shorter = self.change(point, chosen, direction, step / standard.shortening)?;
            doubts.push(change - f64::from(standard.shortening) * shorter);
        }
        // A value that never moves, as one that is rounded, would pass that test for nothing.
        let change = root_mean_square(&changes);
        let is_clear = error > standard.margin * root_mean_square(&doubts) && change > 0.0;
        Ok(if is_clear { Comparison::Off(error / change) } else { Comparison::Unclear })
    }

    /// How fast the value changes along a direction, according to the gradient.
    fn slope(&self, point: &Point, chosen: &[usize], direction: u64) -> f64 {
        let of_leaf = |&leaf: &usize| {
            let along = pattern(point.key.named("direction").at(direction), leaf, PERIOD);
            let terms = point.gradients[leaf].iter().zip(along).map(|(a, b)| f64::from(a * b));
            f64::from(self.sizes[leaf]) * terms.sum::<f64>()
        };
        chosen.iter().map(of_leaf).sum()
    }
}
