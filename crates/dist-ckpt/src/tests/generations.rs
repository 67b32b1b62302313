//! A job's later generation takes its folder at once, and the earlier one commits nothing after.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Held, small_chunks};
use crate::Directory;
use crate::layout::Layout;
use crate::storage::{Replacement, Storage};

pub(super) fn check(storage: &Storage, root: &Path) {
    let options = small_chunks(storage.clone());
    let open = |job, generation| {
        Directory::new(root).with_options(options.clone()).with_generation(job, generation)
    };
    let assert_refused = |result: crate::Result<()>| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("another job is saving there"), "{message}");
    };
    let state = |step| Held::typical(step, 0, 1);
    let mut first = open(7, 0);
    first.save(1, &state(1)).unwrap();
    assert_refused(open(8, 5).claim());
    assert_refused(open(7, 0).claim());

    // The first generation has checked its claim, and is stopped just before it commits.
    let layout = Layout { storage, root };
    storage.create_folders(&layout.folder(2)).unwrap();
    let manifest = Replacement::begin_revocable(storage, &layout.manifest(2)).unwrap();
    manifest.file().write_at(0, b"stale").unwrap();
    manifest.file().sync().unwrap();
    let third = Arc::new(Mutex::new(open(7, 2)));
    let successor = third.clone();
    let mut second = open(7, 1)
        .with_options(options.clone().with_progress(move |_| successor.lock().claim().unwrap()));
    second.claim().unwrap();
    manifest.commit().unwrap_err();
    assert_refused(first.save(2, &state(2)));

    // The second is overtaken while it writes its shard.
    assert_refused(second.save(2, &state(2)));
    drop((first, second));
    let mut third = third.lock();
    assert_eq!(third.steps().unwrap(), [1]);
    assert_refused(open(7, 1).claim());
    third.save(2, &state(2)).unwrap();
    let mut loaded = state(2).blank();
    third.resume(&mut loaded).unwrap();
    assert_eq!(loaded, state(2));
    assert_eq!(storage.list(&layout.folder(2)).unwrap().len(), 2);
}

#[test]
fn on_a_disk() {
    let folder = tempfile::tempdir().unwrap();
    check(&Storage::default(), folder.path());
}
