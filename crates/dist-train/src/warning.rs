//! A line on standard error, for what is suspect and may yet be meant.

use std::fmt::Display;
use std::io::Write;

/// Unlike `eprintln!`, it does not panic if nothing is reading.
pub(crate) fn warn(text: impl Display) {
    writeln!(std::io::stderr(), "warning: {text}").ok();
}

/// The first few of `names` in backticks, and how many more there are.
pub(crate) fn list(names: &[&str]) -> String {
    const LISTED: usize = 3;
    let listed =
        Vec::from_iter(names.iter().take(LISTED).map(|name| format!("`{name}`"))).join(", ");
    match names.len().saturating_sub(LISTED) {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}
