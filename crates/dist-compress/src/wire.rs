//! Reading and writing the pieces that payloads are made of.

use std::fmt::Display;

use dist_core::{Error, Number, Result};

pub(crate) fn damaged(reason: impl Display) -> Error {
    Error::invalid("damaged compressed payload", reason)
}

/// Appends `number` seven bits a byte, lowest first (LEB128).
#[inline]
pub(crate) fn put_varint(bytes: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
pub(crate) fn put_values<T: Number>(bytes: &mut Vec<u8>, values: &[T]) {
    bytes.extend_from_slice(bytemuck::cast_slice(values));
}

/// The unread end of a payload. It needs no alignment.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    pub(crate) fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| damaged("it ends too soon"))
    }

    #[inline(always)]
    pub(crate) fn value<T: Number>(&mut self) -> Result<T> {
        self.bytes(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub(crate) fn fill<T: Number>(&mut self, values: &mut [T]) -> Result<()> {
        let bytes = self.bytes(size_of_val(values))?;
        bytemuck::cast_slice_mut(values).copy_from_slice(bytes);
        Ok(())
    }

    #[inline]
    pub(crate) fn varint(&mut self) -> Result<usize> {
        let mut number = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let byte: u8 = self.value()?;
            let digits = usize::from(byte & 0x7f);
            if digits << shift >> shift != digits {
                break;
            }
            number |= digits << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged("a length or index is too large"))
    }

    /// Fails unless everything has been read.
    pub(crate) fn finish(self) -> Result<()> {
        match self.0.len() {
            0 => Ok(()),
            extra => Err(damaged(format_args!("{extra} bytes follow its end"))),
        }
    }
}
