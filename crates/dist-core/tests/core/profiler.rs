use std::time::Duration;

use dist_core::{Profiler, Trace};

#[test]
fn only_scopes_begun_while_enabled_count() {
    let profiler = Profiler::new();
    drop(profiler.scope("before"));
    profiler.set_enabled(true);
    for _ in 0..2 {
        let _outer = profiler.scope("sleep");
        drop(profiler.scope("inner"));
        std::thread::sleep(Duration::from_millis(2));
    }
    profiler.set_enabled(false);
    drop(profiler.scope("after"));
    let summary = profiler.summary();
    let counts: Vec<_> = summary.scopes().iter().map(|scope| (scope.name, scope.count)).collect();
    assert_eq!(counts, [("sleep", 2), ("inner", 2)]);
    assert!(summary.get("sleep").unwrap().mean() >= Duration::from_millis(2));
    assert!(summary.to_string().lines().nth(1).unwrap().starts_with("sleep         2"));
    profiler.clear();
    assert!(profiler.summary().scopes().is_empty());
}

#[test]
fn a_trace_has_one_track_per_rank() {
    let traces = [0, 1].map(|rank| {
        let profiler = Profiler::new();
        profiler.set_enabled(true);
        profiler.set_tracing(true);
        (0..=rank).for_each(|_| drop(profiler.scope("a \"quoted\" step")));
        profiler.trace(rank)
    });
    let mut json = Vec::new();
    Trace::write_perfetto(&traces, &mut json).unwrap();
    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let events = json["traceEvents"].as_array().unwrap();
    let kinds: Vec<_> =
        events.iter().map(|event| format!("{} {}", event["ph"], event["pid"])).collect();
    assert_eq!(kinds, ["\"M\" 0", "\"X\" 0", "\"M\" 1", "\"X\" 1", "\"X\" 1"]);
    assert_eq!(events[2]["args"]["name"], "rank 1");
}
