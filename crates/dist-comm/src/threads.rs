//! Ranks as threads of one process.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use parking_lot::Mutex;

use crate::{Error, Group, Options, Result};

/// As much as a process's main thread gets, so that a rank's code runs in either.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work` as each of `size` ranks, on a thread each, and returns the results in rank order.
///
/// The back end may be `memory` (which `auto` means here), `shm`, or `tcp` or `gloo` on loopback.
/// If a rank returns an error or panics, the other ranks' calls fail, and the first error is
/// returned or the first panic goes on.
pub fn run_ranks<R, E>(
    size: usize,
    options: &Options,
    work: impl Fn(Group) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E>
where
    R: Send,
    E: From<Error> + Display + Send,
{
    let (results, first_error) = (Mutex::new(Vec::new()), Mutex::new(None));
    on_threads(crate::connect::in_process(size, options)?, &|group| match work(group.clone()) {
        Ok(result) => results.lock().push((group.rank(), result)),
        Err(error) => {
            let reason = error.to_string();
            first_error.lock().get_or_insert(error);
            group.abort(reason);
        }
    })?;
    let mut results = results.into_inner();
    results.sort_by_key(|&(rank, _)| rank);
    let results = results.into_iter().map(|(_, result)| result);
    first_error.into_inner().map_or_else(|| Ok(results.collect()), Err)
}

fn on_threads(groups: Vec<Group>, work: &(dyn Fn(&Group) + Sync)) -> Result<()> {
    let first_panic = Mutex::new(None);
    let run = |group: Group| {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(&group))) {
            let reason = format!("it panicked: {}", panic_message(&*panic));
            first_panic.lock().get_or_insert(panic);
            group.abort(reason);
        }
    };
    let started = thread::scope(|scope| {
        groups.into_iter().try_for_each(|group| {
            let name = format!("rank {}", group.rank());
            let thread = thread::Builder::new().name(name).stack_size(STACK_BYTES);
            thread.spawn_scoped(scope, || run(group)).map(drop)
        })
    });
    if let Some(panic) = first_panic.into_inner() {
        resume_unwind(panic);
    }
    started.map_err(|error| Error::no_thread("starting a thread for each rank", error))
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
