//! Safe forms of the MPI calls on communicators and messages. The `mpi` crate's own panic or abort
//! where these return an error, and its requests cannot be given up.

use std::ffi::{c_char, c_int, c_void};

use ::mpi::ffi;
use ::mpi::topology::Communicator;

use super::runtime;
use crate::backend::Payload;
use crate::{Error, Result};

/// Turns the return code of the MPI function `name` into a result.
pub(super) fn check(name: &str, code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: `text` has the length that the standard asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast::<c_char>(), &mut len) };
    Err(Error::system(name, String::from_utf8_lossy(&text[..len as usize])))
}

/// Calls an MPI function and checks its return code. The caller supplies the `unsafe`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::mpi::raw::check(stringify!($function), ::mpi::ffi::$function($($argument),*))
    };
}
pub(super) use call;

/// An empty Rust slice of bytes may point to address 1, which is Open MPI's `MPI_IN_PLACE`.
pub(super) fn input(bytes: &[u8]) -> *const c_void {
    if bytes.is_empty() { std::ptr::without_provenance(64) } else { bytes.as_ptr().cast() }
}

/// As [`input`], and never equal to it, which MPI would refuse.
pub(super) fn output(bytes: &mut [u8]) -> *mut c_void {
    if bytes.is_empty() { std::ptr::without_provenance_mut(128) } else { bytes.as_mut_ptr().cast() }
}

pub(super) fn byte_type() -> ffi::MPI_Datatype {
    // SAFETY: a constant of the library.
    unsafe { ffi::RSMPI_UINT8_T }
}

/// A communicator of our own, whose calls return their errors.
pub(super) struct Comm {
    pub(super) handle: ffi::MPI_Comm,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Once freed, its number is used again, and a late message would reach the wrong group.
    pub(super) may_get_late_messages: bool,
}

// SAFETY: under MPI_THREAD_MULTIPLE, which `wrap` checks, any thread may use a handle.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// Collective and blocking.
    pub(super) fn copy_of(communicator: &impl Communicator) -> Result<Self> {
        let (source, mut is_inter) = (communicator.as_raw(), 0);
        let mut handle = source;
        // SAFETY: `source` is a live communicator, and the results go to locals.
        unsafe {
            call!(MPI_Comm_test_inter(source, &mut is_inter))?;
            if is_inter != 0 {
                return Err(Error::invalid("mpi", "an intercommunicator cannot be a group"));
            }
            call!(MPI_Comm_dup(source, &mut handle))?;
            Self::adopt(handle)
        }
    }

    /// Collective and blocking.
    pub(super) fn split(&self, color: usize, key: usize) -> Result<Self> {
        let mut handle = self.handle;
        // SAFETY: the communicator is live, and the result is a new one.
        unsafe {
            call!(MPI_Comm_split(self.handle, color as c_int, key as c_int, &mut handle))?;
            Self::adopt(handle)
        }
    }

    /// # Safety
    /// `handle` must be a live communicator that nothing else frees.
    unsafe fn adopt(handle: ffi::MPI_Comm) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            call!(MPI_Comm_set_errhandler(handle, ffi::RSMPI_ERRORS_RETURN))?;
            call!(MPI_Comm_rank(handle, &mut rank))?;
            call!(MPI_Comm_size(handle, &mut size))?;
        }
        Ok(Self { handle, rank: rank as usize, size: size as usize, may_get_late_messages: false })
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.may_get_late_messages
            && let Ok(_permit) = runtime::permit()
        {
            // SAFETY: the handle is ours, and MPI keeps it alive for any request still on it.
            unsafe { ffi::MPI_Comm_free(&mut self.handle) };
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Send(usize),
    /// A send that is done only once it has been matched.
    MatchedSend(usize),
    /// `None` is any rank.
    Receive(Option<usize>),
}

/// A buffer, and the requests under which MPI is using it.
pub(super) struct Transfer {
    requests: Vec<ffi::MPI_Request>,
    data: Option<Box<dyn Payload>>,
}

// SAFETY: under MPI_THREAD_MULTIPLE any thread may complete a request, and `Payload` is `Send`.
unsafe impl Send for Transfer {}

impl Transfer {
    /// Moves `data` as messages of at most `piece_bytes`, which must fit an `int`.
    pub(super) fn start(
        comm: &Comm,
        direction: Direction,
        tag: c_int,
        data: Box<dyn Payload>,
        piece_bytes: usize,
    ) -> Result<Self> {
        let mut transfer = Self { requests: Vec::new(), data: None };
        for piece in (**transfer.data.insert(data)).as_mut().chunks_mut(piece_bytes) {
            let (count, at, kind, comm) =
                (piece.len() as c_int, output(piece), byte_type(), comm.handle);
            // SAFETY: the payload is boxed, and is neither touched nor freed while a request is left.
            unsafe {
                let mut request = ffi::RSMPI_REQUEST_NULL;
                match direction {
                    Direction::Send(to) => {
                        call!(MPI_Isend(at, count, kind, to as c_int, tag, comm, &mut request))
                    }
                    Direction::MatchedSend(to) => {
                        call!(MPI_Issend(at, count, kind, to as c_int, tag, comm, &mut request))
                    }
                    Direction::Receive(from) => {
                        let from = from.map_or(ffi::RSMPI_ANY_SOURCE, |from| from as c_int);
                        call!(MPI_Irecv(at, count, kind, from, tag, comm, &mut request))
                    }
                }?;
                transfer.requests.push(request);
            }
        }
        Ok(transfer)
    }

    /// Lets MPI make progress, in one call however many transfers there are.
    pub(super) fn advance(transfers: &mut [&mut Self]) -> Result<()> {
        let mut requests: Vec<_> = transfers.iter().flat_map(|it| &it.requests).copied().collect();
        let (count, mut done, mut indices) = (requests.len() as c_int, 0, vec![0; requests.len()]);
        // SAFETY: the requests are live, and `indices` has room for all. MPI sets those that it
        // completes to null, and they are removed from the transfers below, after an error too.
        let (result, null) = unsafe {
            let (requests, indices) = (requests.as_mut_ptr(), indices.as_mut_ptr());
            let statuses = ffi::RSMPI_STATUSES_IGNORE;
            (
                call!(MPI_Testsome(count, requests, &mut done, indices, statuses)),
                ffi::RSMPI_REQUEST_NULL,
            )
        };
        let mut requests = requests.into_iter();
        for transfer in transfers {
            transfer.requests.retain(|_| requests.next() != Some(null));
        }
        result
    }

    /// The buffer, once, when MPI is done with it.
    pub(super) fn take(&mut self) -> Option<Box<dyn Payload>> {
        self.data.take_if(|_| self.requests.is_empty())
    }

    /// For a receive: asks MPI to drop it if nothing has matched it.
    pub(super) fn cancel(&mut self) -> Result<()> {
        // SAFETY: the requests are live.
        self.requests.iter_mut().try_for_each(|request| unsafe { call!(MPI_Cancel(request)) })?;
        Self::advance(&mut [self])
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.requests.is_empty() {
            // MPI may use it at any later time.
            std::mem::forget(self.data.take());
        }
    }
}
