use std::ops::Range;

use dist_core::{Error, Result};

use crate::simulator::check_cost;

/// Cuts layers of these `costs` into `stages` consecutive ranges, none empty, so that the costliest
/// stage is as cheap as can be. Among such cuts it prefers even ones. It fails unless `stages` is
/// from 1 to the number of layers, and every cost is finite and at least 0.
///
/// ```
/// assert_eq!(dist_pipeline::balance(&[4.0, 1.0, 1.0, 1.0, 1.0], 2)?, [0..1, 1..5]);
/// # Ok::<(), dist_core::Error>(())
/// ```
pub fn balance(costs: &[f64], stages: usize) -> Result<Vec<Range<usize>>> {
    let layers = costs.len();
    if !(1..=layers).contains(&stages) {
        return Err(Error::invalid(
            format_args!("cutting {layers} layers into {stages} stages"),
            "there must be at least one stage, and at least one layer for each",
        ));
    }
    let mut sums = vec![0.0];
    for (layer, &cost) in costs.iter().enumerate() {
        check_cost(format_args!("cost of layer {layer}"), cost)?;
        sums.push(sums[layer] + cost);
    }
    check_cost("sum of the layers' costs", sums[layers])?;

    // Floats that are not negative are ordered as their bits, so this finds the exact least limit.
    let (mut low, mut high) = (0, sums[layers].to_bits());
    while low < high {
        let middle = low.midpoint(high);
        if stages_needed(&sums, f64::from_bits(middle))[0] <= stages {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    let limit = f64::from_bits(high);
    let needed = stages_needed(&sums, limit);

    let mut start = 0;
    let next_range = |left: usize| {
        let fair_cost = (sums[layers] - sums[start]) / left as f64;
        let unevenness = |end: usize| {
            let cost = sums[end] - sums[start];
            ((cost - fair_cost).abs().to_bits(), ((end - start) * left).abs_diff(layers - start))
        };
        let end = (start + 1..=layers + 1 - left)
            .take_while(|&end| sums[end] - sums[start] <= limit)
            .filter(|&end| needed[end] < left)
            .min_by_key(|&end| unevenness(end))
            .expect("the limit was chosen so that the rest fits");
        std::mem::replace(&mut start, end)..end
    };
    Ok((1..=stages).rev().map(next_range).collect())
}

/// For each layer, the fewest stages within `limit` that hold it and all after it. `sums` are the
/// running totals of the costs, from 0.
fn stages_needed(sums: &[f64], limit: f64) -> Vec<usize> {
    let layers = sums.len() - 1;
    let mut needed = vec![0usize; layers + 1];
    let mut end = layers;
    for start in (0..layers).rev() {
        while sums[end] - sums[start] > limit {
            end -= 1;
        }
        needed[start] = if end == start { usize::MAX } else { needed[end].saturating_add(1) };
    }
    needed
}
