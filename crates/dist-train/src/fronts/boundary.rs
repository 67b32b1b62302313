//! The tensors between two segments, and between the last segment and the loss.

use dist_amp::Precision;
use dist_core::device::Value;
use dist_core::{BufferPool, DType, Error, Result, Tensor};

/// Rounds the f32 ones to `precision`.
pub(super) fn narrow(
    precision: Precision,
    pool: &BufferPool,
    values: Vec<Value>,
) -> Result<Vec<Value>> {
    let types = [DType::F32, precision.dtype()];
    convert(values, types, |tensor| precision.narrow(pool, vec![tensor]))
}

/// The reverse of [`narrow`].
pub(super) fn widen(
    precision: Precision,
    pool: &BufferPool,
    values: Vec<Value>,
) -> Result<Vec<Value>> {
    let types = [precision.dtype(), DType::F32];
    convert(values, types, |tensor| precision.widen(pool, vec![tensor]))
}

fn convert(
    values: Vec<Value>,
    [from, to]: [DType; 2],
    on_host: impl Fn(Tensor) -> Result<Vec<Tensor>>,
) -> Result<Vec<Value>> {
    let converted = values.into_iter().map(|value| match value {
        _ if value.dtype() != from => Ok(value),
        Value::Host(tensor) => Ok(Value::Host(on_host(tensor)?.remove(0))),
        Value::Device(array) => array.cast(to).map(Value::Device),
    });
    converted.collect()
}

pub(super) fn float_shapes(values: &[Value]) -> Vec<Vec<usize>> {
    let floats = values.iter().filter(|value| value.dtype().is_float());
    floats.map(|value| value.shape().to_vec()).collect()
}

pub(super) fn zeros(shape: &[usize], pool: &BufferPool) -> Result<Value> {
    Tensor::zeros::<f32>(pool, shape).map(Value::Host)
}

/// The gradients of the inputs of `what`, with zeros for those that its backward pass missed.
pub(super) fn complete(
    what: impl std::fmt::Display,
    gradients: Vec<Option<Value>>,
    shapes: Vec<Vec<usize>>,
    pool: &BufferPool,
) -> Result<Vec<Value>> {
    let what = format_args!("gradients of the inputs of {what}");
    Error::expect_equal(what, shapes.len(), gradients.len())?;
    // Nothing but zeros would stop every earlier segment from learning, and nothing would show it.
    if !gradients.is_empty() && gradients.iter().all(Option::is_none) {
        let reason = "none came back; it detaches them, or uses an operation with no backward pass";
        return Err(Error::invalid(what, reason));
    }
    let or_zeros = |(gradient, shape): (Option<Value>, Vec<usize>)| {
        gradient.map_or_else(|| zeros(&shape, pool), Ok)
    };
    gradients.into_iter().zip(shapes).map(or_zeros).collect()
}
