//! Tensors on their way between burn and the trainer, which passes them from segment to segment.

use burn::prelude::{Bool, Device, Int, Tensor};
use burn::tensor::{FloatDType, Gradients};
use dist_core::device::Value;
use dist_core::{BufferPool, Error, Result};

use self::sealed::{Flat, Incoming, Outgoing};
use crate::array::{Native, Rows, moved, rows_of};
use crate::host::leaf;

/// What goes into or comes out of a segment: a `Tensor` of any rank and kind, or a pair of such
/// things. Floating-point tensors travel as f32.
pub trait Boundary: Flat {}

mod sealed {
    use super::{BufferPool, Device, Floats, Result, Value};

    pub trait Flat: Sized {
        fn put(self, to: &mut Outgoing) -> Result<()>;
        fn take(from: &mut Incoming<'_>) -> Result<Self>;
    }

    #[derive(Default)]
    #[expect(missing_debug_implementations, reason = "no user can name it")]
    pub struct Outgoing {
        pub(super) values: Vec<Value>,
        pub(super) floats: Floats,
    }

    #[expect(missing_debug_implementations, reason = "no user can name it")]
    pub struct Incoming<'a> {
        pub(super) device: &'a Device,
        pub(super) pool: &'a BufferPool,
        pub(super) tracked: bool,
        pub(super) values: std::vec::IntoIter<Value>,
        pub(super) floats: Floats,
    }
}

/// The floating-point tensors of a boundary, which are those that gradients belong to. Each is in
/// rows, with its shape beside it, so that tensors of any rank fit in one list.
#[derive(Default)]
pub(crate) struct Floats(Vec<(Tensor<2>, Vec<usize>)>);

/// Brings `values` into burn. If they are `tracked`, a backward pass will reach the floats.
pub(crate) fn enter<B: Boundary>(
    values: Vec<Value>,
    device: &Device,
    tracked: bool,
    pool: &BufferPool,
) -> Result<(B, Floats)> {
    let given = values.len();
    let mut from =
        Incoming { device, pool, tracked, values: values.into_iter(), floats: Floats::default() };
    let boundary = B::take(&mut from)?;
    Error::expect_equal("tensors that the closure takes", given - from.values.len(), given)?;
    Ok((boundary, from.floats))
}

/// Hands a boundary to the trainer.
pub(crate) fn leave(boundary: impl Boundary) -> Result<(Vec<Value>, Floats)> {
    let mut to = Outgoing::default();
    boundary.put(&mut to)?;
    Ok((to.values, to.floats))
}

/// `value` on `device`, with its autodiff if it has any.
fn rows_on(value: Value, device: &Device, pool: &BufferPool) -> Result<Rows> {
    let plain = &device.clone().without_autodiff();
    let upload =
        |it: &dist_core::Tensor| Native::upload(it.dtype(), it.shape(), it.as_bytes(), plain);
    Ok(match value.into_array(pool, upload)?.into_rows()? {
        Rows::Float(rows) => Rows::Float(moved!(rows, device)),
        Rows::Int(rows) => Rows::Int(moved!(rows, device)),
        Rows::Bool(rows) => Rows::Bool(moved!(rows, device)),
    })
}

fn other_kind(expected: &str) -> Error {
    Error::mismatch("kind of a tensor that the closure takes", expected, "another")
}

impl Incoming<'_> {
    fn next<const D: usize>(&mut self) -> Result<(Rows, [usize; D])> {
        let missing = || Error::invalid("tensors that the closure takes", "more than it was given");
        let value = self.values.next().ok_or_else(missing)?;
        let shape = value.shape().try_into().map_err(|_| {
            let given = format_args!("{:?}", value.shape());
            Error::mismatch("rank of a tensor that the closure takes", D, given)
        })?;
        Ok((rows_on(value, self.device, self.pool)?, shape))
    }
}

impl Outgoing {
    fn push(&mut self, rows: Rows, shape: &[usize]) -> Result<()> {
        self.values.push(Value::Device(Box::new(Native::new(rows, shape)?)));
        Ok(())
    }
}

impl<const D: usize> Flat for Tensor<D> {
    fn put(self, to: &mut Outgoing) -> Result<()> {
        let shape = self.dims();
        let rows = self.reshape(rows_of(&shape));
        to.push(Rows::Float(rows.clone().without_autodiff().cast(FloatDType::F32)), &shape)?;
        to.floats.0.push((rows, shape.into()));
        Ok(())
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        let (Rows::Float(rows), shape) = from.next::<D>()? else { return Err(other_kind("Float")) };
        let rows = leaf(rows, from.tracked);
        from.floats.0.push((rows.clone(), shape.into()));
        Ok(rows.reshape(shape))
    }
}

impl<const D: usize> Flat for Tensor<D, Int> {
    fn put(self, to: &mut Outgoing) -> Result<()> {
        let shape = self.dims();
        to.push(Rows::Int(self.without_autodiff().reshape(rows_of(&shape))), &shape)
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        let (Rows::Int(rows), shape) = from.next::<D>()? else { return Err(other_kind("Int")) };
        Ok(rows.reshape(shape))
    }
}

impl<const D: usize> Flat for Tensor<D, Bool> {
    fn put(self, to: &mut Outgoing) -> Result<()> {
        let shape = self.dims();
        to.push(Rows::Bool(self.without_autodiff().reshape(rows_of(&shape))), &shape)
    }

    fn take(from: &mut Incoming<'_>) -> Result<Self> {
        let (Rows::Bool(rows), shape) = from.next::<D>()? else { return Err(other_kind("Bool")) };
        Ok(rows.reshape(shape))
    }
}

impl<A: Flat, B: Flat> Flat for (A, B) {
    fn put(self, to: &mut Outgoing) -> Result<()> {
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
    pub(crate) fn backward(
        self,
        gradients: Vec<Value>,
        pool: &BufferPool,
    ) -> Result<Option<Gradients>> {
        Error::expect_equal("gradients of a segment's outputs", self.0.len(), gradients.len())?;
        let mut terms = Vec::new();
        let pairs = self.0.into_iter().map(|(output, _)| output).zip(gradients);
        for (output, gradient) in pairs.filter(|(output, _)| output.is_tracked()) {
            let Rows::Float(gradient) = rows_on(gradient, &output.device(), pool)? else {
                return Err(other_kind("Float"));
            };
            terms.push((output.cast(FloatDType::F32) * gradient).sum());
        }
        Ok(terms.into_iter().reduce(Tensor::add).map(|total| total.backward()))
    }

    /// The gradient of each of these tensors, if there was a backward pass and it reached it.
    pub(crate) fn gradients(self, mut store: Option<Gradients>) -> Result<Vec<Option<Value>>> {
        let gradients = self.0.into_iter().map(|(input, shape)| {
            let gradient = store.as_mut().and_then(|store| input.grad_remove(store));
            gradient.map(|it| Native::float(it)?.reshape(&shape).map(Value::Device)).transpose()
        });
        gradients.collect()
    }
}
