//! Errors that stay on one line.

use std::fmt::Display;

use dist_core::Error;

/// The most characters of a reason that are shown, since it may quote the data.
const MAX_REASON: usize = 400;

/// A result whose error is a reason that reads like "it has no field `text`". The caller knows the
/// file and the line, and adds them.
pub(crate) type Checked<T> = Result<T, String>;

pub(crate) fn refuse(what: impl Display, reason: impl Display) -> Error {
    Error::invalid(what, one_line(reason))
}

pub(crate) fn one_line(reason: impl Display) -> String {
    let mut line = reason.to_string().replace(char::is_control, " ");
    if let Some((cut, _)) = line.char_indices().nth(MAX_REASON) {
        line.replace_range(cut.., "…");
    }
    line
}
