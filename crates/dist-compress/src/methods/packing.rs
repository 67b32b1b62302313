//! A block of codes of 1 to 32 bits, packed from the lowest bit up. The widths 1, 2, 4, 8 and
//! 16 have loops that vectorise.

/// Codes in a block.
pub(super) const BLOCK: usize = 256;
/// Bytes for the widest block, and for reading a whole word at its last code.
pub(super) const PACKED_ROOM: usize = 4 * BLOCK + 8;

pub(super) fn packed_len(codes: usize, bits: u32) -> usize {
    (codes * bits as usize).div_ceil(8)
}

#[inline(always)]
pub(super) fn pack(codes: &[u32; BLOCK], bits: u32, packed: &mut [u8; PACKED_ROOM]) {
    match bits {
        1 => pack_bytes::<8>(codes, packed),
        2 => pack_bytes::<4>(codes, packed),
        4 => pack_bytes::<2>(codes, packed),
        8 => pack_bytes::<1>(codes, packed),
        16 => {
            for (pair, &code) in packed.as_chunks_mut().0.iter_mut().zip(codes) {
                *pair = (code as u16).to_le_bytes();
            }
        }
        _ => {
            let (mut pending, mut filled, mut written) = (0u64, 0, 0);
            for &code in codes {
                pending |= u64::from(code) << filled;
                filled += bits;
                if filled >= 32 {
                    packed[written..][..4].copy_from_slice(&(pending as u32).to_le_bytes());
                    (pending, filled, written) = (pending >> 32, filled - 32, written + 4);
                }
            }
        }
    }
}

#[inline(always)]
fn pack_bytes<const PER_BYTE: usize>(codes: &[u32; BLOCK], packed: &mut [u8; PACKED_ROOM]) {
    for (byte, codes) in packed.iter_mut().zip(codes.as_chunks::<PER_BYTE>().0) {
        let mut gathered = 0;
        for (place, code) in codes.iter().enumerate() {
            gathered |= code << (place * 8 / PER_BYTE);
        }
        *byte = gathered as u8;
    }
}

#[inline(always)]
pub(super) fn unpack(packed: &[u8; PACKED_ROOM], bits: u32, codes: &mut [u32; BLOCK]) {
    match bits {
        1 => unpack_words::<32>(packed, codes),
        2 => unpack_words::<16>(packed, codes),
        4 => unpack_words::<8>(packed, codes),
        8 => codes.iter_mut().zip(packed).for_each(|(code, &byte)| *code = byte.into()),
        16 => {
            for (code, &pair) in codes.iter_mut().zip(packed.as_chunks().0) {
                *code = u16::from_le_bytes(pair).into();
            }
        }
        _ => {
            for (at, code) in codes.iter_mut().enumerate() {
                let start = at * bits as usize;
                let word: u64 = bytemuck::pod_read_unaligned(&packed[start / 8..][..8]);
                *code = (word >> (start % 8)) as u32 & (u32::MAX >> (32 - bits));
            }
        }
    }
}

#[inline(always)]
fn unpack_words<const PER_WORD: usize>(packed: &[u8; PACKED_ROOM], codes: &mut [u32; BLOCK]) {
    let bits = 32 / PER_WORD;
    for (codes, &word) in codes.as_chunks_mut::<PER_WORD>().0.iter_mut().zip(packed.as_chunks().0) {
        for (place, code) in codes.iter_mut().enumerate() {
            *code = (u32::from_le_bytes(word) >> (place * bits)) & ((1 << bits) - 1);
        }
    }
}
