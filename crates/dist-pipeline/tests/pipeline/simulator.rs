use dist_pipeline::ScheduleKind::{GPipe, Interleaved, OneFOneB, ZeroBubble, ZeroBubbleV};
use dist_pipeline::{Pass, Schedule, ScheduleKind, Simulation};

fn with_equal_costs(kind: ScheduleKind, p: usize, v: usize, m: usize) -> Simulation {
    let schedule = Schedule::generate(kind, p, v, m).unwrap();
    schedule.simulate(|action| action.pass.unit_cost(), 0.0).unwrap()
}

#[test]
fn equal_costs_give_the_published_bubbles() {
    for p in 1..=8 {
        for m in (2..=5).map(|rounds| rounds * p) {
            let published =
                [(GPipe, 1, 1), (OneFOneB, 1, 1), (ZeroBubble, 1, 3), (ZeroBubbleV, 2, 6)];
            let interleaved = (1..=4).map(|v| (Interleaved, v, v));
            for (kind, v, divisor) in published.into_iter().chain(interleaved) {
                let expected = (p - 1) as f64 / (divisor * m) as f64;
                let bubble = with_equal_costs(kind, p, v, m).bubble;
                assert_eq!(bubble, expected, "{kind}, p = {p}, v = {v}, m = {m}");
            }
        }
    }
}

#[test]
fn only_gpipe_holds_more_micro_batches_as_the_batch_grows() {
    for (p, m) in (1..=8).flat_map(|p| (0..=33).map(move |m| (p, m))) {
        let peak = |kind| with_equal_costs(kind, p, 2, m).peak_activations;
        assert_eq!(peak(GPipe), m as f64);
        assert_eq!(peak(OneFOneB), p.min(m) as f64);
        assert_eq!(peak(ZeroBubble), p.min(m) as f64);
        assert!(peak(ZeroBubbleV) <= p as f64, "p = {p}, m = {m}");
        assert!(peak(Interleaved) <= 2.0 * p as f64, "p = {p}, m = {m}");
    }
}

#[test]
fn a_remainder_of_micro_batches_leaves_the_interleaved_bubble_as_published() {
    for (p, v) in (1..=8).flat_map(|p| (1..=4).map(move |v| (p, v))) {
        for m in p..=4 * p {
            let expected = (p - 1) as f64 / (v * m) as f64;
            let bubble = with_equal_costs(Interleaved, p, v, m).bubble;
            assert_eq!(bubble, expected, "p = {p}, v = {v}, m = {m}");
        }
    }
}

#[test]
fn uneven_costs_and_latency_give_the_times_worked_out_on_paper() {
    let schedule: Schedule = "0F0 0F1 0B0 0B1 \n 1F0 1B0 1F1 1B1".parse().unwrap();
    let costs = [1.0, 3.0];
    let simulation = schedule.simulate(|it| costs[it.stage] * it.pass.unit_cost(), 0.5).unwrap();
    let starts = |rank: usize| simulation.spans[rank].iter().map(|it| it.start).collect::<Vec<_>>();
    assert_eq!(starts(0), [0.0, 1.0, 11.0, 20.0]);
    assert_eq!(starts(1), [1.5, 4.5, 10.5, 13.5]);
    assert_eq!((simulation.duration, simulation.bubble), (22.0, 20.0 / 24.0));
}

#[test]
fn stages_on_one_rank_pay_no_latency_and_forward_runs_keep_no_stashes() {
    let schedule = Schedule::generate(Interleaved, 1, 3, 5).unwrap();
    assert_eq!(schedule.simulate(|_| 1.0, 100.0).unwrap().bubble, 0.0);
    let forward = Schedule::generate(GPipe, 3, 1, 5).unwrap().forward_only();
    let simulation = forward.simulate(|_| 1.0, 0.0).unwrap();
    assert_eq!((simulation.duration, simulation.peak_activations), (7.0, 1.0));
}

#[test]
fn costs_that_are_no_times_are_refused() {
    let schedule = Schedule::generate(OneFOneB, 2, 1, 2).unwrap();
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        let error = schedule.simulate(|it| if it.pass == Pass::Backward { bad } else { 1.0 }, 0.0);
        assert!(error.unwrap_err().to_string().starts_with("cost of 1B0: expected a finite"));
        assert!(schedule.simulate(|_| 1.0, bad).unwrap_err().to_string().starts_with("latency"));
    }
    assert!(schedule.simulate(|_| f64::MAX, 0.0).is_err());
}
