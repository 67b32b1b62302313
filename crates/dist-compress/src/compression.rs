use std::fmt;
use std::str::FromStr;

use dist_core::{Error, Float, Result, bf16, element_count, f16};
use serde::{Deserialize, Serialize};

use crate::methods::quantize::{self, Rounding};
use crate::methods::random_k::{self, Estimate};
use crate::methods::{cast, low_rank, top_k};
use crate::wire::{Reader, put_values};
use crate::{Call, Compressor, Exchange};

/// How many values a sparse method sends.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Keep {
    /// Sends this many values, or all of them if there are fewer. It must be at least 1.
    Count(usize),
    /// Sends this fraction of the values, rounded to the nearest count but never to none. It must
    /// be above 0 and at most 1.
    Ratio(f64),
}

impl Keep {
    fn of(self, len: usize) -> usize {
        match self {
            Self::Count(count) => count.min(len),
            Self::Ratio(ratio) => ((len as f64 * ratio).round() as usize).max(1).min(len),
        }
    }

    fn validated(self) -> Result<Self> {
        match self {
            Self::Count(1..) => Ok(self),
            Self::Ratio(ratio) if ratio > 0.0 && ratio <= 1.0 => Ok(self),
            Self::Count(count) => Err(Error::mismatch("values to keep", "at least 1", count)),
            Self::Ratio(ratio) => {
                Err(Error::mismatch("share of values to keep", "above 0 and at most 1", ratio))
            }
        }
    }
}

impl fmt::Display for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "count={count}"),
            Self::Ratio(ratio) if *ratio < 1e-9 => write!(f, "{ratio:e}"),
            Self::Ratio(ratio) => write!(f, "{ratio}"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Method {
    #[default]
    None,
    F16,
    BF16,
    TopK(Keep),
    RandomK(Keep, Estimate),
    Quantize(u32, Rounding),
    PowerSgd(usize),
}

/// A built-in [`Compressor`], for f32, f64, f16 and bf16.
///
/// It prints, parses (in any letter case) and serializes as one of `none`, `f16`, `bf16`,
/// `topk:0.01`, `topk:count=100`, `randk:0.01`, `randk:0.01:unbiased`, `quant:8`,
/// `quant:8:stochastic` and `powersgd:4`, with any valid numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Compression(Method);

impl Compression {
    /// No compression: the values are sent as they are. This is the default.
    pub const NONE: Self = Self(Method::None);
    /// Rounds the values to f16, like DDP's `fp16_compress_hook`. Those beyond 65,504 become
    /// infinite.
    pub const F16: Self = Self(Method::F16);
    /// Rounds the values to bf16, like DDP's `bf16_compress_hook`.
    pub const BF16: Self = Self(Method::BF16);

    /// Top-k sparsification, which sends the values of largest magnitude exactly, with their
    /// indices. Ties go to the lower index, and NaN counts as largest. It fails if `keep` is out of
    /// range.
    pub fn top_k(keep: Keep) -> Result<Self> {
        Ok(Self(Method::TopK(keep.validated()?)))
    }

    /// Random-k sparsification, which sends the values at distinct indices that the seed picks,
    /// each index with the same chance. No indices are sent. It fails if `keep` is out of range.
    pub fn random_k(keep: Keep, estimate: Estimate) -> Result<Self> {
        Ok(Self(Method::RandomK(keep.validated()?, estimate)))
    }

    /// Quantization, which sends each value in `bits` bits, with a scale for every block of 256
    /// values. It fails unless `bits` is from 1 to 32.
    ///
    /// With 2 bits or more, a block whose largest magnitude is m has levels m ÷ (2^(bits − 1) − 1)
    /// apart, zero among them. With 1 bit the two levels are ± the mean magnitude, or ±m when
    /// rounding is stochastic. A block that holds a value that is not finite decodes as NaN.
    pub fn quantize(bits: u32, rounding: Rounding) -> Result<Self> {
        match bits {
            1..=32 => Ok(Self(Method::Quantize(bits, rounding))),
            _ => Err(Error::mismatch("bits of a quantized value", "1 to 32", bits)),
        }
    }

    /// PowerSGD (Vogels, Karimireddy and Jaggi, 2019), like DDP's `powerSGD_hook`. It sends two
    /// factors of `rank` columns in place of the matrix whose rows are the first axis. A tensor
    /// that they would not shrink goes whole. It fails if `rank` is 0.
    pub fn power_sgd(rank: usize) -> Result<Self> {
        match rank {
            0 => Err(Error::mismatch("rank of PowerSGD", "at least 1", rank)),
            _ => Ok(Self(Method::PowerSgd(rank))),
        }
    }

    /// The method that a tensor of this shape and `len` elements gets.
    fn method_for<T: Float>(&self, shape: &[usize], len: usize) -> Result<Method> {
        Error::expect_equal("elements given to a compressor", element_count(shape)?, len)?;
        Ok(if Compressor::<T>::compresses(self, shape) { self.0 } else { Method::None })
    }
}

impl<T: Float> Compressor<T> for Compression {
    fn encode(&self, call: &Call<'_>, values: &[T], body: &mut Vec<u8>) -> Result<()> {
        let len = values.len();
        match self.method_for::<T>(call.shape, len)? {
            Method::None => put_values(body, values),
            Method::F16 => cast::encode::<T, f16>(values, body),
            Method::BF16 => cast::encode::<T, bf16>(values, body),
            Method::TopK(keep) => top_k::encode(call, keep.of(len), values, body)?,
            Method::RandomK(keep, _) => random_k::encode(call, keep.of(len), values, body),
            Method::Quantize(bits, rounding) => {
                quantize::encode(call, bits, rounding, values, body);
            }
            Method::PowerSgd(rank) => low_rank::encode(call, rank, values, body)?,
        }
        Ok(())
    }

    fn decode(&self, call: &Call<'_>, body: &[u8], values: &mut [T]) -> Result<()> {
        let (len, mut reader) = (values.len(), Reader(body));
        let body = &mut reader;
        match self.method_for::<T>(call.shape, len)? {
            Method::None => body.fill(values),
            Method::F16 => cast::decode::<T, f16>(body, values),
            Method::BF16 => cast::decode::<T, bf16>(body, values),
            Method::TopK(keep) => top_k::decode(keep.of(len), body, values),
            Method::RandomK(keep, estimate) => {
                random_k::decode(call, keep.of(len), estimate, body, values)
            }
            Method::Quantize(bits, _) => quantize::decode(bits, body, values),
            Method::PowerSgd(rank) => low_rank::decode(call, rank, body, values),
        }?;
        reader.finish()
    }

    fn exchange(&self) -> Exchange {
        match self.0 {
            Method::None | Method::RandomK(..) => Exchange::Add,
            Method::F16 | Method::BF16 | Method::Quantize(..) => Exchange::Scatter,
            Method::TopK(_) => Exchange::Gather,
            Method::PowerSgd(rank) => Exchange::LowRank { rank },
        }
    }

    fn compresses(&self, shape: &[usize]) -> bool {
        match self.0 {
            Method::None => false,
            Method::PowerSgd(rank) => low_rank::shrinks::<T>(shape, rank),
            _ => !shape.contains(&0),
        }
    }

    fn is_unbiased(&self) -> bool {
        use Method::{Quantize, RandomK};
        matches!(self.0, RandomK(_, Estimate::Unbiased) | Quantize(_, Rounding::Stochastic))
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            Method::None => "none".to_owned(),
            Method::F16 => "f16".to_owned(),
            Method::BF16 => "bf16".to_owned(),
            Method::TopK(keep) => format!("topk:{keep}"),
            Method::RandomK(keep, Estimate::Plain) => format!("randk:{keep}"),
            Method::RandomK(keep, Estimate::Unbiased) => format!("randk:{keep}:unbiased"),
            Method::Quantize(bits, Rounding::Nearest) => format!("quant:{bits}"),
            Method::Quantize(bits, Rounding::Stochastic) => format!("quant:{bits}:stochastic"),
            Method::PowerSgd(rank) => format!("powersgd:{rank}"),
        })
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(&text.to_ascii_lowercase()).unwrap_or_else(|| {
            let forms = "none, f16, bf16, topk:RATIO, randk:RATIO[:unbiased], \
                         quant:BITS[:stochastic] or powersgd:RANK";
            Err(Error::mismatch("compression", forms, format_args!("{text:?}")))
        })
    }
}

/// `None` if `text` has none of the forms, and an error if a number is out of range.
fn parse(text: &str) -> Option<Result<Compression>> {
    let keep = |amount: &str| match amount.strip_prefix("count=") {
        Some(count) => count.parse().ok().map(Keep::Count),
        None => amount.parse().ok().map(Keep::Ratio),
    };
    Some(match *text.split(':').collect::<Vec<_>>() {
        ["none"] => Ok(Compression::NONE),
        ["f16"] => Ok(Compression::F16),
        ["bf16"] => Ok(Compression::BF16),
        ["topk", amount] => Compression::top_k(keep(amount)?),
        ["randk", amount] => Compression::random_k(keep(amount)?, Estimate::Plain),
        ["randk", amount, "unbiased"] => Compression::random_k(keep(amount)?, Estimate::Unbiased),
        ["quant", bits] => Compression::quantize(bits.parse().ok()?, Rounding::Nearest),
        ["quant", bits, "stochastic"] => {
            Compression::quantize(bits.parse().ok()?, Rounding::Stochastic)
        }
        ["powersgd", rank] => Compression::power_sgd(rank.parse().ok()?),
        _ => return None,
    })
}

impl TryFrom<String> for Compression {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Compression> for String {
    fn from(compression: Compression) -> Self {
        compression.to_string()
    }
}
