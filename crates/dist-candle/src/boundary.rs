//! Tensors on their way between candle and the trainer, which passes them from stage to stage.

use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, TensorId, Var, WithDType};
use dist_core::{BufferPool, Element, Error, Result};

use crate::host::{External, read};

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

/// Copies `tensors` into candle. If they are `tracked`, a backward pass will reach the floats.
pub(crate) fn enter<B: Boundary>(
    tensors: &[dist_core::Tensor],
    device: &Device,
    tracked: bool,
) -> Result<(B, Floats)> {
    let entered = copy_all_in(tensors, device, tracked)?;
    Ok((assemble(&entered)?, Floats::among(entered)))
}

/// [`enter`] that leaves the tensors in a list.
pub(crate) fn copy_all_in(
    tensors: &[dist_core::Tensor],
    device: &Device,
    tracked: bool,
) -> Result<Vec<Tensor>> {
    let entered = tensors.iter().map(|tensor| match tensor.dtype() {
        dist_core::DType::F32 if tracked => {
            Var::from_slice(tensor.as_slice::<f32>()?, tensor.shape(), device)
                .map(Var::into_inner)
                .external()
        }
        dist_core::DType::U8 => copy_in::<u8>(tensor, device),
        dist_core::DType::U32 => copy_in::<u32>(tensor, device),
        dist_core::DType::I16 => copy_in::<i16>(tensor, device),
        dist_core::DType::I32 => copy_in::<i32>(tensor, device),
        dist_core::DType::I64 => copy_in::<i64>(tensor, device),
        _ => copy_in::<f32>(tensor, device),
    });
    entered.collect()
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

/// Copies a boundary out of candle.
pub(crate) fn leave(
    boundary: impl Boundary,
    pool: &BufferPool,
) -> Result<(Vec<dist_core::Tensor>, Floats)> {
    let mut tensors = Vec::new();
    boundary.put(&mut tensors);
    let left = tensors.iter().map(|tensor| match tensor.dtype() {
        DType::U8 => copy_out::<u8>(tensor, pool),
        DType::U32 => copy_out::<u32>(tensor, pool),
        DType::I16 => copy_out::<i16>(tensor, pool),
        DType::I32 => copy_out::<i32>(tensor, pool),
        DType::I64 => copy_out::<i64>(tensor, pool),
        _ => float_out(tensor, pool),
    });
    Ok((left.collect::<Result<_>>()?, Floats::among(tensors)))
}

fn copy_in<E: Element + WithDType>(tensor: &dist_core::Tensor, device: &Device) -> Result<Tensor> {
    Tensor::from_slice(tensor.as_slice::<E>()?, tensor.shape(), device).external()
}

fn copy_out<E: Element + WithDType>(
    tensor: &Tensor,
    pool: &BufferPool,
) -> Result<dist_core::Tensor> {
    let values = tensor.flatten_all().and_then(|flat| flat.to_vec1::<E>()).external()?;
    dist_core::Tensor::from_slice(pool, tensor.dims(), &values)
}

fn float_out(tensor: &Tensor, pool: &BufferPool) -> Result<dist_core::Tensor> {
    read(tensor, |values| dist_core::Tensor::from_slice(pool, tensor.dims(), values))
}

impl Floats {
    fn among(tensors: Vec<Tensor>) -> Self {
        Self(tensors.into_iter().filter(|tensor| tensor.dtype().is_float()).collect())
    }

    /// The variables that these tensors were computed from.
    pub(crate) fn variables(&self) -> HashSet<TensorId> {
        let nodes = self.0.iter().flat_map(Tensor::sorted_nodes);
        nodes.filter(|node| node.is_variable()).map(Tensor::id).collect()
    }

    /// The backward pass from these tensors, given their gradients. candle starts only from ones,
    /// so it gets the sum of their products.
    pub(crate) fn backward(self, gradients: &[dist_core::Tensor]) -> Result<GradStore> {
        Error::expect_equal("gradients of a segment's outputs", self.0.len(), gradients.len())?;
        let mut total: Option<Tensor> = None;
        for (output, gradient) in self.0.iter().zip(gradients) {
            let gradient = copy_in::<f32>(gradient, output.device())?;
            let term = output.to_dtype(DType::F32).and_then(|it| (it * gradient)?.sum_all());
            total = Some(
                term.and_then(|term| total.map_or(Ok(term.clone()), |sum| sum + term))
                    .external()?,
            );
        }
        total.map_or_else(|| Ok(GradStore::default()), |total| total.backward().external())
    }

    /// The gradient of each of these tensors, if the backward pass reached it.
    pub(crate) fn gradients(
        &self,
        store: &GradStore,
        pool: &BufferPool,
    ) -> Result<Vec<Option<dist_core::Tensor>>> {
        self.0
            .iter()
            .map(|input| store.get(input).map(|it| float_out(it, pool)).transpose())
            .collect()
    }
}
