//! Recognises vectors and arrays of elements behind serde's generics, so that they move as bytes.
//!
//! `typeid` compares types with their lifetimes erased. That is enough for a cast here, because the
//! types compared against have no lifetime, or only that of a reference which is then shortened.
//! The two checks of `type_name` guard no cast: if they fail, serde's own path gives the same value.

use std::any::{TypeId, type_name};
use std::mem::ManuallyDrop;

use dist_core::{DType, Element};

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
