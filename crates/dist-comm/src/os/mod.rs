//! The calls that differ between operating systems.
//!
//! Some of what Linux offers has no equal on macOS: sockets and memory with no name in any file
//! system, `/proc`, and a signal at a parent's death. The *portable* forms do without those, and
//! run on Linux too, which is where they are tested. What both systems have under different names
//! is in `linux.rs` and `macos.rs`.

mod bell;
mod limits;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
mod memory;
mod socket_file;
mod sockets;

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
compile_error!("dist-comm runs on Linux and macOS only");

use std::sync::LazyLock;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(crate) use self::bell::Bell;
pub(crate) use self::limits::allow_files_for;
#[cfg(target_os = "linux")]
use self::linux as native;
#[cfg(target_os = "macos")]
use self::macos as native;
pub(crate) use self::memory::{Region, memory_file, page_size, reserve};
pub(crate) use self::native::{allowed_cores, has_unacknowledged_bytes, move_mapping, peer_user};
pub(crate) use self::sockets::{Listener, host_identity, local_address, receive_file, send_file};

/// Whether to use the portable forms. So that the same test programs can run both, a debug build
/// on Linux uses them when `DISTKIT_TEST_PORTABLE` is set.
pub(crate) fn is_portable() -> bool {
    static IS_ASKED_FOR: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("DISTKIT_TEST_PORTABLE").is_some());
    !cfg!(target_os = "linux") || cfg!(debug_assertions) && *IS_ASKED_FOR
}

/// This process's group, unless its leader is outside this container. rustix's call panics then.
pub(crate) fn process_group() -> Option<i32> {
    // SAFETY: the call takes nothing and only returns a number.
    Some(unsafe { libc::getpgrp() }).filter(|&group| group > 0)
}

/// The time since some fixed moment, by a clock that is cheap to read and may lag by milliseconds.
#[inline]
pub(crate) fn coarse_time() -> Duration {
    #[cfg(target_os = "linux")]
    let now = clock_gettime(ClockId::MonotonicCoarse);
    #[cfg(not(target_os = "linux"))]
    let now = clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
