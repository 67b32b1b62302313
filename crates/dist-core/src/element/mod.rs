mod cast;

use std::fmt::{self, Debug};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// A type that tensors hold: one of those that [`DType`] lists.
pub trait Element:
    sealed::Sealed
    + bytemuck::NoUninit
    + bytemuck::CheckedBitPattern
    + Default
    + PartialOrd
    + Debug
    + Send
    + Sync
{
    /// The [`DType`] that stands for this type at run time.
    const DTYPE: DType;

    /// Lets `fill` overwrite `values` as native-endian bytes. Bytes that are no valid value (a
    /// `bool` of 2) are an error.
    fn fill_bytes(values: &mut [Self], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()>;
}

/// A numeric element type, in which any bit pattern is a value: every [`Element`] but `bool`.
pub trait Number: Element + bytemuck::Pod {}

/// A floating-point element type: `f16`, `bf16`, `f32` or `f64`.
pub trait Float: Number {
    /// The type in which values of this type are summed: `f64` for `f64`, and otherwise `f32`.
    type Wide: Real;

    /// Converts the value to the type `Wide`, which is exact.
    fn to_wide(self) -> Self::Wide;
    /// Rounds a value of the type `Wide` to the nearest of this type, with ties to even.
    fn from_wide(value: Self::Wide) -> Self;
    /// Converts each value of `from` exactly to the type `Wide` and writes it to `to`, with SIMD.
    ///
    /// # Panics
    /// If the lengths differ.
    fn widen(from: &[Self], to: &mut [Self::Wide]);
    /// Rounds each value of `from` to the nearest of this type and writes it to `to`, with SIMD.
    ///
    /// # Panics
    /// If the lengths differ.
    fn narrow(from: &[Self::Wide], to: &mut [Self]);
}

/// The types that arithmetic is done in: `f32` and `f64`.
pub trait Real:
    Float<Wide = Self> + num_traits::Float + num_traits::NumAssign + std::iter::Sum + fmt::Display
{
    /// Converts an `f64` to the nearest value of this type.
    fn of(value: f64) -> Self;
    /// Converts the value to `f64`, which is exact.
    fn as_f64(self) -> f64;
}

macro_rules! elements {
    ($($variant:ident $name:ident),*) => {
        /// The type of a tensor's elements as a run-time value, like `torch.dtype`. There is one
        /// for each [`Element`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            /// The elements are `bool`s of one byte each.
            Bool,
            $(#[doc = concat!("`", stringify!($name), "`.")] $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[DType::Bool, $(DType::$variant),*];

            /// Returns the size of one element in bytes.
            pub const fn size(self) -> usize {
                match self {
                    Self::Bool => 1,
                    $(Self::$variant => size_of::<$name>(),)*
                }
            }

            /// Returns whether this is a floating-point type: `f16`, `bf16`, `f32` or `f64`.
            pub const fn is_float(self) -> bool {
                matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
            }

            /// Returns the type's name in Rust, such as `"f32"`.
            pub const fn name(self) -> &'static str {
                match self {
                    Self::Bool => "bool",
                    $(Self::$variant => stringify!($name),)*
                }
            }
        }

        $(
            impl sealed::Sealed for $name {}
            impl Number for $name {}
            impl Element for $name {
                const DTYPE: DType = DType::$variant;

                fn fill_bytes(
                    values: &mut [Self],
                    fill: impl FnOnce(&mut [u8]) -> Result<()>,
                ) -> Result<()> {
                    fill(bytemuck::cast_slice_mut(values))
                }
            }
        )*
    };
}

elements!(U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64,
          F16 f16, BF16 bf16, F32 f32, F64 f64);

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl sealed::Sealed for bool {}
impl Element for bool {
    const DTYPE: DType = DType::Bool;

    fn fill_bytes(values: &mut [Self], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let mut bytes = vec![0; values.len()];
        fill(&mut bytes)?;
        let checked = bytemuck::checked::try_cast_slice(&bytes)
            .map_err(|_| Error::invalid("reading bool values", "a byte is neither 0 nor 1"))?;
        values.copy_from_slice(checked);
        Ok(())
    }
}

macro_rules! real {
    ($name:ident) => {
        impl Float for $name {
            type Wide = Self;

            #[inline(always)]
            fn to_wide(self) -> Self {
                self
            }
            #[inline(always)]
            fn from_wide(value: Self) -> Self {
                value
            }
            fn widen(from: &[Self], to: &mut [Self]) {
                to.copy_from_slice(from);
            }
            fn narrow(from: &[Self], to: &mut [Self]) {
                to.copy_from_slice(from);
            }
        }

        impl Real for $name {
            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn as_f64(self) -> f64 {
                self.into()
            }
        }
    };
}

real!(f32);
real!(f64);

macro_rules! half_float {
    ($name:ident, $widen:ident, $narrow:ident) => {
        impl Float for $name {
            type Wide = f32;

            #[inline(always)]
            fn to_wide(self) -> f32 {
                self.to_f32()
            }
            #[inline(always)]
            fn from_wide(value: f32) -> Self {
                Self::from_f32(value)
            }
            fn widen(from: &[Self], to: &mut [f32]) {
                cast::$widen(from, to);
            }
            fn narrow(from: &[f32], to: &mut [Self]) {
                cast::$narrow(from, to);
            }
        }
    };
}

half_float!(f16, widen_f16, narrow_f16);
half_float!(bf16, widen_bf16, narrow_bf16);
