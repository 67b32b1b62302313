use dist_pipeline::ScheduleKind::{Interleaved, OneFOneB, ZeroBubble, ZeroBubbleV};
use dist_pipeline::{Schedule, ScheduleError, ScheduleKind};

fn refusal(text: &str) -> ScheduleError {
    text.parse::<Schedule>().unwrap_err()
}

#[test]
fn kinds_are_named_in_any_letter_case() {
    let names = ["1f1b", "gpipe", "interleaved", "zero-bubble", "zero-bubble-v"];
    for (&kind, name) in ScheduleKind::ALL.iter().zip(names) {
        assert_eq!(kind.to_string(), name);
        assert_eq!(name.to_uppercase().parse::<ScheduleKind>().unwrap(), kind);
        assert_eq!(serde_json::to_value(kind).unwrap(), name);
        assert_eq!(serde_json::from_value::<ScheduleKind>(name.into()).unwrap(), kind);
    }
    assert_eq!(ScheduleKind::default(), OneFOneB);
    let error = "2f2b".parse::<ScheduleKind>().unwrap_err().to_string();
    assert_eq!(error, format!("schedule: expected one of {}, got \"2f2b\"", names.join(", ")));
}

#[test]
fn stages_live_where_they_do_for_any_count_of_micro_batches() {
    for micro_batches in 0..8 {
        let placement = |kind| {
            let schedule = Schedule::generate(kind, 3, 3, micro_batches).unwrap();
            (0..schedule.stages()).map(|stage| schedule.rank_of(stage)).collect::<Vec<_>>()
        };
        assert_eq!(placement(ZeroBubble), [0, 1, 2]);
        assert_eq!(placement(Interleaved), [0, 1, 2, 0, 1, 2, 0, 1, 2]);
        assert_eq!(placement(ZeroBubbleV), [0, 1, 2, 2, 1, 0]);
    }
}

#[test]
fn generated_schedules_come_back_from_their_text() {
    for &kind in ScheduleKind::ALL {
        for (ranks, micro_batches) in [(1, 1), (3, 2), (4, 13)] {
            let schedule = Schedule::generate(kind, ranks, 3, micro_batches).unwrap();
            for schedule in [schedule.forward_only(), schedule] {
                assert_eq!(schedule.to_string().parse::<Schedule>().unwrap(), schedule);
            }
        }
    }
}

#[test]
fn text_may_have_comments_commas_and_blank_lines() {
    let text = "\u{feff}# two ranks\r\n0f0, 0b0 # the first\r\n\r\n\t1F0,1I0,,1W0";
    assert_eq!(text.parse::<Schedule>().unwrap().to_string(), "0F0 0B0\n1F0 1I0 1W0\n");
}

#[test]
fn each_mistake_is_named() {
    for (text, reason) in [
        ("# nothing", "it has no ranks"),
        ("0F0\n1F0 1X0", "line 2: \"1X0\" is not an action"),
        ("0F-1", "line 1: \"0F-1\" is not an action"),
        ("0F0\n2F0", "no rank runs stage 1"),
        ("0F0\n0B0", "rank 1, step 0: stage 0 already lives on rank 0"),
        ("0F0 0F0", "rank 0, step 1: 0F0 repeats work"),
        ("0F0 0I0 0B0", "rank 0, step 2: 0B0 repeats work"),
        ("0B0 0F0", "rank 0, step 0: 0B0 needs 0F0 before it"),
        ("0F0 0W0 0I0", "rank 0, step 1: 0W0 needs 0I0 before it"),
        ("0F0 0F1 0B1 0B0", "rank 0, step 2: 0B1 comes before the weight gradients of"),
        ("0F0 0I0", "rank 0, step 2: 0W0 is missing"),
        ("0F0 0B0\n1F0", "rank 1, step 1: 1B0 or 1I0 is missing"),
        ("0F0 0F1\n1F1", "rank 1, step 1: 1F0 is missing"),
        ("1F0 0F0", "rank 0, step 0: deadlock: 1F0 on rank 0 waits for rank 0"),
        ("9999F0", "rank 0, step 0: 10000 stages are more than the limit"),
        ("0F18446744073709551615", "rank 0, step 0: 1 stages × 18446744073709551615 micro-"),
    ] {
        let message = refusal(text).to_string();
        assert!(message.starts_with(&format!("invalid schedule: {reason}")), "{text}: {message}");
    }
    let long = " ".repeat(Schedule::MAX_TEXT_BYTES + 1);
    assert!(refusal(&long).to_string().ends_with("longer than 16 MiB"));
    let idle = Schedule::new(vec![Vec::new()]).unwrap_err();
    assert!(idle.to_string().ends_with("rank 0 has no actions"));
}

#[test]
fn a_deadlock_is_shown_on_the_grid_at_a_rank_in_the_circle() {
    let error = refusal("0F0 0F1 0B0 0B1 \n 1F0 1B0 1F1 1B1 \n 2F0 2F1 2B0 2B1");
    assert_eq!(
        error.to_string(),
        "invalid schedule: rank 1, step 1: deadlock: 1B0 on rank 1 waits for rank 2, \
         2F1 on rank 2 waits for rank 1"
    );
    let grid = [
        "step        0   1   2   3",
        "rank 0    0F0 0F1 0B0 0B1",
        "rank 1    1F0 1B0 1F1 1B1",
        "              ^^^",
        "rank 2    2F0 2F1 2B0 2B1",
    ];
    assert_eq!(error.grid().lines().collect::<Vec<_>>(), grid);
}

#[test]
fn the_grid_of_a_long_schedule_shows_only_the_steps_near_the_fault() {
    let text = Schedule::generate(OneFOneB, 2, 1, 500).unwrap().to_string();
    let error = refusal(&text.replace("1B300", "1B301"));
    let lines: Vec<_> = error.grid().lines().collect();
    assert!(lines.iter().all(|line| line.len() < 120), "{error:?}");
    assert_eq!(lines[2].find("1B301"), lines[3].find('^'), "{error:?}");
}

#[test]
fn sizes_that_make_no_schedule_are_refused() {
    for (ranks, chunks, micro_batches, reason) in [
        (0, 1, 1, "at least one rank"),
        (1, 0, 1, "at least one chunk"),
        (usize::MAX, 2, 1, "stages are more than the limit"),
        (2, 2, usize::MAX, "micro-batches are more than the limit"),
    ] {
        let error = Schedule::generate(Interleaved, ranks, chunks, micro_batches).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}
