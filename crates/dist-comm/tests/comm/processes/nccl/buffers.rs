//! What every call on device buffers must give.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use dist_comm::ReduceOp::{Max, Mean, Min, Product, Sum};
use dist_comm::nccl::DeviceGroup;
use dist_comm::nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, sys};
use dist_comm::{Group, ReduceOp, Result};
use dist_core::{Number, bf16, f16};

use super::Place;
use crate::conformance::{assert_same, sums, values};

/// A rank's device calls, and a stream of the caller's own.
pub(super) struct Caller {
    pub(super) gpus: DeviceGroup,
    pub(super) stream: Arc<CudaStream>,
    rank: usize,
    size: usize,
}

impl Caller {
    pub(super) fn new(group: &Group) -> Result<Self> {
        Self::on(group, |context| context.new_stream().unwrap())
    }

    fn on(group: &Group, stream: fn(&Arc<CudaContext>) -> Arc<CudaStream>) -> Result<Self> {
        let context = CudaContext::new(DeviceGroup::new(group)?.ordinal()).unwrap();
        Self::with_stream(group, stream(&context))
    }

    pub(super) fn with_stream(group: &Group, stream: Arc<CudaStream>) -> Result<Self> {
        Ok(Self { gpus: DeviceGroup::new(group)?, stream, rank: group.rank(), size: group.size() })
    }

    pub(super) fn without_waiting(self) -> Self {
        Self { gpus: self.gpus.without_waiting(), ..self }
    }

    pub(super) fn upload(&self, values: &[u32]) -> CudaSlice<u32> {
        self.stream.clone_htod(values).unwrap()
    }

    /// Holds the stream up, as a long kernel would.
    pub(super) fn delay(&self, time: Duration) {
        extern "C" fn sleep(millis: *mut c_void) {
            std::thread::sleep(Duration::from_millis(millis.addr() as u64));
        }
        let millis = std::ptr::without_provenance_mut(time.as_millis() as usize);
        self.stream.context().bind_to_thread().unwrap();
        // SAFETY: the stream is alive, and the function makes no call of CUDA.
        unsafe { sys::cuLaunchHostFunc(self.stream.cu_stream(), Some(sleep), millis) }
            .result()
            .unwrap();
    }

    /// Relies on the stream's order alone.
    #[track_caller]
    pub(super) fn check(&self, what: &str, actual: &CudaSlice<u32>, expected: &[u32]) {
        assert_same(what, &self.stream.clone_dtoh(actual).unwrap(), expected);
    }
}

pub(super) fn sum_on_device(group: &Group, values: &[u32]) -> Result<Vec<u32>> {
    let caller = Caller::on(group, CudaContext::per_thread_stream)?;
    let mut data = caller.upload(values);
    caller.gpus.all_reduce(&mut data, Sum, &caller.stream)?;
    caller.gpus.synchronize()?;
    Ok(caller.stream.clone_dtoh(&data).unwrap())
}

pub(super) fn run(group: &Group) -> Result<()> {
    let waiting = &Caller::new(group)?;
    let caller = &Caller::new(group)?.without_waiting();
    for len in [0, 1, group.size() + 1, 70_001] {
        for caller in [waiting, caller] {
            collectives(caller, len)?;
            uneven_collectives(caller, len)?;
            messages(caller, len)?;
        }
    }
    macro_rules! every_operator_on {
        ($ops:expr, $($name:ident),*) => { $(operators(caller, &$ops, |value| value as $name)?;)* };
    }
    every_operator_on!([Sum, Product, Min, Max], u8, i8, u32, i32, u64, i64);
    every_operator_on!(ReduceOp::ALL, f32, f64);
    operators(caller, ReduceOp::ALL, f16::from_f64)?;
    operators(caller, ReduceOp::ALL, bf16::from_f64)?;
    keeps_its_place_on_the_stream(caller)?;
    for stream in [CudaContext::default_stream, CudaContext::per_thread_stream] {
        keeps_its_place_on_the_stream(&Caller::on(group, stream)?.without_waiting())?;
    }
    caller.gpus.synchronize()
}

fn collectives(caller: &Caller, len: usize) -> Result<()> {
    let &Caller { ref gpus, ref stream, rank, size } = caller;
    let (root, own) = (len % size, values(rank, len));
    let everyones: Vec<_> = (0..size).flat_map(|rank| values(rank, len)).collect();
    let (mine, zeros) = (caller.upload(&own), |len| caller.upload(&vec![0; len]));

    let mut data = caller.upload(&own);
    gpus.all_reduce(&mut data, Sum, stream)?;
    caller.check("all_reduce", &data, &sums(0..size, len));

    let mut data = caller.upload(&own);
    gpus.reduce(&mut data, Sum, root, stream)?;
    caller.check("reduce", &data, &if rank == root { sums(0..size, len) } else { own.clone() });

    let mut data = caller.upload(&own);
    gpus.broadcast(&mut data, root, stream)?;
    caller.check("broadcast", &data, &values(root, len));

    let mut all = zeros(size * len);
    gpus.all_gather(&mine, &mut all, stream)?;
    caller.check("all_gather", &all, &everyones);

    let mut all = zeros(if rank == root { size * len } else { 0 });
    gpus.gather(&mine, &mut all, root, stream)?;
    caller.check("gather", &all, if rank == root { &everyones } else { &[] });

    let mut share = zeros(len);
    gpus.scatter(&all, &mut share, root, stream)?;
    caller.check("scatter", &share, &own);

    let input = caller.upload(&values(rank, size * len));
    gpus.reduce_scatter(&input, &mut share, Sum, stream)?;
    caller.check("reduce_scatter", &share, &sums(0..size, size * len)[rank * len..][..len]);

    let mut output = zeros(size * len);
    gpus.all_to_all(&input, &mut output, stream)?;
    let parcel = |from| values(from, size * len)[rank * len..][..len].to_vec();
    caller.check("all_to_all", &output, &(0..size).flat_map(parcel).collect::<Vec<_>>());
    Ok(())
}

fn uneven_collectives(caller: &Caller, len: usize) -> Result<()> {
    let &Caller { ref gpus, ref stream, rank, size } = caller;
    // Some shares are empty, and with three ranks the first sends nothing to the last.
    let length = |from: usize, to: usize| (from + 2 * to + 2) % 3 * len;
    let parcel = |from: usize, to: usize| values(from * size + to, length(from, to));
    let lengths = Vec::from_iter((0..size).map(|from| length(from, 0)));
    let expected = Vec::from_iter((0..size).flat_map(|from| parcel(from, 0)));
    let mut all = caller.upload(&vec![0; expected.len()]);
    gpus.all_gather_uneven(&caller.upload(&parcel(rank, 0)), &mut all, &lengths, stream)?;
    caller.check("all_gather_uneven", &all, &expected);

    let input = caller.upload(&Vec::from_iter((0..size).flat_map(|to| parcel(rank, to))));
    let sent = Vec::from_iter((0..size).map(|to| length(rank, to)));
    let received = Vec::from_iter((0..size).map(|from| length(from, rank)));
    let expected = Vec::from_iter((0..size).flat_map(|from| parcel(from, rank)));
    let mut output = caller.upload(&vec![0; expected.len()]);
    gpus.all_to_all_uneven(&input, &sent, &mut output, &received, stream)?;
    caller.check("all_to_all_uneven", &output, &expected);
    Ok(())
}

fn messages(caller: &Caller, len: usize) -> Result<()> {
    let &Caller { ref gpus, ref stream, rank, size } = caller;
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mine, mut received) = (caller.upload(&values(rank, len)), caller.upload(&vec![0; len]));
    gpus.send_recv(&mine, next, &mut received, previous, 1, stream)?;
    caller.check("send_recv", &received, &values(previous, len));

    // Down a line, as in a pipeline.
    if rank + 1 < size {
        gpus.recv(&mut received, rank + 1, 2, stream)?;
        caller.check("recv", &received, &values(rank + 1, len));
    }
    if rank > 0 { gpus.send(&mine, rank - 1, 2, stream) } else { Ok(()) }
}

/// On values that every type holds, some of them negative where it has a sign.
fn operators<T: Number>(caller: &Caller, ops: &[ReduceOp], from: fn(f64) -> T) -> Result<()> {
    let &Caller { ref gpus, ref stream, rank, size } = caller;
    let lowest = if from(-1.0) == from(0.0) { 0.0 } else { -4.0 };
    for &op in ops {
        let term = |rank: usize, index: usize| match op {
            Product => (1 + (rank + index) % 3) as f64,
            // NCCL multiplies each term by 1 ÷ size, and these round back to whole numbers.
            Mean => (size << ((rank + index) % 3)) as f64,
            _ => ((rank * 5 + index * 3) % 11) as f64 + lowest,
        };
        let result = |index| {
            let terms = (0..size).map(|rank| term(rank, index));
            from(match op {
                Sum => terms.sum(),
                Mean => terms.sum::<f64>() / size as f64,
                Product => terms.product(),
                Min => terms.fold(f64::INFINITY, f64::min),
                _ => terms.fold(f64::NEG_INFINITY, f64::max),
            })
        };
        let mine: Vec<_> = (0..37).map(|index| from(term(rank, index))).collect();
        let mut bytes = stream.clone_htod(bytemuck::cast_slice::<T, u8>(&mine)).unwrap();
        // SAFETY: any bits are a `T`, and CUDA aligns an allocation for any type.
        let mut typed = unsafe { bytes.transmute_mut::<T>(mine.len()) }.unwrap();
        gpus.all_reduce(&mut typed, op, stream)?;
        let actual: Vec<T> = bytemuck::pod_collect_to_vec(&stream.clone_dtoh(&bytes).unwrap());
        let expected: Vec<_> = (0..mine.len()).map(result).collect();
        assert_same(&format!("the {op} of {}", T::DTYPE), &actual, &expected);
    }
    Ok(())
}

/// The input is written late, by work that is on the stream before the call.
fn keeps_its_place_on_the_stream(caller: &Caller) -> Result<()> {
    let &Caller { ref gpus, ref stream, rank, size } = caller;
    let mut data = caller.upload(&values(rank, 9));
    stream.synchronize().unwrap();
    caller.delay(Duration::from_millis(100));
    stream.memset_zeros(&mut data.slice_mut(..4)).unwrap();
    gpus.all_reduce(&mut data.slice_mut(2..), Sum, stream)?;
    caller.check("a call after slow work", &data, &[&[0; 4], &sums(0..size, 9)[4..]].concat());
    Ok(())
}

/// Element `i` is NaN on rank `i` alone, and the last three are numbers on every rank.
pub(super) fn a_minimum_or_maximum_keeps_nan(place: Place) {
    place.succeeds(&[3], |group| {
        let Caller { gpus, stream, rank, .. } = Caller::new(&group)?;
        let term = |index| if index == rank { f32::NAN } else { (index * 10 + rank) as f32 };
        let mine: Vec<_> = (0..6).map(term).collect();
        let check = |what, actual: &CudaSlice<f32>, expected: &[f32]| {
            let actual = stream.clone_dtoh(actual).unwrap();
            assert_eq!(format!("{actual:?}"), format!("{expected:?}"), "{what}");
        };
        for (op, numbers) in [(Min, [30.0, 40.0, 50.0]), (Max, [32.0, 42.0, 52.0])] {
            let expected = [[f32::NAN; 3], numbers].concat();
            let mut data = stream.clone_htod(&mine).unwrap();
            let mut share = stream.clone_htod(&[0.0; 2]).unwrap();
            gpus.reduce_scatter(&data, &mut share, op, &stream)?;
            check("reduce_scatter", &share, &expected[2 * rank..][..2]);
            gpus.reduce(&mut data, op, 1, &stream)?;
            check("reduce", &data, if rank == 1 { &expected } else { &mine });
            let mut data = stream.clone_htod(&mine).unwrap();
            gpus.all_reduce(&mut data, op, &stream)?;
            check("all_reduce", &data, &expected);
        }
        Ok(())
    });
}
