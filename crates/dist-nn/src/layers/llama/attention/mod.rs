mod heads;

use std::sync::{Mutex, PoisonError};

use dist_core::{
    Context, Layer, NarrowLayer, ParameterSpec, Real, Result, Stash, Tensor, Weights, kernels,
};
use ndarray::s;

pub(crate) use self::heads::Heads;
use self::heads::samples;
use super::rms_norm::Norm;
use super::{RmsNorm, Stream, parameters_of, places};
use crate::arguments::{check_gradient, matrix, matrix_mut, only, passes_of_narrow};
use crate::layers::Linear;
use crate::matmul::Start;

/// `x + output(attention(queries(n), keys(n), values(n)))`, where `n` is the norm of `x`. A token
/// sees only those before it in its own sample.
pub(crate) struct Attention<T> {
    pub(crate) norm: RmsNorm,
    /// The projections to queries, to keys and to values, and the one from the heads' outputs.
    pub(crate) linears: [Linear; 4],
    /// None, or one for each head's queries and one for its keys.
    pub(crate) head_norms: Vec<RmsNorm>,
    pub(crate) heads: Heads<T>,
    /// In a decoder, whose one sample arrives in parts: every row of keys and values so far.
    pub(crate) cache: Option<Mutex<Vec<T>>>,
}

impl<T: Real> Attention<T> {
    fn head_norms<'a>(&self, weights: &[Weights<'a, T>]) -> Result<Vec<Norm<'a, T>>> {
        let gains = &weights[weights.len() - self.head_norms.len()..];
        self.head_norms.iter().zip(gains).map(|(norm, &gain)| norm.with(gain)).collect()
    }

    fn attend(&self, context: &Context<'_>, prepared: &[T], positions: &[u32]) -> Result<Tensor> {
        let Some(cache) = &self.cache else {
            let samples =
                samples(positions)?.into_iter().map(|rows| self.heads.split(prepared, rows));
            return self.heads.attend(context, &Vec::from_iter(samples));
        };
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        let (queries, new) = self.heads.split(prepared, 0..positions.len());
        cache.extend(new);
        self.heads.attend(context, &[(queries, matrix(&cache, new.ncols()))])
    }
}

impl<T: Real> NarrowLayer<T> for Attention<T> {
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let [inward @ .., outward] = &self.linears;
        let [of_inward @ .., of_outward] =
            places(&self.linears, self.head_norms.len(), weights.len())?;
        let Stream { hidden, positions, labels } =
            Stream::new(&self.norm.name, inputs, self.norm.width)?;
        let fused_width = self.heads.fused_width();

        let normed = self.norm.with(weights[0])?.forward(context, &hidden)?;
        let mut fused = Tensor::scratch::<T>(context.buffers, &[positions.len(), fused_width])?;
        for ((linear, place), columns) in inward.iter().zip(of_inward).zip(self.heads.columns()) {
            let result = matrix_mut(fused.as_slice_mut()?, fused_width).slice_move(s![.., columns]);
            linear.project(context, &weights[place], normed.as_slice()?, result, stash)?;
        }
        let norms = self.head_norms(weights)?;
        let prepared = self.heads.prepare(context, &norms, positions.as_slice()?, &fused)?;
        let attended = self.attend(context, prepared.as_slice()?, positions.as_slice()?)?;

        let mut output = normed;
        let result = matrix_mut(output.as_slice_mut()?, self.norm.width);
        outward.project(context, &weights[of_outward], attended.as_slice()?, result, stash)?;
        outward.finish_output::<T>(output.as_slice_mut()?)?;
        kernels::add::<T>(output.as_slice_mut()?, hidden.as_slice()?);
        [hidden, fused, attended].into_iter().for_each(|tensor| stash.push(tensor));
        stash.push_exact(positions.duplicate(context.buffers)?);
        Ok(vec![output, positions, labels])
    }

    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let [inward @ .., outward] = &self.linears;
        let [of_inward @ .., of_outward] =
            places(&self.linears, self.head_norms.len(), weights.len())?;
        let gradient = only(&self.norm.name, output_gradients)?;
        let positions = stash.pop()?;
        let positions = positions.as_slice::<u32>()?;
        let attended = stash.pop()?;
        let fused = stash.pop()?;
        let hidden = stash.pop()?;
        check_gradient(&self.norm.name, &gradient, hidden.shape())?;

        let mut left = Stash::new();
        let mut of_attended = context.buffers.take::<T>(attended.len())?;
        left.push_nested(outward.project_back(
            context,
            &weights[of_outward],
            attended.as_slice()?,
            matrix(gradient.as_slice()?, self.norm.width),
            Some((&mut of_attended, Start::Zero)),
            stash,
        )?);
        let norms = self.head_norms(weights)?;
        let prepared = self.heads.prepare(context, &norms, positions, &fused)?;
        let mut of_fused =
            self.heads.attend_back(context, &prepared, &samples(positions)?, &of_attended)?;
        let of_head_gains = self.heads.prepare_back(
            context,
            &norms,
            positions,
            fused.as_slice()?,
            of_fused.as_slice_mut()?,
        )?;

        let norm = self.norm.with(weights[0])?;
        let normed = norm.forward(context, &hidden)?;
        let mut result = Tensor::scratch::<T>(context.buffers, hidden.shape())?;
        let mut start = Start::Zero;
        for ((linear, place), columns) in
            inward.iter().zip(of_inward).zip(self.heads.columns()).rev()
        {
            left.push_nested(linear.project_back(
                context,
                &weights[place],
                normed.as_slice()?,
                matrix(of_fused.as_slice()?, self.heads.fused_width()).slice_move(s![.., columns]),
                Some((result.as_slice_mut()?, start)),
                stash,
            )?);
            start = Start::Keep;
        }
        inward[0].finish_input_gradient::<T>(result.as_slice_mut()?)?;
        let of_gain = norm.backward(context, &hidden, &mut result)?;
        kernels::add::<T>(result.as_slice_mut()?, gradient.as_slice()?);

        for tensor in [gradient, attended, of_fused, normed, of_gain] {
            left.push_exact(tensor);
        }
        for mut partial_sums in of_head_gains.into_iter().take(norms.len()) {
            // All heads have one gain, so under tensor parallelism each rank has only some terms.
            inward[0].finish_input_gradient::<T>(partial_sums.as_slice_mut()?)?;
            left.push_exact(partial_sums);
        }
        *stash = left;
        Ok(vec![result])
    }
}

impl<T: Real> Layer<T> for Attention<T> {
    fn parameters(&self) -> Vec<ParameterSpec> {
        parameters_of::<T>(&self.norm, &self.linears, &self.head_norms)
    }

    passes_of_narrow!();

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        let places = places(&self.linears, self.head_norms.len(), gradients.len())?;
        for (norm, gradient) in self.head_norms.iter().rev().zip(gradients.iter_mut().rev()) {
            norm.write_gradient(&stash.pop()?, gradient)?;
        }
        self.norm.write_gradient(&stash.pop()?, gradients[0])?;
        let normed = stash.pop()?;
        let of_fused = stash.pop()?;
        let attended = stash.pop()?;
        let of_output = stash.pop()?;
        let of_fused = matrix(of_fused.as_slice::<T>()?, self.heads.fused_width());
        let inward =
            self.heads.columns().map(|columns| (&normed, of_fused.slice_move(s![.., columns])));
        let outward = (&attended, matrix(of_output.as_slice()?, self.norm.width));
        let sides = inward.into_iter().chain([outward]);
        for ((linear, place), (input, gradient)) in self.linears.iter().zip(places).zip(sides) {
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
