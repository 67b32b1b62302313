use dist_amp::{LossScaler, ScalerConfig};
use dist_core::State;
use dist_core::state::{Restore, Snapshot};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;

fn configured(change: impl FnOnce(&mut ScalerConfig)) -> dist_core::Result<LossScaler> {
    let mut config = ScalerConfig::default();
    change(&mut config);
    LossScaler::new(config)
}

#[derive(Deserialize)]
struct Recording {
    config: ScalerConfig,
    steps: u64,
    overflows: Vec<u64>,
    skipped: Vec<u64>,
    changes: Vec<(u64, f32)>,
}

#[test]
fn follows_the_recorded_scales_of_pytorch() {
    let recordings: Vec<Recording> =
        serde_json::from_str(include_str!("fixtures/grad_scaler.json")).unwrap();
    assert_eq!(recordings.len(), 3);
    for recording in recordings {
        let mut scaler = LossScaler::new(recording.config).unwrap();
        let (mut skipped, mut changes) = (Vec::new(), Vec::new());
        for step in 0..recording.steps {
            let scale = scaler.scale();
            let slope = if recording.overflows.contains(&step) { f32::INFINITY } else { 1.0 };
            let finite = scaler.unscale(&mut [slope * scale]);
            if !scaler.update(finite).unwrap() {
                skipped.push(step);
            }
            if scaler.scale() != scale {
                changes.push((step, scaler.scale()));
            }
        }
        assert_eq!(scaler.skipped_steps(), recording.skipped.len() as u64);
        assert_eq!((skipped, changes), (recording.skipped, recording.changes));
    }
}

#[test]
fn the_scale_reaches_neither_zero_nor_infinity() {
    let mut falling = configured(|config| config.max_consecutive_skips = 1_000).unwrap();
    (0..166).for_each(|_| assert!(!falling.update(false).unwrap()));
    assert_eq!(falling.scale(), 1.0);

    let mut rising = configured(|config| config.growth_interval = 1).unwrap();
    (0..112).for_each(|_| assert!(rising.update(true).unwrap()));
    assert_eq!(rising.scale(), 2f32.powi(32));

    let mut leaping = configured(|config| {
        (config.growth_interval, config.growth_factor, config.max_scale) = (1, 1e300, f32::MAX);
    })
    .unwrap();
    leaping.update(true).unwrap();
    assert_eq!(leaping.scale(), f32::MAX);
}

#[test]
fn a_long_run_of_skips_is_an_error_with_a_fixed_scale_too() {
    for config in [ScalerConfig::default(), ScalerConfig::fixed(1.0)] {
        let mut scaler = LossScaler::new(config).unwrap();
        for _ in 0..2 {
            assert!(scaler.update(true).unwrap());
            (0..50).for_each(|_| assert!(!scaler.update(false).unwrap()));
        }
        let message = scaler.update(false).unwrap_err().to_string();
        assert!(message.contains("not finite in 51 steps in a row"), "{message}");
    }
}

#[test]
fn a_fixed_scale_never_moves() {
    let mut scaler = LossScaler::new(ScalerConfig::fixed(0.5)).unwrap();
    for step in 0..5_000 {
        assert_eq!(scaler.update(step != 7).unwrap(), step != 7);
        assert_eq!(scaler.scale(), 0.5);
    }
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let refused = |field: &str, change: &dyn Fn(&mut ScalerConfig)| {
        let message = configured(change).unwrap_err().to_string();
        assert!(message.starts_with(&format!("loss scaler's {field}:")), "{message}");
    };
    for bad in [f32::NAN, f32::INFINITY, 0.0, -1.0, 1e-45] {
        refused("initial-scale", &|config| config.initial_scale = bad);
        refused("initial-scale", &|config| *config = ScalerConfig::fixed(bad));
        refused("min-scale", &|config| config.min_scale = bad);
        refused("max-scale", &|config| config.max_scale = bad);
    }
    for bad in [f64::NAN, f64::INFINITY, 1.0, 0.0, -2.0] {
        refused("growth-factor", &|config| config.growth_factor = bad);
        refused("backoff-factor", &|config| config.backoff_factor = bad);
    }
    refused("growth-interval", &|config| config.growth_interval = 0);
    refused("min-scale", &|config| config.max_scale = 0.5);
    refused("initial-scale", &|config| config.max_scale = 1024.0);
    assert!(serde_json::from_str::<ScalerConfig>(r#"{"growth": 2}"#).is_err());
}

#[test]
fn a_restored_scaler_goes_on_as_the_original_does() {
    let fresh = || configured(|config| config.growth_interval = 5).unwrap();
    let mut original = fresh();
    for finite in [true, false, false, true, true, true] {
        original.update(finite).unwrap();
    }
    let mut restored = fresh();
    restored.load(&Restore::new(&Snapshot::of(&original).unwrap())).unwrap();
    for scale in [16_384.0, 32_768.0, 32_768.0] {
        restored.update(true).unwrap();
        assert_eq!((restored.scale(), restored.skipped_steps()), (scale, 2));
    }
}

#[test]
fn a_loaded_scale_obeys_the_present_configuration() {
    let saved = LossScaler::default();
    let snapshot = Snapshot::of(&saved).unwrap();
    let fixed = LossScaler::new(ScalerConfig::fixed(1.0)).unwrap();
    let bounded = configured(|config| (config.initial_scale, config.max_scale) = (2.0, 8.0));
    for (mut scaler, scale) in [(fixed, 1.0), (bounded.unwrap(), 8.0)] {
        scaler.load(&Restore::new(&snapshot)).unwrap();
        assert_eq!(scaler.scale(), scale);
    }

    let mut damaged = Snapshot::default();
    let progress = serde_json::json!({
        "scale": -1, "clean_steps": 0, "consecutive_skips": 0, "skipped_steps": 0
    });
    damaged.value("progress", &progress).unwrap();
    let message = LossScaler::default().load(&Restore::new(&damaged)).unwrap_err().to_string();
    assert!(message.starts_with("saved loss scale"), "{message}");
}

#[test]
fn unscaling_into_infinity_is_an_overflow() {
    assert!(!LossScaler::new(ScalerConfig::fixed(0.25)).unwrap().unscale(&mut [f32::MAX]));
}

#[cfg(feature = "comm")]
#[test]
fn one_ranks_overflow_makes_every_rank_skip() {
    let histories = dist_comm::run_ranks(3, &Default::default(), |group| -> dist_core::Result<_> {
        let (mut scaler, mut applied) = (LossScaler::default(), Vec::new());
        for step in 0..5 {
            let mut gradient = [if step == 2 * group.rank() { f32::NAN } else { 1.0 }];
            let finite = dist_amp::all_finite(&group, scaler.unscale(&mut gradient))?;
            applied.push(scaler.update(finite)?);
        }
        Ok((applied, scaler.scale()))
    });
    assert_eq!(histories.unwrap(), vec![(vec![false, true, false, true, false], 8_192.0); 3]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn unscale_divides_and_finds_a_bad_value_anywhere(
        values in prop::collection::vec(-1e30f32..1e30, 1..300),
        place: prop::sample::Index,
        bad in prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
    ) {
        let scaler = LossScaler::default();
        let mut single = values.clone();
        let mut double: Vec<f64> = values.iter().map(|&value| value.into()).collect();
        prop_assert!(scaler.unscale(&mut single) && scaler.unscale(&mut double));
        for ((value, single), double) in values.iter().zip(&single).zip(&double) {
            prop_assert_eq!((*single, *double), (value / 65_536.0, f64::from(*value) / 65_536.0));
        }
        *place.get_mut(&mut single) = bad;
        *place.get_mut(&mut double) = bad.into();
        prop_assert!(!scaler.unscale(&mut single) && !scaler.unscale(&mut double));
    }
}
