//! All-reduce on device buffers beside PyTorch's, by one method.

use std::process::{Command, Stdio};
use std::time::Instant;

use dist_comm::nccl::cudarc::driver::CudaContext;
use dist_comm::{Backend, Group, ReduceOp, Result};

use super::GPU_VARIABLES;
use super::buffers::Caller;
use crate::Port;
use crate::processes::harness::{Script, say};

const PYTORCH: &str = include_str!("../../../../../../benches/peers/allreduce_nccl.py");
const SIZES: [usize; 4] = [4, 256 << 10, 25 << 20, 256 << 20];
const CALLS: usize = 10;
const SAMPLES: usize = 7;
const WARM_UP_SAMPLES: usize = 2;
const ROUNDS: usize = 3;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Rank 0 says the microseconds per call at each size.
fn time_ours(group: Group) -> Result<()> {
    // PyTorch's calls do not wait either.
    let Caller { gpus, stream, .. } = Caller::new(&group)?.without_waiting();
    for bytes in SIZES {
        let mut data = stream.clone_htod(&vec![group.rank() as f32; bytes / 4]).unwrap();
        gpus.all_reduce(&mut data, ReduceOp::Sum, &stream)?;
        let expected = (0..group.size()).sum::<usize>() as f32;
        assert!(stream.clone_dtoh(&data).unwrap().iter().all(|&sum| sum == expected));
        stream.memset_zeros(&mut data).unwrap();
        let sample = |_| {
            group.barrier()?;
            let start = Instant::now();
            (0..CALLS).try_for_each(|_| gpus.all_reduce(&mut data, ReduceOp::Sum, &stream))?;
            gpus.synchronize()?;
            Ok(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64)
        };
        let mut times = (0..WARM_UP_SAMPLES + SAMPLES).map(sample).collect::<Result<Vec<_>>>()?;
        if group.rank() == 0 {
            say(median(times.split_off(WARM_UP_SAMPLES)));
        }
    }
    Ok(())
}

fn time_pytorch(size: usize) -> Vec<f64> {
    let port = Port::new();
    let start = |rank: usize| {
        let mut command = Command::new("timeout");
        command.args(["120", "python3", "-c", PYTORCH]).envs(GPU_VARIABLES).stdout(Stdio::piped());
        command.args(SIZES.map(|bytes| format!("{bytes}:{CALLS}:{SAMPLES}")));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.address.port().to_string());
        command.spawn().unwrap()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(outputs.iter().all(|it| it.status.success()), "it needs PyTorch with CUDA in python3");
    let text = String::from_utf8_lossy(&outputs[0].stdout);
    let time =
        |bytes| text.lines().find_map(|line| line.strip_prefix(&format!("{bytes} "))?.parse().ok());
    SIZES.map(|bytes| time(bytes).expect("a time for each size")).into()
}

#[test]
#[ignore = "gpu: run `cargo xtask test --gpu`"]
fn on_a_gpu_all_reduce_is_timed_beside_pytorch() {
    let script = Script::new(|group| time_ours(group.clone()));

    let time_ours = |size| {
        let ranks =
            script.start_with(size, Backend::Nccl, |_| Some((vec![], GPU_VARIABLES.into())));
        let time = |line: String| line.parse::<f64>().unwrap_or_else(|_| panic!("{line}"));
        let times = SIZES.map(|_| time(ranks.hear(0))).into();
        ranks.expect(None, "ok");
        times
    };
    // This says what is missing, where the next line would panic.
    time_ours(1);
    let gpus = CudaContext::device_count().unwrap() as usize;
    let size = gpus.max(2);
    let rounds: Vec<[Vec<f64>; 2]> =
        (0..ROUNDS).map(|_| [time_ours(size), time_pytorch(size)]).collect();
    println!(
        "\nµs per all-reduce, {size} ranks on {gpus} GPU(s): median (range) of {ROUNDS} rounds"
    );
    for (index, bytes) in SIZES.into_iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|side| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[side][index]).collect();
            times.sort_by(f64::total_cmp);
            format!("{:.0} ({:.0} to {:.0})", times[ROUNDS / 2], times[0], times[ROUNDS - 1])
        });
        println!("{bytes:>10} B   distkit {ours:<28} PyTorch {theirs}");
    }
}
