use dist_core::kernels::vectorize;
use dist_core::math::exp;
use dist_core::{Context, Layer, Mode, Real, Result, Stash, Tensor};

use crate::arguments::{check_gradient, only};

/// Elements per task.
const BLOCK: usize = 1 << 14;

/// The activation `max(x, 0)`, like PyTorch's `nn.ReLU`. NaN stays NaN.
#[derive(Clone, Copy, Debug, Default)]
pub struct Relu;

/// The GELU activation in its tanh form, as in GPT-2 and PyTorch's `nn.GELU(approximate="tanh")`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gelu;

/// The GELU activation in its erf form, `x·Φ(x)`, like PyTorch's default `nn.GELU`. The normal
/// distribution function Φ is accurate to 10⁻⁷.
#[derive(Clone, Copy, Debug, Default)]
pub struct ErfGelu;

impl Relu {
    #[inline(always)]
    fn value_and_slope<T: Real>(x: T) -> (T, T) {
        if x <= T::zero() { (T::zero(), T::zero()) } else { (x, T::one()) }
    }
}

impl Gelu {
    /// ½x(1 + tanh u) is x·σ(2u), which needs one exponential.
    #[inline(always)]
    fn value_and_slope<T: Real>(x: T) -> (T, T) {
        const LINEAR: f64 = std::f64::consts::SQRT_2 * std::f64::consts::FRAC_2_SQRT_PI;
        const CUBIC: f64 = LINEAR * 0.044715;
        let square = x * x;
        let gate = (T::one() + exp(x * square.mul_add(T::of(-CUBIC), T::of(-LINEAR)))).recip();
        let value = x * gate;
        let inner_slope = square.mul_add(T::of(3.0 * CUBIC), T::of(LINEAR));
        (value, (value * (T::one() - gate)).mul_add(inner_slope, gate))
    }
}

impl ErfGelu {
    /// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun.
    #[inline(always)]
    fn value_and_slope<T: Real>(x: T) -> (T, T) {
        const PEAK: f64 = std::f64::consts::FRAC_2_SQRT_PI / (2.0 * std::f64::consts::SQRT_2);
        let density = exp(x * x * T::of(-0.5)) * T::of(PEAK);
        let t = x.abs().mul_add(T::of(0.231_641_9), T::one()).recip();
        let mut series = T::of(1.330_274_429);
        for coefficient in [-1.821_255_978, 1.781_477_937, -0.356_563_782, 0.319_381_53] {
            series = series.mul_add(t, T::of(coefficient));
        }
        let tail = density * series * t;
        let gate = if x < T::zero() { tail } else { T::one() - tail };
        (x * gate, x.mul_add(density, gate))
    }
}

/// The activations stash their slopes, which leaves one multiplication for the backward pass.
macro_rules! activation {
    ($name:ident) => {
        impl<T: Real> Layer<T> for $name {
            fn forward(
                &self,
                context: &Context<'_>,
                _: &[&[T]],
                inputs: Vec<Tensor>,
                stash: &mut Stash,
            ) -> Result<Vec<Tensor>> {
                let mut input = only(stringify!($name), inputs)?;
                let mut output = Tensor::scratch::<T>(context.buffers, input.shape())?;
                let outputs = output.as_slice_mut::<T>()?.chunks_mut(BLOCK);
                let blocks = input.as_slice_mut::<T>()?.chunks_mut(BLOCK).zip(outputs);
                context.threads.for_each(blocks, |(inputs, outputs)| {
                    vectorize(
                        #[inline(always)]
                        || {
                            for (input, output) in inputs.iter_mut().zip(outputs) {
                                (*output, *input) = Self::value_and_slope(*input);
                            }
                        },
                    );
                });
                if context.mode == Mode::Train {
                    stash.push(input);
                }
                Ok(vec![output])
            }

            fn backward_input(
                &self,
                context: &Context<'_>,
                _: &[&[T]],
                output_gradients: Vec<Tensor>,
                stash: &mut Stash,
            ) -> Result<Vec<Tensor>> {
                let mut gradient = only(stringify!($name), output_gradients)?;
                let slopes = stash.pop()?;
                check_gradient(stringify!($name), &gradient, slopes.shape())?;
                multiply::<T>(context, gradient.as_slice_mut()?, slopes.as_slice()?);
                Ok(vec![gradient])
            }
        }
    };
}

activation!(Relu);
activation!(Gelu);
activation!(ErfGelu);

fn multiply<T: Real>(context: &Context<'_>, values: &mut [T], factors: &[T]) {
    let blocks = values.chunks_mut(BLOCK).zip(factors.chunks(BLOCK));
    context.threads.for_each(blocks, |(values, factors)| {
        vectorize(
            #[inline(always)]
            || {
                for (value, factor) in values.iter_mut().zip(factors) {
                    *value *= *factor;
                }
            },
        );
    });
}
