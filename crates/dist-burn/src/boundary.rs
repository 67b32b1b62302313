//! Tensors on their way between burn and the trainer, which passes them from stage to stage.

use burn::prelude::{Bool, Device, Int, Tensor, TensorData};
use burn::tensor::{Element, FloatDType, Gradients};
use dist_core::{BufferPool, Error, Result};

use self::sealed::{Flat, Incoming, Outgoing};
use crate::host::{leaf, read, upload};

/// What goes into or comes out of a segment: a `Tensor` of any rank and kind, or a pair of such
/// things. Floating-point tensors travel as f32.
pub trait Boundary: Flat {}

mod sealed {
    use super::{BufferPool, Device, Floats, Result};

    pub trait Flat: Sized {
        fn put(self, to: &mut Outgoing<'_>) -> Result<()>;
        fn take(from: &mut Incoming<'_>) -> Result<Self>;
    }

    #[expect(missing_debug_implementations, reason = "no user can name it")]
    pub struct Outgoing<'a> {
        pub(super) pool: &'a BufferPool,
        pub(super) tensors: Vec<dist_core::Tensor>,
        pub(super) floats: Floats,
    }

    #[expect(missing_debug_implementations, reason = "no user can name it")]
    pub struct Incoming<'a> {
        pub(super) device: &'a Device,
        pub(super) tracked: bool,
        pub(super) tensors: std::slice::Iter<'a, dist_core::Tensor>,
        pub(super) floats: Floats,
    }
}

/// The floating-point tensors of a boundary, which are those that gradients belong to. Each is
/// flat, with its shape beside it, so that tensors of any rank fit in one list.
#[derive(Default)]
pub(crate) struct Floats(Vec<(Tensor<1>, Vec<usize>)>);

/// Copies `tensors` into burn. If they are `tracked`, a backward pass will reach the floats.
pub(crate) fn enter<B: Boundary>(
    tensors: &[dist_core::Tensor],
    device: &Device,
    tracked: bool,
) -> Result<(B, Floats)> {
    let mut from = Incoming { device, tracked, tensors: tensors.iter(), floats: Floats::default() };
    let boundary = B::take(&mut from)?;
    let taken = tensors.len() - from.tensors.len();
    Error::expect_equal("tensors that the closure takes", taken, tensors.len())?;
    Ok((boundary, from.floats))
}

/// Copies a boundary out of burn.
pub(crate) fn leave(
    boundary: impl Boundary,
    pool: &BufferPool,
) -> Result<(Vec<dist_core::Tensor>, Floats)> {
    let mut to = Outgoing { pool, tensors: Vec::new(), floats: Floats::default() };
    boundary.put(&mut to)?;
    Ok((to.tensors, to.floats))
}

impl<'a> Incoming<'a> {
    fn next<E: dist_core::Element, const D: usize>(&mut self) -> Result<(&'a [E], [usize; D])> {
        let missing = || Error::invalid("tensors that the closure takes", "more than it was given");
        let tensor = self.tensors.next().ok_or_else(missing)?;
        let shape = tensor.shape().try_into().map_err(|_| {
            Error::mismatch(
                "rank of a tensor that the closure takes",
                D,
                format_args!("{tensor:?}"),
            )
        })?;
        Ok((tensor.as_slice()?, shape))
    }
}

impl Outgoing<'_> {
    fn push<E: dist_core::Element + Element>(&mut self, data: TensorData) -> Result<()> {
        let (shape, values) = (data.shape().to_vec(), Vec::from_iter(data.iter::<E>()));
        self.tensors.push(dist_core::Tensor::from_slice(self.pool, &shape, &values)?);
        Ok(())
    }
}

impl<const D: usize> Flat for Tensor<D> {
    fn put(self, to: &mut Outgoing<'_>) -> Result<()> {
        let shape = self.dims();
        let flat = self.reshape([shape.iter().product::<usize>()]);
        to.tensors
            .push(read(flat.clone(), |it| dist_core::Tensor::from_slice(to.pool, &shape, it))?);
        to.floats.0.push((flat, shape.into()));
        Ok(())
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        let (values, shape) = from.next::<f32, D>()?;
        let flat = leaf(upload(values, &[values.len()], from.device), from.tracked);
        from.floats.0.push((flat.clone(), shape.into()));
        Ok(flat.reshape(shape))
    }
}

impl<const D: usize> Flat for Tensor<D, Int> {
    fn put(self, to: &mut Outgoing<'_>) -> Result<()> {
        to.push::<i64>(self.try_into_data().map_err(Error::external)?)
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        let (values, shape) = from.next::<i64, D>()?;
        Ok(Self::from_data(TensorData::new(values.to_vec(), shape), from.device))
    }
}

impl<const D: usize> Flat for Tensor<D, Bool> {
    fn put(self, to: &mut Outgoing<'_>) -> Result<()> {
        to.push::<bool>(self.try_into_data().map_err(Error::external)?)
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        let (values, shape) = from.next::<bool, D>()?;
        Ok(Self::from_data(TensorData::new(values.to_vec(), shape), from.device))
    }
}

impl<A: Flat, B: Flat> Flat for (A, B) {
    fn put(self, to: &mut Outgoing<'_>) -> Result<()> {
        self.0.put(to).and_then(|()| self.1.put(to))
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        Ok((A::take(from)?, B::take(from)?))
    }
}

impl<const D: usize> Boundary for Tensor<D> {}
impl<const D: usize> Boundary for Tensor<D, Int> {}
impl<const D: usize> Boundary for Tensor<D, Bool> {}
impl<A: Boundary, B: Boundary> Boundary for (A, B) {}

impl Floats {
    /// Whether one of these depends on a tensor that requires a gradient.
    pub(crate) fn is_tracked(&self) -> bool {
        self.0.iter().any(|(tensor, _)| tensor.is_tracked())
    }

    /// The backward pass from these tensors, given their gradients, if any of them is tracked. burn
    /// starts only from ones, so it gets the sum of their products.
    pub(crate) fn backward(self, gradients: &[dist_core::Tensor]) -> Result<Option<Gradients>> {
        Error::expect_equal("gradients of a segment's outputs", self.0.len(), gradients.len())?;
        let mut terms = Vec::new();
        for ((output, _), gradient) in self.0.into_iter().zip(gradients) {
            if output.is_tracked() {
                let gradient = upload(gradient.as_slice()?, &[gradient.len()], &output.device());
                terms.push((output.cast(FloatDType::F32) * gradient).sum());
            }
        }
        Ok(terms.into_iter().reduce(Tensor::add).map(|total| total.backward()))
    }

    /// The gradient of each of these tensors, if there was a backward pass and it reached it.
    pub(crate) fn gradients(
        self,
        mut store: Option<Gradients>,
        pool: &BufferPool,
    ) -> Result<Vec<Option<dist_core::Tensor>>> {
        let gradients = self.0.into_iter().map(|(input, shape)| {
            let gradient = store.as_mut().and_then(|store| input.grad_remove(store));
            let copy = |values: &[f32]| dist_core::Tensor::from_slice(pool, &shape, values);
            gradient.map(|gradient| read(gradient, copy)).transpose()
        });
        gradients.collect()
    }
}
