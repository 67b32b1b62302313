use dist_core::state::{Restore, Snapshot};
use dist_core::{Error, Float, Result, State};

use crate::PayloadCodec;
use crate::residuals::{Residuals, Slot, check_scale, subtract};

/// Compresses one tensor step after step, adding to each gradient what earlier steps failed to
/// send. It is for those who move payloads themselves; `CompressedSum` has error feedback built in.
///
/// ```
/// use dist_compress::{PayloadCodec, Compression, ErrorFeedback, Keep};
///
/// let codec = PayloadCodec::<f32>::new(Compression::top_k(Keep::Count(1))?);
/// let mut feedback = ErrorFeedback::new(codec, &[3], 0, 1)?;
/// let mut payload = Vec::new();
/// assert!(feedback.compress(&[-9.0, 1.0, 2.0], 1.0, 0, &mut payload)?);
/// feedback.commit();
/// assert_eq!(feedback.residual(), [0.0, 1.0, 2.0]);
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ErrorFeedback<T: Float = f32> {
    codec: PayloadCodec<T>,
    shape: Vec<usize>,
    residuals: Residuals<T::Wide>,
}

impl<T: Float> ErrorFeedback<T> {
    /// Creates error feedback for a tensor of `shape`, with a residual of zeros. The residual is
    /// checkpointed as that of `rank`, one of `ranks` whose gradients are added.
    pub fn new(codec: PayloadCodec<T>, shape: &[usize], rank: usize, ranks: usize) -> Result<Self> {
        let residuals =
            Residuals::new("residual", vec![Slot::after(&[], "", shape)?], rank, ranks)?;
        Ok(Self { codec, shape: shape.to_vec(), residuals })
    }

    /// Overwrites `payload` with the compressed sum of `gradient` and the residual, as
    /// [`PayloadCodec::compress`] would. The gradient is `scale` times its true size, as under a
    /// loss scale, and so is the payload. The residual changes only on [`ErrorFeedback::commit`].
    ///
    /// Returns whether all was finite. If not, the step must be skipped.
    pub fn compress(
        &mut self,
        gradient: &[T],
        scale: f64,
        seed: u64,
        payload: &mut Vec<u8>,
    ) -> Result<bool> {
        self.residuals.discard();
        let (len, buffers) = (self.residual().len(), &self.codec.buffers);
        Error::expect_equal("elements of a gradient", len, gradient.len())?;
        check_scale::<T::Wide>(scale)?;
        let (mut owed, mut sent) = (buffers.take(len)?, buffers.take::<T>(len)?);
        T::widen(gradient, &mut owed);
        self.residuals.add_to(&mut owed, scale);
        T::narrow(&owed, &mut sent);
        self.codec.compress(&self.shape, &sent, seed, payload)?;

        self.codec.decompress_into(payload, &self.shape, &mut sent)?;
        let mut wide_sent = buffers.take(len)?;
        T::widen(&sent, &mut wide_sent);
        subtract(&mut owed, &wide_sent);
        Ok(self.residuals.propose(owed, scale))
    }

    /// Makes what the last payload left out the new residual. Call it once the step has been
    /// applied.
    pub fn commit(&mut self) {
        self.residuals.commit();
    }

    /// Forgets the last [`ErrorFeedback::compress`], so the residual stays as it was. Call it if
    /// the step is skipped.
    pub fn discard(&mut self) {
        self.residuals.discard();
    }

    /// Returns the residual: the part of earlier gradients that is still to be sent, without any
    /// loss scale.
    pub fn residual(&self) -> &[T::Wide] {
        self.residuals.values()
    }
}

/// On another number of ranks W, rank r takes the sum of the residuals of ranks r, r + W, r + 2W
/// and so on, so that none is lost or counted twice. A residual that was never saved is zeros.
impl<T: Float> State for ErrorFeedback<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.residuals.save(to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.residuals.load(from)
    }
}
