//! The serializer: serde's calls, turned into steps of a [`Walk`].

use std::borrow::Cow;
use std::collections::HashSet;
use std::mem;

use dist_core::DType;
use serde::{Serialize, Serializer, ser};

use super::walk::Walk;
use super::{Failure, cast};

type Step = Result<(), Failure>;

/// A node whose children are being added.
pub(super) struct Compound<'w, 'a> {
    walk: &'w mut Walk<'a>,
    /// Where the node starts in the tree.
    start: usize,
    /// The length of the path outside the node, and at it.
    outer_path: usize,
    own_path: usize,
    /// The nodes to close at the end: an enum's variant adds one.
    levels: usize,
    children: usize,
    /// The names so far, if the keys are a struct's fields.
    fields: HashSet<Cow<'static, str>>,
    /// The node is a struct with a flattened field, which serde hands over as a map.
    is_flattened: bool,
}

impl<'w, 'a> Compound<'w, 'a> {
    fn new(walk: &'w mut Walk<'a>, tag: &str, variant: Option<&str>) -> Result<Self, Failure> {
        let outer_path = walk.path.len();
        if let Some(variant) = variant {
            walk.open("map")?;
            walk.child(variant)?;
            walk.tree.push(b',');
            walk.extend_path(variant);
        }
        let (start, own_path) = (walk.tree.len(), walk.path.len());
        walk.open(tag)?;
        let levels = 1 + usize::from(variant.is_some());
        Ok(Self {
            walk,
            start,
            outer_path,
            own_path,
            levels,
            children: 0,
            fields: HashSet::new(),
            is_flattened: false,
        })
    }

    /// Refuses a second field of one name, which serde would not load.
    fn add_field_name(&mut self, name: Cow<'static, str>) -> Step {
        match self.fields.replace(name) {
            Some(name) => Err(Failure::new(format_args!("it has the field `{name}` twice"))),
            None => Ok(()),
        }
    }

    fn item(&mut self, value: &(impl Serialize + ?Sized)) -> Step {
        self.children += 1;
        self.walk.child_at(self.children - 1, value)
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Step {
        if name == "data"
            && let Some(dtype) = cast::array_data::<T>()
            && let Some(shape) = self.walk.take_shape(self.start)
        {
            let (name, is_wanted) = self.walk.begin_tensor(dtype, &shape)?;
            if is_wanted {
                self.walk.in_array = true;
                value.serialize(&mut *self.walk)?;
            }
            self.walk.tree.extend(br#"["array","#);
            return self.walk.json(&name);
        }
        self.add_field_name(name.into())?;
        self.walk.child(name)?;
        self.walk.child_at(name, value)
    }

    fn finish(self) -> Step {
        (0..self.levels).for_each(|_| self.walk.close());
        self.walk.path.truncate(self.outer_path);
        Ok(())
    }
}

/// A sequence, or the elements of a strided array, which ndarray hands over one at a time.
pub(super) struct Sequence<'w, 'a> {
    walk: &'w mut Walk<'a>,
    /// Empty unless this is an array.
    packed: Box<[u8]>,
    filled: usize,
    children: usize,
}

impl ser::SerializeSeq for Sequence<'_, '_> {
    type Ok = ();
    type Error = Failure;

    #[inline(always)]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Step {
        if let Some((_, bytes)) = cast::element(value)
            && !self.packed.is_empty()
        {
            if self.filled + bytes.len() > self.packed.len() {
                self.walk.sink.write(&self.packed[..self.filled])?;
                self.filled = 0;
            }
            self.packed[self.filled..self.filled + bytes.len()].copy_from_slice(bytes);
            self.filled += bytes.len();
            return Ok(());
        }
        self.children += 1;
        self.walk.child_at(self.children - 1, value)
    }

    #[inline(always)]
    fn end(self) -> Step {
        if self.packed.is_empty() {
            self.walk.close();
        } else {
            self.walk.sink.write(&self.packed[..self.filled])?;
            self.walk.packed = self.packed;
        }
        Ok(())
    }
}

macro_rules! as_json {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> Step {
            self.json(&value)
        }
    )*};
}

impl<'w, 'a> Serializer for &'w mut Walk<'a> {
    type Ok = ();
    type Error = Failure;
    type SerializeSeq = Sequence<'w, 'a>;
    type SerializeTuple = Compound<'w, 'a>;
    type SerializeTupleStruct = Compound<'w, 'a>;
    type SerializeTupleVariant = Compound<'w, 'a>;
    type SerializeMap = Compound<'w, 'a>;
    type SerializeStruct = Compound<'w, 'a>;
    type SerializeStructVariant = Compound<'w, 'a>;

    as_json!(serialize_bool bool, serialize_char char, serialize_str &str,
             serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64,
             serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64);

    fn serialize_i128(self, value: i128) -> Step {
        self.json(&("int", value.to_string()))
    }

    fn serialize_u128(self, value: u128) -> Step {
        self.json(&("int", value.to_string()))
    }

    fn serialize_f32(self, value: f32) -> Step {
        if value.is_finite() {
            self.json(&f64::from(value))
        } else {
            self.json(&("f32", value.to_bits()))
        }
    }

    fn serialize_f64(self, value: f64) -> Step {
        if value.is_finite() { self.json(&value) } else { self.json(&("f64", value.to_bits())) }
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Step {
        self.vector(DType::U8, bytes)
    }

    fn serialize_unit(self) -> Step {
        self.json(&())
    }

    fn serialize_none(self) -> Step {
        self.json(&())
    }

    fn serialize_unit_struct(self, _: &'static str) -> Step {
        self.json(&())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Step {
        self.open("some")?;
        self.child(value)?;
        self.close();
        Ok(())
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Step {
        self.json(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Step {
        match name {
            // These serialise as their bits, which must never be loaded as a number.
            "f16" | "bf16" if matches!(cast::element(value), Some((DType::U16, _))) => {
                self.json(&(name, value))
            }
            _ => self.visit(value),
        }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Step {
        let mut map = Compound::new(self, "map", None)?;
        map.field(variant, value)?;
        map.finish()
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Step {
        if let Some((dtype, bytes)) = cast::elements(&items) {
            return self.vector(dtype, bytes);
        }
        let mut sequence = Compound::new(self, "seq", None)?;
        items.into_iter().try_for_each(|item| sequence.item(&item))?;
        sequence.finish()
    }

    #[inline(always)]
    fn serialize_seq(self, _: Option<usize>) -> Result<Sequence<'w, 'a>, Failure> {
        let packed = if mem::take(&mut self.in_array) {
            mem::take(&mut self.packed)
        } else {
            self.open("seq")?;
            Box::default()
        };
        Ok(Sequence { walk: self, packed, filled: 0, children: 0 })
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'w, 'a>, Failure> {
        Compound::new(self, "seq", None)
    }

    fn serialize_tuple_struct(
        self,
        _: &'static str,
        _: usize,
    ) -> Result<Compound<'w, 'a>, Failure> {
        Compound::new(self, "seq", None)
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Compound<'w, 'a>, Failure> {
        Compound::new(self, "seq", Some(variant))
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Step {
        let mut map = Compound::new(self, "map", None)?;
        for (key, value) in entries {
            ser::SerializeMap::serialize_entry(&mut map, &key, &value)?;
        }
        map.finish()
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'w, 'a>, Failure> {
        Ok(Compound { is_flattened: len.is_none(), ..Compound::new(self, "map", None)? })
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Compound<'w, 'a>, Failure> {
        Compound::new(self, "map", None)
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Compound<'w, 'a>, Failure> {
        Compound::new(self, "map", Some(variant))
    }
}

macro_rules! compound {
    ($($name:ident $method:ident($($key:ident)?) => $add:ident),*) => {$(
        impl ser::$name for Compound<'_, '_> {
            type Ok = ();
            type Error = Failure;

            fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Step {
                self.$add($($key,)? value)
            }

            fn end(self) -> Step {
                self.finish()
            }
        }
    )*};
}

compound!(SerializeTuple serialize_element() => item,
          SerializeTupleStruct serialize_field() => item,
          SerializeTupleVariant serialize_field() => item,
          SerializeStruct serialize_field(name) => field,
          SerializeStructVariant serialize_field(name) => field);

impl ser::SerializeMap for Compound<'_, '_> {
    type Ok = ();
    type Error = Failure;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Step {
        let start = self.walk.tree.len() + 1;
        self.walk.child_at(format_args!("{}.key", self.children), key)?;
        let segment = self.walk.segment_since(start);
        if self.is_flattened {
            let unloadable = || Failure::new("serde cannot load a flattened map with such keys");
            self.add_field_name(segment.clone().ok_or_else(unloadable)?.into())?;
        }
        match segment {
            Some(segment) => self.walk.extend_path(segment),
            None => self.walk.extend_path(self.children),
        }
        self.children += 1;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Step {
        self.walk.child(value)?;
        self.walk.path.truncate(self.own_path);
        Ok(())
    }

    fn end(self) -> Step {
        self.finish()
    }
}
