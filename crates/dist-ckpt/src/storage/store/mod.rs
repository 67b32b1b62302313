//! S3-compatible object stores, as a [`FileSystem`] whose paths are `s3://bucket/key`.
//!
//! A file is an object, and a folder is the prefix of the objects in it. Every change is durable
//! and visible to all once the store has answered, so there is nothing to sync.

mod bucket;
mod claim;
mod download;
mod failure;
mod runtime;
mod settings;
mod upload;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use object_store::path::Path as Key;
use parking_lot::Mutex;

pub(crate) use self::bucket::Bucket;
use self::download::Download;
use self::settings::Settings;
use self::upload::Upload;
use super::address::Address;
use super::{Claim, File, FileSystem, Generation, Kind, Lock};

/// The buckets that have been reached so far, by their names.
#[derive(Default)]
pub(crate) struct Store(Mutex<HashMap<String, Bucket>>);

impl Store {
    /// The whole process shares it, and so its connections and any credentials that it has fetched.
    pub(super) fn from_env() -> Arc<Self> {
        static STORE: LazyLock<Arc<Store>> = LazyLock::new(Arc::default);
        STORE.clone()
    }

    /// One that has `bucket` as `s3://test`.
    #[cfg(test)]
    pub(crate) fn with_test_bucket(bucket: Bucket) -> Self {
        Self(Mutex::new([("test".into(), bucket)].into()))
    }

    fn locate(&self, path: &Path) -> io::Result<(Bucket, Key)> {
        let address = Address::parse(path).map_err(io::Error::other)?;
        let key = Key::parse(address.key).map_err(io::Error::other)?;
        let mut buckets = self.0.lock();
        if !buckets.contains_key(address.bucket) {
            let bucket = Settings::new(std::env::vars_os())?.connect(address.bucket)?;
            buckets.insert(address.bucket.into(), bucket);
        }
        Ok((buckets[address.bucket].clone(), key))
    }
}

impl FileSystem for Store {
    fn kind(&self, path: &Path) -> io::Result<Kind> {
        let (bucket, key) = self.locate(path)?;
        if key.is_root() {
            return bucket.list(&key).map(|_| Kind::Folder);
        }
        let size = bucket.head(&key)?.map(|object| object.size);
        // Some stores show a folder as an empty object.
        if size.is_none_or(|size| size == 0) && !bucket.list(&key)?.is_empty() {
            return Ok(Kind::Folder);
        }
        Ok(if size.is_some() { Kind::File } else { Kind::Missing })
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let (bucket, key) = self.locate(folder)?;
        bucket.list(&key)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let (bucket, key) = self.locate(path)?;
        let missing = || io::Error::new(ErrorKind::NotFound, "there is no such object");
        let object = bucket.head(&key)?.ok_or_else(missing)?;
        Ok(Box::new(Download::new(bucket, object)))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let (bucket, key) = self.locate(path)?;
        Ok(Box::new(Upload::new(bucket, key)))
    }

    fn create_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    /// A copy within the store, which is one atomic request.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (bucket, from) = self.locate(from)?;
        bucket.copy(&from, &self.locate(to)?.1)?;
        // The copy stands whatever comes of this, and tidying removes a source that is left.
        bucket.remove(&from).ok();
        Ok(())
    }

    /// A copy would save nothing, since a shard is downloaded and checked before a step shares it.
    fn link(&self, _: &Path, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (bucket, key) = self.locate(path)?;
        bucket.remove(&key)
    }

    fn remove_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn sync_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Only the job that holds a directory writes temporary files on a store.
    fn try_lock(&self, _: &Path) -> io::Result<Option<Lock>> {
        Ok(Some(Box::new(())))
    }

    fn claim(&self, folder: &Path, by: Option<Generation>) -> io::Result<Option<Box<dyn Claim>>> {
        let (bucket, key) = self.locate(&folder.join(super::claim::FILE))?;
        claim::take(bucket, key, by)
    }
}
