use dist_core::kernels::{self, vectorize};
use dist_core::math::exp;
use dist_core::{Context, Layer, NarrowLayer, ParameterSpec, Real, Result, Stash, Tensor, Weights};

use super::{RmsNorm, Stream, parameters_of, places};
use crate::arguments::{check_gradient, matrix, matrix_mut, only, passes_of_narrow};
use crate::layers::Linear;
use crate::matmul::Start;

/// Elements per task.
const BLOCK: usize = 1 << 14;

/// `x + down(silu(gate(n)) × up(n))`, where `n` is the norm of `x`.
pub(crate) struct FeedForward {
    pub(crate) norm: RmsNorm,
    /// The gate, the one up and the one down.
    pub(crate) linears: [Linear; 3],
}

#[inline(always)]
fn sigmoid<T: Real>(x: T) -> T {
    (T::one() + exp(-x)).recip()
}

/// `silu(gates) × ups`.
fn activate<T: Real>(context: &Context<'_>, gates: &Tensor, ups: &Tensor) -> Result<Tensor> {
    let mut result = Tensor::scratch::<T>(context.buffers, gates.shape())?;
    let blocks = (result.as_slice_mut::<T>()?.chunks_mut(BLOCK))
        .zip(gates.as_slice::<T>()?.chunks(BLOCK).zip(ups.as_slice::<T>()?.chunks(BLOCK)));
    context.threads.for_each(blocks, |(results, (gates, ups))| {
        vectorize(
            #[inline(always)]
            || {
                for (result, (&gate, &up)) in results.iter_mut().zip(gates.iter().zip(ups)) {
                    *result = gate * sigmoid(gate) * up;
                }
            },
        );
    });
    Ok(result)
}

/// Replaces `gates` and `ups` with their gradients, given that of [`activate`]'s result.
fn differentiate<T: Real>(context: &Context<'_>, gradient: &[T], gates: &mut [T], ups: &mut [T]) {
    let blocks = gradient.chunks(BLOCK).zip(gates.chunks_mut(BLOCK).zip(ups.chunks_mut(BLOCK)));
    context.threads.for_each(blocks, |(gradients, (gates, ups))| {
        vectorize(
            #[inline(always)]
            || {
                for (&gradient, (gate, up)) in gradients.iter().zip(gates.iter_mut().zip(ups)) {
                    let open = sigmoid(*gate);
                    let value = *gate * open;
                    let slope = value.mul_add(T::one() - open, open);
                    (*gate, *up) = (gradient * *up * slope, gradient * value);
                }
            },
        );
    });
}

impl<T: Real> NarrowLayer<T> for FeedForward {
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let [gate, up, down] = &self.linears;
        let [of_gate, of_up, of_down] = places(&self.linears, 0, weights.len())?;
        let Stream { hidden, positions, labels } =
            Stream::new(&self.norm.name, inputs, self.norm.width)?;
        let mut project = |linear: &Linear, weights, input: &Tensor| -> Result<Tensor> {
            let shape = [positions.len(), linear.outputs()];
            let mut output = Tensor::scratch::<T>(context.buffers, &shape)?;
            let result = matrix_mut(output.as_slice_mut()?, linear.outputs());
            linear.project(context, weights, input.as_slice()?, result, stash)?;
            Ok(output)
        };
        let normed = self.norm.with(weights[0])?.forward(context, &hidden)?;
        let gates = project(gate, &weights[of_gate], &normed)?;
        let ups = project(up, &weights[of_up], &normed)?;
        let mut output = project(down, &weights[of_down], &activate::<T>(context, &gates, &ups)?)?;
        down.finish_output::<T>(output.as_slice_mut()?)?;
        kernels::add::<T>(output.as_slice_mut()?, hidden.as_slice()?);
        [hidden, gates, ups].into_iter().for_each(|tensor| stash.push(tensor));
        Ok(vec![output, positions, labels])
    }

    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let [gate, up, down] = &self.linears;
        let [of_gate, of_up, of_down] = places(&self.linears, 0, weights.len())?;
        let gradient = only(&self.norm.name, output_gradients)?;
        let mut ups = stash.pop()?;
        let mut gates = stash.pop()?;
        let hidden = stash.pop()?;
        check_gradient(&self.norm.name, &gradient, hidden.shape())?;

        let mut left = Stash::new();
        let mut back = |linear: &Linear,
                        weights,
                        input: &Tensor,
                        gradient: &Tensor,
                        result: &mut Tensor,
                        start| {
            let gradient = matrix(gradient.as_slice()?, linear.outputs());
            let result = Some((result.as_slice_mut()?, start));
            let own =
                linear.project_back(context, weights, input.as_slice()?, gradient, result, stash);
            own.map(|own| left.push_nested(own))
        };
        let activated = activate::<T>(context, &gates, &ups)?;
        let mut of_activated = Tensor::scratch::<T>(context.buffers, activated.shape())?;
        back(down, &weights[of_down], &activated, &gradient, &mut of_activated, Start::Zero)?;
        differentiate::<T>(
            context,
            of_activated.as_slice()?,
            gates.as_slice_mut()?,
            ups.as_slice_mut()?,
        );

        let norm = self.norm.with(weights[0])?;
        let normed = norm.forward(context, &hidden)?;
        let mut result = Tensor::scratch::<T>(context.buffers, hidden.shape())?;
        back(up, &weights[of_up], &normed, &ups, &mut result, Start::Zero)?;
        back(gate, &weights[of_gate], &normed, &gates, &mut result, Start::Keep)?;
        gate.finish_input_gradient::<T>(result.as_slice_mut()?)?;
        let of_gain = norm.backward(context, &hidden, &mut result)?;
        kernels::add::<T>(result.as_slice_mut()?, gradient.as_slice()?);

        for tensor in [gradient, activated, ups, gates, normed, of_gain] {
            left.push_exact(tensor);
        }
        *stash = left;
        Ok(vec![result])
    }
}

impl<T: Real> Layer<T> for FeedForward {
    fn parameters(&self) -> Vec<ParameterSpec> {
        parameters_of::<T>(&self.norm, &self.linears, &[])
    }

    passes_of_narrow!();

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        let places = places(&self.linears, 0, gradients.len())?;
        self.norm.write_gradient(&stash.pop()?, gradients[0])?;
        let normed = stash.pop()?;
        let of_gates = stash.pop()?;
        let of_ups = stash.pop()?;
        let activated = stash.pop()?;
        let of_output = stash.pop()?;
        let sides = [(&normed, &of_gates), (&normed, &of_ups), (&activated, &of_output)];
        for ((linear, place), (input, gradient)) in self.linears.iter().zip(places).zip(sides) {
            let gradient = matrix(gradient.as_slice()?, linear.outputs());
            let left = stash.pop_nested()?;
            linear.weight_gradients(
                context,
                input.as_slice()?,
                gradient,
                left,
                &mut gradients[place],
            )?;
        }
        Ok(())
    }
}
