//! NCCL's C interface, found at run time.
//!
//! cudarc has bindings too, but they never look for `libnccl.so.2`, the only name that NVIDIA's
//! wheels and run-time packages give the library, and beside candle they need it to link.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use dist_core::DType;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, ReduceOp, Result};

/// Older ones keep a non-blocking call's state in the storage of the thread that made it, which the
/// watchdog's calls on the same communicator would reset, or use after that thread has ended.
const OLDEST_VERSION: c_int = 2_27_00;
/// The version whose `ncclConfig_t` is [`Config`]. Later ones read it by this number.
const CONFIG_VERSION: c_int = 2_17_00;
const IN_PROGRESS: c_int = 7;

/// An `ncclComm_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(*mut c_void);

// SAFETY: NCCL lets any thread use a communicator, one at a time, and every use is `unsafe`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub(super) [u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    left_to_nccl: [c_int; 3],
    network: *const c_char,
}

/// An `ncclDataType_t` and an `ncclRedOp_t`.
#[derive(Clone, Copy)]
pub(super) struct Operator(c_int, c_int);

impl Operator {
    /// `None` for 16-bit integers, which NCCL lacks, and for an integer mean, whose sum it wraps.
    pub(super) fn find(dtype: DType, op: ReduceOp) -> Option<Self> {
        use DType::{BF16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
        let types = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16];
        let code = types.iter().position(|&known| known == dtype)? as c_int;
        let op = match op {
            ReduceOp::Sum => 0,
            ReduceOp::Product => 1,
            ReduceOp::Max => 2,
            ReduceOp::Min => 3,
            ReduceOp::Mean if matches!(dtype, F16 | F32 | F64 | BF16) => 4,
            ReduceOp::Mean => return None,
        };
        Some(Self(code, op))
    }
}

/// One call of NCCL. A `count` is in elements, and is that of the shorter buffer.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    AllReduce { data: CUdeviceptr, count: usize, by: Operator },
    Reduce { data: CUdeviceptr, count: usize, by: Operator, root: usize },
    ReduceScatter { all: CUdeviceptr, mine: CUdeviceptr, count: usize, by: Operator },
    Broadcast { data: CUdeviceptr, bytes: usize, root: usize },
    AllGather { mine: CUdeviceptr, all: CUdeviceptr, bytes: usize },
    Send { data: CUdeviceptr, bytes: usize, to: usize },
    Recv { data: CUdeviceptr, bytes: usize, from: usize },
}

impl Transfer {
    pub(super) fn is_empty(&self) -> bool {
        use Transfer::{AllGather, AllReduce, Broadcast, Recv, Reduce, ReduceScatter, Send};
        let (AllReduce { count: len, .. }
        | Reduce { count: len, .. }
        | ReduceScatter { count: len, .. }
        | Broadcast { bytes: len, .. }
        | AllGather { bytes: len, .. }
        | Send { bytes: len, .. }
        | Recv { bytes: len, .. }) = self;
        *len == 0
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case, reason = "these are the library's names")]
        #[derive(Clone)]
        pub(super) struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn find_in(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the types that nccl.h gives them.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclCommFinalize(Handle) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclReduce(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, c_int, Handle, CUstream) -> c_int;
    ncclReduceScatter(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclBroadcast(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclAllGather(CUdeviceptr, CUdeviceptr, usize, c_int, Handle, CUstream) -> c_int;
    ncclSend(CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclRecv(CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> c_int;
}

pub(super) fn unavailable(reason: impl std::fmt::Display) -> Error {
    Error::system("the nccl back end", reason)
}

/// What the loader said, which libloading keeps in the source.
fn said(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Never unloaded: both libraries leave threads running.
fn open(name: &str, remedy: &str) -> Result<Library> {
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) }
        .map_err(|error| unavailable(format_args!("{}; {remedy}", said(&error))))
}

impl Api {
    /// Looks for the driver too, since cudarc panics without it.
    pub(super) fn load() -> Result<Self> {
        open("libcuda.so.1", "it needs an NVIDIA GPU and its driver")?;
        let remedy = "install NCCL 2.27 or later, or put its folder in LD_LIBRARY_PATH";
        let library = open("libnccl.so.2", remedy)?;
        let lacking = |error| unavailable(format_args!("{}; {remedy}", said(&error)));
        // First, since an old one lacks some of the other functions.
        let mut version = 0;
        // SAFETY: this is the type that nccl.h gives it, and it only writes the number.
        unsafe {
            let get = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion");
            get.map_err(lacking)?(&mut version);
        }
        if version < OLDEST_VERSION {
            // Up to 2.8, the minor version had one digit.
            let unit = if version < 10_000 { 1_000 } else { 10_000 };
            let name = format_args!("NCCL {}.{}", version / unit, version % unit / 100);
            return Err(unavailable(format_args!("this is {name}; {remedy}")));
        }
        Self::find_in(&library).map_err(lacking)
    }

    /// Whether the call is complete, and not going on in the background.
    fn check(&self, code: c_int) -> Result<bool> {
        if code == 0 || code == IN_PROGRESS {
            return Ok(code == 0);
        }
        // SAFETY: both return a string that the library keeps. The second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(code), (self.ncclGetLastError)(Handle(ptr::null_mut()))]
                .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        Err(Error::system("NCCL", format!("{kind}: {detail}").trim_end_matches([':', ' ', '\n'])))
    }

    pub(super) fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: it only writes the id.
        self.check(unsafe { (self.ncclGetUniqueId)(&mut id) }).map(|_| id)
    }

    /// Starts making a communicator on the thread's device. It is non-blocking, the only kind that
    /// NCCL can always abort, so each call on it goes on until [`Api::is_done`].
    pub(super) fn start(&self, id: UniqueId, rank: usize, size: usize) -> Result<Handle> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: CONFIG_VERSION,
            blocking: 0,
            left_to_nccl: [c_int::MIN; 3],
            network: ptr::null(),
        };
        let (mut handle, rank, size) = (Handle(ptr::null_mut()), rank as c_int, size as c_int);
        // SAFETY: it writes the handle, and copies the configuration before it returns.
        let code =
            unsafe { (self.ncclCommInitRankConfig)(&mut handle, size, id, rank, &mut config) };
        match self.check(code) {
            Err(error) if handle.0.is_null() => Err(error),
            // One that failed in the background at once must be aborted, and keeps its error.
            _ => Ok(handle),
        }
    }
}

/// # Safety
/// In all of these, the communicator is alive and no other thread is using it.
impl Api {
    /// Whether the last call has finished on the host. A network's errors show here too.
    pub(super) unsafe fn is_done(&self, handle: Handle) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the caller vouches for the handle.
        self.check(unsafe { (self.ncclCommGetAsyncError)(handle, &mut state) })?;
        self.check(state)
    }

    /// Starts putting `transfers` on `stream`, as one group so that none waits for another. Their
    /// buffers must also be on the communicator's device, and last until the stream has run them.
    pub(super) unsafe fn enqueue(
        &self,
        comm: Handle,
        transfers: &[Transfer],
        stream: CUstream,
    ) -> Result<()> {
        const BYTE: c_int = 1;
        // SAFETY: the caller vouches for the handle and the buffers.
        let add = |transfer: &Transfer| unsafe {
            match *transfer {
                Transfer::AllReduce { data, count, by } => {
                    (self.ncclAllReduce)(data, data, count, by.0, by.1, comm, stream)
                }
                Transfer::Reduce { data, count, by, root } => {
                    (self.ncclReduce)(data, data, count, by.0, by.1, root as c_int, comm, stream)
                }
                Transfer::ReduceScatter { all, mine, count, by } => {
                    (self.ncclReduceScatter)(all, mine, count, by.0, by.1, comm, stream)
                }
                Transfer::Broadcast { data, bytes, root } => {
                    (self.ncclBroadcast)(data, data, bytes, BYTE, root as c_int, comm, stream)
                }
                Transfer::AllGather { mine, all, bytes } => {
                    (self.ncclAllGather)(mine, all, bytes, BYTE, comm, stream)
                }
                Transfer::Send { data, bytes, to } => {
                    (self.ncclSend)(data, bytes, BYTE, to as c_int, comm, stream)
                }
                Transfer::Recv { data, bytes, from } => {
                    (self.ncclRecv)(data, bytes, BYTE, from as c_int, comm, stream)
                }
            }
        };
        // SAFETY: it takes nothing, and the group is ended below on this thread.
        self.check(unsafe { (self.ncclGroupStart)() })?;
        let mut transfers = transfers.iter().filter(|transfer| !transfer.is_empty());
        let added = transfers.try_for_each(|transfer| self.check(add(transfer)).map(drop));
        // SAFETY: as for the calls in the group.
        let ended = self.check(unsafe { (self.ncclGroupEnd)() });
        added.and(ended).map(drop)
    }

    /// Starts flushing what the communicator has yet to send.
    pub(super) unsafe fn finalize(&self, handle: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        self.check(unsafe { (self.ncclCommFinalize)(handle) }).map(drop)
    }

    /// Frees the communicator, and aborts its kernels unless it `is_finalized`. It waits for all
    /// of the GPU's work.
    pub(super) unsafe fn free(&self, handle: Handle, is_finalized: bool) {
        let free = if is_finalized { self.ncclCommDestroy } else { self.ncclCommAbort };
        // SAFETY: the caller vouches for the handle.
        unsafe { free(handle) };
    }
}
