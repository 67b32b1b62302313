//! The limit on open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const FILES_PER_RANK: usize = 4;
const OTHER_FILES: usize = 512;
/// macOS reports no hard limit, and yet may refuse a soft one above this.
const ALWAYS_ALLOWED: u64 = 10_240;

/// Raises the soft limit on open files if it is too low for links to `ranks` ranks. It is often
/// 1,024 on Linux, and 256 on macOS.
pub(crate) fn allow_files_for(ranks: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let needed = maximum.unwrap_or(u64::MAX).min((ranks * FILES_PER_RANK + OTHER_FILES) as u64);
    let allow = |files: u64| {
        current.is_none_or(|limit| limit >= files)
            || setrlimit(Resource::Nofile, Rlimit { current: Some(files), maximum }).is_ok()
    };
    if !allow(needed) {
        allow(needed.min(ALWAYS_ALLOWED));
    }
}
