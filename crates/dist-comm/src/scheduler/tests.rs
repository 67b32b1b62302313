use std::time::Duration;

use dist_core::RandomKey;
use parking_lot::Mutex;

use super::Operation::*;
use super::*;
use crate::{Options, run_ranks};

const SUM: Operation = AllReduce { op: ReduceOp::Sum };

fn on_ranks<R: Send>(size: usize, work: impl Fn(Group) -> Result<R> + Sync) -> Result<Vec<R>> {
    run_ranks(size, &Options::default(), work)
}

fn input(part: usize, rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (part * 10_000 + rank * 100 + index) as u32).collect()
}

/// What `rank` should get, worked out from every rank's input.
fn reference(operation: Operation, inputs: &[Vec<u32>], rank: usize) -> Vec<u32> {
    let sum: Vec<u32> = (0..inputs[0].len()).map(|i| inputs.iter().map(|of| of[i]).sum()).collect();
    let width = sum.len() / inputs.len();
    let share = |all: &Vec<u32>| all[rank * width..][..width].to_vec();
    match operation {
        Reduce { root, .. } if root != rank => inputs[rank].clone(),
        Gather { root } if root != rank => Vec::new(),
        AllReduce { .. } | Reduce { .. } => sum,
        Broadcast { root } => inputs[root].clone(),
        AllGather | Gather { .. } => inputs.concat(),
        ReduceScatter { .. } => share(&sum),
        Scatter { root } => share(&inputs[root]),
        AllToAll => inputs.iter().flat_map(share).collect(),
    }
}

#[test]
fn every_collective_gives_the_same_results_fused_and_not() {
    use crate::Backend::{Memory, Shm, Tcp};
    for (size, fuse_bytes, backend) in
        [(1, 4096, Memory), (2, 0, Memory), (3, 4096, Shm), (5, 4096, Tcp)]
    {
        let (op, root) = (ReduceOp::Sum, size - 1);
        let rooted = [Reduce { op, root }, Broadcast { root }, Gather { root }, Scatter { root }];
        let check = |group: Group| {
            let mut scheduler = Scheduler::new(&group, Limits { fuse_bytes, ..Limits::default() });
            for operation in
                [SUM, AllGather, ReduceScatter { op }, AllToAll].into_iter().chain(rooted)
            {
                let lengths = [3, 0, 1, 2].map(|width| width * size);
                let calls_before = group.stats().calls;
                let queue =
                    |(part, len)| scheduler.queue(0, operation, input(part, group.rank(), len));
                let tickets: Vec<_> = lengths.into_iter().enumerate().map(queue).collect();
                for (part, ticket) in tickets.into_iter().enumerate() {
                    let inputs: Vec<_> =
                        (0..size).map(|of| input(part, of, lengths[part])).collect();
                    let expected = reference(operation, &inputs, group.rank());
                    assert_eq!(scheduler.wait(ticket)?, expected, "{operation:?}, part {part}");
                }
                let calls = if fuse_bytes == 0 { lengths.len() } else { 1 };
                assert_eq!(group.stats().calls - calls_before, 1 + calls as u64);
            }
            Ok(())
        };
        let checked: Result<_> = run_ranks(size, &backend.into(), check);
        checked.unwrap();
    }
}

#[test]
fn only_small_neighbours_of_one_kind_and_type_are_fused() {
    let calls = on_ranks(2, |group| {
        let mut scheduler = Scheduler::new(&group, Limits { fuse_bytes: 16, ..Limits::default() });
        for len in [2, 2, 1, 5] {
            drop(scheduler.queue(0, SUM, vec![1u32; len]));
        }
        let float = scheduler.queue(0, SUM, vec![1.5f32]);
        let max = scheduler.queue(0, AllReduce { op: ReduceOp::Max }, vec![1.5f32]);
        assert_eq!((scheduler.wait(float)?, scheduler.wait(max)?), (vec![3.0], vec![1.5]));
        Ok(group.stats().calls)
    });
    assert_eq!(calls.unwrap(), [1 + 5; 2], "the comparison, then 2 + 2, 1, 5, the sum and the max");
}

#[test]
fn the_order_is_by_batch_then_priority_then_arrival_whatever_the_timing() {
    let orders = on_ranks(3, |group| {
        let mut scheduler = Scheduler::new(&group, Limits { flush_count: 5, ..Limits::default() });
        let order = Arc::new(Mutex::new(Vec::new()));
        let jitter = RandomKey::new(group.rank() as u64);
        for (index, priority) in [0, 5, 0, -1, 5, 1, 9, 1].into_iter().enumerate() {
            std::thread::sleep(Duration::from_secs_f64(jitter.normal(index as u64).abs() / 200.0));
            drop(scheduler.queue_with(priority, 0, order.clone(), move |group, order| {
                order.lock().push(index);
                group.barrier()
            }));
        }
        drop(scheduler);
        group.barrier()?;
        Ok(order.lock().clone())
    });
    assert_eq!(orders.unwrap(), [[1, 4, 0, 2, 3, 6, 5, 7]; 3]);
}

#[test]
fn a_batch_is_flushed_when_it_reaches_the_bytes() {
    on_ranks(2, |group| {
        let mut scheduler = Scheduler::new(&group, Limits { flush_bytes: 12, ..Limits::default() });
        let first = scheduler.queue(0, SUM, vec![1u32, 2]);
        group.barrier()?;
        assert!(first.result.is_empty());
        drop(scheduler.queue(0, SUM, vec![3u32]));
        group.barrier()?;
        assert_eq!(first.result.try_recv(), Ok(vec![2, 4]));
        Ok(())
    })
    .unwrap();
}

#[test]
fn messages_can_be_queued() {
    let received = on_ranks(2, |group| {
        let mut scheduler = Scheduler::new(&group, Limits::default());
        let ticket = scheduler.queue_with(0, 1, [group.rank() as u8 + 7], |group, data| {
            if group.rank() == 0 { group.send(data, 1, 0) } else { group.recv(data, 0, 0) }
        });
        scheduler.wait(ticket)
    });
    assert_eq!(received.unwrap(), [[7], [7]]);
}

#[test]
fn lengths_that_differ_inside_a_fused_call_fail_on_every_rank() {
    on_ranks(3, |group| {
        let mut scheduler = Scheduler::new(&group, Limits::default());
        let lengths = if group.rank() == 2 { [1, 5, 3] } else { [1, 3, 5] };
        for ticket in lengths.map(|len| scheduler.queue(0, SUM, vec![1u8; len])) {
            let error = scheduler.wait(ticket).unwrap_err();
            let Error::Mismatch { ranks: [0, 2], calls } = &error else { panic!("{error}") };
            assert!(calls[0].contains("u8 x 3 at priority 0 (number 2"), "{error}");
            assert!(calls[1].contains("u8 x 5"), "{error}");
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn mistakes_are_errors_and_not_hangs() {
    let error = on_ranks(2, |group| {
        let [mut one, mut other] = [(); 2].map(|()| Scheduler::new(&group, Limits::default()));
        let foreign = other.wait(one.queue(0, SUM, vec![1u8])).unwrap_err();
        assert!(foreign.to_string().contains("another scheduler"), "{foreign}");
        let uneven = one.queue(0, AllToAll, vec![0u8; 3]);
        one.wait(uneven)
    });
    assert!(error.unwrap_err().to_string().contains("not 2 equal shares"));

    let error = on_ranks(1, |group| {
        let mut scheduler = Scheduler::new(&group, Limits::default());
        let ticket = scheduler.queue_with(0, 0, [0u8], |group, data| group.broadcast(data, 4));
        scheduler.wait(ticket)
    });
    assert!(error.unwrap_err().to_string().contains("no rank 4"));
}
