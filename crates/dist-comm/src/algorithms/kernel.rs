//! The arithmetic of reductions, on bytes, so that the algorithms are compiled once.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use dist_core::kernels::vectorize;
use dist_core::{DType, Float, Real, bf16, f16};

use super::streaming::add_both;
use crate::{Error, ReduceOp, Result, SumPlan};

/// Elements combined at a time: the partial results stay in the first-level cache.
const BLOCK: usize = 512;

/// `left[i] = left[i] op right[i]`.
pub(crate) type Fold = fn(&mut [u8], &[u8]);

type FoldBoth = fn(&mut [u8], &mut [u8]);

/// Data arrives wherever its message starts, so no kernel assumes alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

// SAFETY: it is exactly the bytes of a `T`, which may be all zeros.
unsafe impl<T: Pod> Zeroable for Unaligned<T> {}
// SAFETY: it is exactly the bytes of a `T`, which has no padding and no invalid values.
unsafe impl<T: Pod> Pod for Unaligned<T> {}

/// Conversions to and from a wider accumulator, for at most a block.
#[derive(Clone, Copy)]
struct Widening {
    size: usize,
    widen: fn(&mut [u8], &[u8]),
    narrow: fn(&mut [u8], &[u8]),
}

/// One operator on one element type.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    /// Bytes per element.
    pub(crate) size: usize,
    fold: Fold,
    divide: Option<fn(&mut [u8], usize)>,
    widening: Option<Widening>,
    /// Reduces two buffers and stores the finished result in both, in one pass.
    pub(crate) fold_both: Option<FoldBoth>,
}

/// The tree along which terms are combined: one leaf per rank, or a plan's.
#[derive(Clone, Copy)]
pub(crate) enum Order<'a> {
    Ranks(usize),
    Plan(&'a SumPlan),
}

impl Order<'_> {
    pub(crate) fn terms(self) -> usize {
        match self {
            Self::Ranks(size) => size,
            Self::Plan(plan) => plan.joins().len(),
        }
    }

    pub(crate) fn terms_of(self, rank: usize) -> Range<usize> {
        match self {
            Self::Ranks(_) => rank..rank + 1,
            Self::Plan(plan) => plan.terms_of(rank),
        }
    }

    fn joins_after(self, term: usize) -> u32 {
        match self {
            Self::Ranks(size) if term + 1 == size => term.count_ones(),
            Self::Ranks(_) => term.trailing_ones(),
            Self::Plan(plan) => plan.joins()[term],
        }
    }
}

macro_rules! integer {
    ($name:ident, $op:expr) => {{
        let plain = |fold| Reduction::plain(size_of::<$name>(), fold);
        match $op {
            ReduceOp::Sum => plain(|left, right| fold(left, right, $name::wrapping_add)),
            ReduceOp::Product => plain(|left, right| fold(left, right, $name::wrapping_mul)),
            ReduceOp::Min => plain(|left, right| fold(left, right, <$name as Ord>::min)),
            ReduceOp::Max => plain(|left, right| fold(left, right, <$name as Ord>::max)),
            ReduceOp::Mean => Reduction {
                divide: Some(|sums, count| update(sums, |sum: i128| sum / count as i128)),
                widening: Some(Widening {
                    size: size_of::<i128>(),
                    widen: |to, from| convert(to, from, |value: $name| i128::from(value)),
                    narrow: |to, from| convert(to, from, |mean: i128| mean as $name),
                }),
                ..plain(add_exactly)
            },
        }
    }};
}

impl Reduction {
    #[inline]
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> Result<Self> {
        Ok(match dtype {
            DType::F32 => Self::real::<f32, 16>(op),
            DType::F64 => Self::real::<f64, 8>(op),
            DType::F16 => Self::half::<f16>(op),
            DType::BF16 => Self::half::<bf16>(op),
            DType::U8 => integer!(u8, op),
            DType::I8 => integer!(i8, op),
            DType::U16 => integer!(u16, op),
            DType::I16 => integer!(i16, op),
            DType::U32 => integer!(u32, op),
            DType::I32 => integer!(i32, op),
            DType::U64 => integer!(u64, op),
            DType::I64 => integer!(i64, op),
            _ => return Err(Error::invalid(op, format_args!("{dtype} is not a number"))),
        })
    }

    fn plain(size: usize, fold: Fold) -> Self {
        Self { size, fold, divide: None, widening: None, fold_both: None }
    }

    /// `N` values fill a cache line.
    #[inline]
    fn real<T: Real, const N: usize>(op: ReduceOp) -> Self
    where
        [T; N]: Pod,
    {
        let plain = |fold| Self::plain(size_of::<T>(), fold);
        let sum = plain(|left, right| fold(left, right, |a: T, b| a + b));
        match op {
            ReduceOp::Sum => Self { fold_both: Some(add_both::<T, N, false>), ..sum },
            ReduceOp::Mean => Self {
                divide: Some(|sums, count| {
                    let count = T::of(count as f64);
                    update(sums, move |sum: T| sum / count);
                }),
                fold_both: Some(add_both::<T, N, true>),
                ..sum
            },
            ReduceOp::Product => plain(|left, right| fold(left, right, |a: T, b| a * b)),
            ReduceOp::Min => plain(|left, right| {
                fold(left, right, |a: T, b| if a < b || a.is_nan() { a } else { b });
            }),
            ReduceOp::Max => plain(|left, right| {
                fold(left, right, |a: T, b| if a > b || a.is_nan() { a } else { b });
            }),
        }
    }

    fn half<T: Float<Wide = f32>>(op: ReduceOp) -> Self {
        let widening = Widening {
            size: size_of::<f32>(),
            widen: |to, from| {
                let aligned = &mut [T::zeroed(); BLOCK][..from.len() / size_of::<T>()];
                cast_slice_mut(aligned).copy_from_slice(from);
                T::widen(aligned, cast_slice_mut(to));
            },
            narrow: |to, from| {
                let aligned = &mut [T::zeroed(); BLOCK][..to.len() / size_of::<T>()];
                T::narrow(cast_slice(from), aligned);
                to.copy_from_slice(cast_slice(aligned));
            },
        };
        let wide = Self::real::<f32, 16>(op);
        Self { size: size_of::<T>(), widening: Some(widening), fold_both: None, ..wide }
    }

    /// The operator, if partial results fit the element type and so can travel.
    pub(crate) fn pairwise(&self) -> Option<Fold> {
        self.widening.is_none().then_some(self.fold)
    }

    /// Turns `count` folded terms into the result.
    pub(crate) fn finish(&self, folded: &mut [u8], count: usize) {
        if let Some(divide) = self.divide {
            divide(folded, count);
        }
    }

    /// Writes the reduction of the terms, in `order`, to `out`. `term` gives each, as long as
    /// `out`, or `None` for the one that `out` holds now.
    pub(crate) fn combine<'a>(
        &self,
        order: Order<'_>,
        term: &dyn Fn(usize) -> Option<&'a [u8]>,
        out: &mut [u8],
        stack: &mut Vec<u128>,
    ) {
        let wide_size = self.widening.map_or(self.size, |widening| widening.size);
        for (index, out) in out.chunks_mut(BLOCK * self.size).enumerate() {
            let (start, width) = (index * BLOCK * self.size, out.len() / self.size * wide_size);
            let mut top = 0;
            for number in 0..order.terms() {
                let values = term(number).map_or(&*out, |term| &term[start..][..out.len()]);
                let mut joins = order.joins_after(number);
                let words = (top + width).div_ceil(size_of::<u128>());
                let stack: &mut [u8] = cast_slice_mut(super::grown(stack, words));
                if joins > 0 && self.widening.is_none() {
                    (self.fold)(&mut stack[top - width..top], values);
                    joins -= 1;
                } else {
                    let slot = &mut stack[top..top + width];
                    match self.widening {
                        Some(widening) => (widening.widen)(slot, values),
                        None => slot.copy_from_slice(values),
                    }
                    top += width;
                }
                for _ in 0..joins {
                    top -= width;
                    let (below, right) = stack.split_at_mut(top);
                    (self.fold)(&mut below[top - width..], &right[..width]);
                }
            }
            let result = &mut cast_slice_mut(stack)[..width];
            self.finish(result, order.terms());
            match self.widening {
                Some(widening) => (widening.narrow)(out, result),
                None => out.copy_from_slice(result),
            }
        }
    }
}

#[inline(always)]
fn fold<T: Pod>(left: &mut [u8], right: &[u8], op: impl Fn(T, T) -> T) {
    let left: &mut [Unaligned<T>] = cast_slice_mut(left);
    let right: &[Unaligned<T>] = cast_slice(right);
    vectorize(
        #[inline(always)]
        move || {
            for (left, right) in left.iter_mut().zip(right) {
                left.0 = op(left.0, right.0);
            }
        },
    );
}

fn add_exactly(left: &mut [u8], right: &[u8]) {
    fold(left, right, i128::wrapping_add);
}

fn update<T: Pod>(values: &mut [u8], change: impl Fn(T) -> T) {
    let values: &mut [Unaligned<T>] = cast_slice_mut(values);
    vectorize(
        #[inline(always)]
        move || {
            for value in values {
                value.0 = change(value.0);
            }
        },
    );
}

fn convert<From: Pod, To: Pod>(to: &mut [u8], from: &[u8], change: impl Fn(From) -> To) {
    let to: &mut [Unaligned<To>] = cast_slice_mut(to);
    for (to, from) in to.iter_mut().zip(cast_slice::<_, Unaligned<From>>(from)) {
        to.0 = change(from.0);
    }
}
