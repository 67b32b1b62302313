//! The crate as a user sees it.

mod fixture;
mod interchange;
mod python;
mod refusals;
mod structs;
mod targets;
mod values;

use std::path::PathBuf;

/// A folder that is removed with the test.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }
}

#[track_caller]
fn assert_refused<T>(result: dist_ckpt::Result<T>, expected: &str) {
    let Err(error) = result else { panic!("it passed, where `{expected}` was due") };
    let message = error.to_string();
    assert!(message.contains(expected) && !message.contains('\n'), "{message}");
}
