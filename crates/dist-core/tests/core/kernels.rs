use dist_core::{Float, RandomKey, bf16, f16, kernels};
use proptest::prelude::*;

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn add_and_scale_match_plain_loops(pairs in prop::collection::vec((-1e6f32..1e6, -1e6f32..1e6), 0..200)) {
        let (mut values, terms): (Vec<f32>, Vec<f32>) = pairs.iter().copied().unzip();
        kernels::add(&mut values, &terms);
        kernels::scale(&mut values, 0.3);
        prop_assert_eq!(values, pairs.iter().map(|(a, b)| (a + b) * 0.3).collect::<Vec<_>>());
    }

    #[test]
    fn sum_squares_is_accurate_and_ignores_alignment(values in prop::collection::vec(-1e30f32..1e30, 0..200), shift in 1..16usize) {
        let plain: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
        let total = kernels::sum_squares(&values);
        prop_assert!((total - plain).abs() <= plain * 1e-13);
        let shifted = [vec![0.0; shift], values].concat();
        prop_assert_eq!(kernels::sum_squares(&shifted[shift..]), total);
    }
}

fn casts_match_scalar_ones<H: Float<Wide = f32>>() {
    let every: Vec<H> = (0..=u16::MAX).map(bytemuck::cast).collect();
    let mut wide = vec![0.0; every.len()];
    H::widen(&every, &mut wide);
    for (narrow, wide) in every.iter().zip(&wide) {
        assert_eq!(wide.to_bits(), narrow.to_wide().to_bits());
    }
    // Ties, their neighbours, and random patterns, in an odd number so that there is a tail.
    let near = wide
        .iter()
        .flat_map(|value| [0x1000, 0x7fff, 0x8000, 0x8001].map(|low| value.to_bits() | low));
    let random = (0..10_001).map(|index| RandomKey::new(0).bits(index) as u32);
    let values: Vec<f32> = near.chain(random).map(f32::from_bits).collect();
    let mut narrow = vec![H::default(); values.len()];
    H::narrow(&values, &mut narrow);
    for (value, narrow) in values.iter().zip(narrow) {
        assert_eq!(
            bytemuck::cast::<H, u16>(narrow),
            bytemuck::cast::<H, u16>(H::from_wide(*value)),
            "{value}"
        );
    }
}

#[test]
fn slice_casts_round_as_the_half_crate_does() {
    casts_match_scalar_ones::<f16>();
    casts_match_scalar_ones::<bf16>();
}
