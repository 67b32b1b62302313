//! The deserializer: walks the tree, and reads each tensor when a field asks for it.

use dist_core::Element;
use dist_core::state::{Placement, Source};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::node::Node;
use super::{Failure, cast};
use crate::{Checkpoint, Error, Result};

impl Checkpoint {
    /// Loads the checkpoint as any `Deserialize` value. [`load`](crate::load) says how the names of
    /// tensors are matched to fields.
    pub fn load<T: DeserializeOwned>(&self) -> Result<T> {
        let loader = Loader { checkpoint: self, node: Node::of(self)? };
        T::deserialize(loader).map_err(|failure| {
            failure.into_error(format_args!("loading {}", self.path().display()))
        })
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    node: Node,
}

struct Items<'a> {
    checkpoint: &'a Checkpoint,
    rest: Box<dyn ExactSizeIterator<Item = Node>>,
    taken: usize,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Failure;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Failure> {
        let Some(node) = self.rest.next() else { return Ok(None) };
        self.taken += 1;
        let loaded = seed.deserialize(Loader { checkpoint: self.checkpoint, node });
        loaded.map(Some).map_err(|failure| failure.within(self.taken - 1))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }
}

impl<'a> Items<'a> {
    fn new(
        checkpoint: &'a Checkpoint,
        rest: impl ExactSizeIterator<Item = Node> + 'static,
    ) -> Self {
        Self { checkpoint, rest: Box::new(rest), taken: 0 }
    }

    /// A tensor's elements, for whatever is not a plain `Vec` of them.
    fn of_tensor(checkpoint: &'a Checkpoint, name: &str) -> Result<Self> {
        let bytes = checkpoint.bytes(name)?;
        let dtype = checkpoint.describe(name)?.expect("it was just read").dtype;
        let (size, count) = (dtype.size(), bytes.len() / dtype.size());
        let element = move |at: usize| Node::element(dtype, &bytes[at * size..][..size]);
        Ok(Self::new(checkpoint, (0..count).map(element)))
    }

    fn visit<'de, V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Failure> {
        let value = visitor.visit_seq(&mut self)?;
        match (self.taken, self.rest.len()) {
            (_, 0) => Ok(value),
            (taken, left) => {
                Err(Failure::new(format_args!("expected {taken} items, got {}", taken + left)))
            }
        }
    }
}

struct Entries<'a> {
    checkpoint: &'a Checkpoint,
    rest: std::vec::IntoIter<(Node, Node)>,
    pending: (String, Node),
}

impl<'a> Entries<'a> {
    fn new(checkpoint: &'a Checkpoint, entries: Vec<(Node, Node)>) -> Self {
        Self { checkpoint, rest: entries.into_iter(), pending: Default::default() }
    }

    /// A tensor as the struct that ndarray expects.
    fn of_array(checkpoint: &'a Checkpoint, name: String) -> Result<Self, Error> {
        let extents = checkpoint.label(&name)?.shape.iter();
        let dim = Node::Seq(extents.map(|&extent| Node::Unsigned(extent as u128)).collect());
        let fields = [("v", Node::Unsigned(1)), ("dim", dim), ("data", Node::Vector(name))];
        Ok(Self::new(checkpoint, fields.map(|(key, node)| (Node::Text(key.into()), node)).into()))
    }
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Failure;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Failure> {
        let Some((node, value)) = self.rest.next() else { return Ok(None) };
        self.pending = (node.segment(), value);
        seed.deserialize(Loader { checkpoint: self.checkpoint, node }).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Failure> {
        let (key, node) = std::mem::take(&mut self.pending);
        let loaded = seed.deserialize(Loader { checkpoint: self.checkpoint, node });
        loaded.map_err(|failure| failure.within(key))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }
}

impl cast::VectorSource for (&Checkpoint, &str) {
    fn read<E: Element>(&self) -> Result<Vec<E>> {
        self.0.elements(self.1, &Placement::Replicated)
    }
}

impl<'de> Deserializer<'de> for Loader<'_> {
    type Error = Failure;

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string unit unit_struct identifier
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        let checkpoint = self.checkpoint;
        match self.node {
            Node::Null => visitor.visit_unit(),
            Node::Bool(value) => visitor.visit_bool(value),
            Node::Unsigned(value) => match value.try_into() {
                Ok(value) => visitor.visit_u64(value),
                Err(_) => visitor.visit_u128(value),
            },
            Node::Negative(value) => match value.try_into() {
                Ok(value) => visitor.visit_i64(value),
                Err(_) => visitor.visit_i128(value),
            },
            Node::Half(_, bits) => visitor.visit_newtype_struct(bits.into_deserializer()),
            Node::F32(value) => visitor.visit_f32(value),
            Node::F64(value) => visitor.visit_f64(value),
            Node::Text(text) => visitor.visit_string(text),
            Node::Some(node) => visitor.visit_some(Self { checkpoint, node: *node }),
            Node::Seq(items) => Items::new(checkpoint, items.into_iter()).visit(visitor),
            Node::Map(entries) => visitor.visit_map(Entries::new(checkpoint, entries)),
            Node::Vector(name) => Items::of_tensor(checkpoint, &name)?.visit(visitor),
            Node::Array(name) => visitor.visit_map(Entries::of_array(checkpoint, name)?),
            Node::Group(group) => visitor.visit_map(Entries::new(checkpoint, group.into_fields())),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.node {
            Node::Null => visitor.visit_none(),
            Node::Some(node) => visitor.visit_some(Self { node: *node, ..self }),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Failure> {
        match (name, &self.node) {
            (_, Node::Half(dtype, _)) if dtype.name() == name => self.deserialize_any(visitor),
            // Their visitors would take any small number for their bits.
            ("f16" | "bf16", _) => Err(Failure::new(format_args!("what was saved is no {name}"))),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        let checkpoint = self.checkpoint;
        match self.node {
            Node::Vector(name) | Node::Array(name) => {
                match cast::vector::<V, V::Value>(&(checkpoint, name.as_str())) {
                    Some(vector) => Ok(vector?),
                    None => Items::of_tensor(checkpoint, &name)?.visit(visitor),
                }
            }
            Node::Group(group) => {
                let unnumbered = || Failure::new("the names here are not the numbers from 0");
                Items::new(checkpoint, group.into_items().ok_or_else(unnumbered)?.into_iter())
                    .visit(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Failure> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Failure> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        self.deserialize_byte_buf(visitor)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match &self.node {
            Node::Vector(name) | Node::Array(name) => {
                visitor.visit_byte_buf(self.checkpoint.elements(name, &Placement::Replicated)?)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        let Node::Group(group) = self.node else { return self.deserialize_any(visitor) };
        let mut tensors = Vec::new();
        group.into_tensors("", &mut tensors);
        visitor.visit_map(Entries::new(self.checkpoint, tensors))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        match self.node {
            Node::Vector(name) => visitor.visit_map(Entries::of_array(self.checkpoint, name)?),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        match self.node {
            Node::Text(variant) => visitor.visit_enum(variant.into_deserializer()),
            Node::Map(entries) if entries.len() == 1 => visitor
                .visit_enum(MapAccessDeserializer::new(Entries::new(self.checkpoint, entries))),
            _ => self.deserialize_any(visitor),
        }
    }

    /// A tensor that no field wants is not read.
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        visitor.visit_unit()
    }
}
