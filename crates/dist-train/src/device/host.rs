//! Work that the host does on a device's buffers: in place if it can reach them, or on a copy.

use std::borrow::Cow;

use dist_amp::Weights;
use dist_core::kernels::vectorize;
use dist_core::{DType, Element, Float, Real, Result, bf16, f16};

use super::{Device, DeviceBuffer, View, ViewMut};
use crate::rules::{Update, UpdateRule};

/// Elements of an update per task.
const TASK: usize = 1 << 15;
/// Elements of a gradient that are scaled at a time, so that the rule finds them in the cache.
const RUN: usize = 1 << 12;

/// Evaluates `$body` with `$element` standing for `$dtype`, a floating-point type.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            dist_core::DType::BF16 => {
                type $element = dist_core::bf16;
                $body
            }
            dist_core::DType::F16 => {
                type $element = dist_core::f16;
                $body
            }
            dist_core::DType::F64 => {
                type $element = f64;
                $body
            }
            _ => {
                type $element = f32;
                $body
            }
        }
    };
}
pub(crate) use with_element;

/// A view that the host may change.
struct Lent<'a, D: Device, E> {
    device: &'a D,
    view: ViewMut<'a, D::Buffer>,
    /// The elements, if the host cannot reach them where they lie.
    copy: Option<Vec<E>>,
}

impl<'a, D: Device, E: Float> Lent<'a, D, E> {
    fn new(device: &'a D, view: ViewMut<'a, D::Buffer>) -> Result<Self> {
        let copy = match device.in_place::<E>(view.buffer) {
            Some(_) => None,
            None => Some(device.download(view.view())?.into_owned()),
        };
        Ok(Self { device, view, copy })
    }

    fn values(&mut self) -> &mut [E] {
        match (&mut self.copy, self.device.in_place(self.view.buffer)) {
            (Some(copy), _) => copy,
            (None, all) => &mut all.unwrap_or_default()[self.view.range.clone()],
        }
    }

    fn give_back(self) -> Result<()> {
        self.copy.map_or(Ok(()), |copy| self.device.upload(&copy, self.view))
    }
}

/// Lets `work` change elements of type `E`.
pub(crate) fn modify<D: Device, E: Float, R>(
    device: &D,
    mut view: ViewMut<'_, D::Buffer>,
    work: impl FnOnce(&mut [E]) -> Result<R>,
) -> Result<R> {
    let mut lent = Lent::new(device, view.reborrow())?;
    let result = work(lent.values())?;
    lent.give_back().map(|()| result)
}

/// The values of a buffer of any type, in the type that the device computes in.
pub(crate) fn download_real<'a, D: Device>(
    device: &D,
    view: View<'a, D::Buffer>,
) -> Result<Cow<'a, [D::Real]>> {
    let dtype = view.buffer.dtype();
    if dtype == D::Real::DTYPE {
        return device.download(view);
    }
    let mut values = vec![D::Real::default(); view.range.len()];
    match dtype {
        DType::BF16 => Weights::BF16(&device.download(view)?).widen_into(&mut values)?,
        _ => Weights::F16(&device.download(view)?).widen_into(&mut values)?,
    }
    Ok(Cow::Owned(values))
}

/// The nearest values in a 16-bit type.
pub(crate) fn rounded<T: Real, E: Float<Wide = f32>>(values: &[T]) -> Vec<E> {
    values.iter().map(|value| E::from_wide(value.as_f64() as f32)).collect()
}

/// The reverse of [`download_real`], which rounds if the buffer's type is narrower.
fn upload_real<D: Device>(
    device: &D,
    values: &[D::Real],
    view: ViewMut<'_, D::Buffer>,
) -> Result<()> {
    match view.buffer.dtype() {
        DType::BF16 => device.upload::<bf16>(&rounded(values), view),
        DType::F16 => device.upload::<f16>(&rounded(values), view),
        _ => device.upload(values, view),
    }
}

/// [`upload_real`] of the values that `fill` writes, with no copy where the host can do without.
pub(crate) fn write_real<D: Device>(
    device: &D,
    view: ViewMut<'_, D::Buffer>,
    fill: impl FnOnce(&mut [D::Real]) -> Result<()>,
) -> Result<()> {
    if let Some(all) = device.in_place(view.buffer) {
        return fill(&mut all[view.range]);
    }
    let mut values = vec![D::Real::default(); view.range.len()];
    fill(&mut values)?;
    upload_real(device, &values, view)
}

/// [`Device::update`], for weights that are in the host's memory.
pub(crate) fn apply_rule<D: Device>(
    device: &D,
    rule: &dyn UpdateRule<D::Real>,
    update: &Update<'_>,
    weights: &mut [D::Real],
    gradient_factor: f64,
    gradient: View<'_, D::Buffer>,
    state: &mut [D::Buffer],
) -> Result<()> {
    let gradient = device.download(gradient)?;
    let lent = state.iter_mut().map(|buffer| Lent::new(device, buffer.view_mut()));
    let mut lent = lent.collect::<Result<Vec<_>>>()?;
    let mut state: Vec<_> = lent.iter_mut().map(Lent::values).collect();
    let factor = D::Real::of(gradient_factor);
    if rule.needs_whole_tensors() {
        let mut scaled = device.host_buffers().take(gradient.len())?;
        scale_into(&gradient, factor, &mut scaled);
        rule.apply(update, weights, &scaled, &mut state);
    } else {
        let tasks = cut(TASK, weights, &gradient, state);
        update.threads.for_each(tasks, |(weights, gradient, state)| {
            let mut scaled = [D::Real::default(); RUN];
            for (weights, gradient, mut state) in cut(RUN, weights, gradient, state) {
                let scaled = &mut scaled[..gradient.len()];
                scale_into(gradient, factor, scaled);
                rule.apply(update, weights, scaled, &mut state);
            }
        });
    }
    lent.into_iter().try_for_each(Lent::give_back)
}

/// Matching runs of the weights, the gradient and each tensor of the state.
type Runs<'a, T> = (&'a mut [T], &'a [T], Vec<&'a mut [T]>);

fn cut<'a, T>(
    len: usize,
    weights: &'a mut [T],
    gradient: &'a [T],
    state: Vec<&'a mut [T]>,
) -> impl Iterator<Item = Runs<'a, T>> {
    let mut state: Vec<_> = state.into_iter().map(|tensor| tensor.chunks_mut(len)).collect();
    weights.chunks_mut(len).zip(gradient.chunks(len)).map(move |(weights, gradient)| {
        (weights, gradient, state.iter_mut().filter_map(Iterator::next).collect())
    })
}

fn scale_into<T: Real>(values: &[T], factor: T, scaled: &mut [T]) {
    vectorize(
        #[inline(always)]
        move || {
            for (scaled, &value) in scaled.iter_mut().zip(values) {
                *scaled = value * factor;
            }
        },
    );
}
