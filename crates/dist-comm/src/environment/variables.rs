//! Typed, size-limited reads of environment variables.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;

const MAX_BYTES: usize = 64 << 10;
/// How much of a wrong value an error repeats.
const SHOWN_CHARS: usize = 60;

/// The error for an environment variable that is missing or wrong. Its message names the variable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("environment variable {variable} {problem}")]
pub struct VariableError {
    pub(crate) variable: &'static str,
    pub(crate) problem: String,
}

impl VariableError {
    pub(super) fn missing(variable: &'static str, why_needed: impl Display) -> Self {
        Self { variable, problem: format!("is not set, but {why_needed}") }
    }

    pub(super) fn wrong(variable: &'static str, value: &str, expected: impl Display) -> Self {
        let shown: String = value.chars().take(SHOWN_CHARS).collect();
        let more = if shown.len() < value.len() { "..." } else { "" };
        Self { variable, problem: format!("is {shown:?}{more}: expected {expected}") }
    }
}

pub(super) type Result<T> = std::result::Result<T, VariableError>;

/// The environment, through a lookup that tests replace. An empty variable counts as unset.
pub(super) struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
}

impl<'a> Variables<'a> {
    pub(super) fn new(lookup: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        Self { lookup }
    }

    pub(super) fn is_set(&self, name: &str) -> bool {
        (self.lookup)(name).is_some_and(|value| !value.is_empty())
    }

    /// The first of `names` that is set, or else the first.
    pub(super) fn first_set(&self, names: &[&'static str]) -> &'static str {
        names.iter().find(|name| self.is_set(name)).unwrap_or(&names[0])
    }

    /// The errors never repeat the value, which may be the secret.
    pub(super) fn text(&self, variable: &'static str) -> Result<Option<String>> {
        let Some(value) = (self.lookup)(variable).filter(|value| !value.is_empty()) else {
            return Ok(None);
        };
        let refuse = |problem| VariableError { variable, problem };
        if value.len() > MAX_BYTES {
            return Err(refuse(format!("has {} bytes: the limit is {MAX_BYTES}", value.len())));
        }
        value.into_string().map(Some).map_err(|_| refuse("is not UTF-8".into()))
    }

    pub(super) fn number(
        &self,
        variable: &'static str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let Some(text) = self.text(variable)? else { return Ok(None) };
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| match (range.start(), range.end()) {
            (0, &usize::MAX) => VariableError::wrong(variable, &text, "a whole number"),
            (low, high) => VariableError::wrong(
                variable,
                &text,
                format_args!("a whole number from {low} to {high}"),
            ),
        })
    }

    pub(super) fn port(&self, variable: &'static str) -> Result<Option<u16>> {
        Ok(self.number(variable, 1..=u16::MAX.into())?.map(|port| port as u16))
    }

    /// The values of those of `names` that are set, as one string.
    pub(super) fn joined(&self, names: &[&'static str]) -> Result<Option<String>> {
        let values = names.iter().filter_map(|name| self.text(name).transpose());
        let values = values.collect::<Result<Vec<_>>>()?;
        Ok((!values.is_empty()).then(|| values.join("/")))
    }
}
