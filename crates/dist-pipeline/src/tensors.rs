//! Tensors whose element type is known only at run time.

/// Evaluates `$body` with `$T` as the type that `$dtype` names, unless that is `bool`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!($dtype, $T => $body; U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64,
                     I64 i64, F16 dist_core::f16, BF16 dist_core::bf16, F32 f32,
                     F64 f64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $name:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $name;
                $body
            })*
            other => Err(Error::invalid("moving a tensor", format_args!("{other} is no number"))),
        }
    };
}
pub(crate) use with_number;
