use std::fmt;
use std::sync::Arc;

use dist_core::ndarray::{AsArray, Dimension};
use dist_core::{BufferPool, Error, Float, Result, Tensor, element_count};

use crate::wire::{Reader, damaged, put_varint};
use crate::{Call, Compressor};

/// `DZ`, and the version of the format.
const MAGIC: [u8; 3] = *b"DZ\x01";
const MAX_AXES: usize = 32;
const MAX_LABEL_BYTES: usize = 255;

/// Turns tensors into payloads and back with one [`Compressor`]. Clones share it and a buffer pool.
///
/// A payload names its element type, compressor, shape and seed, and ends with a CRC-32. All of
/// those are checked before anything is allocated or decoded.
#[derive(Clone)]
pub struct PayloadCodec<T: Float = f32> {
    pub(crate) compressor: Arc<dyn Compressor<T>>,
    pub(crate) buffers: BufferPool,
    /// The element type and the compressor, as payloads name them.
    label: Arc<str>,
}

/// A payload whose checksum and label are right.
struct Opened<'a> {
    shape: Vec<usize>,
    seed: u64,
    body: &'a [u8],
}

impl<T: Float> PayloadCodec<T> {
    /// Creates a codec for `compressor`, with a buffer pool of its own.
    pub fn new(compressor: impl Compressor<T> + 'static) -> Self {
        let label = format!("{} {compressor}", T::DTYPE).into();
        Self { compressor: Arc::new(compressor), buffers: BufferPool::default(), label }
    }

    /// Has the codec take its scratch memory and its results from `buffers`, in place of its own
    /// pool.
    pub fn with_buffers(self, buffers: BufferPool) -> Self {
        Self { buffers, ..self }
    }

    /// Overwrites `payload` with the compressed `values`, a row-major tensor of `shape`. Random
    /// methods draw from `seed`, so give each call another; the rest ignore it. It fails if
    /// `values` do not fit `shape`, or if that has more than 32 axes.
    pub fn compress(
        &self,
        shape: &[usize],
        values: &[T],
        seed: u64,
        payload: &mut Vec<u8>,
    ) -> Result<()> {
        check_shape(shape, values.len())?;
        if self.label.len() > MAX_LABEL_BYTES {
            let limit = format_args!("at most {MAX_LABEL_BYTES}");
            return Err(Error::mismatch("bytes in a compressor's name", limit, self.label.len()));
        }
        payload.clear();
        payload.extend(MAGIC);
        payload.push(self.label.len() as u8);
        payload.extend(self.label.bytes());
        payload.push(shape.len() as u8);
        shape.iter().for_each(|&extent| put_varint(payload, extent));
        payload.extend(seed.to_le_bytes());
        self.compressor.encode(&Call::new(shape, seed, &self.buffers), values, payload)?;
        payload.extend(crc32fast::hash(payload).to_le_bytes());
        Ok(())
    }

    /// Overwrites `payload` with a compressed ndarray array or view of any strides, as
    /// [`PayloadCodec::compress`] does with a slice.
    pub fn compress_array<'a, D: Dimension>(
        &self,
        array: impl AsArray<'a, T, D>,
        seed: u64,
        payload: &mut Vec<u8>,
    ) -> Result<()> {
        let array = array.into();
        if let Some(values) = array.as_slice() {
            return self.compress(array.shape(), values, seed, payload);
        }
        let packed = Tensor::from_array(&self.buffers, &array)?;
        self.compress(packed.shape(), packed.as_slice()?, seed, payload)
    }

    /// Decodes `payload` into a new tensor. It fails if the payload is damaged, or is of another
    /// compressor or element type. A few bytes can stand for any number of zeros, so a tensor of
    /// more than `max_elements` is refused too.
    pub fn decompress(&self, payload: &[u8], max_elements: usize) -> Result<Tensor> {
        let opened = self.open(payload)?;
        let elements = element_count(&opened.shape)?;
        if elements > max_elements {
            let limit = format_args!("at most {max_elements}");
            return Err(Error::mismatch("elements of a compressed tensor", limit, elements));
        }
        let mut tensor = Tensor::scratch::<T>(&self.buffers, &opened.shape)?;
        self.decode(&opened, tensor.as_slice_mut()?)?;
        Ok(tensor)
    }

    /// Decodes `payload` into `values`. It fails if the payload is damaged, or is of another
    /// compressor, element type or `shape`.
    pub fn decompress_into(&self, payload: &[u8], shape: &[usize], values: &mut [T]) -> Result<()> {
        check_shape(shape, values.len())?;
        let opened = self.open(payload)?;
        Error::expect_equal("shape of a compressed tensor", shape, &opened.shape)?;
        self.decode(&opened, values)
    }

    fn decode(&self, opened: &Opened<'_>, values: &mut [T]) -> Result<()> {
        let call = Call::new(&opened.shape, opened.seed, &self.buffers);
        self.compressor.decode(&call, opened.body, values)
    }

    fn open<'a>(&self, payload: &'a [u8]) -> Result<Opened<'a>> {
        let (content, checksum) =
            payload.split_last_chunk().ok_or_else(|| damaged("it ends too soon"))?;
        let mut reader = Reader(content);
        if reader.bytes(MAGIC.len())? != MAGIC {
            return Err(damaged("it does not begin as a payload of this version does"));
        }
        if crc32fast::hash(content) != u32::from_le_bytes(*checksum) {
            return Err(damaged("its checksum does not match"));
        }
        let label_len = reader.value::<u8>()?.into();
        let label = String::from_utf8_lossy(reader.bytes(label_len)?);
        Error::expect_equal("type and method of a compressed tensor", &*self.label, &*label)?;
        let axes = usize::from(reader.value::<u8>()?);
        if axes > MAX_AXES {
            return Err(damaged(format_args!("it has {axes} axes, and {MAX_AXES} is the limit")));
        }
        let shape = (0..axes).map(|_| reader.varint()).collect::<Result<_>>()?;
        Ok(Opened { shape, seed: reader.value()?, body: reader.0 })
    }
}

fn check_shape(shape: &[usize], len: usize) -> Result<()> {
    if shape.len() > MAX_AXES {
        let limit = format_args!("at most {MAX_AXES}");
        return Err(Error::mismatch("axes of a compressed tensor", limit, shape.len()));
    }
    let what = format_args!("elements of a tensor of shape {shape:?}");
    Error::expect_equal(what, element_count(shape)?, len)
}

impl<T: Float> fmt::Debug for PayloadCodec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PayloadCodec({})", self.label)
    }
}
