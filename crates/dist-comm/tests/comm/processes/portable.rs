//! Shared memory between processes, in the forms that macOS uses.

use dist_comm::Backend;
use rustix::process::Signal;

use super::harness::{Ranks, Script};
use super::reduce_for_ever;
use crate::conformance;

fn start(script: &Script) -> Ranks {
    let variable = ("DISTKIT_TEST_PORTABLE", "1");
    script.start_with(3, Backend::Shm, |_| Some((Vec::new(), vec![variable])))
}

#[test]
fn processes_conform_and_share_all_but_group_buffers() {
    let script = Script::new(|group| {
        conformance::run(&group)?;
        assert!(!group.alloc::<f32>(100_000)?.is_shared());
        // The memory is longer than these, which must not show.
        assert_eq!(group.share(&[1.5f32; 9])?.as_deref(), Some(&[1.5; 9][..]));
        group.barrier()
    });
    start(&script).expect(None, "ok");
}

#[test]
fn every_survivor_names_a_killed_rank() {
    let script = Script::new(|group| reduce_for_ever(&group));
    let ranks = start(&script);
    ranks.expect(None, "running");
    ranks.signal(1, Signal::KILL);
    ranks.expect(Some(1), "lost rank 1:");
}
