//! What the operations of a forward pass must know and are not given as arguments. It is kept per
//! thread, so ranks that are threads of one process do not share it.

use std::cell::{Cell, RefCell};

use candle_core::{Result, Tensor};
use dist_core::RandomKey;

thread_local! {
    static KEY: Cell<Option<RandomKey>> = const { Cell::new(None) };
    static STOPPED: RefCell<Stopped> = const { RefCell::new(Stopped::Unwatched) };
}

/// What becomes of the tensors that go through [`stop_gradient`].
enum Stopped {
    Unwatched,
    Recorded(Vec<Tensor>),
    /// With the number of the next one.
    Replayed(Vec<Tensor>, usize),
}

/// Starts the random numbers of a forward pass.
pub(crate) fn seed(key: RandomKey) {
    KEY.set(Some(key));
}

/// A key for one operation's random numbers, if this thread has been seeded.
pub(crate) fn next_key() -> Option<RandomKey> {
    let key = KEY.get()?;
    KEY.set(Some(key.at(0)));
    Some(key.at(1))
}

/// Detaches `tensor` from the graph, as `Tensor::detach` does, and tells the gradient check that
/// this is meant. The check takes the result as a constant, and still checks the rest of the model.
///
/// ```
/// # use candle_core::{Device, Var};
/// let x = Var::new(&[0.3f32, 1.8], &Device::Cpu)?;
/// // Rounds on the way forward, and passes the gradient straight back.
/// let rounded = (x.as_tensor() + dist_candle::stop_gradient(&(x.round()? - x.as_tensor())?)?)?;
/// assert_eq!(rounded.to_vec1::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn stop_gradient(tensor: &Tensor) -> Result<Tensor> {
    let detached = tensor.detach();
    STOPPED.with_borrow_mut(|stopped| match stopped {
        Stopped::Unwatched => Ok(detached),
        Stopped::Recorded(all) => {
            // It may share its memory with a weight, which the check is about to move.
            all.push(detached.force_contiguous()?);
            Ok(detached)
        }
        Stopped::Replayed(all, next) => {
            *next += 1;
            let recorded = all.get(*next - 1).filter(|it| it.dims() == detached.dims());
            Ok(recorded.cloned().unwrap_or(detached))
        }
    })
}

/// The next forward pass records what it stops.
pub(crate) fn record_stopped() {
    STOPPED.set(Stopped::Recorded(Vec::new()));
}

/// The next forward pass gets what was recorded in place of what it stops.
pub(crate) fn replay_stopped() {
    if let Stopped::Recorded(all) | Stopped::Replayed(all, _) = STOPPED.replace(Stopped::Unwatched)
    {
        STOPPED.set(Stopped::Replayed(all, 0));
    }
}

pub(crate) fn forget_stopped() {
    STOPPED.set(Stopped::Unwatched);
}
