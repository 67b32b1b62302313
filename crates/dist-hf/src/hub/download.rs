//! Brings one file into the cache. It gets its blob's name only once it is whole and checked.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

use super::cache::{Cache, create};
use super::client::{Client, RemoteFile};
use super::failure::{Failure, Outcome, at_path, refuse, retry};
use super::lock::lock;
use super::name::is_sha256;
use super::progress;

const BUFFER_BYTES: usize = 1 << 18;
/// A download that got this much further is given new tries, so that a large file can come over a
/// line that breaks now and then.
const PROGRESS_BYTES: u64 = 16 << 20;

/// Makes sure that the cache has the blob of `file`.
pub(super) fn download(client: &Client<'_>, cache: &Cache, file: &RemoteFile) -> Outcome<()> {
    let hub = client.hub;
    // Python takes the same lock, so the two do not fetch a file side by side.
    let _lock = lock(cache, &file.etag, hub.lock_timeout)?;
    let blob = cache.blobs.join(&file.etag);
    if blob.metadata().is_ok_and(|blob| blob.len() == file.bytes) {
        return Ok(());
    }
    let download = Download {
        client,
        file,
        partial: cache.blobs.join(format!("{}.incomplete", file.etag)),
        bar: progress::start(
            format!("{} of {}", file.name, client.repository),
            file.bytes,
            hub.quiet,
        ),
    };
    // What an earlier process left is only built on if a hash will show whether it was sound.
    if !is_sha256(&file.etag) || download.bytes_on_disk() > file.bytes {
        download.discard()?;
    }
    let mut furthest = download.bytes_on_disk();
    while let Err(failure) = retry(hub.retry_pause, || download.attempt()) {
        let reached = download.bytes_on_disk();
        if matches!(failure, Failure::Permanent(_)) || reached < furthest + PROGRESS_BYTES {
            return Err(failure);
        }
        furthest = reached;
    }
    fs::rename(&download.partial, &blob).map_err(at_path(&blob))
}

struct Download<'a> {
    client: &'a Client<'a>,
    file: &'a RemoteFile,
    partial: PathBuf,
    bar: ProgressBar,
}

impl Download<'_> {
    fn bytes_on_disk(&self) -> u64 {
        self.partial.metadata().map_or(0, |partial| partial.len())
    }

    fn discard(&self) -> Outcome<()> {
        match fs::remove_file(&self.partial) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(at_path(&self.partial)(error)),
            _ => Ok(()),
        }
    }

    /// Completes the partial file with one request, and checks it.
    fn attempt(&self) -> Outcome<()> {
        let RemoteFile { name, etag, bytes, .. } = self.file;
        let open =
            |path: &Path| File::options().create(true).write(true).truncate(false).open(path);
        let output = create(&self.partial, open)?;
        let start = self.bytes_on_disk();
        if start < *bytes {
            self.receive(&output, start)?;
        }
        // Without this, a power cut could leave a file that has the blob's name and not its bytes.
        output.sync_all().map_err(at_path(&self.partial))?;
        if is_sha256(etag) && sha256(&self.partial).map_err(at_path(&self.partial))? != *etag {
            self.discard()?;
            let reason = format!("{name} arrived damaged: its SHA-256 is not the one on the hub");
            // If the file was pieced together, the damage may have been in the older part.
            return if start > 0 { Err(Failure::Transient(reason)) } else { refuse(reason) };
        }
        Ok(())
    }

    fn receive(&self, output: &File, start: u64) -> Outcome<()> {
        let RemoteFile { name, bytes, .. } = self.file;
        let (mut position, mut body) = self.client.open(self.file, start)?;
        self.bar.set_position(position);
        self.bar.reset_eta();
        let mut buffer = vec![0; BUFFER_BYTES];
        let cause = loop {
            let count = match body.read(&mut buffer) {
                Ok(0) if position == *bytes => return Ok(()),
                Ok(0) => break "the server sent no more".to_owned(),
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => break error.to_string(),
            };
            if count as u64 > bytes - position {
                self.discard()?;
                return refuse(format!("the server sent more than the {bytes} bytes of {name}"));
            }
            output.write_all_at(&buffer[..count], position).map_err(at_path(&self.partial))?;
            position += count as u64;
            self.bar.set_position(position);
        };
        Err(Failure::Transient(format!(
            "{name} broke off after {position} of {bytes} bytes: {cause}"
        )))
    }
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
