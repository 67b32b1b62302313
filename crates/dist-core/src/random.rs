const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser: a bijection in which every input bit affects every output bit.
#[inline(always)]
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// A counter-based random generator: each number is a function of the key and an index, so any
/// rank can draw any part of a stream, in any order, and there is no state to save.
///
/// It is not cryptographic.
///
/// ```
/// use dist_core::RandomKey;
///
/// let dropout = RandomKey::new(0).named("dropout").at(12);
/// assert_eq!(dropout.uniform(5), RandomKey::new(0).named("dropout").at(12).uniform(5));
/// assert_ne!(dropout.uniform(5), dropout.uniform(6));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomKey(u64);

impl RandomKey {
    /// Creates the root key of a run from its seed.
    pub fn new(seed: u64) -> Self {
        Self(mix(seed.wrapping_add(GOLDEN_RATIO)))
    }

    /// Derives an independent key for `index`, which may be a step, a layer, a sample or any other
    /// number.
    #[inline]
    pub fn at(self, index: u64) -> Self {
        Self(mix(self.bits(index) ^ GOLDEN_RATIO))
    }

    /// Derives an independent key for `name`, such as `"dropout"`.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self.at(!(name.len() as u64)), |key, byte| key.at(byte.into()))
    }

    /// Returns the 64 random bits at `index` of this key's stream.
    #[inline(always)]
    pub fn bits(self, index: u64) -> u64 {
        // The key enters twice, so that no two streams are shifts of each other.
        mix(mix(index.wrapping_mul(GOLDEN_RATIO).wrapping_add(self.0)) ^ self.0.rotate_left(32))
    }

    /// Returns the number at `index` of a stream that is uniform from 0 to below 1.
    #[inline(always)]
    pub fn uniform(self, index: u64) -> f64 {
        (self.bits(index) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Returns the integer at `index` of a stream that is uniform in `0..bound`, or 0 if `bound`
    /// is 0. The bias is below `bound` ÷ 2⁶⁴.
    #[inline]
    pub fn below(self, index: u64, bound: u64) -> u64 {
        ((u128::from(self.bits(index)) * u128::from(bound)) >> 64) as u64
    }

    /// Returns the number at `index` of a stream that is normal, with mean 0 and variance 1.
    pub fn normal(self, index: u64) -> f64 {
        let pair = self.at(index);
        let radius = (-2.0 * libm::log(1.0 - pair.uniform(0))).sqrt();
        radius * libm::cos(std::f64::consts::TAU * pair.uniform(1))
    }

    /// The value at `index` of a random permutation of `0..len`, in constant expected time.
    ///
    /// # Panics
    /// If `index` is not below `len`.
    pub fn permute(self, index: u64, len: u64) -> u64 {
        assert!(index < len, "permute: index {index} is not below {len}");
        // A Feistel network permutes the next even power of two; walk its cycle back into range.
        let half_bits = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(2);
        let mask = (1u64 << half_bits) - 1;
        let mut value = index;
        loop {
            let (mut left, mut right) = (value >> half_bits, value & mask);
            for round in 0..6 {
                (left, right) = (right, left ^ (self.bits(right | round << 32) & mask));
            }
            value = left << half_bits | right;
            if value < len {
                return value;
            }
        }
    }
}
