//! The requests to one bucket, each with a deadline.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use super::failure;
use super::runtime::Task;

/// The deadline of a request that only cleans up, so that a store that is down delays no exit.
const CLEANUP_DEADLINE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) trait Client: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Client for T {}

#[derive(Clone)]
pub(crate) struct Bucket {
    pub(crate) client: Arc<dyn Client>,
    /// What errors call the store.
    pub(crate) label: Arc<str>,
    /// The longest that a request may take, with all its retries.
    pub(crate) deadline: Duration,
    /// The size of every part of an upload but its last.
    pub(crate) part_bytes: usize,
    /// The time between two counts of a claim.
    pub(crate) beat: Duration,
}

impl Bucket {
    pub(super) fn for_cleanup(&self) -> Self {
        Self { deadline: self.deadline.min(CLEANUP_DEADLINE), ..self.clone() }
    }

    pub(super) fn start<T, F>(
        &self,
        request: impl FnOnce(Arc<dyn Client>) -> F,
    ) -> io::Result<Task<T>>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let request = request(self.client.clone());
        let label = self.label.clone();
        let deadline = self.deadline;
        Task::start(async move {
            match tokio::time::timeout(deadline, request).await {
                Ok(result) => result.map_err(|error| failure::explain(&label, &error)),
                Err(_) => {
                    let reason = format!("{label} gave no answer in {deadline:.0?}");
                    Err(io::Error::new(ErrorKind::TimedOut, reason))
                }
            }
        })
    }

    pub(super) fn run<T, F>(&self, request: impl FnOnce(Arc<dyn Client>) -> F) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.start(request)?.wait()
    }

    /// For a removal or a conditional put. The client does not send those again when an answer is
    /// lost, since it cannot know that ours do no harm twice.
    pub(super) fn run_repeatable<T, F>(
        &self,
        request: impl Fn(Arc<dyn Client>) -> F,
    ) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let start = Instant::now();
        loop {
            let rest =
                Self { deadline: self.deadline.saturating_sub(start.elapsed()), ..self.clone() };
            let result = rest.run(&request);
            let is_unanswered =
                result.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionAborted);
            if !is_unanswered || start.elapsed() > self.deadline / 2 {
                return result;
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// `None` if there is no such object.
    pub(super) fn head(&self, key: &Key) -> io::Result<Option<ObjectMeta>> {
        let key = key.clone();
        match self.run(|client| async move { client.head(&key).await }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// The names of the objects and prefixes right under `folder`.
    pub(super) fn list(&self, folder: &Key) -> io::Result<Vec<String>> {
        let prefix = folder.clone();
        let listing =
            self.run(|client| async move { client.list_with_delimiter(Some(&prefix)).await })?;
        let objects = listing.objects.iter().map(|object| &object.location);
        // A store's console makes a folder as an empty object of that name.
        let keys = objects.chain(&listing.common_prefixes).filter(|&key| key != folder);
        Ok(keys.filter_map(Key::filename).map(str::to_owned).collect())
    }

    pub(super) fn copy(&self, from: &Key, to: &Key) -> io::Result<()> {
        let from = from.clone();
        let to = to.clone();
        self.run(|client| async move { client.copy(&from, &to).await })
    }

    pub(super) fn remove(&self, key: &Key) -> io::Result<()> {
        self.run_repeatable(|client| {
            let key = key.clone();
            async move { client.delete(&key).await }
        })
    }
}
