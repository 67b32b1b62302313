use std::any::Any;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{cast_slice, cast_slice_mut};
use dist_core::{DType, Number};

use super::{Group, Pending};
use crate::backend::{COLLECTIVE_TAG, Envelope, Payload, ProcessGroup, Request};
use crate::{Error, Result};

/// A caller's buffer as bytes.
struct Typed<T, B>(B, PhantomData<T>);

impl<T: Number, B: AsMut<[T]>> AsMut<[u8]> for Typed<T, B> {
    fn as_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(self.0.as_mut())
    }
}

type Start = fn(&dyn ProcessGroup, Envelope, Box<dyn Payload>) -> Result<Box<dyn Request>>;

/// Messages between two ranks. A receive takes the oldest message from its peer with its tag,
/// which must have its type and length. Messages are independent of the collectives, and may be
/// sent and received from several threads. Any tag but `u32::MAX` may be used.
impl Group {
    /// Sends `data` to the rank `to`, which receives it under the same `tag`. Any tag but
    /// `u32::MAX` may be used. Above 256 KiB, the send waits until the receive has been posted; so
    /// may a shorter one when the peer is far behind with its receives.
    pub fn send<T: Number>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.transfer(Some((self.envelope("send", to, tag, T::DTYPE)?, cast_slice(data))), None)
    }

    /// Waits for the oldest message with `tag` from the rank `from`, and receives it into `data`. A
    /// message of another type or length is an error.
    pub fn recv<T: Number>(&self, data: &mut [T], from: usize, tag: u32) -> Result<()> {
        let from = self.envelope("recv", from, tag, T::DTYPE)?;
        self.transfer(None, Some((from, cast_slice_mut(data))))
    }

    /// Sends one message and receives another at once, and waits for both. Ranks can swap or shift
    /// messages of any size with it, where a [`Group::send`] before a [`Group::recv`] could
    /// deadlock.
    pub fn send_recv<T: Number>(
        &self,
        sent: &[T],
        to: usize,
        received: &mut [T],
        from: usize,
        tag: u32,
    ) -> Result<()> {
        let to = self.envelope("send_recv", to, tag, T::DTYPE)?;
        let from = self.envelope("send_recv", from, tag, T::DTYPE)?;
        self.transfer(Some((to, cast_slice(sent))), Some((from, cast_slice_mut(received))))
    }

    /// Starts sending `data` to the rank `to` under `tag`, like PyTorch's `isend`. The send goes on
    /// whatever the caller does next, and [`Pending::wait`] gives the buffer back.
    pub fn start_send<T: Number, B>(&self, data: B, to: usize, tag: u32) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start_message(data, self.envelope("send", to, tag, T::DTYPE), |backend, to, data| {
            backend.start_send(to, data)
        })
    }

    /// Starts receiving a message with `tag` from the rank `from` into `data`, like PyTorch's
    /// `irecv`. The receive goes on whatever the caller does next, and [`Pending::wait`] gives the
    /// filled buffer back.
    pub fn start_recv<T: Number, B>(&self, data: B, from: usize, tag: u32) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start_message(
            data,
            self.envelope("recv", from, tag, T::DTYPE),
            |backend, from, data| backend.start_recv(from, data),
        )
    }

    fn start_message<T: Number, B>(
        &self,
        data: B,
        envelope: Result<Envelope>,
        start: Start,
    ) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.core.calls.fetch_add(1, Relaxed);
        let payload = Box::new(Typed(data, PhantomData::<T>));
        let request = envelope.and_then(|it| self.timed(|backend| start(backend, it, payload)));
        let unwrap = |payload: Box<dyn Any>| payload.downcast::<Typed<T, B>>().ok().map(|it| it.0);
        Pending::message(request, unwrap, self)
    }

    fn transfer(
        &self,
        send: Option<(Envelope, &[u8])>,
        recv: Option<(Envelope, &mut [u8])>,
    ) -> Result<()> {
        self.core.calls.fetch_add(1, Relaxed);
        self.timed(|backend| backend.send_recv(send, recv))
    }

    fn envelope(&self, operation: &str, peer: usize, tag: u32, dtype: DType) -> Result<Envelope> {
        self.check_rank(operation, peer)?;
        if tag == COLLECTIVE_TAG {
            return Err(self.failed(Error::invalid(operation, "the tag u32::MAX is reserved")));
        }
        Ok(Envelope::new(peer, tag, dtype))
    }
}
