use std::sync::Arc;

use dist_comm::backend::{Envelope, Payload, ProcessGroup, Request, Topology};
use dist_comm::{Error, Group, Options, Result, run_ranks};

use super::benchmark::Benchmark;
use super::operation::Operation;

fn short(operation: Operation, bytes: usize) -> Benchmark {
    Benchmark { iterations: Some(2), ..Benchmark::new(operation, bytes) }
}

#[test]
fn every_operation_passes_its_check_and_all_ranks_report_the_same() {
    for (size, group_buffers) in [(1, false), (2, true), (3, false)] {
        for &operation in Operation::ALL {
            assert_eq!(operation.to_string().parse(), Ok(operation));
            for bytes in [0, 5000] {
                let benchmark = Benchmark { group_buffers, ..short(operation, bytes) };
                let all = run_ranks(size, &Options::default(), |group| benchmark.run(&group));
                let all = all.unwrap();
                assert!(all.iter().all(|measured| *measured == all[0]));
            }
        }
    }
}

#[test]
fn sizes_are_rounded_up_and_bandwidths_follow_their_formulas() {
    for (name, bytes, factor) in
        [("All-Reduce", 104, 1.5), ("all_gather", 112, 0.75), ("reduce", 104, 1.0)]
    {
        let benchmark = short(name.parse().unwrap(), 101);
        let measured =
            &run_ranks(4, &Options::default(), |group| benchmark.run(&group)).unwrap()[0];
        let bandwidth = bytes as f64 / measured.median.as_secs_f64();
        assert_eq!(
            (measured.bytes, measured.algorithm_bandwidth, measured.bus_bandwidth),
            (bytes, bandwidth, bandwidth * factor)
        );
    }
}

/// A network that flips a bit of every long message.
struct Corrupting(Arc<dyn ProcessGroup>);

impl ProcessGroup for Corrupting {
    fn topology(&self) -> &Topology {
        self.0.topology()
    }

    fn start_send(&self, to: Envelope, mut data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        if let Some(byte) = (*data).as_mut().get_mut(1002) {
            *byte ^= 0x40;
        }
        self.0.start_send(to, data)
    }

    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.0.start_recv(from, data)
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        self.0.split(members)
    }

    fn fail(&self, error: Error) {
        self.0.fail(error);
    }
}

#[test]
fn a_flipped_bit_fails_every_operation_on_every_rank() {
    for &operation in Operation::ALL.iter().filter(|&&operation| operation != Operation::Barrier) {
        let errors = run_ranks(2, &Options::default(), |group| {
            let faulty = Group::new(Corrupting(group.process_group()));
            Ok::<_, Error>(short(operation, 8000).run(&faulty).unwrap_err().to_string())
        });
        for error in errors.unwrap() {
            assert!(error.contains("gave a wrong result: element"), "{operation}: {error}");
        }
    }
}
