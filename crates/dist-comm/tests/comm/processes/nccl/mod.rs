//! NCCL. Each scenario runs on a double of NVIDIA's libraries, and on a GPU where there is one.

mod buffers;
mod faults;
mod lifetimes;
mod loading;
mod timing;

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use dist_comm::{Backend, Group, Options, ReduceOp, Result};
use tempfile::TempDir;

use super::harness::{Ranks, Script};
use crate::conformance;

/// NCCL's own sockets stay on loopback, and ranks may share a GPU.
const GPU_VARIABLES: [(&str, &str); 3] =
    [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("NCCL_MULTI_RANK_GPU_ENABLE", "1")];

macro_rules! scenarios {
    ($($module:ident::$name:ident,)*) => {
        scenarios!(on_the_double, true, "system: needs a C++ compiler", $($module::$name,)*);
        scenarios!(on_a_gpu, false, "gpu: run `cargo xtask test --gpu`", $($module::$name,)*);
    };
    ($place:ident, $is_double:literal, $reason:literal, $($module:ident::$name:ident,)*) => {
        mod $place {
            use crate::processes::nccl::{self, *};
            $(
                #[test]
                #[ignore = $reason]
                fn $name() {
                    let test = concat!(module_path!(), "::", stringify!($name));
                    $module::$name(Place { test: test.split_once("::").unwrap().1, is_double: $is_double });
                }
            )*
        }
    };
}

scenarios! {
    nccl::one_rank_conforms,
    nccl::slices_conform,
    nccl::device_buffers_conform,
    nccl::groups_on_several_threads_do_not_deadlock,
    nccl::messages_on_several_threads_do_not_deadlock_or_cross,
    buffers::a_minimum_or_maximum_keeps_nan,
    lifetimes::a_buffer_s_own_stream_is_ordered_around_the_call,
    loading::a_setting_that_defeats_the_back_end_is_refused,
    faults::a_call_that_is_aborted_returns_the_failure,
    faults::a_rank_that_finishes_early_is_no_fault,
    faults::calls_on_device_buffers_are_matched_and_checked,
    faults::a_rank_killed_inside_a_kernel_is_named_and_the_kernels_end,
    faults::a_rank_killed_while_slices_are_reduced_is_named,
    faults::a_timeout_names_the_rank_whose_stream_is_late_and_the_kernels_end,
}

/// Where a scenario runs, and as which test.
#[derive(Clone, Copy)]
struct Place {
    test: &'static str,
    is_double: bool,
}

/// Ranks, and the folder of their double.
struct Started {
    ranks: Ranks,
    folder: Option<TempDir>,
}

impl Place {
    fn start(self, script: &Script, size: usize) -> Started {
        self.start_with(script, size, &[])
    }

    fn start_with(
        self,
        script: &Script,
        size: usize,
        variables: &[(&'static str, &'static str)],
    ) -> Started {
        if self.is_double {
            return start_on_double(script, size, variables, |_| ());
        }
        let variables = [&GPU_VARIABLES, variables].concat();
        let ranks =
            script.start_with(size, Backend::Nccl, |_| Some((Vec::new(), variables.clone())));
        Started { ranks, folder: None }
    }

    fn succeeds(self, sizes: &[usize], work: impl Fn(Group) -> Result<()>) {
        let script = Script::of_test(self.test, work);
        sizes.iter().for_each(|&size| self.start(&script, size).ranks.expect(None, "ok"));
    }
}

fn compiled_double() -> &'static [u8] {
    static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();
    LIBRARY.get_or_init(|| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("double.cc"), include_str!("double.cc")).unwrap();
        let words = "-std=c++17 -fwrapv -shared -fPIC -pthread double.cc -o double".split(' ');
        let status = Command::new("c++").args(words).current_dir(&folder).status();
        assert!(status.expect("a C++ compiler").success());
        std::fs::read(folder.path().join("double")).unwrap()
    })
}

/// `spoil` may change the folder that holds the libraries.
fn start_on_double(
    script: &Script,
    size: usize,
    variables: &[(&'static str, &'static str)],
    spoil: impl Fn(&Path),
) -> Started {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path();
    std::fs::write(path.join("double"), compiled_double()).unwrap();
    for name in ["libcuda.so", "libcuda.so.1", "libnccl.so.2"] {
        std::os::unix::fs::symlink("double", path.join(name)).unwrap();
    }
    spoil(path);
    let set = |name| format!("{name}={}", path.display());
    let wrapper = vec!["env".into(), set("LD_LIBRARY_PATH"), set("DOUBLE_FOLDER")];
    let ranks =
        script.start_with(size, Backend::Nccl, |_| Some((wrapper.clone(), variables.into())));
    Started { ranks, folder: Some(folder) }
}

/// A further job of the same processes.
fn reconnect(change: impl FnOnce(&mut Options)) -> Result<Group> {
    let mut options = Options::from(Backend::Nccl);
    change(&mut options);
    Group::from_env(&options)
}

fn one_rank_conforms(place: Place) {
    place.succeeds(&[1], |group| conformance::run(&group).and_then(|()| buffers::run(&group)));
}

fn slices_conform(place: Place) {
    place.succeeds(&[2, 3], |group| {
        assert_eq!(group.backend(), Backend::Nccl);
        conformance::run(&group)?;
        // The long buffers go in several pieces.
        conformance::run(&reconnect(|options| options.chunk_bytes = Some(100_001))?)
    });
}

fn device_buffers_conform(place: Place) {
    place.succeeds(&[2, 3], |group| {
        buffers::run(&group)?;
        buffers::run(&group.split(0, group.size() - group.rank())?)
    });
}

/// Each pair of three ranks has a group and a thread, and the threads drift apart.
fn groups_on_several_threads_do_not_deadlock(place: Place) {
    place.succeeds(&[3], |group| {
        let rank = group.rank();
        let pair = |outsider| group.split(usize::from(rank == outsider), 0);
        let pairs = (0..3).map(pair).collect::<Result<Vec<_>>>()?;
        let repeat = |outsider: usize, pair: &Group| {
            (0..40).try_for_each(|round| {
                std::thread::sleep(Duration::from_micros(((round * 7 + rank) % 5 * 50) as u64));
                let mut data = vec![(rank + round) as u32; 50_000];
                match round % 2 {
                    0 => pair.all_reduce(&mut data, ReduceOp::Sum)?,
                    _ => data = buffers::sum_on_device(pair, &data)?,
                }
                assert!(data.iter().all(|&sum| sum as usize == 3 - outsider + 2 * round));
                Ok(())
            })
        };
        std::thread::scope(|scope| {
            let joined = pairs.iter().enumerate().filter(|&(outsider, _)| outsider != rank);
            let start = |(outsider, pair)| scope.spawn(move || repeat(outsider, pair));
            joined.map(start).collect::<Vec<_>>().into_iter().try_for_each(|it| it.join().unwrap())
        })
    });
}

/// Two threads shift messages of one tag and length round a ring, and a third makes collectives.
fn messages_on_several_threads_do_not_deadlock_or_cross(place: Place) {
    place.succeeds(&[3], |group| {
        let rank = group.rank();
        let next = (rank + 1) % 3;
        let previous = (rank + 2) % 3;
        let shift = |lane: usize, ring: &Group| {
            let caller = buffers::Caller::new(ring)?;
            let gpus = if lane == 0 { caller.gpus.without_waiting() } else { caller.gpus.clone() };
            for round in 0..10 {
                std::thread::sleep(Duration::from_micros(((lane + rank + round) % 3 * 300) as u64));
                let message = |from| conformance::values(from + 3 * lane + 6 * round, 50_000);
                let sent = caller.upload(&message(rank));
                let mut received = caller.upload(&[0; 50_000]);
                gpus.send_recv(&sent, next, &mut received, previous, 0, &caller.stream)?;
                caller.check("a shift", &received, &message(previous));
            }
            Ok(())
        };
        let rings = [group.split(0, 0)?, group.split(0, 0)?];
        std::thread::scope(|scope| {
            let rings = &rings;
            let threads = [0, 1].map(|lane| scope.spawn(move || shift(lane, &rings[lane])));
            for round in 0..10 {
                let sum = buffers::sum_on_device(&group, &[rank as u32 + round])?;
                assert_eq!(sum, [3 + 3 * round]);
            }
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
}
