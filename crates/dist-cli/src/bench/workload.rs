//! One rank's buffers for a benchmark, the call on them, and the check of its result.

use std::ops::DerefMut;

use dist_comm::{Error, Group, ReduceOp, Result, SumPlan};
use dist_core::Buffer;

use super::benchmark::Benchmark;
use super::operation::Operation;

/// The values repeat with this prime period, which no chunk size shares. They are small whole
/// numbers, so that their sums are exact in any order.
const PERIOD: usize = 251;
const ROOT: usize = 0;
/// No value or sum is negative.
const UNWRITTEN: f32 = -1.0;

type Values = Box<dyn DerefMut<Target = [f32]>>;

pub(super) struct Workload<'a> {
    group: &'a Group,
    operation: Operation,
    plan: SumPlan,
    /// Elements in one rank's share, or in the whole buffer where there are no shares.
    share: usize,
    input: Values,
    /// Empty where the call works in place.
    output: Values,
}

impl<'a> Workload<'a> {
    pub(super) fn new(group: &'a Group, benchmark: &Benchmark) -> Result<Self> {
        let operation = benchmark.operation;
        let shares = if operation.has_shares() { group.size() } else { 1 };
        let share = benchmark.bytes.div_ceil(size_of::<f32>() * shares);
        let all = share * shares;
        let (input, output) = match operation {
            Operation::Barrier => (0, 0),
            Operation::AllGather | Operation::Gather => (share, all),
            Operation::ReduceScatter | Operation::Scatter => (all, share),
            Operation::AllToAll | Operation::SendRecv => (all, all),
            _ => (all, 0),
        };
        let allocate = |len| -> Result<Values> {
            if benchmark.group_buffers && len > 0 {
                return Ok(Box::new(group.alloc::<f32>(len)?));
            }
            let private = Buffer::<f32>::zeros(len);
            Ok(Box::new(private.map_err(|error| Error::system(operation, error))?))
        };
        let leaves: Vec<_> = (0..group.size()).map(|rank| rank..rank + 1).collect();
        let plan = SumPlan::new(&leaves)?;
        Ok(Self {
            group,
            operation,
            plan,
            share,
            input: allocate(input)?,
            output: allocate(output)?,
        })
    }

    pub(super) fn bytes(&self) -> usize {
        self.input.len().max(self.output.len()) * size_of::<f32>()
    }

    pub(super) fn call(&mut self) -> Result<()> {
        let (group, input, output) = (self.group, &mut **self.input, &mut **self.output);
        match self.operation {
            Operation::AllReduce => group.all_reduce(input, ReduceOp::Sum),
            Operation::OrderedSum => group.ordered_sum(&self.plan, input, &[]),
            Operation::Reduce => group.reduce(input, ReduceOp::Sum, ROOT),
            Operation::Broadcast => group.broadcast(input, ROOT),
            Operation::AllGather => group.all_gather(input, output),
            Operation::ReduceScatter => group.reduce_scatter(input, output, ReduceOp::Sum),
            Operation::Gather => group.gather(input, output, ROOT),
            Operation::Scatter => group.scatter(input, output, ROOT),
            Operation::AllToAll => group.all_to_all(input, output),
            Operation::SendRecv => {
                let next = (group.rank() + 1) % group.size();
                group.send_recv(input, next, output, previous(group), 0)
            }
            Operation::Barrier => group.barrier(),
        }
    }

    /// Makes one call on values that depend on `round`, and checks every element of the result.
    pub(super) fn verify(&mut self, round: usize) -> Result<()> {
        let (rank, size, share) = (self.group.rank(), self.group.size(), self.share);
        let value = |rank: usize, index: usize| {
            ((index % PERIOD * (rank % 5 + 1) + rank * 17 + round * 101) % PERIOD) as f32
        };
        self.input.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(rank, index));
        self.output.fill(UNWRITTEN);
        self.call()?;

        let sums: Vec<f32> =
            (0..PERIOD).map(|index| (0..size).map(|rank| value(rank, index)).sum()).collect();
        let expected = |index: usize| match self.operation {
            Operation::Reduce if rank != ROOT => value(rank, index),
            Operation::Gather if rank != ROOT => UNWRITTEN,
            Operation::AllReduce | Operation::OrderedSum | Operation::Reduce => {
                sums[index % PERIOD]
            }
            Operation::Broadcast => value(ROOT, index),
            Operation::AllGather | Operation::Gather => value(index / share, index % share),
            Operation::ReduceScatter => sums[(rank * share + index) % PERIOD],
            Operation::Scatter => value(ROOT, rank * share + index),
            Operation::AllToAll => value(index / share, rank * share + index % share),
            Operation::SendRecv => value(previous(self.group), index),
            Operation::Barrier => UNWRITTEN,
        };
        let result = if self.output.is_empty() { &self.input } else { &self.output };
        let Some(index) = (0..result.len()).find(|&index| result[index] != expected(index)) else {
            return Ok(());
        };
        let (actual, expected) = (result[index], expected(index));
        Err(Error::system(
            format_args!("{} of {} bytes gave a wrong result", self.operation, self.bytes()),
            format_args!("element {index} on rank {rank} is {actual}, not {expected}"),
        ))
    }
}

fn previous(group: &Group) -> usize {
    (group.rank() + group.size() - 1) % group.size()
}
