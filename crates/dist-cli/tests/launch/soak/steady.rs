//! A long run needs no more than a short one.

use std::time::Duration;

use dist_ckpt::Directory;

use super::processes::{MARK, Processes};
use super::{MODEL, setting};
use crate::harness::{Running, distkit, wait_until};
use crate::training::write_text;

/// Resident KiB of data, descriptors and threads: the least of many looks, since a save adds some
/// for a while. Pages of code are left out: when the kernel drops some, that could hide a leak.
fn holdings(pid: i32) -> [u64; 3] {
    let look = |_| {
        std::thread::sleep(Duration::from_millis(10));
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let kib = |key| -> u64 {
            status.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        let count = |what| std::fs::read_dir(format!("/proc/{pid}/{what}")).unwrap().count() as u64;
        [kib("RssAnon:") + kib("RssShmem:"), count("fd"), count("task")]
    };
    (0..25).map(look).reduce(|least, new| std::array::from_fn(|at| least[at].min(new[at]))).unwrap()
}

#[test]
#[ignore = "soak: takes long"]
fn memory_and_descriptors_stay_flat() {
    let (steps, folder) = (setting("SOAK_STEPS", 1500), tempfile::tempdir().unwrap());
    write_text(folder.path());
    let layout =
        "--ranks 4 --stages 2 --zero 1 --threads 1 --precision f16 --ckpt run --ckpt-every 100";
    let mut command = distkit(&format!("{MODEL} {layout} --steps 1000000000"));
    // Each save has a new thread, and glibc would spread those over arenas, at a MiB apiece.
    command.env("MALLOC_ARENA_MAX", "1");
    // With a threshold that moves, glibc keeps a save's freed MiB at one look and not at another.
    command.env("MALLOC_MMAP_THRESHOLD_", "131072");
    let running = Running::start(command.current_dir(folder.path()).env(MARK, folder.path()));
    let (processes, saved) =
        (Processes::of(folder.path()), Directory::new(folder.path().join("run")));
    let after = |steps: u64| {
        for step in (0..=steps).step_by(100) {
            wait_until(|| running.output(), || saved.steps().unwrap().pop() >= Some(step));
        }
        Vec::from_iter(processes.all().into_iter().map(holdings))
    };
    let (early, late) = (after(500), after(500 + steps));
    eprintln!(
        "[KiB, descriptors, threads] per process: {early:?}, and {steps} steps later {late:?}"
    );
    assert!(early.len() > 4 && early.len() == late.len());
    for (early, late) in early.into_iter().zip(late) {
        assert!(late[0] <= early[0] + 512 && late[1..] == early[1..]);
    }
}
