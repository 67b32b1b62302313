//! What a fetch shows on standard error.

use std::io::{IsTerminal, Write};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// A smaller file comes too quickly to be worth a bar or a line.
const LARGE_FILE_BYTES: u64 = 10_000_000;

/// Starts a large file's bar on a terminal. Elsewhere it writes one line and returns a hidden bar.
pub(super) fn start(label: String, bytes: u64, quiet: bool) -> ProgressBar {
    if quiet || bytes < LARGE_FILE_BYTES {
        return ProgressBar::hidden();
    }
    if !std::io::stderr().is_terminal() {
        say(&format!("downloading {label} ({})", DecimalBytes(bytes)));
        return ProgressBar::hidden();
    }
    let template = "{bar:24} {decimal_bytes}/{decimal_total_bytes}  {eta} left  {wide_msg}";
    ProgressBar::new(bytes)
        .with_style(ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar()))
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}

/// Writes a line in one piece. Unlike `eprintln!`, it does not panic if nothing is reading.
pub(super) fn say(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}
