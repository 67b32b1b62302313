use std::any::Any;
use std::fmt;

use crate::{Error, Result, Tensor};

enum Item {
    Activation(Tensor),
    Exact(Tensor),
    Nested(Stash),
    Opaque(Box<dyn Any + Send>),
}

/// What a layer's forward pass saves for its backward pass, like PyTorch's `ctx.save_for_backward`.
/// It is a stack, so items are popped in the reverse of the order pushed.
///
/// Its tensors are open to the trainer, which counts their bytes, and under mixed precision holds
/// them in 16 bits between the passes.
#[derive(Default)]
pub struct Stash(Vec<Item>);

impl Stash {
    /// Creates an empty stash.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pushes a tensor that mixed precision may round to 16 bits until it is popped.
    pub fn push(&mut self, tensor: Tensor) {
        self.0.push(Item::Activation(tensor));
    }

    /// Pushes a tensor that must come back exactly, so mixed precision never rounds it.
    pub fn push_exact(&mut self, tensor: Tensor) {
        self.0.push(Item::Exact(tensor));
    }

    /// Pushes the whole stash of an inner layer as one item.
    pub fn push_nested(&mut self, stash: Stash) {
        self.0.push(Item::Nested(stash));
    }

    /// Pushes a value that is not a tensor, such as a shape or a framework's graph.
    pub fn push_value<V: Any + Send>(&mut self, value: V) {
        self.0.push(Item::Opaque(Box::new(value)));
    }

    /// Pops the last item, which must be a tensor. It fails on any other item, and on an empty
    /// stash.
    pub fn pop(&mut self) -> Result<Tensor> {
        match self.0.pop() {
            Some(Item::Activation(tensor) | Item::Exact(tensor)) => Ok(tensor),
            other => Err(unexpected("a tensor", other)),
        }
    }

    /// Pops the last item, which must be a stash from [`Stash::push_nested`]. It fails on any other
    /// item, and on an empty stash.
    pub fn pop_nested(&mut self) -> Result<Stash> {
        match self.0.pop() {
            Some(Item::Nested(stash)) => Ok(stash),
            other => Err(unexpected("a nested stash", other)),
        }
    }

    /// Pops the last item, which must be a `V` from [`Stash::push_value`]. It fails on any other
    /// item, and on an empty stash.
    pub fn pop_value<V: Any>(&mut self) -> Result<V> {
        let expected = std::any::type_name::<V>();
        match self.0.pop() {
            Some(Item::Opaque(value)) => match value.downcast() {
                Ok(value) => Ok(*value),
                Err(value) => Err(unexpected(expected, Some(Item::Opaque(value)))),
            },
            other => Err(unexpected(expected, other)),
        }
    }

    /// Returns the bytes of all the stash's tensors, those in nested stashes included. Values from
    /// [`Stash::push_value`] are not counted.
    pub fn bytes(&self) -> usize {
        let bytes = |item: &Item| match item {
            Item::Activation(tensor) | Item::Exact(tensor) => tensor.as_bytes().len(),
            Item::Nested(stash) => stash.bytes(),
            Item::Opaque(_) => 0,
        };
        self.0.iter().map(bytes).sum()
    }

    /// Calls `visitor` on every tensor kept with [`Stash::push`], in nested stashes too.
    pub fn visit_activations(
        &mut self,
        visitor: &mut dyn FnMut(&mut Tensor) -> Result<()>,
    ) -> Result<()> {
        self.0.iter_mut().try_for_each(|item| match item {
            Item::Activation(tensor) => visitor(tensor),
            Item::Nested(stash) => stash.visit_activations(visitor),
            Item::Exact(_) | Item::Opaque(_) => Ok(()),
        })
    }
}

fn unexpected(expected: &str, found: Option<Item>) -> Error {
    let actual = match found {
        None => "nothing",
        Some(Item::Activation(_) | Item::Exact(_)) => "a tensor",
        Some(Item::Nested(_)) => "a nested stash",
        Some(Item::Opaque(_)) => "another value",
    };
    Error::mismatch("top of a layer's stash", expected, actual)
}

impl fmt::Debug for Stash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stash({} items, {} bytes)", self.0.len(), self.bytes())
    }
}
