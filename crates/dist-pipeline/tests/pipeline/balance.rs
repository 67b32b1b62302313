use dist_pipeline::balance;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The least cost of the dearest stage, by trying every cut.
fn best(costs: &[f64], stages: usize) -> f64 {
    if stages == 1 {
        return costs.iter().sum();
    }
    let cut_at = |end| best(&costs[..end], 1).max(best(&costs[end..], stages - 1));
    (1..=costs.len() + 1 - stages).map(cut_at).fold(f64::INFINITY, f64::min)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_other_cut_has_a_cheaper_dearest_stage(
        costs in prop::collection::vec(prop_oneof![Just(0.0), 0.0..1.0, 0.0..100.0], 1..11),
        choice in any::<prop::sample::Index>(),
    ) {
        let stages = 1 + choice.index(costs.len());
        let ranges = balance(&costs, stages).unwrap();
        prop_assert_eq!(ranges.len(), stages);
        prop_assert!(ranges.iter().all(|range| !range.is_empty()));
        prop_assert!(ranges.iter().cloned().flatten().eq(0..costs.len()));
        let dearest = ranges.into_iter().map(|range| best(&costs[range], 1)).fold(0.0, f64::max);
        prop_assert!((dearest - best(&costs, stages)).abs() < 1e-9);
    }
}

#[test]
fn layers_that_set_no_limit_are_spread_evenly() {
    assert_eq!(balance(&[0.0; 6], 3).unwrap(), [0..2, 2..4, 4..6]);
    assert_eq!(balance(&[9.0, 1.0, 1.0, 1.0, 1.0], 3).unwrap(), [0..1, 1..3, 3..5]);
}

#[test]
fn impossible_cuts_and_costs_are_refused() {
    let message = |costs: &[f64], stages| balance(costs, stages).unwrap_err().to_string();
    assert!(message(&[1.0; 3], 4).starts_with("cutting 3 layers into 4 stages"));
    assert!(message(&[1.0; 3], 0).starts_with("cutting 3 layers into 0 stages"));
    assert!(message(&[1.0, f64::NAN], 1).starts_with("cost of layer 1"));
    assert!(message(&[-1.0, 1.0], 1).starts_with("cost of layer 0"));
    assert!(message(&[f64::MAX; 2], 1).starts_with("sum of the layers' costs"));
}
