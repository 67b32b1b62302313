//! An object that is being written, as a multipart upload.
//!
//! The object is cut into *parts* of one size, and each is sent as soon as all its bytes are there.
//! So a header that is written last holds back only the first part, and memory does not grow with
//! the object. Nothing is visible until `sync` completes the upload.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::mem;

use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{MultipartId, ObjectStoreExt};
use parking_lot::Mutex;

use super::bucket::Bucket;
use super::runtime::Task;
use crate::storage::File;

/// S3's own limit.
const MAX_PARTS: usize = 10_000;
/// A writer waits while this many parts are on their way.
const MAX_SENDING: usize = 3;

#[derive(Default)]
struct Part {
    bytes: Vec<u8>,
    /// How many of those have been written.
    filled: usize,
}

struct Progress {
    bucket: Bucket,
    key: Key,
    /// The store's name for the upload, from its first part until it is complete.
    id: Option<MultipartId>,
    /// Each part is in one of these three, under its number.
    filling: BTreeMap<usize, Part>,
    sending: VecDeque<(usize, Task<PartId>)>,
    sent: BTreeMap<usize, PartId>,
    /// Where the object ends so far, and how much before that has been written.
    end: u64,
    written: u64,
    is_complete: bool,
}

pub(super) struct Upload(Mutex<Progress>);

impl Upload {
    pub(super) fn new(bucket: Bucket, key: Key) -> Self {
        Self(Mutex::new(Progress {
            bucket,
            key,
            id: None,
            filling: BTreeMap::new(),
            sending: VecDeque::new(),
            sent: BTreeMap::new(),
            end: 0,
            written: 0,
            is_complete: false,
        }))
    }
}

impl Progress {
    fn write(&mut self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        let part_bytes = self.bucket.part_bytes;
        while !bytes.is_empty() {
            let number = (offset / part_bytes as u64) as usize;
            let start = (offset % part_bytes as u64) as usize;
            if number >= MAX_PARTS {
                let most = (MAX_PARTS * part_bytes) as f64 / 1e9;
                let reason = format!("a file on a store may have at most {most:.0} GB");
                return Err(io::Error::new(ErrorKind::FileTooLarge, reason));
            }
            let (now, later) = bytes.split_at(bytes.len().min(part_bytes - start));
            let part = self.filling.entry(number).or_default();
            // Only the pages that are written take up memory.
            part.bytes.reserve_exact(part_bytes - part.bytes.len());
            part.bytes.resize(part.bytes.len().max(start + now.len()), 0);
            part.bytes[start..][..now.len()].copy_from_slice(now);
            part.filled += now.len();
            let is_full = part.filled == part_bytes;
            offset += now.len() as u64;
            self.end = self.end.max(offset);
            self.written += now.len() as u64;
            bytes = later;
            if is_full {
                self.send(number)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, number: usize) -> io::Result<()> {
        let key = self.key.clone();
        if self.id.is_none() {
            let key = key.clone();
            self.id =
                Some(self.bucket.run(|client| async move { client.create_multipart(&key).await })?);
        }
        let id = self.id.clone().unwrap_or_default();
        self.wait_until_sending(MAX_SENDING - 1)?;
        let bytes = self.filling.remove(&number).unwrap_or_default().bytes;
        let task = self.bucket.start(|client| async move {
            client.put_part(&key, &id, number, bytes.into()).await
        })?;
        self.sending.push_back((number, task));
        Ok(())
    }

    fn wait_until_sending(&mut self, most: usize) -> io::Result<()> {
        while self.sending.len() > most
            && let Some((number, task)) = self.sending.pop_front()
        {
            self.sent.insert(number, task.wait()?);
        }
        Ok(())
    }

    fn complete(&mut self) -> io::Result<()> {
        let gap = || io::Error::other("some of it was never written");
        if self.written != self.end {
            return Err(gap());
        }
        let key = self.key.clone();
        let Some(id) = self.id.clone() else {
            // Less than one part takes one request.
            let bytes = self.filling.remove(&0).unwrap_or_default().bytes;
            if bytes.len() as u64 != self.end {
                return Err(gap());
            }
            return self
                .bucket
                .run(|client| async move { client.put(&key, bytes.into()).await })
                .map(drop);
        };
        while let Some(&number) = self.filling.keys().next() {
            self.send(number)?;
        }
        self.wait_until_sending(0)?;
        let parts = Vec::from_iter(mem::take(&mut self.sent).into_values());
        // A store would join whichever parts it is given.
        if parts.len() as u64 != self.end.div_ceil(self.bucket.part_bytes as u64) {
            return Err(gap());
        }
        self.bucket
            .run(|client| async move { client.complete_multipart(&key, &id, parts).await })?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Progress {
    /// Gives back the room of an upload that will not be completed.
    fn drop(&mut self) {
        self.sending.clear();
        if let Some(id) = self.id.take() {
            let key = self.key.clone();
            let bucket = self.bucket.for_cleanup();
            bucket.run(|client| async move { client.abort_multipart(&key, &id).await }).ok();
        }
    }
}

impl File for Upload {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.lock().end)
    }

    fn read_at(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().write(offset, bytes)
    }

    fn sync(&self) -> io::Result<()> {
        let mut progress = self.0.lock();
        if !progress.is_complete {
            progress.complete()?;
            progress.is_complete = true;
        }
        Ok(())
    }

    /// Every part that is full is on its way already.
    fn sync_so_far(&self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::store::bucket;

    #[test]
    fn a_long_object_whose_header_comes_last_holds_only_a_few_parts() {
        let bucket = bucket();
        let key = Key::from("long");
        let bytes = Vec::from_iter((0..100 * bucket.part_bytes + 5).map(|at| (at % 251) as u8));
        let upload = Upload::new(bucket.clone(), key.clone());
        for (piece, offset) in bytes[48..].chunks(37).zip((48..).step_by(37)) {
            upload.write_at(offset, piece).unwrap();
            let progress = upload.0.lock();
            assert!(progress.filling.len() <= 2 && progress.sending.len() <= MAX_SENDING);
        }
        assert!(upload.sync().unwrap_err().to_string().contains("never written"));
        upload.write_at(0, &bytes[..48]).unwrap();
        assert!(bucket.head(&key).unwrap().is_none());
        upload.sync().unwrap();
        let stored = bucket.run(|client| async move { client.get(&key).await?.bytes().await });
        assert!(stored.unwrap() == bytes);
    }

    #[test]
    fn an_object_of_too_many_parts_is_refused() {
        let upload = Upload::new(bucket(), Key::from("huge"));
        let error = upload.write_at((MAX_PARTS * bucket().part_bytes) as u64, &[0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::FileTooLarge);
    }
}
