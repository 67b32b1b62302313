use dist_core::{Context, Error, Layer, Real, Result, Stash, Tensor};

use super::window::{Sweep, Window};
use crate::arguments::{check_gradient, extents, only};

const NAME: &str = "Pool2d";

/// A pooling layer, which takes the maximum or the mean of each square window of
/// `[samples, channels, height, width]`. It adds no padding.
#[derive(Clone, Copy, Debug)]
pub struct Pool2d {
    window: Window,
    takes_maximum: bool,
}

impl Pool2d {
    /// Creates max pooling over `size` × `size` windows that do not overlap, like PyTorch's
    /// `nn.MaxPool2d`. A NaN counts as the maximum, and in a tie the first element gets the
    /// gradient. The forward pass fails unless `size` is 1 to 255.
    pub fn max(size: usize) -> Self {
        Self { window: Window { size, stride: size, padding: 0 }, takes_maximum: true }
    }

    /// Creates average pooling over `size` × `size` windows that do not overlap, like PyTorch's
    /// `nn.AvgPool2d`.
    pub fn mean(size: usize) -> Self {
        Self { takes_maximum: false, ..Self::max(size) }
    }

    /// Sets the distance between pooling windows, in pixels. The default is the window's size.
    pub fn with_stride(self, stride: usize) -> Self {
        Self { window: Window { stride, ..self.window }, ..self }
    }

    fn plan(&self, [samples, channels, height, width]: [usize; 4]) -> Result<(Sweep, [usize; 4])> {
        let sweep = self.window.over(NAME, [height, width])?;
        if u16::try_from(self.window.size.saturating_pow(2)).is_err() && self.takes_maximum {
            return Err(Error::mismatch(
                "Pool2d: size of a max window",
                "at most 255",
                self.window.size,
            ));
        }
        Ok((sweep, [samples, channels, sweep.output[0], sweep.output[1]]))
    }

    /// Calls `visit(tap, output, pixel)` for every pixel of every window of one plane, tap by tap.
    #[inline(always)]
    fn for_each_pixel(&self, sweep: &Sweep, mut visit: impl FnMut(u16, usize, usize)) {
        for tap in 0..self.window.size.pow(2) {
            for (outputs, first) in sweep.runs(tap) {
                for (step, output) in outputs.enumerate() {
                    visit(tap as u16, output, first + step * self.window.stride);
                }
            }
        }
    }

    fn share<T: Real>(&self) -> T {
        T::of((self.window.size as f64 * self.window.size as f64).recip())
    }
}

impl<T: Real> Layer<T> for Pool2d {
    fn forward(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let input = only(NAME, inputs)?;
        let input_shape = extents(NAME, &input, ["samples", "channels", "height", "width"])?;
        let (sweep, shape) = self.plan(input_shape)?;
        let mut output = Tensor::zeros::<T>(context.buffers, &shape)?;
        let planes = (input.as_slice::<T>()?.chunks_exact(sweep.input_area()))
            .zip(output.as_slice_mut::<T>()?.chunks_exact_mut(sweep.output_area()));
        if self.takes_maximum {
            let mut winners = Tensor::scratch::<u16>(context.buffers, &shape)?;
            let planes =
                planes.zip(winners.as_slice_mut::<u16>()?.chunks_exact_mut(sweep.output_area()));
            context.threads.for_each(planes, |((plane, best), winners)| {
                self.for_each_pixel(&sweep, |tap, output, pixel| {
                    let (value, so_far) = (plane[pixel], best[output]);
                    let wins = (tap == 0) | (value > so_far) | value.is_nan();
                    best[output] = std::hint::select_unpredictable(wins, value, so_far);
                    winners[output] = std::hint::select_unpredictable(wins, tap, winners[output]);
                });
            });
            stash.push_exact(winners);
        } else {
            let share = self.share::<T>();
            context.threads.for_each(planes, |(plane, means)| {
                self.for_each_pixel(&sweep, |_, output, pixel| {
                    means[output] += plane[pixel] * share
                });
            });
        }
        stash.push_value(input_shape);
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (gradient, input_shape) = (only(NAME, output_gradients)?, stash.pop_value()?);
        let (sweep, shape) = self.plan(input_shape)?;
        check_gradient(NAME, &gradient, &shape)?;
        let mut result = Tensor::zeros::<T>(context.buffers, &input_shape)?;
        let planes = (result.as_slice_mut::<T>()?.chunks_exact_mut(sweep.input_area()))
            .zip(gradient.as_slice::<T>()?.chunks_exact(sweep.output_area()));
        if self.takes_maximum {
            let winners = stash.pop()?;
            let planes = planes.zip(winners.as_slice::<u16>()?.chunks_exact(sweep.output_area()));
            context.threads.for_each(planes, |((plane, gradient), winners)| {
                self.for_each_pixel(&sweep, |tap, output, pixel| {
                    let won = winners[output] == tap;
                    plane[pixel] +=
                        std::hint::select_unpredictable(won, gradient[output], T::zero());
                });
            });
        } else {
            let share = self.share::<T>();
            context.threads.for_each(planes, |(plane, gradient)| {
                self.for_each_pixel(&sweep, |_, output, pixel| {
                    plane[pixel] += gradient[output] * share
                });
            });
        }
        Ok(vec![result])
    }
}
