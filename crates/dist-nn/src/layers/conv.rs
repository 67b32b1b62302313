use dist_core::math::sum;
use dist_core::{Buffer, Context, Error, Init, Layer, ParameterSpec, Real, Result, Stash, Tensor};
use ndarray::s;

use super::window::{Sweep, Window};
use crate::arguments::{check_gradient, check_slices, extents, matrix, matrix_mut, only};
use crate::matmul::{Gathered, ROW_MULTIPLE, Start, copy_padded, gathered_product, product};

/// Taps per task of the backward pass to the weights.
const TAPS_PER_TASK: usize = 96;

/// Two-dimensional convolution of `[samples, channels, height, width]` with a square kernel.
/// `NAME.weight` is `[outputs, inputs, kernel, kernel]`, as in PyTorch.
#[derive(Clone, Debug)]
pub struct Conv2d {
    name: String,
    inputs: usize,
    outputs: usize,
    window: Window,
    bias: bool,
}

impl Conv2d {
    /// Creates a convolution from `inputs` to `outputs` channels with a `kernel` × `kernel` window,
    /// whose parameters are `NAME.weight` and `NAME.bias`. It has a stride of 1, no padding, Xavier
    /// initial weights and an initial bias of zeros.
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize, kernel: usize) -> Self {
        let window = Window { size: kernel, stride: 1, padding: 0 };
        Self { name: name.into(), inputs, outputs, window, bias: true }
    }

    /// Sets the convolution's stride along both axes, in pixels. The default is 1, and with 0 the
    /// forward pass fails.
    pub fn with_stride(self, stride: usize) -> Self {
        Self { window: Window { stride, ..self.window }, ..self }
    }

    /// Pads every side of the input image with `padding` pixels of zeros. The default is 0.
    pub fn with_padding(self, padding: usize) -> Self {
        Self { window: Window { padding, ..self.window }, ..self }
    }

    /// Removes the convolution's bias, like `bias=False` in PyTorch.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    fn taps(&self) -> usize {
        self.window.size.saturating_pow(2)
    }

    fn patch_len(&self) -> usize {
        self.inputs.saturating_mul(self.taps())
    }

    /// Checks a call, and returns its geometry and the shape of its output.
    fn plan<T>(&self, slices: &[impl AsRef<[T]>], input: &Tensor) -> Result<(Sweep, [usize; 4])> {
        if self.inputs == 0 || self.outputs == 0 {
            return Err(Error::invalid(&self.name, "no input channels, or no output channels"));
        }
        let lengths = [self.outputs.saturating_mul(self.patch_len()), self.outputs];
        check_slices(&self.name, slices, &lengths[..1 + usize::from(self.bias)])?;
        let [samples, channels, height, width] =
            extents(&self.name, input, ["samples", "channels", "height", "width"])?;
        Error::expect_equal(format_args!("{}: channels", self.name), self.inputs, channels)?;
        let sweep = self.window.over(&self.name, [height, width])?;
        Ok((sweep, [samples, self.outputs, sweep.output[0], sweep.output[1]]))
    }

    fn patches<T: Real>(&self, context: &Context<'_>, sweep: &Sweep) -> Result<Buffer<T>> {
        context.buffers.take(self.patch_len().saturating_mul(sweep.output_area()))
    }

    /// Products run with the output channels along their vectors, padded to this many.
    fn width(&self) -> usize {
        self.outputs.next_multiple_of(ROW_MULTIPLE)
    }

    /// Room for one padded image, with its margins zeroed.
    fn canvas<T: Real>(&self, context: &Context<'_>, sweep: &Sweep) -> Result<Buffer<T>> {
        context.buffers.zeros(self.inputs.saturating_mul(sweep.padded_area()))
    }
}

impl<T: Real> Layer<T> for Conv2d {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let Self { name, inputs, outputs, window, .. } = self;
        let fan_out = outputs.saturating_mul(self.taps());
        let init = Init::Xavier { fan_in: self.patch_len(), fan_out };
        let shape = [*outputs, *inputs, window.size, window.size];
        let weight = ParameterSpec::new(format!("{name}.weight"), &shape, init);
        let bias = ParameterSpec::new(format!("{name}.bias"), &[*outputs], Init::Constant(0.0));
        std::iter::once(weight).chain(self.bias.then_some(bias)).collect()
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let input = only(&self.name, inputs)?;
        let (sweep, shape) = self.plan(weights, &input)?;
        let mut output = Tensor::scratch::<T>(context.buffers, &shape)?;
        let (area, width) = (sweep.output_area(), self.width());
        let mut weight = context.buffers.take(self.patch_len() * width)?;
        copy_padded(matrix(weights[0], self.patch_len()).t(), &mut weight, width);
        let mut bias = context.buffers.zeros(width)?;
        weights.get(1).inspect(|values| bias[..self.outputs].copy_from_slice(values));
        let (corners, taps) = (sweep.corners(), sweep.taps(self.inputs));
        let (image_len, output_len) = (self.inputs * sweep.input_area(), self.outputs * area);
        let share = shape[0].div_ceil(context.threads.threads()).max(1);
        let images = input.as_slice::<T>()?.chunks(share * image_len);
        let tasks = images.zip(output.as_slice_mut::<T>()?.chunks_mut(share * output_len));
        context.threads.try_for_each(tasks, |(images, outputs)| {
            let (mut padded, mut by_pixel) =
                (self.canvas(context, &sweep)?, context.buffers.take(area * width)?);
            for (image, output) in images.chunks(image_len).zip(outputs.chunks_mut(output_len)) {
                sweep.pad(image, &mut padded);
                let patches = Gathered { values: &padded, rows: &corners, columns: &taps };
                gathered_product(patches, &weight, &mut by_pixel, width, Start::Bias(&bias));
                let by_pixel = matrix(&by_pixel, width).slice_move(s![.., ..self.outputs]);
                copy_padded(by_pixel.t(), output, area);
            }
            Ok(())
        })?;
        stash.push(input);
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (gradient, input) = (only(&self.name, output_gradients)?, stash.pop()?);
        let (sweep, shape) = self.plan(weights, &input)?;
        check_gradient(&self.name, &gradient, &shape)?;
        let mut input_gradients = Vec::new();
        if context.needs_input_gradients {
            let mut result = Tensor::scratch::<T>(context.buffers, input.shape())?;
            let (weight, area) = (matrix(weights[0], self.patch_len()), sweep.output_area());
            let images =
                result.as_slice_mut::<T>()?.chunks_exact_mut(self.inputs * sweep.input_area());
            let tasks = images.zip(gradient.as_slice::<T>()?.chunks_exact(self.outputs * area));
            context.threads.try_for_each(tasks, |(image, gradient)| {
                let mut patches = self.patches(context, &sweep)?;
                product(
                    weight.t(),
                    matrix(gradient, area),
                    matrix_mut(&mut patches, area),
                    Start::Zero,
                );
                sweep.fold(&patches, image);
                Ok(())
            })?;
            input_gradients.push(result);
        }
        stash.push(input);
        stash.push_exact(gradient);
        Ok(input_gradients)
    }

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        let (gradient, input) = (stash.pop()?, stash.pop()?);
        let (sweep, _) = self.plan(gradients, &input)?;
        let (area, width) = (sweep.output_area(), self.width());
        let (mut padded, mut by_pixel) =
            (self.canvas(context, &sweep)?, context.buffers.take(area * width)?);
        let mut by_tap = context.buffers.zeros(self.patch_len() * width)?;
        let (corners, taps) = (sweep.corners(), sweep.taps(self.inputs));
        gradients[1..].iter_mut().for_each(|bias| bias.fill(T::zero()));
        let images = input.as_slice::<T>()?.chunks_exact(self.inputs * sweep.input_area());
        for (image, gradient) in
            images.zip(gradient.as_slice::<T>()?.chunks_exact(self.outputs * area))
        {
            sweep.pad(image, &mut padded);
            copy_padded(matrix(gradient, area).t(), &mut by_pixel, width);
            let tasks = taps.chunks(TAPS_PER_TASK).zip(by_tap.chunks_mut(TAPS_PER_TASK * width));
            context.threads.for_each(tasks, |(taps, sums)| {
                let seen = Gathered { values: &padded, rows: taps, columns: &corners };
                gathered_product(seen, &by_pixel, sums, width, Start::Keep);
            });
            if let Some(bias) = gradients.get_mut(1) {
                bias.iter_mut()
                    .zip(gradient.chunks_exact(area))
                    .for_each(|(bias, plane)| *bias += sum(plane));
            }
        }
        let by_tap = matrix(&by_tap, width).slice_move(s![.., ..self.outputs]);
        copy_padded(by_tap.t(), gradients[0], self.patch_len());
        Ok(())
    }
}
