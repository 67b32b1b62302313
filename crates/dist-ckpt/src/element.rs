use std::fmt;

use dist_core::DType;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

struct Description {
    name: &'static str,
    bits: u8,
    dtype: Option<DType>,
}

const fn native(dtype: DType) -> Description {
    Description { name: dtype.name(), bits: dtype.size() as u8 * 8, dtype: Some(dtype) }
}

const fn opaque(name: &'static str, bits: u8) -> Description {
    Description { name, bits, dtype: None }
}

const TYPES: [Description; 22] = [
    native(DType::Bool),
    native(DType::U8),
    native(DType::I8),
    native(DType::U16),
    native(DType::I16),
    native(DType::U32),
    native(DType::I32),
    native(DType::U64),
    native(DType::I64),
    native(DType::F16),
    native(DType::BF16),
    native(DType::F32),
    native(DType::F64),
    opaque("c64", 64),
    opaque("f4", 4),
    opaque("f6_e2m3", 6),
    opaque("f6_e3m2", 6),
    opaque("f8_e4m3", 8),
    opaque("f8_e4m3fnuz", 8),
    opaque("f8_e5m2", 8),
    opaque("f8_e5m2fnuz", 8),
    opaque("f8_e8m0", 8),
];

/// The type of a stored element: a [`DType`], or one of the complex and 4- to 8-bit floating-point
/// types of safetensors, which are converted and read as bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ElementType(u8);

impl ElementType {
    fn find(test: impl Fn(&Description) -> bool) -> Option<Self> {
        TYPES.iter().position(test).map(|index| Self(index as u8))
    }

    /// Also takes the upper-case names of safetensors.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::find(|known| known.name.eq_ignore_ascii_case(name))
    }

    /// Returns the type's name in a checkpoint, such as `bf16` or `f8_e4m3`.
    pub fn name(self) -> &'static str {
        TYPES[usize::from(self.0)].name
    }

    /// Returns the size of one element in bits.
    pub fn bits(self) -> usize {
        TYPES[usize::from(self.0)].bits.into()
    }

    /// Returns the matching [`DType`], or `None` for the complex and 4- to 8-bit floating-point
    /// types.
    pub fn dtype(self) -> Option<DType> {
        TYPES[usize::from(self.0)].dtype
    }

    pub(crate) fn is_float(self) -> bool {
        self.dtype().is_none_or(DType::is_float)
    }

    /// Whether elements share bytes, so that a tensor of them cannot be cut into pieces.
    pub(crate) fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// Bytes per element, and 1 for a packed type.
    pub(crate) fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// The bytes that a byte order applies to: a complex number is two words.
    pub(crate) fn word(self) -> usize {
        if self.name() == "c64" { 4 } else { self.size() }
    }

    /// The size of `count` elements, unless it overflows or ends inside a byte.
    pub(crate) fn bytes(self, count: usize) -> Option<usize> {
        count.checked_mul(self.bits()).filter(|bits| bits % 8 == 0).map(|bits| bits / 8)
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        Self::find(|known| known.dtype == Some(dtype)).expect("the table lists every DType")
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for ElementType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for ElementType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let unknown = || serde::de::Error::custom(format_args!("unknown element type {name:?}"));
        Self::named(&name).ok_or_else(unknown)
    }
}

/// Expands `$body` once for each [`dist_core::Element`], with `$T` naming it.
macro_rules! for_each_element {
    ($T:ident => $body:block) => {
        for_each_element!(@ $T $body bool, u8, i8, u16, i16, u32, i32, u64, i64,
                          dist_core::f16, dist_core::bf16, f32, f64)
    };
    (@ $T:ident $body:block $($element:ty),*) => {{ $({ type $T = $element; $body })* }};
}
pub(crate) use for_each_element;
