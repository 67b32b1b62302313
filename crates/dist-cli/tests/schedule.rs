//! `distkit schedule`, as a user runs it.
#![cfg(test)]

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The exit code, standard output and standard error.
fn schedule(folder: &Path, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_distkit"));
    command.arg("schedule").args(arguments.split(' ')).current_dir(folder).env("COLUMNS", "80");
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn printed(folder: &Path, arguments: &str) -> String {
    let (code, output, errors) = schedule(folder, arguments);
    assert_eq!((code, &*errors), (0, ""), "{arguments}");
    output
}

fn figures(folder: &Path, arguments: &str) -> (f64, f64) {
    let json: Value = printed(folder, &format!("{arguments} --json")).parse().unwrap();
    (json["bubble"].as_f64().unwrap(), json["peak_activations"].as_f64().unwrap())
}

#[test]
fn json_has_the_published_bubbles_and_peaks() {
    for (kind, bubble, peak) in [
        ("gpipe", 3.0 / 8.0, 8.0),
        ("1F1B", 3.0 / 8.0, 4.0),
        ("interleaved", 3.0 / 16.0, 5.5),
        ("interleaved --chunks 3", 3.0 / 24.0, 5.0),
        ("zero-bubble", 3.0 / 24.0, 4.0),
        ("zero-bubble-v", 3.0 / 48.0, 4.0),
        ("zero-bubble --costs 2,2,1", 9.0 / 40.0, 4.0),
    ] {
        let arguments = format!("--stages 4 --micro-batches 8 --schedule {kind}");
        assert_eq!(figures(Path::new("."), &arguments), (bubble, peak), "{kind}");
    }
}

#[test]
fn the_timeline_shows_each_action_and_the_idle_time() {
    let output = printed(Path::new("."), "--stages 2 --micro-batches 2");
    let lines: Vec<_> = output.lines().collect();
    assert_eq!(lines[0], "rank 0  F0 F1 ......B0--- ...B1---");
    assert_eq!(lines[1], "rank 1  ...F0 B0--- F1 B1--- ......");
    assert!(output.contains("bubble 50.0%"), "{output}");
}

#[test]
fn long_timelines_fit_the_terminal() {
    let wrapped = printed(Path::new("."), "--stages 4 --micro-batches 8 --schedule zero-bubble-v");
    assert_eq!(wrapped.matches('F').count(), 8 * 8 + 1, "one for each action, and the legend's");
    let squeezed = printed(Path::new("."), "--stages 4 --micro-batches 2000");
    assert_eq!(squeezed.matches("rank").count(), 4);
    let instant = printed(Path::new("."), "--stages 4 --micro-batches 8 --costs 0,0,0");
    assert!([wrapped, squeezed, instant].concat().lines().all(|line| line.len() <= 80));
}

#[test]
fn the_drawing_has_a_labelled_box_for_each_action() {
    let folder = tempfile::tempdir().unwrap();
    printed(folder.path(), "--stages 3 --micro-batches 5 --svg step.svg");
    let svg = fs::read_to_string(folder.path().join("step.svg")).unwrap();
    assert!(svg.starts_with("<svg ") && svg.ends_with("</svg>\n"));
    for micro_batch in 0..5 {
        assert_eq!(svg.matches(&format!(">{micro_batch}</text>")).count(), 3 * 2);
    }
}

#[test]
fn printed_actions_can_be_edited_and_read_back() {
    let folder = tempfile::tempdir().unwrap();
    let actions = printed(folder.path(), "--stages 2 --micro-batches 2 --actions");
    fs::write(folder.path().join("mine"), &actions).unwrap();
    assert_eq!(figures(folder.path(), "--file mine"), (0.5, 2.0));

    fs::write(folder.path().join("mine"), actions.replace("1F0 1B0", "1B0 1F0")).unwrap();
    let (code, _, errors) = schedule(folder.path(), "--file mine");
    assert_eq!(code, 1);
    assert!(errors.contains("rank 1    1B0 1F0 1F1 1B1\n          ^^^\n"), "{errors}");
    assert!(errors.ends_with("rank 1, step 0: 1B0 needs 1F0 before it\n"), "{errors}");
}

#[test]
fn wrong_usage_exits_with_2_and_other_failures_with_1() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, expected, reason) in [
        ("--stages 2", 2, "--micro-batches"),
        ("--stages 0 --micro-batches 2", 2, "at least 1"),
        ("--stages 2 --micro-batches 0", 2, "at least 1"),
        ("--stages 2 --micro-batches 99999999999", 2, "more than the limit"),
        ("--stages 2 --micro-batches 2 --schedule fast", 2, "one of 1f1b, gpipe"),
        ("--stages 2 --micro-batches 2 --schedule interleaved --chunks 0", 2, "one chunk"),
        ("--stages 2 --micro-batches 2 --costs 1,2", 2, "three numbers"),
        ("--stages 2 --micro-batches 2 --latency -1", 2, "latency"),
        ("--stages 2 --file mine", 2, "cannot be used with"),
        ("--stages 2 --micro-batches 2 --svg none/step.svg", 1, "cannot write none/step.svg"),
        ("--file none", 1, "cannot read none"),
        ("--file /dev/zero", 1, "longer than 16 MiB"),
    ] {
        let (code, output, errors) = schedule(folder.path(), arguments);
        assert_eq!((code, &*output), (expected, ""), "{arguments}");
        assert!(errors.contains(reason), "{arguments}: {errors}");
    }
}

#[test]
fn the_drawing_never_replaces_the_schedule_that_it_shows() {
    let folder = tempfile::tempdir().unwrap();
    let actions = printed(folder.path(), "--stages 2 --micro-batches 2 --actions");
    fs::write(folder.path().join("mine"), &actions).unwrap();
    fs::hard_link(folder.path().join("mine"), folder.path().join("link")).unwrap();
    for svg in ["./mine", "link"] {
        let (code, _, errors) = schedule(folder.path(), &format!("--file mine --svg {svg}"));
        assert!(code == 2 && errors.contains("would replace"), "{errors}");
    }
    assert_eq!(fs::read_to_string(folder.path().join("mine")).unwrap(), actions);
}

#[test]
fn closed_outputs_change_no_exit_code() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("wrong"), "not a schedule").unwrap();
    for (arguments, expected) in [("--stages 2 --micro-batches 2", 0), ("--file wrong", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(env!("CARGO_BIN_EXE_distkit"));
        command.current_dir(&folder).arg("schedule").args(arguments.split(' '));
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(expected), "{arguments}");
    }
}
