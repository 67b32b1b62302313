//! Turns one chunk's bytes into what is stored, and back.

use std::io::{self, Read, Write};

use flate2::{Compression, bufread, write};
use zstd::zstd_safe::CParameter;

use crate::memory::room;
use crate::{ByteOrder, Codec, ElementType, Encoding};

/// A codec's own framing outweighs what it could save on less than this.
const LEAST_COMPRESSED_BYTES: usize = 64;

/// Changes words of `word` bytes between the native order and `order`, in either direction.
pub(crate) fn reorder(bytes: &mut [u8], word: usize, order: ByteOrder) {
    fn reverse<const N: usize>(bytes: &mut [u8]) {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|word| word.reverse()),
        );
    }
    match word {
        _ if order == ByteOrder::NATIVE => {}
        2 => reverse::<2>(bytes),
        4 => reverse::<4>(bytes),
        8 => reverse::<8>(bytes),
        _ => {}
    }
}

/// Puts byte `index` of every word into `plane`.
fn take_plane(words: &[u8], word: usize, index: usize, plane: &mut [u8]) {
    // Shifting whole words vectorises, where a strided load of bytes does not.
    macro_rules! take {
        ($word:ty) => {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    let shift = 8 * index as u32;
                    for (to, from) in plane.iter_mut().zip(words.as_chunks().0) {
                        *to = (<$word>::from_le_bytes(*from) >> shift) as u8;
                    }
                },
            )
        };
    }
    match word {
        2 => take!(u16),
        4 => take!(u32),
        8 => take!(u64),
        _ => plane.copy_from_slice(words),
    }
}

fn join_planes(planes: &[u8], word: usize, words: &mut [u8]) {
    macro_rules! join {
        ($word:ty) => {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                move || {
                    const SIZE: usize = size_of::<$word>();
                    let words = words.as_chunks_mut::<SIZE>().0;
                    let count = words.len();
                    let planes: [&[u8]; SIZE] = std::array::from_fn(|at| &planes[at * count..]);
                    assert!(planes.iter().all(|plane| plane.len() >= count));
                    for index in 0..count {
                        let mut word = 0;
                        for (at, plane) in planes.iter().enumerate() {
                            word |= <$word>::from(plane[index]) << (8 * at);
                        }
                        words[index] = word.to_le_bytes();
                    }
                },
            )
        };
    }
    match word {
        2 => join!(u16),
        4 => join!(u32),
        8 => join!(u64),
        _ => words.copy_from_slice(planes),
    }
}

/// One thread's means of compressing.
#[derive(Default)]
pub(crate) struct Compressor {
    zstd: Option<zstd::bulk::Compressor<'static>>,
    plane: Vec<u8>,
    output: Vec<u8>,
}

impl Compressor {
    /// The compressed form of `raw`, or `None` if that would be no shorter.
    pub(crate) fn compress(
        &mut self,
        raw: &[u8],
        dtype: ElementType,
        encoding: Encoding,
    ) -> io::Result<Option<&[u8]>> {
        self.output.clear();
        let level = || Compression::new(encoding.level.unsigned_abs());
        macro_rules! deflate {
            ($encoder:ident) => {{
                let mut encoder = write::$encoder::new(&mut self.output, level());
                encoder.write_all(raw)?;
                encoder.finish()?;
            }};
        }
        match encoding.codec {
            _ if raw.len() < LEAST_COMPRESSED_BYTES => return Ok(None),
            Codec::None => return Ok(None),
            Codec::Zstd => self.compress_planes(raw, dtype, encoding.level)?,
            Codec::Gzip => deflate!(GzEncoder),
            Codec::Zlib => deflate!(ZlibEncoder),
            Codec::Deflate => deflate!(DeflateEncoder),
        }
        Ok((self.output.len() < raw.len()).then_some(&self.output))
    }

    /// A frame for each plane, so that exponents and mantissas never share a Huffman table.
    fn compress_planes(&mut self, raw: &[u8], dtype: ElementType, level: i32) -> io::Result<()> {
        let zstd = self.zstd.get_or_insert_with(Default::default);
        zstd.set_compression_level(level)?;
        // Short matches among exponents are chance, and cost more than their Huffman codes. With
        // the least search, weights come out 1% smaller and 3 times as fast. 0 is the level's own.
        let (hash_log, min_match) = if dtype.is_float() && level == 1 { (6, 7) } else { (0, 0) };
        zstd.set_parameter(CParameter::HashLog(hash_log))?;
        zstd.set_parameter(CParameter::MinMatch(min_match))?;
        let word = dtype.word();
        let plane = room(&mut self.plane, raw.len() / word);
        self.output.reserve(word * zstd::zstd_safe::compress_bound(plane.len()));
        for index in 0..word {
            take_plane(raw, word, index, plane);
            let end = self.output.len() as u64;
            let mut output = io::Cursor::new(&mut self.output);
            output.set_position(end);
            zstd.compress_to_buffer(plane, &mut output)?;
        }
        Ok(())
    }
}

/// One thread's means of decompressing.
#[derive(Default)]
pub(crate) struct Decompressor {
    zstd: Option<zstd::bulk::Decompressor<'static>>,
    planes: Vec<u8>,
}

impl Decompressor {
    /// Fills `raw`, which `stored` must expand to exactly.
    pub(crate) fn decompress(
        &mut self,
        stored: &[u8],
        word: usize,
        codec: Codec,
        raw: &mut [u8],
    ) -> io::Result<()> {
        fn inflate(mut stream: impl Read, raw: &mut [u8]) -> io::Result<bool> {
            stream.read_exact(raw)?;
            Ok(stream.read(&mut [0])? == 0)
        }
        let exact = match codec {
            Codec::None => false,
            Codec::Zstd => {
                let planes = room(&mut self.planes, raw.len());
                let zstd = self.zstd.get_or_insert_with(Default::default);
                let len = zstd.decompress_to_buffer(stored, planes)?;
                join_planes(planes, word, raw);
                len == raw.len()
            }
            Codec::Gzip => inflate(bufread::GzDecoder::new(stored), raw)?,
            Codec::Zlib => inflate(bufread::ZlibDecoder::new(stored), raw)?,
            Codec::Deflate => inflate(bufread::DeflateDecoder::new(stored), raw)?,
        };
        if exact { Ok(()) } else { Err(io::Error::other("it expands to another size")) }
    }
}
