//! Recognises vectors and arrays of elements behind serde's generics, so that they move as bytes.
//!
//! `typeid` compares types with their lifetimes erased. That is enough for a cast here, because the
//! types compared against have no lifetime, or only those of borrows, which are then shortened.
//! The checks of `type_name` guard no cast: if they fail, serde's own path gives the same value.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use dist_core::{DType, Element};
use ndarray::{ArcArray, Array, ArrayRef, ArrayView, Dimension, Ix1, Ix2, Ix3, Ix4, Ix5, IxDyn};

use crate::Result;
use crate::element::for_each_element;

/// The type and bytes of `value`, if it is one element.
#[inline(always)]
pub(super) fn element<T: ?Sized>(value: &T) -> Option<(DType, &[u8])> {
    for_each_element!(E => {
        if typeid::of::<T>() == TypeId::of::<E>() {
            // SAFETY: `T` is `E`.
            let element = unsafe { &*std::ptr::from_ref(value).cast::<E>() };
            return Some((E::DTYPE, bytemuck::bytes_of(element)));
        }
    });
    None
}

/// The type and bytes of the elements, if `items` is a `&[E]` or a `&Vec<E>`.
#[inline]
pub(super) fn elements<I>(items: &I) -> Option<(DType, &[u8])> {
    let (id, pointer) = (typeid::of::<I>(), std::ptr::from_ref(items));
    for_each_element!(E => {
        if id == TypeId::of::<&[E]>() {
            // SAFETY: `I` is `&[E]`, and its elements outlive the borrow of it.
            return Some((E::DTYPE, bytemuck::cast_slice(unsafe { *pointer.cast::<&[E]>() })));
        }
        if id == TypeId::of::<&Vec<E>>() {
            // SAFETY: `I` is `&Vec<E>`, and its elements outlive the borrow of it.
            return Some((E::DTYPE, bytemuck::cast_slice(unsafe { *pointer.cast::<&Vec<E>>() })));
        }
    });
    None
}

/// An array's element type, shape and bytes.
pub(super) type Contiguous<'a> = (DType, &'a [usize], &'a [u8]);

/// Describes `value` if it is an owned, shared or viewed array in row-major order, or a reference
/// to one. Other arrays go through ndarray's own loop, which is a few times slower.
#[inline]
pub(super) fn contiguous_array<T: ?Sized>(value: &T) -> Option<Contiguous<'_>> {
    if !type_name::<T>().trim_start_matches('&').starts_with("ndarray::ArrayBase<") {
        return None;
    }
    Erased { id: typeid::of::<T>(), pointer: std::ptr::from_ref(value).cast(), borrow: PhantomData }
        .contiguous_array()
}

/// A `&T` with the id of `T`, so that the search through every array type is compiled only once.
struct Erased<'a> {
    id: TypeId,
    pointer: *const (),
    borrow: PhantomData<&'a ()>,
}

impl<'a> Erased<'a> {
    fn contiguous_array(&self) -> Option<Contiguous<'a>> {
        macro_rules! any_of {
            ($($dimension:ty),*) => {$(for_each_element!(E => {
                if let Some(array) = self.array::<E, $dimension>() {
                    return Some((E::DTYPE, array.shape(), bytemuck::cast_slice(array.as_slice()?)));
                }
            });)*};
        }
        any_of!(IxDyn, Ix1, Ix2, Ix3, Ix4, Ix5);
        None
    }

    fn array<E: Element, D: Dimension + 'static>(&self) -> Option<&'a ArrayRef<E, D>> {
        macro_rules! any_of {
            ($($array:ty),*) => {$(
                if self.id == typeid::of::<$array>() {
                    // SAFETY: `T` is this type, and what it borrows outlives the borrow of it.
                    return Some(unsafe { &*self.pointer.cast::<$array>() });
                }
                if self.id == typeid::of::<&$array>() {
                    // SAFETY: `T` is a reference to this type, which outlives the borrow of it.
                    return Some(unsafe { *self.pointer.cast::<&$array>() });
                }
            )*};
        }
        any_of!(Array<E, D>, ArcArray<E, D>, ArrayView<'a, E, D>);
        None
    }
}

/// The element type, if `T` is what ndarray serialises an array's elements through. The type is
/// private to ndarray, and an empty array shows no element to ask.
pub(super) fn array_data<T: ?Sized>() -> Option<DType> {
    fn parse(name: &str) -> Option<DType> {
        let arguments = name.strip_prefix("ndarray::array_serde::Sequence<")?;
        let element = arguments.split(',').map(str::trim).find(|part| !part.starts_with('\''))?;
        for_each_element!(E => {
            if element == type_name::<E>() {
                return Some(E::DTYPE);
            }
        });
        None
    }
    parse(type_name::<T>())
}

pub(super) trait VectorSource {
    fn read<E: Element>(&self) -> Result<Vec<E>>;
}

/// What visitor `V` would make of the elements of `source`, if it is serde's own for a `Vec<E>`. Any
/// other visitor might change them on the way, and so must see them.
pub(super) fn vector<V, Value>(source: &impl VectorSource) -> Option<Result<Value>> {
    let visitor = type_name::<V>();
    if !visitor.contains("::de::impls::") || !visitor.contains("::VecVisitor<") {
        return None;
    }
    for_each_element!(E => {
        if typeid::of::<Value>() == TypeId::of::<Vec<E>>() {
            return Some(source.read::<E>().map(ManuallyDrop::new).map(|vector| {
                // SAFETY: `Value` is `Vec<E>`, and the original is never dropped.
                unsafe { std::mem::transmute_copy::<Vec<E>, Value>(&vector) }
            }));
        }
    });
    None
}
