//! Medians, and ratios with their spread.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use anyhow::Result;

/// The number of rounds: `DISTKIT_ROUNDS`, or else what the benchmark finds `usual`.
pub fn rounds(usual: usize) -> usize {
    let chosen = std::env::var("DISTKIT_ROUNDS").ok().and_then(|text| text.parse().ok());
    chosen.filter(|&rounds| rounds > 0).unwrap_or(usual)
}

/// The middle value, or NaN if there is none.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => f64::NAN,
        len => f64::midpoint(sorted[(len - 1) / 2], sorted[len / 2]),
    }
}

/// The median seconds of `repeats` calls, after one that warms up.
pub fn median_seconds(repeats: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let timed = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    };
    Ok(median(&(0..repeats).map(timed).collect::<Result<Vec<_>>>()?))
}

/// One figure per round under each name.
#[derive(Debug, Default)]
pub struct Rounds(BTreeMap<String, Vec<f64>>);

impl Rounds {
    /// Adds this round's figure.
    pub fn record(&mut self, name: impl Into<String>, figure: f64) {
        self.0.entry(name.into()).or_default().push(figure);
    }

    /// Adds the seconds that `work` takes.
    pub fn time(&mut self, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        work().map(|()| self.record(name, start.elapsed().as_secs_f64()))
    }

    /// The median figure.
    pub fn median(&self, name: &str) -> f64 {
        median(self.figures(name))
    }

    /// `numerator` ÷ `denominator` round by round.
    pub fn ratio(&self, numerator: &str, denominator: &str) -> Ratio {
        let pairs = self.figures(numerator).iter().zip(self.figures(denominator));
        let ratios: Vec<f64> = pairs.map(|(above, below)| above / below).collect();
        let bound = |pick: fn(f64, f64) -> f64| ratios.iter().copied().fold(f64::NAN, pick);
        Ratio { median: median(&ratios), least: bound(f64::min), most: bound(f64::max) }
    }

    fn figures(&self, name: &str) -> &[f64] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}

/// A ratio over several rounds. It displays as "median (least to most)".
#[derive(Clone, Copy, Debug)]
pub struct Ratio {
    pub(crate) median: f64,
    pub(crate) least: f64,
    pub(crate) most: f64,
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} ({:.2} to {:.2})", self.median, self.least, self.most)
    }
}
