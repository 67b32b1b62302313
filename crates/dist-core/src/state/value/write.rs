//! Turns a value into a tree of nodes, and finds out on the way whether plain JSON would do.

use std::cell::Cell;
use std::collections::HashSet;

use serde::ser::{self, Error as _};
use serde::{Serialize, Serializer};
use serde_json::{Error, Result, Value, json};

/// Under the 128 levels that the JSON parser takes.
const MAX_DEPTH: usize = 120;

#[derive(Default)]
pub(super) struct Findings {
    /// Plain JSON would not bring some part of the value back as it is.
    pub(super) needs_tree: Cell<bool>,
    /// Some part of the value is `None` or a unit.
    pub(super) has_null: Cell<bool>,
}

#[derive(Clone, Copy)]
pub(super) struct Writer<'a> {
    findings: &'a Findings,
    depth: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(findings: &'a Findings) -> Self {
        Self { findings, depth: 0 }
    }

    fn needs_tree_if(self, condition: bool) {
        self.findings.needs_tree.update(|needs_tree| needs_tree || condition);
    }

    /// The writer of a node's children.
    fn deeper(self) -> Result<Self> {
        if self.depth == MAX_DEPTH {
            return Err(Error::custom(format_args!("it nests more than {MAX_DEPTH} deep")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn open(self, tag: &str) -> Result<Compound<'a>> {
        Ok(Compound { writer: self.deeper()?, node: vec![tag.into()], variant: None, fields: None })
    }

    fn open_variant(self, tag: &str, variant: &'static str) -> Result<Compound<'a>> {
        Ok(Compound { variant: Some(variant), ..self.deeper()?.open(tag)? })
    }
}

/// A node whose children are being added.
pub(super) struct Compound<'a> {
    writer: Writer<'a>,
    node: Vec<Value>,
    /// The enum variant that the node is the data of.
    variant: Option<&'static str>,
    /// The names so far, if the keys are a struct's fields.
    fields: Option<HashSet<String>>,
}

impl Compound<'_> {
    fn of_fields(self) -> Self {
        Self { fields: Some(HashSet::new()), ..self }
    }

    fn item(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.node.push(value.serialize(self.writer)?);
        Ok(())
    }

    fn key(&mut self, key: &(impl Serialize + ?Sized)) -> Result<()> {
        let key = key.serialize(self.writer)?;
        self.writer.needs_tree_if(!key.is_string());
        if let Some(fields) = &mut self.fields {
            check_field(fields, &key)?;
        }
        self.node.push(key);
        Ok(())
    }

    fn field(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.key(name)?;
        self.item(value)
    }

    fn finish(self) -> Result<Value> {
        let node = Value::Array(self.node);
        Ok(match self.variant {
            Some(variant) => Value::Array(vec!["map".into(), variant.into(), node]),
            None => node,
        })
    }
}

/// Refuses a key that serde would not load a struct from.
fn check_field(fields: &mut HashSet<String>, key: &Value) -> Result<()> {
    match key {
        Value::Array(_) => Err(Error::custom("serde cannot load a flattened map with such keys")),
        Value::String(name) if !fields.insert(name.clone()) => {
            Err(Error::custom(format_args!("it has the field `{name}` twice")))
        }
        _ => Ok(()),
    }
}

macro_rules! as_json {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> Result<Value> {
            Ok(json!(value))
        }
    )*};
}

impl<'a> Serializer for Writer<'a> {
    type Ok = Value;
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    as_json!(serialize_bool bool, serialize_char char, serialize_str &str,
             serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64,
             serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64);

    fn serialize_i128(self, value: i128) -> Result<Value> {
        self.needs_tree_if(i64::try_from(value).is_err());
        Ok(json!(["int", value.to_string()]))
    }

    fn serialize_u128(self, value: u128) -> Result<Value> {
        self.needs_tree_if(u64::try_from(value).is_err());
        Ok(json!(["int", value.to_string()]))
    }

    fn serialize_f32(self, value: f32) -> Result<Value> {
        // A reader that does not know the type yet parses the digits as an f64, and so rounds twice.
        let parsed = serde_json::to_string(&value)?.parse::<f64>();
        self.needs_tree_if(!parsed.is_ok_and(|wide| wide as f32 == value));
        Ok(if value.is_finite() {
            f64::from(value).into()
        } else {
            json!(["f32", value.to_bits()])
        })
    }

    fn serialize_f64(self, value: f64) -> Result<Value> {
        self.needs_tree_if(!value.is_finite());
        Ok(if value.is_finite() { value.into() } else { json!(["f64", value.to_bits()]) })
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<Value> {
        // serde_json would hand them to their type as a sequence, which not every type takes.
        self.needs_tree_if(true);
        self.collect_seq(bytes)
    }

    fn serialize_unit(self) -> Result<Value> {
        self.findings.has_null.set(true);
        Ok(Value::Null)
    }

    fn serialize_none(self) -> Result<Value> {
        self.serialize_unit()
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<Value> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Value> {
        let inner = value.serialize(self.deeper()?)?;
        self.needs_tree_if(inner.is_null());
        Ok(Value::Array(vec!["some".into(), inner]))
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, name: &'static str) -> Result<Value> {
        Ok(name.into())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<Value> {
        let inner = value.serialize(self)?;
        // These serialise as their bits, which must never be loaded as a number.
        let is_half = matches!(name, "f16" | "bf16") && inner.is_u64();
        self.needs_tree_if(is_half);
        Ok(if is_half { json!([name, inner]) } else { inner })
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<Value> {
        let mut map = self.open("map")?;
        map.field(variant, value)?;
        map.finish()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound<'a>> {
        self.open("seq")
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>> {
        self.open("seq")
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Compound<'a>> {
        self.open("seq")
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Compound<'a>> {
        self.open_variant("seq", variant)
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Result<Value> {
        let mut map = self.open("map")?;
        for (key, value) in entries {
            map.key(&key)?;
            map.item(&value)?;
        }
        map.finish()
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'a>> {
        let map = self.open("map")?;
        // A struct with a flattened field comes as a map of unknown length.
        Ok(if len.is_none() { map.of_fields() } else { map })
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Compound<'a>> {
        self.open("map").map(Compound::of_fields)
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Compound<'a>> {
        self.open_variant("map", variant).map(Compound::of_fields)
    }
}

macro_rules! compound {
    ($($name:ident { $($method:ident($($key:ident)?) => $add:ident),* }),*) => {$(
        impl ser::$name for Compound<'_> {
            type Ok = Value;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($key: &'static str,)?
                value: &T,
            ) -> Result<()> {
                self.$add($($key,)? value)
            })*

            fn end(self) -> Result<Value> {
                self.finish()
            }
        }
    )*};
}

compound!(SerializeSeq { serialize_element() => item },
          SerializeTuple { serialize_element() => item },
          SerializeTupleStruct { serialize_field() => item },
          SerializeTupleVariant { serialize_field() => item },
          SerializeMap { serialize_key() => key, serialize_value() => item },
          SerializeStruct { serialize_field(name) => field },
          SerializeStructVariant { serialize_field(name) => field });
