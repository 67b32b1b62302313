//! Machines that lack something, made from the double.

use std::path::Path;

use dist_comm::nccl::DeviceGroup;
use dist_comm::nccl::cudarc::driver::CudaContext;
use dist_comm::{Backend, ReduceOp, run_ranks};

use super::start_on_double;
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
        (Some("libnccl.so.2"), None, "install NCCL 2.17 or later"),
        (None, Some(("DOUBLE_VERSION", "21210")), "this is NCCL 2.12; install"),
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
