//! The Gloo back end: its TCP transport, and its collectives where their results are the ones that
//! this crate promises.

mod ffi;

use std::ffi::{CString, c_int};
use std::net::{IpAddr, Ipv6Addr};
use std::ptr;

use dist_core::DType;
use parking_lot::Mutex;

use self::ffi::{ADDRESS_BYTES, Handle};
use crate::algorithms::Fold;
use crate::backend::{Collective, Operation, Shares};
use crate::collective::signature::Signature;
use crate::library::{Host, Library};
use crate::{Backend, Error, Result};

pub(crate) struct Gloo(Mutex<Connections>);

/// One group's connections, each rank to each.
struct Connections(Handle);

// SAFETY: Gloo ties nothing to the thread that made it.
unsafe impl Send for Connections {}

impl Drop for Connections {
    fn drop(&mut self) {
        // SAFETY: this owns the handle.
        unsafe { ffi::dist_gloo_free(self.0) };
    }
}

/// Gives each rank its `N` bytes, and returns those from each.
fn swap<const N: usize>(host: &Host, given: &[[u8; N]]) -> Result<Vec<[u8; N]>> {
    let shares = &Shares::new(given.iter().map(|_| N), DType::U8);
    let mut taken = given.to_vec();
    let (input, output) = (given.as_flattened(), taken.as_flattened_mut());
    let swap = Operation::AllToAll { input, sent: shares, output, received: shares };
    host.on_links(Host::connecting(), swap).map(|()| taken)
}

/// Gloo listens on one address and advertises the same, so it must be the one at which the other
/// hosts reach this rank. On the master's host, only they may know it.
fn own_ip(host: &Host) -> Result<IpAddr> {
    let octets = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (ips, rank) = (&host.job().ips, host.job().rank());
    let seen = swap(host, &ips.iter().map(octets).collect::<Vec<_>>())?;
    let mut seen = seen.into_iter().map(|octets| Ipv6Addr::from(octets).to_canonical());
    Ok(seen.find(|ip| !ip.is_loopback() && ips[rank].is_loopback()).unwrap_or(ips[rank]))
}

impl Library for Gloo {
    const BACKEND: Backend = Backend::Gloo;

    fn connect(host: &Host, parent: Option<&Self>) -> Result<Self> {
        let (rank, size) = (host.topology().rank(), host.topology().size());
        let ip = if parent.is_some() { String::new() } else { own_ip(host)?.to_string() };
        let ip = CString::new(ip).map_err(|error| Error::system("an IP address", error))?;
        let parent = parent.map(|parent| parent.0.lock());
        let (mut handle, mut listening) = (ptr::null_mut(), vec![[0; ADDRESS_BYTES]; size]);
        // SAFETY: the parent is locked, and there is room for an address per rank.
        ffi::call(host, Host::connecting(), None, |caller| unsafe {
            let (parent, at) =
                (parent.as_ref().map_or(ptr::null_mut(), |it| it.0), listening.as_mut_ptr());
            let (rank, size) = (rank as c_int, size as c_int);
            ffi::dist_gloo_open(&mut handle, caller, parent, ip.as_ptr(), rank, size, at.cast())
        })?;
        let connections = Connections(handle);
        let addresses = swap(host, &listening)?;
        // SAFETY: there is an address per rank.
        ffi::call(host, Host::connecting(), None, |caller| unsafe {
            ffi::dist_gloo_connect(handle, caller, addresses.as_ptr().cast())
        })?;
        // No rank may finish, and close its connections, while another is still making them.
        host.match_call(Host::connecting())?;
        Ok(Self(Mutex::new(connections)))
    }

    fn run(&self, host: &Host, call: Collective<'_>) -> Result<()> {
        let connections = self.0.lock();
        let result = Call { host, handle: connections.0, signature: call.signature }.run(call);
        result.inspect_err(|error| {
            // The cause must be on its way before the peers see their connections close.
            host.job().fail_locally(error.clone());
            // SAFETY: the handle is locked. Gloo's thread would spin on the abandoned transfers.
            unsafe { ffi::dist_gloo_close(connections.0) };
        })
    }
}

/// A call that all ranks have entered, with its group's connections locked. Gloo is done with
/// every buffer when a function of the shim returns, even after an error.
struct Call<'a> {
    host: &'a Host,
    handle: Handle,
    signature: Signature,
}

impl Call<'_> {
    fn run(&self, mut call: Collective<'_>) -> Result<()> {
        let (host, handle) = (self.host, self.handle);
        let (rank, size) = (host.topology().rank(), host.topology().size());
        let lengths = |shares: &Shares| (0..size).map(|rank| shares.bytes(rank).len()).collect();
        let only = |owner, len| (0..size).map(|rank| if rank == owner { len } else { 0 }).collect();
        let at_root = |root, shares| if rank == root { lengths(shares) } else { vec![0; size] };
        match call.operation {
            Operation::AllReduce { data: [], .. } | Operation::Broadcast { data: [], .. } => Ok(()),
            Operation::AllReduce { ref mut data, op }
                if let Some((reduction, fold)) = host.pairwise(call.dtype, op) =>
            {
                let (bytes, unit) = (data.len(), reduction.size);
                // SAFETY: `data` has that length.
                self.native([bytes; 2], Some(fold), |caller| unsafe {
                    ffi::dist_gloo_all_reduce(handle, caller, data.as_mut_ptr(), bytes, unit)
                })?;
                reduction.finish(data, size);
                Ok(())
            }
            Operation::Broadcast { data, root } => {
                let bytes = data.len();
                let moved = if rank == root { [bytes, 0] } else { [0, bytes] };
                // SAFETY: `data` has that length.
                self.native(moved, None, |caller| unsafe {
                    ffi::dist_gloo_broadcast(
                        handle,
                        caller,
                        data.as_mut_ptr(),
                        bytes,
                        root as c_int,
                    )
                })
            }
            Operation::AllGather { data, shares } => {
                let lengths: Vec<_> = lengths(shares);
                self.check_lengths(data, &lengths)?;
                // SAFETY: `data` holds the shares, of which there is one per rank.
                self.native([lengths[rank], data.len() - lengths[rank]], None, |caller| unsafe {
                    ffi::dist_gloo_all_gather(handle, caller, data.as_mut_ptr(), lengths.as_ptr())
                })
            }
            // Gloo's own gather and scatter take only shares of one length.
            Operation::Gather { mine, all, shares, root } => {
                self.all_to_all(mine, only(root, mine.len()), all, at_root(root, shares))
            }
            Operation::Scatter { all, mine, shares, root } => {
                let received = only(root, mine.len());
                self.all_to_all(all, at_root(root, shares), mine, received)
            }
            Operation::AllToAll { input, sent, output, received } => {
                self.all_to_all(input, lengths(sent), output, lengths(received))
            }
            _ => host.run_in_steps(call, &mut |send, recv| self.exchange(send, recv)),
        }
    }

    /// Gloo does not say what its collectives move, so this counts the buffers given to it.
    fn native(
        &self,
        [sent, received]: [usize; 2],
        fold: Option<Fold>,
        shim: impl FnOnce(ffi::Lent) -> bool,
    ) -> Result<()> {
        self.host.count(sent, received);
        ffi::call(self.host, self.signature, fold, shim)
    }

    /// A back end that wraps this one can change a call's buffers.
    fn check_lengths(&self, buffer: &[u8], lengths: &[usize]) -> Result<()> {
        let misfit = || Error::invalid(self.signature, "a buffer does not fit its shares");
        (buffer.len() == lengths.iter().sum::<usize>()).then_some(()).ok_or_else(misfit)
    }

    fn all_to_all(
        &self,
        input: &[u8],
        sent: Vec<usize>,
        output: &mut [u8],
        received: Vec<usize>,
    ) -> Result<()> {
        self.check_lengths(input, &sent).and(self.check_lengths(output, &received))?;
        let kept = sent[self.host.topology().rank()];
        let moved = [input.len(), output.len()].map(|bytes| bytes.saturating_sub(kept));
        let (input, output) = (input.as_ptr(), output.as_mut_ptr());
        // SAFETY: each buffer holds its shares, one per rank, and Gloo only reads the input.
        self.native(moved, None, |caller| unsafe {
            let (sent, received) = (sent.as_ptr(), received.as_ptr());
            ffi::dist_gloo_all_to_all(self.handle, caller, input, sent, output, received)
        })
    }

    fn exchange(
        &self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, &mut [u8])>,
    ) -> Result<()> {
        let ((to, sent), (from, received)) = (send.unwrap_or_default(), recv.unwrap_or_default());
        // SAFETY: the buffers have those lengths, and the peers are other ranks of the group.
        ffi::call(self.host, self.signature, None, |caller| unsafe {
            ffi::dist_gloo_exchange(
                self.handle,
                caller,
                to as c_int,
                sent.as_ptr(),
                sent.len(),
                from as c_int,
                received.as_mut_ptr(),
                received.len(),
            )
        })
    }
}
