use serde_json::Value;

use crate::Workplace;

#[test]
fn the_hash_is_the_same_on_any_ranks_threads_and_back_end() {
    let place = Workplace::new();
    let alone = place.hash("--steps 4");
    for (index, backend) in ["memory", "shm", "tcp"].into_iter().enumerate() {
        for ranks in 1..=4 {
            let words = format!(
                "--steps 4 --backend {backend} --ranks {ranks} --threads {}",
                1 + (ranks + index) % 2
            );
            assert_eq!(place.hash(&words), alone, "{words}");
        }
    }
    assert_ne!(place.hash("--steps 4 --seed 1"), alone);
}

#[test]
fn every_strategy_trains_on_processes_to_the_same_hash() {
    let place = Workplace::new();
    let alone = place.hash("--steps 4 --precision f16");
    for layout in [
        "--ranks 3 --zero 2 --no-overlap",
        "--ranks 3 --zero 3 --backend tcp",
        "--ranks 4 --sync server --servers 2",
        "--ranks 4 --stages 2 --zero 1 --recompute",
        "--ranks 3 --stages 3 --schedule zero-bubble-v --backend tcp",
    ] {
        assert_eq!(place.hash(&format!("--steps 4 --precision f16 {layout}")), alone, "{layout}");
    }
}

#[test]
fn strategies_outside_the_promise_stay_close() {
    let place = Workplace::new();
    let loss =
        |words: &str| place.report(&format!("--steps 12 {words}"))["val_loss"].as_f64().unwrap();
    let alone = loss("");
    for (layout, tolerance) in [
        ("--ranks 2 --tensor 2", 1e-4),
        ("--ranks 3 --sync ring", 1e-4),
        ("--ranks 3 --sync tree", 1e-4),
        ("--ranks 3 --sync hierarchical", 1e-4),
        ("--ranks 2 --compress quant:8", 1e-3),
        ("--ranks 3 --sync server --staleness 2 --ckpt stale --ckpt-every 5", 0.05),
    ] {
        assert!((loss(layout) - alone).abs() < tolerance, "{layout}");
    }
}

#[test]
fn the_report_the_log_the_trace_and_the_export_describe_the_run() {
    let place = Workplace::new();
    std::fs::write(place.path("run.toml"), "steps = 99\nranks = 2\neval-every = 2").unwrap();
    let report = place.report("--config run.toml --steps 4 --log log --trace trace --export out");
    assert_eq!([&report["steps"], &report["skipped_steps"], &report["restarts"]], [4, 0, 0]);
    for figure in ["loss", "val_loss", "tokens_per_s", "bytes_sent", "peak_rss_mb"] {
        assert!(report[figure].as_f64() > Some(0.0), "{figure}");
    }
    let read = |name| std::fs::read_to_string(place.path(name)).unwrap();
    let log: Vec<Value> = read("log").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(
        Vec::from_iter(log.iter().map(|step| step.get("val_loss").is_some())),
        [false, true, false, true]
    );
    assert_eq!([&log[3]["loss"], &log[3]["val_loss"]], [&report["loss"], &report["val_loss"]]);

    let trace: Value = read("trace").parse().unwrap();
    for rank in [0, 1] {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        assert_eq!(
            events.filter(|event| event["pid"] == rank && event["name"] == "reduce").count(),
            4
        );
    }
    let exported = dist_ckpt::Checkpoint::open(place.path("out/model.safetensors")).unwrap();
    assert_eq!(
        exported.tensor::<f32>("transformer.h.1.attn.c_attn.weight").unwrap().shape(),
        [16, 48]
    );
}

#[test]
fn without_a_terminal_progress_is_plain_lines() {
    let ended = Workplace::new().start("--steps 20 --ranks 2").wait();
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    assert_eq!(ended.stderr.lines().filter(|line| line.starts_with("step ")).count(), 10);
    assert!(!(ended.stderr + &ended.stdout).contains(['\x1b', '\r']));
    for part in ["validation loss", "tokens/s", "backward", "A sample of what it writes"] {
        assert_eq!(ended.stdout.matches(part).count(), 1, "{part} in {}", ended.stdout);
    }
}
