//! `distkit train` says what it read, and never reads what it wrote.

use serde_json::json;

use crate::Workplace;

#[test]
fn the_start_and_the_report_say_what_was_read_and_what_was_left_out() {
    let place = Workplace::new();
    let script = "mkdir d other && cp text.txt d/a.txt && echo linked > other/b.txt && \
                  ln -s ../other d/linked && echo packed | gzip > d/c.txt.gz && \
                  printf 'one zero \\000 byte in a line of text\\n' > d/z.txt && head -c 99 /dev/zero > d/blob";
    assert_eq!(place.shell(script).wait().code, Some(0));
    let bytes = place.path("text.txt").metadata().unwrap().len() + 7 + 7 + 34;
    let words = "train --data d --layers 1 --width 16 --context 8 --json --ranks 2 \
                 --log d/log.jsonl --export d/out --ckpt d/run --steps";
    for steps in [1, 2] {
        let ended = place.start_exactly(&format!("{words} {steps}")).wait();
        let cached = if steps == 2 { "the tokens came from the cache\n" } else { "" };
        let counts =
            format!("read 4 files: {bytes} bytes, {bytes} tokens\n{cached}left out d/blob: ");
        assert!(ended.stderr.starts_with(&counts), "{}", ended.stderr);
        let data = &ended.report()["data"];
        assert_eq!(json!([data["files"], data["bytes"], data["tokens"]]), json!([4, bytes, bytes]));
        assert_eq!(data["left_out"][0]["path"], "d/blob");
    }
}

#[test]
fn a_run_takes_no_more_memory_for_much_more_data() {
    let place = Workplace::new();
    let peak = |megabytes: usize| {
        let line = "{\"text\": \"".to_owned() + &"many words ".repeat(90) + "\"}\n";
        std::fs::write(place.path("text.jsonl"), line.repeat(1000 * megabytes)).unwrap();
        let train = "train --data text.jsonl --layers 1 --width 8 --context 8 --steps 1 --json";
        let report = place.shell(&format!("DISTKIT_CACHE=cache exec $0 {train}")).wait().report();
        report["peak_rss_mb"].as_f64().unwrap()
    };
    let (small, large) = (peak(1), peak(80));
    assert!(large < small + 20.0, "{small} and {large} MiB");
}
