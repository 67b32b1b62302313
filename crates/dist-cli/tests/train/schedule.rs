//! A cosine neither climbs again nor runs on at a rate of 0, unless the user asks for it.

use crate::Workplace;

#[test]
fn more_steps_do_not_raise_the_rate_unasked() {
    let place = Workplace::new();
    let run = "--decay cosine --ckpt run --log log";
    place.report(&format!("{run} --steps 10"));
    for (more, expected) in [
        ("--steps 40", "would raise the learning rate from 0.00e0 to 8.54e-4"),
        ("--steps 40 --decay-steps 10", "the steps from there to 40 would learn nothing"),
    ] {
        place.start(&format!("{run} {more}")).wait().assert_failed(expected);
        assert_eq!(place.logged(), 10);
    }
    place.report(&format!("{run} --steps 12 --decay-steps 10 --min-lr 0.00001"));
    place.report(&format!("{run} --steps 24 --decay-steps 24"));
    assert_eq!(place.log("lr")[10..13], [1e-5, 1e-5, 5e-4]);
}

#[test]
fn a_cosine_that_was_planned_long_is_followed_in_any_number_of_runs() {
    let place = Workplace::new();
    place.report("--decay cosine --decay-steps 20 --steps 5 --ckpt run");
    let resumed = place.hash("--decay cosine --steps 20 --ckpt run");
    assert_eq!(resumed, place.hash("--decay cosine --steps 20"));
}
