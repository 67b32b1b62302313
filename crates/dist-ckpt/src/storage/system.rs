//! The calls that differ between Linux and macOS.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Names the running kernel.
#[cfg(not(target_os = "macos"))]
pub(super) fn boot_id() -> Option<String> {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned())
}

/// Names the running kernel.
#[cfg(target_os = "macos")]
pub(super) fn boot_id() -> Option<String> {
    let mut id = [0u8; 64];
    let mut len = id.len();
    let name = c"kern.bootsessionuuid".as_ptr();
    // SAFETY: the call writes at most `len` bytes, to a place that outlives it.
    let status = unsafe {
        libc::sysctlbyname(name, id.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0)
    };
    let id = std::ffi::CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?;
    (status == 0).then(|| id.to_owned())
}

/// Makes `file` durable with `sync`, which is one of std's two calls for that. On macOS those ask
/// the drive to empty its cache too, which network shares refuse, and then a plain `fsync` must do.
pub(super) fn sync(file: &File, sync: fn(&File) -> io::Result<()>) -> io::Result<()> {
    match sync(file) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTSUP | libc::ENOTTY)) => {
            // SAFETY: the call only takes a descriptor, which `file` keeps open.
            let status = unsafe { libc::fsync(file.as_raw_fd()) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        }
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_sync_is_made_plainly_and_a_failed_one_stays_failed() {
        let file = tempfile::tempfile().unwrap();
        assert!(sync(&file, |_| Err(io::Error::from_raw_os_error(libc::ENOTSUP))).is_ok());
        assert!(sync(&file, |_| Err(io::Error::from_raw_os_error(libc::EIO))).is_err());
    }
}
