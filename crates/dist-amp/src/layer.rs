use std::fmt;

use dist_core::{Buffer, BufferPool, Context, Layer, Mode, Real, Result, Stash, Tensor, Weights};

use crate::Precision;

/// Lies on top of a stash between passes: for each of its activations, whether it was narrowed.
/// A 16-bit tensor of the layer's own must come back as it was.
struct Narrowed(Vec<bool>);

/// Runs any [`Layer`] in mixed precision, with no help from the layer.
///
/// The calls mirror [`Layer`]'s. Each widens its weights, tensors and stash into pooled memory,
/// lets the layer compute in f32, and narrows what remains afterwards. So outputs, input gradients
/// and saved activations are held in 16 bits, and weight gradients are f32. Tensors that are not
/// floats, and inputs that are already f32, reach the layer as they are.
///
/// Under [`Precision::BF16`] the layer's context has [`Context::bf16_products`] set.
/// Under [`Precision::F32`] every call goes straight to the layer.
///
/// ```
/// use dist_amp::{MixedLayer, Precision};
/// use dist_core::{BufferPool, Context, DType, Layer, Mode, Result, Stash, Tensor, ThreadPool};
///
/// struct Identity;
///
/// impl Layer for Identity {
///     fn forward(&self, _: &Context, _: &[&[f32]], inputs: Vec<Tensor>, _: &mut Stash)
///         -> Result<Vec<Tensor>> { Ok(inputs) }
///     fn backward_input(&self, _: &Context, _: &[&[f32]], slopes: Vec<Tensor>, _: &mut Stash)
///         -> Result<Vec<Tensor>> { Ok(slopes) }
/// }
///
/// let buffers = BufferPool::default();
/// let threads = ThreadPool::new(1)?;
/// let context = Context::new(Mode::Train, &buffers, &threads);
/// let layer = MixedLayer::new(&Identity, Precision::BF16)?;
/// let inputs = vec![Tensor::from_slice(&buffers, &[2], &[1.0f32, 2.0])?];
/// let outputs = layer.forward(&context, &[], inputs, &mut Stash::new())?;
/// assert_eq!(outputs[0].dtype(), DType::BF16);
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct MixedLayer<'a, T: Real = f32> {
    layer: &'a dyn Layer<T>,
    precision: Precision,
}

impl<'a, T: Real> MixedLayer<'a, T> {
    /// Wraps `layer` to run in `precision`, without copying anything. It fails if the precision is
    /// 16-bit and the layer does not compute in f32.
    pub fn new(layer: &'a dyn Layer<T>, precision: Precision) -> Result<Self> {
        precision.check_model::<T>()?;
        Ok(Self { layer, precision })
    }

    /// Runs [`Layer::forward`], and rounds the outputs and the saved activations to the precision.
    /// `stash` must be this layer's alone, and go back only to a `MixedLayer` of the same
    /// precision.
    pub fn forward(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let context = &self.context(context);
        let outputs =
            self.call(context.buffers, inputs, |inputs| match self.layer.as_narrow() {
                Some(layer) => layer.forward_narrow(context, weights, inputs, stash),
                None => with_widened(context.buffers, weights, |weights| {
                    self.layer.forward(context, weights, inputs, stash)
                }),
            })?;
        self.narrow_stash(context.buffers, stash, |_| context.mode == Mode::Train)?;
        Ok(outputs)
    }

    /// Runs [`Layer::backward_input`], and returns the inputs' gradients rounded to the precision.
    ///
    /// What it leaves on `stash` is narrowed only where that loses nothing, as for the activations
    /// that the forward pass saved. Gradients made inside the layer wait in f32, so that the two
    /// halves give the bits of [`MixedLayer::backward`].
    pub fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let context = &self.context(context);
        self.widen_stash(context.buffers, stash)?;
        let pass = |wide| match self.layer.as_narrow() {
            Some(layer) => layer.backward_input_narrow(context, weights, wide, stash),
            None => with_widened(context.buffers, weights, |weights| {
                self.layer.backward_input(context, weights, wide, stash)
            }),
        };
        let gradients = self.call(context.buffers, output_gradients, pass)?;
        self.narrow_stash(context.buffers, stash, |tensor| self.precision.holds_exactly(tensor))?;
        Ok(gradients)
    }

    /// Runs [`Layer::backward_weights`] on the `stash` that `backward_input` left, and overwrites
    /// `gradients` in full precision.
    pub fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        self.widen_stash(context.buffers, &mut stash)?;
        self.layer.backward_weights(&self.context(context), stash, gradients)
    }

    /// Runs the whole backward pass, [`Layer::backward`]. It overwrites the weights' `gradients` in
    /// full precision, and returns the inputs' gradients rounded to the precision.
    pub fn backward(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<Vec<Tensor>> {
        let context = &self.context(context);
        self.widen_stash(context.buffers, &mut stash)?;
        self.call(context.buffers, output_gradients, |wide| match self.layer.as_narrow() {
            Some(layer) => {
                let results = layer.backward_input_narrow(context, weights, wide, &mut stash)?;
                self.layer.backward_weights(context, stash, gradients).map(|()| results)
            }
            None => with_widened(context.buffers, weights, |weights| {
                self.layer.backward(context, weights, wide, stash, gradients)
            }),
        })
    }

    /// The context that the layer itself is given.
    fn context<'c>(&self, given: &Context<'c>) -> Context<'c> {
        let mut context = *given;
        context.bf16_products |= self.precision == Precision::BF16;
        context
    }

    /// Runs `pass` on the widened `tensors`, and narrows its result.
    fn call(
        &self,
        pool: &BufferPool,
        tensors: Vec<Tensor>,
        pass: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let results = pass(self.precision.widen(pool, tensors)?)?;
        self.precision.narrow(pool, results)
    }

    fn narrow_stash(
        &self,
        pool: &BufferPool,
        stash: &mut Stash,
        wanted: impl Fn(&Tensor) -> bool,
    ) -> Result<()> {
        if self.precision == Precision::F32 {
            return Ok(());
        }
        let mut narrowed = Vec::new();
        stash.visit_activations(&mut |tensor| {
            narrowed.push(wanted(tensor) && self.precision.narrow_tensor(pool, tensor)?);
            Ok(())
        })?;
        stash.push_value(Narrowed(narrowed));
        Ok(())
    }

    fn widen_stash(&self, pool: &BufferPool, stash: &mut Stash) -> Result<()> {
        if self.precision == Precision::F32 {
            return Ok(());
        }
        let mut narrowed = stash.pop_value::<Narrowed>()?.0.into_iter();
        stash.visit_activations(&mut |tensor| match narrowed.next() {
            Some(true) => self.precision.widen_tensor(pool, tensor),
            _ => Ok(()),
        })
    }
}

impl<T: Real> fmt::Debug for MixedLayer<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MixedLayer({})", self.precision)
    }
}

fn with_widened<T: Real, R>(
    pool: &BufferPool,
    weights: &[Weights<'_, T>],
    pass: impl FnOnce(&[&[T]]) -> Result<R>,
) -> Result<R> {
    let widened = weights.iter().map(|&weights| Widened::new(pool, weights));
    let widened = widened.collect::<Result<Vec<_>>>()?;
    pass(&Vec::from_iter(widened.iter().map(Widened::as_slice)))
}

/// One parameter in the type that the layer computes in, for the length of a call.
enum Widened<'a, T> {
    Borrowed(&'a [T]),
    Pooled(Buffer<T>),
}

impl<'a, T: Real> Widened<'a, T> {
    fn new(pool: &BufferPool, weights: Weights<'a, T>) -> Result<Self> {
        if let Weights::Full(values) = weights {
            return Ok(Self::Borrowed(values));
        }
        let mut buffer = pool.take(weights.len())?;
        weights.widen_into(&mut buffer)?;
        Ok(Self::Pooled(buffer))
    }

    fn as_slice(&self) -> &[T] {
        match self {
            Self::Borrowed(values) => values,
            Self::Pooled(buffer) => buffer,
        }
    }
}
