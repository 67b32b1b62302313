use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The compression of a stored tensor's chunks. Every codec is lossless.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Codec {
    /// No compression, which is the default.
    #[default]
    None,
    /// Zstandard compression over byte planes, which is the smallest and by far the fastest on
    /// floating-point data.
    Zstd,
    /// Deflate compression in the gzip format.
    Gzip,
    /// Deflate compression in the zlib format.
    Zlib,
    /// Raw deflate compression, with no header.
    Deflate,
}

impl Codec {
    /// Every codec, [`Codec::None`] included.
    pub const ALL: &[Self] = &[Self::None, Self::Zstd, Self::Gzip, Self::Zlib, Self::Deflate];

    fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
            Self::Deflate => "deflate",
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|codec| codec.name().eq_ignore_ascii_case(text));
        let known = "expected none, zstd, gzip, zlib or deflate";
        found.copied().ok_or_else(|| Error::invalid(format_args!("codec `{text}`"), known))
    }
}

/// The order of the bytes of a stored number. Any machine reads both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ByteOrder {
    /// Little-endian: the least significant byte comes first. This is the default.
    #[default]
    Little,
    /// Big-endian: the most significant byte comes first.
    Big,
}

impl ByteOrder {
    /// The byte order of the machine that this code is compiled for.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

impl fmt::Display for ByteOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Big { "big" } else { "little" })
    }
}

/// How a tensor is stored. The default is uncompressed and little-endian.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Encoding {
    pub(crate) codec: Codec,
    pub(crate) level: i32,
    pub(crate) order: ByteOrder,
}

impl Encoding {
    /// Creates a little-endian encoding with `codec` at its usual level: 1 for zstd, and 6 for
    /// gzip, zlib and deflate.
    pub fn new(codec: Codec) -> Self {
        let level = match codec {
            Codec::None => 0,
            Codec::Zstd => 1,
            Codec::Gzip | Codec::Zlib | Codec::Deflate => 6,
        };
        Self { codec, level, order: ByteOrder::Little }
    }

    /// Sets the compression level: −7 to 19 for zstd, and 0 to 9 for gzip, zlib and deflate. It
    /// fails for a level outside that range, and for [`Codec::None`].
    pub fn with_level(self, level: i32) -> Result<Self> {
        let what = format_args!("level {level} of codec {}", self.codec);
        let (least, most) = match self.codec {
            Codec::None => return Err(Error::invalid(what, "it has no levels")),
            Codec::Zstd => (-7, 19),
            Codec::Gzip | Codec::Zlib | Codec::Deflate => (0, 9),
        };
        if !(least..=most).contains(&level) {
            return Err(Error::invalid(what, format_args!("expected {least} to {most}")));
        }
        Ok(Self { level, ..self })
    }

    /// Sets the byte order in which numbers are stored. The default is little-endian.
    pub fn with_byte_order(self, order: ByteOrder) -> Self {
        Self { order, ..self }
    }
}
