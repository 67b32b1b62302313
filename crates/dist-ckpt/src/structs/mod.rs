//! Saves and loads anything that serde can.
//!
//! Vectors, slices and ndarray arrays of [`Element`](dist_core::Element)s become tensors, named by
//! their path. All the rest becomes one small value, the *tree*, which says where they belong.

mod cast;
mod load;
mod node;
mod save;
mod walk;

use std::fmt::{self, Display};

pub(crate) use walk::emit;

use crate::Error;

/// The name of the value that holds the tree.
const TREE: &str = "distkit.tree";

/// An error on its way through serde. It is boxed to keep the loop over elements tight.
#[derive(Debug)]
struct Failure(Box<Cause>);

#[derive(Debug)]
enum Cause {
    Ours(Error),
    /// A type's own complaint, and the fields that lead to it from the innermost out.
    Serde(String, Vec<String>),
}

impl Failure {
    fn new(message: impl Display) -> Self {
        Self(Box::new(Cause::Serde(message.to_string(), Vec::new())))
    }

    fn within(mut self, field: impl Display) -> Self {
        if let Cause::Serde(_, path) = &mut *self.0 {
            path.push(field.to_string());
        }
        self
    }

    fn into_error(self, operation: impl Display) -> Error {
        match *self.0 {
            Cause::Ours(error) => error,
            Cause::Serde(message, mut path) => {
                path.reverse();
                match path.join(".") {
                    path if path.is_empty() => Error::invalid(operation, message),
                    path => Error::invalid(operation, format_args!("at `{path}`: {message}")),
                }
            }
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(Box::new(Cause::Ours(error)))
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Cause::Ours(error) => error.fmt(f),
            Cause::Serde(message, _) => message.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}

impl serde::ser::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl serde::de::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}
