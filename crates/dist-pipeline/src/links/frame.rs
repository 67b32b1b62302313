//! Tensors on the wire. Each goes as a header of fixed size and then its bytes; a list of no
//! tensors is one header.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use dist_core::{BufferPool, DType, Error, Result, Tensor, element_count};

use crate::tensors::with_number;

const MAX_TENSORS: usize = 1 << 16;
const MAX_AXES: usize = 16;
const MAX_BYTES: u64 = 64 << 30;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Which list of the step this is part of.
    message: u64,
    /// The length of that list.
    tensors: u64,
    dtype: u64,
    axes: u64,
    shape: [u64; MAX_AXES],
}

impl AsMut<[u8]> for Header {
    fn as_mut(&mut self) -> &mut [u8] {
        bytemuck::bytes_of_mut(self)
    }
}

impl Header {
    pub(super) fn new(message: usize, tensors: usize, tensor: Option<&Tensor>) -> Result<Self> {
        let mut header =
            Self { message: message as u64, tensors: tensors as u64, ..Self::zeroed() };
        header.tensors(message)?;
        if let Some(tensor) = tensor {
            let dtype = DType::ALL.iter().take_while(|&&dtype| dtype != tensor.dtype()).count();
            (header.dtype, header.axes) = (dtype as u64, tensor.shape().len() as u64);
            for (word, &extent) in header.shape.iter_mut().zip(tensor.shape()) {
                *word = extent as u64;
            }
            header.tensor()?;
        }
        Ok(header)
    }

    /// The length of the list, which must be the one that is due.
    pub(super) fn tensors(&self, message: usize) -> Result<usize> {
        Error::expect_equal("number of a message between stages", message as u64, self.message)?;
        at_most("tensors in a message between stages", MAX_TENSORS as u64, self.tensors)
    }

    /// The type and shape of the tensor that follows.
    pub(super) fn tensor(&self) -> Result<(DType, Vec<usize>)> {
        let last_type = DType::ALL.len() as u64 - 1;
        let dtype = DType::ALL[at_most("code of an element type", last_type, self.dtype)?];
        let axes = at_most("axes of a tensor between stages", MAX_AXES as u64, self.axes)?;
        let extent = |&word| at_most("extent of a tensor between stages", u64::MAX, word);
        let shape = self.shape[..axes].iter().map(extent).collect::<Result<Vec<_>>>()?;
        let bytes = element_count(&shape)?.saturating_mul(dtype.size());
        at_most("bytes of a tensor between stages", MAX_BYTES, bytes as u64)?;
        Ok((dtype, shape))
    }
}

fn at_most(what: &str, limit: u64, value: u64) -> Result<usize> {
    let within = usize::try_from(value).ok().filter(|_| value <= limit);
    within.ok_or_else(|| Error::mismatch(what, format_args!("at most {limit}"), value))
}

/// A tensor's bytes, owned by a send or a receive. Not every byte is a `bool`, so those travel as
/// `u8` and are checked on arrival.
pub(super) struct Body {
    numbers: Tensor,
    is_bool: bool,
}

impl Body {
    pub(super) fn of(tensor: Tensor, pool: &BufferPool) -> Result<Self> {
        let is_bool = tensor.dtype() == DType::Bool;
        let numbers = match is_bool {
            true => Tensor::from_slice(pool, tensor.shape(), tensor.as_bytes())?,
            false => tensor,
        };
        Ok(Self { numbers, is_bool })
    }

    /// Room for the tensor that `header` announces.
    pub(super) fn after(header: &Header, pool: &BufferPool) -> Result<Self> {
        let (dtype, shape) = header.tensor()?;
        let is_bool = dtype == DType::Bool;
        let carrier = if is_bool { DType::U8 } else { dtype };
        Ok(Self {
            numbers: with_number!(carrier, T => Tensor::scratch::<T>(pool, &shape))?,
            is_bool,
        })
    }

    pub(super) fn into_tensor(self, pool: &BufferPool) -> Result<Tensor> {
        match self.is_bool {
            true => {
                Tensor::from_bytes(pool, DType::Bool, self.numbers.shape(), self.numbers.as_bytes())
            }
            false => Ok(self.numbers),
        }
    }
}

impl AsMut<[u8]> for Body {
    fn as_mut(&mut self) -> &mut [u8] {
        let numbers = &mut self.numbers;
        with_number!(numbers.dtype(), T => numbers.as_slice_mut::<T>().map(cast_slice_mut))
            .expect("every element type but bool is a number")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_lies_is_refused_before_anything_is_allocated() {
        let pool = BufferPool::default();
        let sound = Header { axes: 2, shape: [4; MAX_AXES], ..Header::zeroed() };
        for (header, reason) in [
            (Header { dtype: 99, ..sound }, "code of an element type"),
            (Header { axes: u64::MAX, ..sound }, "axes of a tensor"),
            (Header { shape: [1 << 20; MAX_AXES], ..sound }, "bytes of a tensor"),
            (Header { shape: [u64::MAX; MAX_AXES], ..sound }, "too many elements"),
        ] {
            let error = Body::after(&header, &pool).err().unwrap().to_string();
            assert!(error.contains(reason), "{error}");
        }
        assert_eq!(pool.stats().allocations, 0);
        assert!(Header { tensors: 1 << 17, ..sound }.tensors(0).is_err());
        assert!(sound.tensors(1).is_err());

        let mut flags = Body::after(&sound, &pool).unwrap();
        flags.as_mut().fill(2);
        assert!(flags.into_tensor(&pool).unwrap_err().to_string().contains("neither 0 nor 1"));
    }
}
