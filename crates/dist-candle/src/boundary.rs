//! Tensors on their way between candle and the trainer, which passes them from stage to stage.

use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, TensorId, Var};
use dist_core::device::Value;
use dist_core::{BufferPool, Error, Result};

use crate::device::{Native, upload};
use crate::host::External;

/// What goes into or comes out of a segment: a `Tensor`, or a pair of such things.
///
/// Floating-point tensors travel as f32, and integer ones as they are.
pub trait Boundary: sealed::Flat {}

mod sealed {
    use candle_core::Tensor;

    pub trait Flat: Sized {
        const COUNT: usize;
        fn put(self, to: &mut Vec<Tensor>);
        fn take(from: &mut dyn Iterator<Item = Tensor>) -> Option<Self>;
    }

    impl Flat for Tensor {
        const COUNT: usize = 1;

        fn put(self, to: &mut Vec<Tensor>) {
            to.push(self);
        }

        fn take(from: &mut dyn Iterator<Item = Tensor>) -> Option<Self> {
            from.next()
        }
    }

    impl<A: Flat, B: Flat> Flat for (A, B) {
        const COUNT: usize = A::COUNT + B::COUNT;

        fn put(self, to: &mut Vec<Tensor>) {
            self.0.put(to);
            self.1.put(to);
        }

        fn take(from: &mut dyn Iterator<Item = Tensor>) -> Option<Self> {
            A::take(from).zip(B::take(from))
        }
    }
}

impl Boundary for Tensor {}
impl<A: Boundary, B: Boundary> Boundary for (A, B) {}

/// The floating-point tensors of a boundary, which are those that gradients belong to.
pub(crate) struct Floats(Vec<Tensor>);

/// Brings `values` into candle. If they are `tracked`, a backward pass will reach the floats.
pub(crate) fn enter(
    values: Vec<Value>,
    device: &Device,
    tracked: bool,
    pool: &BufferPool,
) -> Result<Vec<Tensor>> {
    let tensors = values.into_iter().map(|value| {
        let from_host = |it: &dist_core::Tensor| {
            Native::new(upload(it.dtype(), it.shape(), it.as_bytes(), device)?)
        };
        value.into_array(pool, from_host)?.tensor.to_device(device).external()
    });
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    if tracked { track(&tensors) } else { Ok(tensors) }
}

/// The same tensors, with a new variable in the place of each floating-point one.
pub(crate) fn track(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let variable = |tensor: &Tensor| match tensor.dtype().is_float() {
        true => Var::from_tensor(&tensor.detach()).map(Var::into_inner).external(),
        false => Ok(tensor.clone()),
    };
    tensors.iter().map(variable).collect()
}

pub(crate) fn assemble<B: Boundary>(tensors: &[Tensor]) -> Result<B> {
    let boundary = B::take(&mut tensors.iter().cloned()).filter(|_| tensors.len() == B::COUNT);
    boundary
        .ok_or_else(|| Error::mismatch("tensors that the closure takes", B::COUNT, tensors.len()))
}

/// The floating-point tensors of a boundary.
pub(crate) fn floats_of(boundary: impl Boundary) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    boundary.put(&mut tensors);
    Floats::among(tensors).0
}

/// Hands a boundary to the trainer.
pub(crate) fn leave(boundary: impl Boundary) -> Result<(Vec<Value>, Floats)> {
    let mut tensors = Vec::new();
    boundary.put(&mut tensors);
    let left = tensors.iter().map(|tensor| {
        // It may be a view of a weight, which can change or be released while it travels.
        let own = match tensor.dtype() {
            dtype if dtype.is_float() && dtype != DType::F32 => {
                tensor.detach().to_dtype(DType::F32)
            }
            _ => tensor.detach().force_contiguous(),
        };
        Native::array(own.external()?).map(Value::Device)
    });
    Ok((left.collect::<Result<_>>()?, Floats::among(tensors)))
}

impl Floats {
    pub(crate) fn among(tensors: Vec<Tensor>) -> Self {
        Self(tensors.into_iter().filter(|tensor| tensor.dtype().is_float()).collect())
    }

    /// The variables that these tensors were computed from.
    pub(crate) fn variables(&self) -> HashSet<TensorId> {
        let nodes = self.0.iter().flat_map(Tensor::sorted_nodes);
        nodes.filter(|node| node.is_variable()).map(Tensor::id).collect()
    }

    /// The backward pass from these tensors, given their gradients. candle starts only from ones,
    /// so it gets the sum of their products.
    pub(crate) fn backward(self, gradients: Vec<Value>, pool: &BufferPool) -> Result<GradStore> {
        Error::expect_equal("gradients of a segment's outputs", self.0.len(), gradients.len())?;
        let mut total: Option<Tensor> = None;
        for (output, gradient) in self.0.iter().zip(gradients) {
            let gradient = enter(vec![gradient], output.device(), false, pool)?.remove(0);
            let term = output.to_dtype(DType::F32).and_then(|it| (it * gradient)?.sum_all());
            total = Some(
                term.and_then(|term| total.map_or(Ok(term.clone()), |sum| sum + term))
                    .external()?,
            );
        }
        total.map_or_else(|| Ok(GradStore::default()), |total| total.backward().external())
    }

    /// The gradient of each of these tensors, if the backward pass reached it.
    pub(crate) fn gradients(&self, store: &GradStore) -> Result<Vec<Option<Value>>> {
        let value = |gradient: &Tensor| Native::array(gradient.clone()).map(Value::Device);
        self.0.iter().map(|input| store.get(input).map(value).transpose()).collect()
    }
}
