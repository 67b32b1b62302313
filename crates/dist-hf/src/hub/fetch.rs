//! Chooses a commit, and fills its snapshot.

use std::path::PathBuf;

use super::cache::{Cache, Snapshot};
use super::client::{Client, Listing};
use super::download::download;
use super::failure::{Failure, Outcome, refuse};
use super::files::{self, Files};
use super::lock::lock;
use super::name::Name;
use super::progress::say;
use super::settings::Hub;

/// Returns the folder of a snapshot that has the `files` of the model `name`.
pub(super) fn fetch(hub: &Hub, name: &Name, files: Files) -> Outcome<PathBuf> {
    let cache = Cache::new(&hub.cache, &name.repository);
    if hub.offline {
        return from_cache_alone(&cache, name, files)?.or_else(|lacking| {
            let cache = hub.cache.display();
            refuse(format!("it is no folder, HF_HUB_OFFLINE is set, and {cache} has {lacking}"))
        });
    }
    let pinned_commit = || cache.commit_of(&name.revision).filter(|_| !name.wants_newest);
    let pinned = pinned_commit();
    if let Some(snapshot) = pinned.as_ref().map(|commit| cache.snapshot(commit))
        && files.next_round(&snapshot)?.is_empty()
    {
        return folder_if_usable(snapshot, files);
    }

    let client = Client::new(hub, &name.repository)?;
    let mut listing = match client.list(pinned.as_ref().unwrap_or(&name.revision)) {
        Err(failure @ Failure::Transient(_)) if !name.wants_newest => {
            let folder = from_cache_alone(&cache, name, files)?.or_else(|lacking| {
                refuse(format!("it is no folder, the cache has {lacking}, and {failure}"))
            })?;
            say(&format!("warning: {}: {failure}; the cached files are used", name.repository));
            return Ok(folder);
        }
        listing => listing?,
    };

    let _lock = lock(&cache, "distkit", hub.lock_timeout)?;
    // If the branch moved while several ranks started, they all take the commit of the first.
    if let Some(commit) = pinned_commit().filter(|commit| *commit != listing.commit) {
        listing = client.list(&commit)?;
    }
    let snapshot = cache.snapshot(&listing.commit);
    while let round = files.next_round(&snapshot)?
        && !round.is_empty()
    {
        fetch_round(&client, &cache, &listing, &snapshot, &round)?;
    }
    let folder = folder_if_usable(snapshot, files)?;
    // This comes last, so that an update that fails leaves the name with its old, whole snapshot.
    cache.set_commit(&name.revision, &listing.commit)?;
    Ok(folder)
}

/// Leaves each file of the `round` either in the snapshot or marked as absent.
fn fetch_round(
    client: &Client<'_>,
    cache: &Cache,
    listing: &Listing,
    snapshot: &Snapshot,
    round: &[String],
) -> Outcome<()> {
    let mut fetched = Vec::new();
    for name in round {
        if listing.files.contains(name) {
            let file = client.describe(&listing.commit, name)?;
            files::check_size(name, file.bytes)?;
            download(client, cache, &file)?;
            fetched.push(file);
        } else {
            snapshot.mark_absent(name)?;
        }
    }
    // The links are made together. Otherwise a broken fetch could leave a tokenizer without its
    // chat template, which an offline run would take for a model that has none.
    for file in fetched {
        snapshot.link(&file.name, &file.etag)?;
    }
    match round.iter().find(|name| snapshot.needs(name)) {
        Some(name) => refuse(format!("{name} did not stay in {}", snapshot.folder.display())),
        None => Ok(()),
    }
}

fn folder_if_usable(snapshot: Snapshot, files: Files) -> Outcome<PathBuf> {
    match files.lacking(&snapshot)? {
        Some(lacking) => refuse(format!("this model on the hub has {lacking}")),
        None => Ok(snapshot.folder),
    }
}

/// Returns the cached folder, or else what it lacks. Python does not record every file that a model
/// does not have, so with no hub to ask, an optional file that nothing is known of counts as absent.
fn from_cache_alone(cache: &Cache, name: &Name, files: Files) -> Outcome<Result<PathBuf, String>> {
    let snapshot = cache.commit_of(&name.revision).map(|commit| cache.snapshot(&commit));
    let Some(snapshot) = snapshot.filter(|snapshot| snapshot.folder.is_dir()) else {
        return Ok(Err("no copy of it".to_owned()));
    };
    if let Some(lacking) = files.lacking(&snapshot)? {
        return Ok(Err(format!("a copy with {lacking}")));
    }
    let left_out = files::left_out(&snapshot).join(", ");
    if !left_out.is_empty() {
        say(&format!("warning: {}: the cached copy lacks {left_out}", name.repository));
    }
    Ok(Ok(snapshot.folder))
}
