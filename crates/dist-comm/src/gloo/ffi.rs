//! The shim's functions, and what they call back.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;

use crate::algorithms::Fold;
use crate::collective::signature::Signature;
use crate::job::Stall;
use crate::library::Host;
use crate::{Error, Result};

/// The room for an address. It mirrors the constant in shim.cc, which refuses a longer one.
pub(super) const ADDRESS_BYTES: usize = 192;

/// The shim's group.
pub(super) type Handle = *mut c_void;

/// Mirrors `Caller` in links.h.
#[repr(C)]
struct Caller<'a> {
    state: *mut State<'a>,
    keeps_waiting: extern "C" fn(&mut State<'a>, c_int, bool) -> bool,
    fold: unsafe extern "C" fn(&State<'a>, *mut u8, *const u8, usize),
    broken_peer: c_int,
    message: [u8; 512],
}

/// A [`Caller`].
pub(super) type Lent = *mut c_void;

unsafe extern "C" {
    pub(super) fn dist_gloo_open(
        made: *mut Handle,
        caller: Lent,
        parent: Handle,
        ip: *const c_char,
        rank: c_int,
        size: c_int,
        addresses: *mut u8,
    ) -> bool;
    pub(super) fn dist_gloo_connect(group: Handle, caller: Lent, addresses: *const u8) -> bool;
    pub(super) fn dist_gloo_close(group: Handle);
    pub(super) fn dist_gloo_free(group: Handle);
    pub(super) fn dist_gloo_all_reduce(
        group: Handle,
        caller: Lent,
        data: *mut u8,
        bytes: usize,
        element_bytes: usize,
    ) -> bool;
    pub(super) fn dist_gloo_broadcast(
        group: Handle,
        caller: Lent,
        data: *mut u8,
        bytes: usize,
        root: c_int,
    ) -> bool;
    pub(super) fn dist_gloo_all_gather(
        group: Handle,
        caller: Lent,
        data: *mut u8,
        lengths: *const usize,
    ) -> bool;
    pub(super) fn dist_gloo_all_to_all(
        group: Handle,
        caller: Lent,
        input: *const u8,
        sent: *const usize,
        output: *mut u8,
        received: *const usize,
    ) -> bool;
    pub(super) fn dist_gloo_exchange(
        group: Handle,
        caller: Lent,
        to: c_int,
        sent: *const u8,
        sent_bytes: usize,
        from: c_int,
        received: *mut u8,
        received_bytes: usize,
    ) -> bool;
}

struct State<'a> {
    host: &'a Host,
    signature: Signature,
    fold: Option<Fold>,
    stall: Stall<'a>,
    /// Why the wait was given up.
    verdict: Result<()>,
}

extern "C" fn keeps_waiting(state: &mut State<'_>, peer: c_int, is_new_wait: bool) -> bool {
    if is_new_wait {
        state.stall = Stall::new(state.host.job());
    }
    let peer = state.host.topology().job_rank(peer as usize);
    state.verdict = state.stall.check(peer, &state.signature);
    state.verdict.is_ok()
}

unsafe extern "C" fn fold(state: &State<'_>, left: *mut u8, right: *const u8, bytes: usize) {
    // SAFETY: Gloo passes a part of the caller's buffer that is not in transit, and its own copy
    // of another rank's term, both of this length.
    let (left, right) =
        unsafe { (slice::from_raw_parts_mut(left, bytes), slice::from_raw_parts(right, bytes)) };
    state.fold.inspect(|fold| fold(left, right));
}

/// Makes one call of the shim, as a part of the collective that has `signature`.
pub(super) fn call(
    host: &Host,
    signature: Signature,
    arithmetic: Option<Fold>,
    shim: impl FnOnce(Lent) -> bool,
) -> Result<()> {
    let stall = Stall::new(host.job());
    let mut state = State { host, signature, fold: arithmetic, stall, verdict: Ok(()) };
    let mut caller =
        Caller { state: &raw mut state, keeps_waiting, fold, broken_peer: -1, message: [0; _] };
    if shim((&raw mut caller).cast()) {
        return Ok(());
    }
    let message = CStr::from_bytes_until_nul(&caller.message).unwrap_or_default().to_string_lossy();
    // Gloo starts with the place in its source.
    let message = message.split_once("] ").map_or(&*message, |(_, cause)| cause);
    let broken_peer = usize::try_from(caller.broken_peer);
    state.verdict?;
    Err(match broken_peer {
        Ok(peer) => {
            let symptom = format_args!("Gloo's connection to it broke in {signature}: {message}");
            host.job().health.lose(host.topology().job_rank(peer), symptom)
        }
        Err(_) => Error::system(format_args!("Gloo, in {signature}"), message),
    })
}
