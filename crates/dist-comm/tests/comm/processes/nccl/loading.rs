//! What a group needs of its machine, and what it takes.

use std::path::Path;

use dist_comm::nccl::DeviceGroup;
use dist_comm::nccl::cudarc::driver::CudaContext;
use dist_comm::{Backend, ReduceOp, run_ranks};

use super::{Place, start_on_double};
use crate::processes::harness::{Script, say};

/// An empty file hides the machine's own library, if it has one.
fn hide(folder: &Path, name: &str) {
    std::fs::remove_file(folder.join(name)).unwrap();
    std::fs::write(folder.join(name), "").unwrap();
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn whatever_is_missing_is_named_on_every_rank() {
    let script = Script::new(|group| group.barrier());
    let cases = [
        (Some("libcuda.so.1"), None, "it needs an NVIDIA GPU and its driver"),
        (Some("libnccl.so.2"), None, "install NCCL 2.27 or later"),
        (None, Some(("DOUBLE_VERSION", "22605")), "this is NCCL 2.26; install NCCL 2.27"),
        (None, Some(("DOUBLE_VERSION", "2708")), "this is NCCL 2.7; install NCCL 2.27"),
        (None, Some(("DOUBLE_GPUS", "0")), "it found no GPU: the double says no"),
        (None, Some(("DOUBLE_REFUSES", "1")), "NCCL: invalid usage: the double says no"),
    ];
    for (hidden, variable, text) in cases {
        let spoil = |folder: &Path| hidden.into_iter().for_each(|name| hide(folder, name));
        let started = start_on_double(&script, 2, variable.as_slice(), spoil);
        for error in [0, 1].map(|rank| started.ranks.hear(rank)) {
            assert!(error.contains(text) && error.contains(hidden.unwrap_or("")), "{error}");
        }
    }
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn the_local_rank_picks_the_gpu_and_another_gpu_s_buffer_is_refused() {
    let script = Script::new(|group| {
        let gpus = DeviceGroup::new(&group.split(0, group.size() - group.rank())?)?;
        say(gpus.ordinal());
        _ = group.barrier();
        let stream = CudaContext::new(0).unwrap().default_stream();
        gpus.all_reduce(&mut stream.clone_htod(&[1u8]).unwrap(), ReduceOp::Sum, &stream)
    });
    let started = start_on_double(&script, 3, &[("DOUBLE_GPUS", "2")], |_| ());
    assert_eq!([0, 1, 2].map(|rank| started.ranks.hear(rank)), ["0", "1", "0"]);
    let reason =
        "all_reduce: the buffer belongs to a context on GPU 0, not to the primary one of GPU 1";
    assert_eq!(started.ranks.hear(1), reason);
    started.ranks.expect(Some(1), &format!("rank 1 aborted: {reason}"));
}

#[test]
#[ignore = "system: built only with the feature"]
fn another_back_end_has_no_device_side() {
    let refusal = run_ranks(1, &Backend::Memory.into(), |group| DeviceGroup::new(&group));
    assert!(refusal.unwrap_err().to_string().contains("the nccl back end itself, not memory"));
}

pub(super) fn a_setting_that_defeats_the_back_end_is_refused(place: Place) {
    let script = Script::of_test(place.test, |group| group.barrier());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "NCCL_COMM_BLOCKING=1\n").unwrap();
    let path: &str = file.path().display().to_string().leak();
    let cases = [
        (("NCCL_COMM_BLOCKING", "1"), "NCCL_COMM_BLOCKING=1 "),
        (("NCCL_CONF_FILE", path), "NCCL_COMM_BLOCKING=1 "),
        (("NCCL_COMM_ID", "127.0.0.1:1"), "NCCL_COMM_ID=127.0.0.1:1 "),
    ];
    for (variable, text) in cases {
        let started = place.start_with(&script, 2, &[variable]);
        for error in [0, 1].map(|rank| started.ranks.hear(rank)) {
            assert!(error.contains(text), "{error}");
        }
    }
    place.start_with(&script, 2, &[("NCCL_COMM_BLOCKING", "0")]).ranks.expect(None, "ok");
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn only_different_ranks_that_make_a_collective_get_a_communicator() {
    let script = Script::new(|group| {
        let rank = group.rank();
        let whole = [group.split(0, 0)?, group.split(0, 0)?];
        let halves = [group.split(rank / 2, 0)?, group.split(rank / 2, 0)?];
        let alone = group.split(rank, 0)?;
        let _unused = group.split(rank % 2, 0)?;
        let half_sum = [1, 5][rank / 2];
        for (groups, expected) in [(&whole[..], 6), (&halves, half_sum), (&[alone], rank as u32)] {
            for group in groups {
                let mut data = [rank as u32];
                group.all_reduce(&mut data, ReduceOp::Sum)?;
                assert_eq!(data, [expected]);
            }
        }
        Ok(())
    });
    let started = start_on_double(&script, 4, &[], |_| ());
    started.ranks.expect(None, "ok");
    // Each of the double's communicators has one pipe from its rank 0 to itself.
    let files = std::fs::read_dir(started.folder.as_ref().unwrap()).unwrap().flatten();
    let made = files.filter(|file| file.file_name().to_string_lossy().ends_with("-0-0"));
    assert_eq!(made.count(), 3, "one of all four ranks, and one for each half");
}

#[test]
#[ignore = "system: needs a C++ compiler"]
fn a_communicator_that_one_rank_has_let_go_is_made_again() {
    let script = Script::new(|group| {
        let mut kept = Vec::new();
        for round in 0..4 {
            let reversed = group.split(0, 2 - group.rank())?;
            let mut data = [group.rank() as u32 + round];
            reversed.all_reduce(&mut data, ReduceOp::Sum)?;
            assert_eq!(data, [1 + 2 * round]);
            if round as usize % 2 == group.rank() {
                kept.push(reversed);
            }
        }
        Ok(())
    });
    start_on_double(&script, 2, &[], |_| ()).ranks.expect(None, "ok");
}
