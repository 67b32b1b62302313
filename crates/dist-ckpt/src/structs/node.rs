//! The tree of a checkpoint, parsed, or made up from the names in one that has none.

use std::collections::BTreeMap;

use dist_core::DType;
use serde_json::Value;

use super::TREE;
use crate::{Checkpoint, Error, Result};

/// The dots of a name beyond this many levels stay in its last segment.
const MAX_LEVELS: usize = 64;

#[derive(Default)]
pub(super) enum Node {
    #[default]
    Null,
    Bool(bool),
    Unsigned(u128),
    Negative(i128),
    /// The bits of an `f16` or a `bf16`.
    Half(DType, u16),
    F32(f32),
    F64(f64),
    Text(String),
    Some(Box<Node>),
    Seq(Vec<Node>),
    Map(Vec<(Node, Node)>),
    /// A tensor that was a `Vec`.
    Vector(String),
    /// A tensor that was an ndarray array, or of unknown origin.
    Array(String),
    Group(Box<Group>),
}

/// The names that share a prefix. What it is to become decides how it is read.
#[derive(Default)]
pub(super) struct Group {
    /// What has the prefix as its whole name.
    own: Option<Node>,
    members: BTreeMap<String, Group>,
}

impl Group {
    fn insert(&mut self, name: &str, node: Node) {
        let descend = name.splitn(MAX_LEVELS, '.');
        descend.fold(self, |group, key| group.members.entry(key.into()).or_default()).own =
            Some(node);
    }

    fn into_node(mut self) -> Node {
        match self.own.take_if(|_| self.members.is_empty()) {
            Some(node) => node,
            None => Node::Group(Box::new(self)),
        }
    }

    /// As a struct: by the next segment of each name.
    pub(super) fn into_fields(self) -> Vec<(Node, Node)> {
        self.members.into_iter().map(|(key, group)| (Node::Text(key), group.into_node())).collect()
    }

    /// As a sequence, if the next segments are the numbers from 0.
    pub(super) fn into_items(mut self) -> Option<Vec<Node>> {
        let numbers = 0..self.members.len();
        numbers.map(|at| self.members.remove(&at.to_string()).map(Group::into_node)).collect()
    }

    /// As a map: every tensor below, by the rest of its name.
    pub(super) fn into_tensors(self, prefix: &str, found: &mut Vec<(Node, Node)>) {
        for (key, mut group) in self.members {
            let name = format!("{prefix}{key}");
            let below = format!("{name}.");
            if let Some(tensor @ Node::Array(_)) = group.own.take() {
                found.push((Node::Text(name), tensor));
            }
            group.into_tensors(&below, found);
        }
    }
}

impl Node {
    pub(super) fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let malformed = |name: &str| {
            Error::damaged(checkpoint.path(), format_args!("its value `{name}` is malformed"))
        };
        let parse =
            |name: &str, json: &str| serde_json::from_str(json).map_err(|_| malformed(name));
        if let Some(json) = checkpoint.index.values.get(TREE) {
            return Self::from_tree(parse(TREE, json)?).ok_or_else(|| malformed(TREE));
        }
        let mut root = Group::default();
        for (name, json) in checkpoint.values() {
            let node = Self::from_value(parse(name, json)?).ok_or_else(|| malformed(name))?;
            root.insert(name, node);
        }
        for tensor in checkpoint.tensors() {
            root.insert(tensor.name, Self::Array(tensor.name.into()));
        }
        Ok(root.into_node())
    }

    pub(super) fn signed(value: i128) -> Self {
        u128::try_from(value).map_or(Self::Negative(value), Self::Unsigned)
    }

    /// A `State`'s small value, which is a tree of its own where plain JSON cannot hold it.
    fn from_value(mut json: Value) -> Option<Self> {
        let only_field = json.as_object_mut().filter(|fields| fields.len() == 1);
        match only_field.and_then(|fields| fields.remove(TREE)) {
            Some(tree) => Self::from_tree(tree),
            None => Some(Self::from_json(json)),
        }
    }

    fn from_json(json: Value) -> Self {
        match json {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(value),
            Value::Number(number) => match number.as_i128() {
                Some(whole) => Self::signed(whole),
                None => Self::F64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::String(text) => Self::Text(text),
            Value::Array(items) => Self::Seq(items.into_iter().map(Self::from_json).collect()),
            Value::Object(fields) => {
                let entry = |(key, value)| (Self::Text(key), Self::from_json(value));
                Self::Map(fields.into_iter().map(entry).collect())
            }
        }
    }

    fn from_tree(json: Value) -> Option<Self> {
        let Value::Array(items) = json else { return Some(Self::from_json(json)) };
        let mut items = items.into_iter();
        let tag = items.next()?;
        let mut children = items.map(Self::from_tree).collect::<Option<Vec<_>>>()?;
        let take = std::mem::take;
        Some(match (tag.as_str()?, &mut children[..]) {
            ("seq", _) => Self::Seq(children),
            ("map", pairs) if pairs.len().is_multiple_of(2) => {
                let pairs = pairs.as_chunks_mut().0.iter_mut();
                Self::Map(pairs.map(|[key, value]| (take(key), take(value))).collect())
            }
            ("some", [value]) => Self::Some(Box::new(take(value))),
            ("vector", [Self::Text(name)]) => Self::Vector(std::mem::take(name)),
            ("array", [Self::Text(name)]) => Self::Array(std::mem::take(name)),
            ("int", [Self::Text(digits)]) => digits
                .parse()
                .map(Self::Unsigned)
                .or_else(|_| digits.parse().map(Self::signed))
                .ok()?,
            ("f16", &mut [Self::Unsigned(bits)]) => Self::Half(DType::F16, bits.try_into().ok()?),
            ("bf16", &mut [Self::Unsigned(bits)]) => Self::Half(DType::BF16, bits.try_into().ok()?),
            ("f32", &mut [Self::Unsigned(bits)]) => {
                Self::F32(f32::from_bits(bits.try_into().ok()?))
            }
            ("f64", &mut [Self::Unsigned(bits)]) => {
                Self::F64(f64::from_bits(bits.try_into().ok()?))
            }
            _ => return None,
        })
    }

    /// One element of a tensor, from its native-endian bytes.
    pub(super) fn element(dtype: DType, bytes: &[u8]) -> Self {
        use bytemuck::pod_read_unaligned as read;
        match dtype {
            DType::Bool => Self::Bool(bytes[0] != 0),
            DType::U8 => Self::Unsigned(bytes[0].into()),
            DType::U16 => Self::Unsigned(read::<u16>(bytes).into()),
            DType::U32 => Self::Unsigned(read::<u32>(bytes).into()),
            DType::U64 => Self::Unsigned(read::<u64>(bytes).into()),
            DType::I8 => Self::signed(read::<i8>(bytes).into()),
            DType::I16 => Self::signed(read::<i16>(bytes).into()),
            DType::I32 => Self::signed(read::<i32>(bytes).into()),
            DType::I64 => Self::signed(read::<i64>(bytes).into()),
            DType::F16 | DType::BF16 => Self::Half(dtype, read(bytes)),
            DType::F32 => Self::F32(read(bytes)),
            DType::F64 => Self::F64(read(bytes)),
            _ => unreachable!("no stored element type maps to {dtype}"),
        }
    }

    /// How a key shows in the path of an error.
    pub(super) fn segment(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Unsigned(number) => number.to_string(),
            Self::Negative(number) => number.to_string(),
            _ => "?".to_owned(),
        }
    }
}
