//! NCCL's variables that override what this back end asks of it.

use super::api::unavailable;
use crate::Result;

/// Each variable, the value besides the empty one that does no harm, and what any other does.
const REFUSED: [(&str, Option<&str>, &str); 2] = [
    ("NCCL_COMM_BLOCKING", Some("0"), "makes NCCL wait for ever for a rank that has died"),
    ("NCCL_COMM_ID", None, "makes the ranks of different groups meet at one address"),
];

/// NCCL copies its files of settings into the environment, so this sees those that it has read.
pub(super) fn check() -> Result<()> {
    for (name, harmless, effect) in REFUSED {
        let value = std::env::var_os(name).unwrap_or_default();
        if !value.is_empty() && harmless.is_none_or(|harmless| value != harmless) {
            let remedy = "remove it from the environment and from nccl.conf";
            return Err(unavailable(format_args!("{name}={} {effect}; {remedy}", value.display())));
        }
    }
    Ok(())
}
