use std::fmt::Display;

use dist_core::{BufferPool, Float, RandomKey, Result};

/// What a compressor knows about the tensor at hand. Its encoder and decoder are told the same.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The shape of the tensor being encoded or decoded. The number of values has been checked
    /// against it.
    pub shape: &'a [usize],
    /// The only source of randomness that a compressor may use.
    pub key: RandomKey,
    /// The pool from which a compressor may take scratch memory.
    pub buffers: &'a BufferPool,
}

impl<'a> Call<'a> {
    /// The call that a [`PayloadCodec`](crate::PayloadCodec) makes for this shape and seed.
    pub fn new(shape: &'a [usize], seed: u64, buffers: &'a BufferPool) -> Self {
        Self { shape, key: RandomKey::new(seed), buffers }
    }
}

/// The collective by which ranks add up their compressed gradients. Under all but
/// [`Exchange::LowRank`], a bucket's tensors are compressed together, as one flat tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exchange {
    /// An all-gather: every rank gets every payload, and adds the decoded tensors. Each of W ranks
    /// sends W − 1 payloads. This suits any compressor, and sparse ones best.
    Gather,
    /// A reduce-scatter and an all-gather: the tensor is cut into one slice per rank. The owner of
    /// each adds the compressed slices of the other ranks to its own, and compresses the sum for
    /// them. A rank sends under two payloads' worth.
    Scatter,
    /// An all-reduce of the compressed bodies, for which all ranks use one random key. Each body
    /// must be an array of the element type whose length depends on the shape alone, and decoding
    /// must be linear.
    Add,
    /// PowerSGD: one step of power iteration over the sum of each matrix, continued from the last
    /// step's. The two factors are all-reduced in turn; the encoder and decoder are not used.
    LowRank {
        /// The rank of the approximation, which is the number of columns of each factor.
        rank: usize,
    },
}

/// A way to turn a tensor into fewer bytes, and those back into a tensor near it.
///
/// It displays as its name and settings. That text travels in each payload, and a decoder that
/// displays otherwise refuses it.
///
/// ```
/// use std::fmt;
/// use dist_compress::{Call, PayloadCodec, Compressor};
/// use dist_core::{Error, Result};
///
/// /// Sends only the mean.
/// struct Mean;
///
/// impl fmt::Display for Mean {
///     fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result { f.write_str("mean") }
/// }
///
/// impl Compressor for Mean {
///     fn encode(&self, _: &Call, values: &[f32], body: &mut Vec<u8>) -> Result<()> {
///         body.extend((values.iter().sum::<f32>() / values.len() as f32).to_le_bytes());
///         Ok(())
///     }
///
///     fn decode(&self, _: &Call, body: &[u8], values: &mut [f32]) -> Result<()> {
///         values.fill(f32::from_le_bytes(body.try_into().map_err(Error::external)?));
///         Ok(())
///     }
/// }
///
/// let codec = PayloadCodec::new(Mean);
/// let mut payload = Vec::new();
/// codec.compress(&[2], &[1.0, 3.0], 0, &mut payload)?;
/// assert_eq!(codec.decompress(&payload, 2)?.as_slice::<f32>()?, [2.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub trait Compressor<T: Float = f32>: Display + Send + Sync {
    /// *Appends* the compressed `values` to `body`. There may be no values.
    fn encode(&self, call: &Call<'_>, values: &[T], body: &mut Vec<u8>) -> Result<()>;

    /// Overwrites `values` with what `body` stands for, the same bits in every process. Bytes that
    /// the encoder could not have written must give an error or some values, never a panic.
    fn decode(&self, call: &Call<'_>, body: &[u8], values: &mut [T]) -> Result<()>;

    /// Returns the collective by which ranks add up this compressor's payloads. The default is
    /// [`Exchange::Gather`], which suits any compressor.
    fn exchange(&self) -> Exchange {
        Exchange::Gather
    }

    /// Returns whether the compressor gains anything on a tensor of this shape; by default it does.
    /// Other tensors are summed uncompressed.
    fn compresses(&self, shape: &[usize]) -> bool {
        let _ = shape;
        true
    }

    /// Whether the decoded tensor is right on average over keys. Such a compressor needs no error
    /// feedback, and gets none by default: fed back, an error larger than the tensor only grows.
    /// The default answer is false.
    fn is_unbiased(&self) -> bool {
        false
    }
}
