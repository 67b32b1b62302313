//! The state of a save as it goes down a value: the tree so far, and the path that names tensors.

use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use dist_core::DType;
use serde::Serialize;

use super::{Failure, TREE, cast};
use crate::Result;
use crate::label::Label;
use crate::sink::{self, Sink};

/// Under the 128 levels that the JSON parser takes.
const MAX_DEPTH: usize = 120;

pub(super) struct Walk<'a> {
    pub(super) sink: &'a mut dyn Sink,
    pub(super) tree: Vec<u8>,
    pub(super) path: String,
    depth: usize,
    /// Hashes of the tensors' names. A false match only adds a suffix.
    taken: HashSet<u64>,
    /// Set while the next sequence is the elements of an array.
    pub(super) in_array: bool,
    /// Where an array's elements collect.
    pub(super) packed: Box<[u8]>,
}

/// Gives `sink` the tensors in `value`, and then its tree.
pub(crate) fn emit(value: &(impl Serialize + ?Sized), sink: &mut dyn Sink) -> Result<()> {
    let mut walk = Walk {
        sink,
        tree: Vec::new(),
        path: String::new(),
        depth: 0,
        taken: HashSet::new(),
        in_array: false,
        packed: vec![0; 16 << 10].into(),
    };
    // A failure leaves the path where it happened.
    walk.visit(value).map_err(|failure| failure.within(&walk.path).into_error("saving"))?;
    walk.sink.value(TREE, str::from_utf8(&walk.tree).expect("JSON is UTF-8"))
}

impl Walk<'_> {
    pub(super) fn json(&mut self, value: &(impl Serialize + ?Sized)) -> Result<(), Failure> {
        serde_json::to_writer(&mut self.tree, value).map_err(Failure::new)
    }

    /// Starts a node with children.
    pub(super) fn open(&mut self, tag: &str) -> Result<(), Failure> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Failure::new(format_args!("it nests more than {MAX_DEPTH} deep")));
        }
        self.tree.push(b'[');
        self.json(tag)
    }

    pub(super) fn close(&mut self) {
        self.depth -= 1;
        self.tree.push(b']');
    }

    pub(super) fn child(&mut self, value: &(impl Serialize + ?Sized)) -> Result<(), Failure> {
        self.tree.push(b',');
        self.visit(value)
    }

    pub(super) fn visit(&mut self, value: &(impl Serialize + ?Sized)) -> Result<(), Failure> {
        match cast::contiguous_array(value) {
            Some((dtype, shape, bytes)) => self.tensor("array", dtype, shape, bytes),
            None => value.serialize(self),
        }
    }

    pub(super) fn extend_path(&mut self, segment: impl Display) {
        let dot = if self.path.is_empty() { "" } else { "." };
        write!(self.path, "{dot}{segment}").expect("a string takes any text");
    }

    /// A child whose tensors get `segment` in their names.
    pub(super) fn child_at(
        &mut self,
        segment: impl Display,
        value: &(impl Serialize + ?Sized),
    ) -> Result<(), Failure> {
        let outer = self.path.len();
        self.extend_path(segment);
        self.child(value)?;
        self.path.truncate(outer);
        Ok(())
    }

    /// The tree so far from `start`, as a path's segment, if it is a string, number or boolean.
    pub(super) fn segment_since(&self, start: usize) -> Option<String> {
        match &self.tree[start..] {
            [b'[', ..] => None,
            text @ [b'"', ..] => serde_json::from_slice(text).ok(),
            text => String::from_utf8(text.to_vec()).ok(),
        }
    }

    /// Starts a tensor here, and returns its name and whether the sink wants its bytes.
    pub(super) fn begin_tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
    ) -> Result<(String, bool), Failure> {
        let path = if self.path.is_empty() { "tensor" } else { &self.path };
        let mut name = path.to_owned();
        // Two paths can read alike: a key `a.b`, and a field `b` under a key `a`.
        for suffix in self.taken.len().. {
            let mut hasher = DefaultHasher::new();
            name.hash(&mut hasher);
            if self.taken.insert(hasher.finish()) {
                break;
            }
            name = format!("{path}#{suffix}");
        }
        let is_wanted = sink::begin(self.sink, Label::whole(&name, dtype.into(), shape))?;
        Ok((name, is_wanted))
    }

    fn tensor(
        &mut self,
        tag: &str,
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<(), Failure> {
        let (name, is_wanted) = self.begin_tensor(dtype, shape)?;
        if is_wanted {
            self.sink.write(bytes)?;
        }
        self.json(&(tag, name))
    }

    pub(super) fn vector(&mut self, dtype: DType, bytes: &[u8]) -> Result<(), Failure> {
        self.tensor("vector", dtype, &[bytes.len() / dtype.size()], bytes)
    }

    /// Takes back the node that ndarray opened at `start`, `["map","v",1,"dim",["seq",…]`, for the
    /// shape in it.
    pub(super) fn take_shape(&mut self, start: usize) -> Option<Vec<usize>> {
        let extents = self.tree[start..].strip_prefix(br#"["map","v",1,"dim",["seq""#)?;
        let extents = str::from_utf8(extents).ok()?.strip_suffix(']')?.split(',').skip(1);
        let shape = extents.map(|extent| extent.parse().ok()).collect::<Option<_>>()?;
        self.tree.truncate(start);
        Some(shape)
    }
}
