use dist_compress::ErrorFeedback;
use dist_core::state::{Restore, Snapshot};
use dist_core::{Float, State};

use crate::{SETTINGS, codec, distance, for_each_float, normal, to_f64};

fn alone<T: Float>(setting: &str, shape: &[usize]) -> ErrorFeedback<T> {
    ErrorFeedback::new(codec(setting), shape, 0, 1).unwrap()
}

/// What a step sends, if it is finite.
fn send<T: Float>(
    feedback: &mut ErrorFeedback<T>,
    setting: &str,
    gradient: &[T],
    scale: f64,
    seed: u64,
) -> Option<Vec<T>> {
    let mut payload = Vec::new();
    let finite = feedback.compress(gradient, scale, seed, &mut payload).unwrap();
    let sent = codec::<T>(setting).decompress(&payload, gradient.len()).unwrap();
    finite.then(|| sent.as_slice().unwrap().to_vec())
}

#[test]
fn what_is_sent_and_what_is_kept_add_up_to_what_was_owed() {
    fn check<T: Float>(setting: &str) {
        let mut feedback = alone::<T>(setting, &[20, 30]);
        for step in 0..4 {
            let (gradient, old) = (normal::<T>(step, 600), to_f64(feedback.residual()));
            let sent = send(&mut feedback, setting, &gradient, 1.0, step).unwrap();
            feedback.commit();
            let plus = |left: &[T], right: Vec<f64>| -> Vec<f64> {
                to_f64(left).iter().zip(right).map(|(left, right)| left + right).collect()
            };
            let gap = distance(&plus(&sent, to_f64(feedback.residual())), &plus(&gradient, old));
            assert!(gap < 4e-6, "{setting} on {}: {gap:e}", T::DTYPE);
        }
    }
    for setting in SETTINGS {
        for_each_float!(check(setting));
    }
}

#[test]
fn residuals_are_unscaled_and_change_only_on_applied_steps() {
    const TOP_1: &str = "topk:count=1";
    let mut feedback = alone::<f32>(TOP_1, &[4]);
    assert_eq!(send(&mut feedback, TOP_1, &[f32::INFINITY, 1.0, 2.0, 3.0], 8.0, 0), None);
    feedback.commit();
    assert_eq!(feedback.residual(), [0.0; 4], "even a wrong commit keeps nothing of an overflow");

    let sent = send(&mut feedback, TOP_1, &[0.0, 4.0, 8.0, 12.0], 4.0, 1);
    assert_eq!(sent.unwrap(), [0.0, 0.0, 0.0, 12.0]);
    feedback.commit();
    assert_eq!(feedback.residual(), [0.0, 1.0, 2.0, 0.0]);

    send(&mut feedback, TOP_1, &[100.0, 50.0, 50.0, 50.0], 4.0, 2).unwrap();
    feedback.discard();
    feedback.commit();
    assert_eq!(feedback.residual(), [0.0, 1.0, 2.0, 0.0]);

    let sent = send(&mut feedback, TOP_1, &[2.0, 0.0, 2.0, 0.0], 2.0, 3);
    assert_eq!(sent.unwrap(), [0.0, 0.0, 6.0, 0.0]);
    feedback.commit();
    assert_eq!(feedback.residual(), [1.0, 1.0, 0.0, 0.0]);
}

#[test]
fn a_residual_survives_a_checkpoint_and_must_fit() {
    let mut saved = alone::<f32>("quant:2", &[2, 3]);
    send(&mut saved, "quant:2", &normal(0, 6), 1.0, 0).unwrap();
    saved.commit();
    let snapshot = Snapshot::of(&saved).unwrap();
    let mut loaded = alone::<f32>("quant:2", &[2, 3]);
    loaded.load(&Restore::new(&snapshot)).unwrap();
    assert!(loaded.residual() == saved.residual() && loaded.residual() != [0.0; 6]);
    assert!(alone::<f32>("quant:2", &[3, 2]).load(&Restore::new(&snapshot)).is_err());

    loaded.load(&Restore::new(&Snapshot::default())).unwrap();
    assert_eq!(loaded.residual(), [0.0; 6], "a run without compression owes nothing");
}

#[test]
fn a_bad_scale_length_or_rank_is_an_error() {
    let mut feedback = alone::<f32>("f16", &[2]);
    for scale in [0.0, -1.0, f64::NAN, f64::INFINITY, 1e300] {
        assert!(feedback.compress(&[1.0; 2], scale, 0, &mut Vec::new()).is_err());
    }
    assert!(feedback.compress(&[1.0; 3], 1.0, 0, &mut Vec::new()).is_err());
    assert!(ErrorFeedback::new(codec::<f32>("f16"), &[2], 0, 0).is_err());
    assert!(ErrorFeedback::new(codec::<f32>("f16"), &[usize::MAX], 0, 1).is_err());
}
