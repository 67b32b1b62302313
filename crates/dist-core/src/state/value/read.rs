//! Turns a tree of nodes back into a value.

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Result, Value, json};

/// Tags a `null` of release 0.1.0, which stands for infinity where a float is wanted.
const NULL_OR_INFINITY: &str = "null or infinity";
/// Tags a key of plain JSON, which is a string even where a number is wanted.
const PLAIN_KEY: &str = "plain key";

/// The tree of a plain text that release 0.1.0 wrote. Its two extra tags are never stored.
pub(super) fn tree_of_plain(plain: Value) -> Value {
    match plain {
        Value::Null => json!([NULL_OR_INFINITY]),
        Value::Array(items) => {
            [json!("seq")].into_iter().chain(items.into_iter().map(tree_of_plain)).collect()
        }
        Value::Object(fields) => {
            let entry = |(key, value)| [json!([PLAIN_KEY, key]), tree_of_plain(value)];
            [json!("map")].into_iter().chain(fields.into_iter().flat_map(entry)).collect()
        }
        scalar => scalar,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reader<'de>(pub(super) &'de Value);

impl<'de> Reader<'de> {
    /// The tag and the children, unless the node is a JSON scalar.
    fn tagged(self) -> Option<(&'de str, &'de [Value])> {
        let (tag, children) = self.0.as_array()?.split_first()?;
        Some((tag.as_str()?, children))
    }
}

fn entries(
    children: &[Value],
) -> MapDeserializer<'_, impl Iterator<Item = (Reader<'_>, Reader<'_>)>, Error> {
    let pairs = children.as_chunks().0.iter();
    MapDeserializer::new(pairs.map(|[key, value]| (Reader(key), Reader(value))))
}

impl<'de> IntoDeserializer<'de, Error> for Reader<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! floats {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.tagged() {
                Some((NULL_OR_INFINITY, [])) => visitor.visit_f64(f64::INFINITY),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

macro_rules! keys {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.tagged() {
                Some((PLAIN_KEY, [Value::String(key)])) => key.parse::<Value>()?.$method(visitor),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'de> {
    type Error = Error;

    forward_to_deserialize_any! {
        char str string unit unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
    floats!(deserialize_f32 deserialize_f64);
    keys!(deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
          deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
          deserialize_i128 deserialize_u128);

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(tagged) = self.tagged() else { return self.0.deserialize_any(visitor) };
        match tagged {
            ("seq", items) => SeqDeserializer::new(items.iter().map(Self)).deserialize_any(visitor),
            ("map", pairs) if pairs.len().is_multiple_of(2) => {
                entries(pairs).deserialize_any(visitor)
            }
            ("some", [inner]) => visitor.visit_some(Self(inner)),
            ("int", [Value::String(digits)]) => match digits.parse() {
                Ok(unsigned) => visitor.visit_u128(unsigned),
                Err(_) => visitor.visit_i128(digits.parse().map_err(Error::custom)?),
            },
            ("f16" | "bf16", [bits]) => visitor.visit_newtype_struct(bits),
            ("f32", [bits]) => visitor.visit_f32(f32::from_bits(u32::deserialize(bits)?)),
            ("f64", [bits]) => visitor.visit_f64(f64::from_bits(u64::deserialize(bits)?)),
            (NULL_OR_INFINITY, []) => visitor.visit_unit(),
            (PLAIN_KEY, [key]) => key.deserialize_any(visitor),
            (tag, _) => Err(Error::custom(format_args!("its node {tag:?} is malformed"))),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.tagged() {
            Some(("some", [inner])) => visitor.visit_some(Self(inner)),
            Some((NULL_OR_INFINITY, [])) => visitor.visit_none(),
            None if self.0.is_null() => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        match self.tagged() {
            Some((tag @ ("f16" | "bf16"), _)) if tag == name => self.deserialize_any(visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_byte_buf(visitor)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.tagged() {
            Some(("seq", _)) => visitor.visit_byte_buf(Vec::deserialize(self)?),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.tagged() {
            Some(("map", pair @ [_, _])) => {
                visitor.visit_enum(MapAccessDeserializer::new(entries(pair)))
            }
            Some((PLAIN_KEY, [key])) => key.deserialize_enum(name, variants, visitor),
            Some(_) => self.deserialize_any(visitor),
            None => self.0.deserialize_enum(name, variants, visitor),
        }
    }
}
