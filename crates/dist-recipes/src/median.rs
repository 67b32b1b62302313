//! The median of a run's figures, in memory that does not grow with the run.

const MOST_KEPT: usize = 2048;
/// Odd, so that the figures kept do not fall in step with what happens every 2ⁿ or 10ⁿ steps.
const THINNING: usize = 3;

/// Exact for up to [`MOST_KEPT`] figures. Of more, it keeps an evenly spaced sample.
pub(crate) struct Median {
    kept: Vec<f64>,
    seen: usize,
    stride: usize,
}

impl Median {
    pub(crate) fn new() -> Self {
        Self { kept: Vec::new(), seen: 0, stride: 1 }
    }

    pub(crate) fn add(&mut self, figure: f64) {
        if self.kept.len() == MOST_KEPT {
            self.kept = self.kept.iter().copied().step_by(THINNING).collect();
            self.stride *= THINNING;
        }
        if self.seen.is_multiple_of(self.stride) {
            self.kept.push(figure);
        }
        self.seen += 1;
    }

    pub(crate) fn value(&self) -> Option<f64> {
        let mut sorted = self.kept.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_exact_for_a_short_run_and_close_for_a_long_one() {
        let mut median = Median::new();
        assert_eq!(median.value(), None);
        [5.0, 1.0, 90.0].into_iter().for_each(|figure| median.add(figure));
        assert_eq!(median.value(), Some(5.0));
        (0..1_000_000).for_each(|figure| median.add(figure.into()));
        assert!((median.value().unwrap() - 500_000.0).abs() < 2000.0);
        assert!(median.kept.len() <= MOST_KEPT);
    }
}
