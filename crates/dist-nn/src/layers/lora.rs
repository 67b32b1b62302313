//! Low-rank adapters, after Hu and others (2021).

use dist_core::kernels::scale;
use dist_core::{Context, Error, Init, Mode, ParameterSpec, Real, Result, Stash, Tensor, Weights};
use ndarray::{ArrayView2, ArrayViewMut2};

use super::cut::Cut;
use super::dropout::Dropout;
use crate::arguments::{matrix, matrix_mut};
use crate::matmul::{Start, layer_product, product_with_weights};

const MAX_RANK: usize = 1 << 16;

/// The settings of LoRA, which adds `alpha ÷ rank × B × A × input` to a linear layer's output.
///
/// The two matrices have PEFT's names and first values: `NAME.lora_A.weight` is `[rank, inputs]`
/// and drawn, and `NAME.lora_B.weight` is `[outputs, rank]` and zero.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The adapter's rank, which is the width between its two matrices (`r` in PEFT). It must be 1
    /// to 65,536.
    pub rank: usize,
    /// The scale of the adapter, whose output is multiplied by `alpha ÷ rank` (`lora_alpha` in
    /// PEFT). The default is twice the rank.
    pub alpha: f64,
    /// The probability of dropout on the adapter's input. The default is 0.
    pub dropout: f64,
    /// Which of a model's linear layers get an adapter (`target_modules` in PEFT): those with one
    /// of these names, or whose names end with a dot and one of them. If the list is empty, as by
    /// default, every one but the head does.
    pub targets: Vec<String>,
}

impl Lora {
    /// Creates settings for adapters of this `rank` on every linear layer but the head, with an
    /// alpha of twice the rank and no dropout.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, dropout: 0.0, targets: Vec::new() }
    }

    /// Fails unless the rank is 1 to 65,536, alpha is finite and above 0, and the dropout is at
    /// least 0 and below 1.
    pub fn validate(&self) -> Result<()> {
        if !(1..=MAX_RANK).contains(&self.rank) {
            return Err(Error::mismatch(
                "lora",
                format_args!("a rank of 1 to {MAX_RANK}"),
                self.rank,
            ));
        }
        if !(self.alpha.is_finite() && self.alpha > 0.0) {
            return Err(Error::mismatch("lora-alpha", "a finite number above 0", self.alpha));
        }
        if !(0.0..1.0).contains(&self.dropout) {
            return Err(Error::mismatch("lora-dropout", "at least 0 and below 1", self.dropout));
        }
        Ok(())
    }

    /// Returns whether `parameter` names one of an adapter's matrices, which is so if it ends with
    /// `.lora_A.weight` or `.lora_B.weight`.
    pub fn has(parameter: &str) -> bool {
        parameter.ends_with(".lora_A.weight") || parameter.ends_with(".lora_B.weight")
    }

    /// Whether `target` names the linear layer `layer`.
    pub(crate) fn names(target: &str, layer: &str) -> bool {
        layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}

/// One linear layer's adapter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Adapter {
    pub(super) rank: usize,
    factor: f64,
    dropout: Option<Dropout>,
}

/// An adapter at work on the layer `name`, which is split by `cut`.
pub(super) struct Pass<'a, T> {
    pub(super) adapter: Adapter,
    pub(super) name: &'a str,
    pub(super) cut: &'a Cut,
    pub(super) context: &'a Context<'a>,
    pub(super) a: Weights<'a, T>,
    pub(super) b: Weights<'a, T>,
}

impl Adapter {
    pub(super) fn new(lora: &Lora) -> Result<Self> {
        lora.validate()?;
        let dropout = (lora.dropout > 0.0).then(|| Dropout::new(lora.dropout)).transpose()?;
        Ok(Self { rank: lora.rank, factor: lora.alpha / lora.rank as f64, dropout })
    }

    /// `inputs` and `outputs` are this rank's widths.
    pub(super) fn parameters(
        self,
        name: &str,
        [inputs, outputs]: [usize; 2],
        cut: &Cut,
    ) -> [ParameterSpec; 2] {
        let bound = ((inputs * cut.part_of_inputs().1) as f64).sqrt().recip();
        let spec = |part: &str, shape: [usize; 2], init| {
            ParameterSpec::new(format!("{name}.{part}.weight"), &shape, init)
        };
        let a = spec("lora_A", [self.rank, inputs], Init::Uniform { bound });
        let b = spec("lora_B", [outputs, self.rank], Init::Constant(0.0));
        [cut.declare(a, Some(1), None), cut.declare(b, None, Some(0))]
    }
}

impl<T: Real> Pass<'_, T> {
    /// Adds to `output`, and stashes the scaled values between the two matrices.
    pub(super) fn forward(
        &self,
        input: ArrayView2<'_, T>,
        output: ArrayViewMut2<'_, T>,
        stash: &mut Stash,
    ) -> Result<()> {
        let buffers = self.context.buffers;
        let rank = self.adapter.rank;
        let dropped = self.dropped(input)?;
        let input = as_matrix_or(dropped.as_ref(), input)?;
        let mut middle = Tensor::scratch::<T>(buffers, &[input.nrows(), rank])?;
        let values = middle.as_slice_mut::<T>()?;
        let a = (self.a, input.ncols(), true);
        product_with_weights(self.context, input, a, matrix_mut(values, rank), Start::Zero)?;
        scale(values, T::of(self.adapter.factor));
        let b = (self.b, rank, true);
        product_with_weights(self.context, matrix(values, rank), b, output, Start::Keep)?;
        stash.push(middle);
        Ok(())
    }

    /// Adds to `input_gradient`, and returns the gradients of A and B. They are far smaller than
    /// what they come from, so they are not left for the second half of the backward pass.
    pub(super) fn backward(
        &self,
        input: ArrayView2<'_, T>,
        mut middle: Tensor,
        gradient: ArrayView2<'_, T>,
        input_gradient: Option<ArrayViewMut2<'_, T>>,
    ) -> Result<[Tensor; 2]> {
        let buffers = self.context.buffers;
        let rank = self.adapter.rank;
        let inputs = input.ncols();
        let mut of_middle = buffers.take::<T>(input.nrows() * rank)?;
        let result = matrix_mut(&mut of_middle, rank);
        product_with_weights(self.context, gradient, (self.b, rank, false), result, Start::Zero)?;
        scale(&mut of_middle, T::of(self.adapter.factor));

        if let Some(mut sum) = input_gradient {
            let through_a = |result: ArrayViewMut2<'_, T>, start| {
                let a = (self.a, inputs, false);
                product_with_weights(self.context, matrix(&of_middle, rank), a, result, start)
            };
            if self.dropout().is_some() {
                let mut term = buffers.take::<T>(input.len())?;
                through_a(matrix_mut(&mut term, inputs), Start::Zero)?;
                self.drop_out(&mut term, inputs);
                sum += &matrix(&term, inputs);
            } else {
                through_a(sum, Start::Keep)?;
            }
        }

        // Under tensor parallelism one of the matrices is whole, and needs every rank's terms.
        self.cut.finish_input_gradient::<T>(&mut of_middle)?;
        self.cut.finish_output::<T>(middle.as_slice_mut()?)?;
        let dropped = self.dropped(input)?;
        let input = as_matrix_or(dropped.as_ref(), input)?;
        let mut of_a = Tensor::scratch::<T>(buffers, &[rank, inputs])?;
        let result = matrix_mut(of_a.as_slice_mut()?, inputs);
        layer_product(self.context, matrix(&of_middle, rank).t(), input, result, Start::Zero)?;
        let mut of_b = Tensor::scratch::<T>(buffers, &[gradient.ncols(), rank])?;
        let result = matrix_mut(of_b.as_slice_mut()?, rank);
        let middle = matrix(middle.as_slice::<T>()?, rank);
        layer_product(self.context, gradient.t(), middle, result, Start::Zero)?;
        Ok([of_a, of_b])
    }

    fn dropout(&self) -> Option<Dropout> {
        self.adapter.dropout.filter(|_| self.context.mode == Mode::Train)
    }

    /// A copy of `input` after dropout, if there is any.
    fn dropped(&self, input: ArrayView2<'_, T>) -> Result<Option<Tensor>> {
        if self.dropout().is_none() {
            return Ok(None);
        }
        let mut copy = Tensor::from_array(self.context.buffers, input)?;
        self.drop_out(copy.as_slice_mut()?, input.ncols());
        Ok(Some(copy))
    }

    /// The mask depends on the micro-batch and on the place in the whole layer's input, so it is
    /// the same however the layer is split.
    fn drop_out(&self, values: &mut [T], inputs: usize) {
        let Some(dropout) = self.dropout() else { return };
        let mut context = *self.context;
        context.key = context.key.named(self.name);
        let mask = dropout.mask::<T>(&context).at(context.first_sample);
        let first = self.cut.part_of_inputs().0 * inputs;
        context.threads.for_each(values.chunks_mut(inputs).enumerate(), |(row, values)| {
            mask.at(row).apply_from(first, values);
        });
    }
}

fn as_matrix_or<'a, 'b: 'a, T: Real>(
    copy: Option<&'a Tensor>,
    original: ArrayView2<'b, T>,
) -> Result<ArrayView2<'a, T>> {
    match copy {
        Some(copy) => Ok(matrix(copy.as_slice()?, original.ncols())),
        None => Ok(original.reborrow()),
    }
}
