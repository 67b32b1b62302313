/// Bits of the sum per limb. The rest of an `i64` is headroom for 2³¹ terms.
const LIMB_BITS: usize = 32;
/// Enough for every bit position of an `f64`, from 2⁻¹⁰⁷⁴ up.
const LIMBS: usize = 66;

/// A sum of `f64` values kept exactly, as a wide fixed-point number, so that neither the order of
/// its terms nor the ranks that hold them can change it. Ranks add theirs as plain integers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExactSum(
    /// The limbs from least to most significant, then a count of the terms that were not finite.
    pub(crate) [i64; LIMBS + 1],
);

impl ExactSum {
    pub(crate) const WORDS: usize = LIMBS + 1;
    pub(crate) const ZERO: Self = Self([0; LIMBS + 1]);

    pub(crate) fn add(&mut self, term: f64) {
        if !term.is_finite() {
            self.0[LIMBS] += 1;
            return;
        }
        let (exponent, fraction) = (term.to_bits() >> 52 & 0x7ff, term.to_bits() & ((1 << 52) - 1));
        let significand = if exponent == 0 { fraction } else { fraction | 1 << 52 };
        let position = exponent.max(1) as usize - 1;
        let shifted = u128::from(significand) << (position % LIMB_BITS);
        for part in 0..3 {
            let bits = i64::from((shifted >> (part * LIMB_BITS)) as u32);
            self.0[position / LIMB_BITS + part] += if term < 0.0 { -bits } else { bits };
        }
    }

    /// The sum to within a few units in the last place, or NaN if a term was not finite.
    pub(crate) fn value(&self) -> f64 {
        if self.0[LIMBS] != 0 {
            return f64::NAN;
        }
        // From the top, so that limbs of opposite sign cancel before the small ones are added.
        let limbs = self.0[..LIMBS].iter().enumerate().rev();
        limbs.fold(0.0, |sum, (index, &limb)| {
            // In two factors, since the power alone can lie outside the range of an `f64`.
            let half_power = 2f64.powi((index * LIMB_BITS / 2) as i32 - 537);
            sum + limb as f64 * half_power * half_power
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ExactSum;

    fn sum(terms: impl IntoIterator<Item = f64>) -> f64 {
        let mut sum = ExactSum::ZERO;
        terms.into_iter().for_each(|term| sum.add(term));
        sum.value()
    }

    #[test]
    fn one_term_comes_back_exactly() {
        for term in [0.0, 1.0, -0.1, 5e-324, f64::MIN_POSITIVE, 1e-200, 123_456.789, f64::MAX] {
            assert_eq!(sum([term]), term);
        }
    }

    #[test]
    fn nothing_is_lost_to_cancellation_or_order() {
        assert_eq!(sum([1e100, 1.5, -1e100, 0.25]), 1.75);
        let terms = (1..2000).map(|index| 1.0 / f64::from(index));
        assert_eq!(sum(terms.clone()), sum(terms.rev()));
        assert!(sum([1.0, f64::INFINITY]).is_nan());
    }
}
