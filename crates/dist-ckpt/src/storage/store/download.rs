//! An object that is being read, a range at a time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;

use object_store::{GetOptions, ObjectMeta};
use parking_lot::Mutex;

use super::bucket::Bucket;
use crate::storage::File;

/// A shorter read fetches this much, since the small tensors that follow are wanted next.
const WINDOW_BYTES: usize = 256 << 10;
const MAX_WINDOWS: usize = 4;
/// Each read is a request, so the largest chunk is read whole.
const PIECE_BYTES: usize = 4 << 20;

pub(super) struct Download {
    bucket: Bucket,
    object: ObjectMeta,
    /// The offset and the bytes of the latest short reads, newest first.
    windows: Mutex<VecDeque<(u64, Vec<u8>)>>,
}

impl Download {
    pub(super) fn new(bucket: Bucket, object: ObjectMeta) -> Self {
        Self { bucket, object, windows: Mutex::default() }
    }

    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let len = range.end - range.start;
        let key = self.object.location.clone();
        // Safetensors has no checksums that would show ranges of two different saves.
        let options =
            GetOptions::new().with_range(Some(range)).with_if_match(self.object.e_tag.clone());
        let fetched = self
            .bucket
            .run(|client| async move { client.get_opts(&key, options).await?.bytes().await });
        match fetched {
            Ok(bytes) if bytes.len() as u64 == len => Ok(bytes.into()),
            Ok(_) => Err(io::Error::other("the store sent another range than it was asked for")),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(io::Error::other("it was replaced while it was being read"))
            }
            Err(error) => Err(error),
        }
    }

    /// Returns false if no window has all of these bytes.
    fn read_from_windows(&self, offset: u64, bytes: &mut [u8]) -> bool {
        let windows = self.windows.lock();
        let found = windows.iter().find_map(|(start, window)| {
            window.get(offset.checked_sub(*start)? as usize..)?.get(..bytes.len())
        });
        found.map(|found| bytes.copy_from_slice(found)).is_some()
    }
}

impl File for Download {
    fn len(&self) -> io::Result<u64> {
        Ok(self.object.size)
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if bytes.is_empty() || self.read_from_windows(offset, bytes) {
            return Ok(());
        }
        let left = self.object.size.saturating_sub(offset);
        if bytes.len() as u64 > left {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let fetched =
            self.fetch(offset..offset + left.min(bytes.len().max(WINDOW_BYTES) as u64))?;
        bytes.copy_from_slice(&fetched[..bytes.len()]);
        if bytes.len() < WINDOW_BYTES {
            let mut windows = self.windows.lock();
            windows.push_front((offset, fetched));
            windows.truncate(MAX_WINDOWS);
        }
        Ok(())
    }

    fn write_at(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn piece_bytes(&self) -> usize {
        PIECE_BYTES
    }
}
