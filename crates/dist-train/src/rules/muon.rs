use dist_core::ndarray::{Array2, ArrayView2};
use dist_core::{Real, ThreadPool, kernels};

use super::{StateSpec, Update, UpdateRule, flushed};

/// The coefficients of the polynomial a·x + b·x³ + c·x⁵ that each Newton–Schulz iteration applies
/// to the singular values. They are Keller Jordan's, which PyTorch uses too.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 5;
/// The least norm that a direction is divided by.
const EPSILON: f64 = 1e-7;

/// Nesterov momentum whose direction is made nearly orthogonal, for a model's hidden matrices.
///
/// It is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so AdamW's learning rate and
/// weight decay suit it. PyTorch orthogonalizes in bf16, and this does so in the model's own type.
/// A tensor of more than two axes counts as a matrix with one row per index of the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Muon {
    /// The fraction of the gradient's moving average that is kept at each update.
    pub momentum: f64,
}

impl<T: Real> UpdateRule<T> for Muon {
    fn name(&self) -> &str {
        "muon"
    }

    fn state(&self, _: &[usize]) -> Vec<StateSpec> {
        vec![StateSpec::per_weight("momentum")]
    }

    fn needs_whole_tensors(&self) -> bool {
        true
    }

    fn apply(
        &self,
        update: &Update<'_>,
        weights: &mut [T],
        gradient: &[T],
        state: &mut [&mut [T]],
    ) {
        let rows = update.shape.first().map_or(1, |&rows| rows.max(1));
        let columns = weights.len() / rows;
        let [kept, fresh] = [self.momentum, 1.0 - self.momentum].map(T::of);
        let mut direction = Array2::zeros((rows, columns));
        for ((direction, average), &gradient) in
            direction.iter_mut().zip(&mut *state[0]).zip(gradient)
        {
            *average = flushed(*average * kept + gradient * fresh);
            *direction = *average * kept + gradient * fresh;
        }
        let direction = orthogonalize(direction, update.threads);

        // An orthogonal matrix has a root mean square of 1 ÷ √(longer side), and AdamW's steps 0.2.
        let step = T::of(update.lr * 0.2 * (rows.max(columns) as f64).sqrt());
        let keep = T::of(1.0 - update.lr * update.weight_decay);
        for (weight, &direction) in weights.iter_mut().zip(&direction) {
            *weight = *weight * keep - direction * step;
        }
    }
}

/// Brings every singular value of `matrix` near 1.
fn orthogonalize<T: Real>(mut matrix: Array2<T>, threads: &ThreadPool) -> Array2<T> {
    let norm = kernels::sum_squares(matrix.as_slice().unwrap_or_default()).sqrt();
    let norm = T::of(norm.max(EPSILON));
    matrix.mapv_inplace(|value| value / norm);

    // The Gram matrix of the shorter side is the cheaper one.
    let is_tall = matrix.nrows() > matrix.ncols();
    let mut wide = if is_tall { matrix.t().as_standard_layout().into_owned() } else { matrix };
    let [a, b, c] = COEFFICIENTS.map(T::of);
    let mut gram = Array2::zeros((wide.nrows(), wide.nrows()));
    let mut polynomial = gram.clone();
    let mut product = wide.clone();
    for _ in 0..ITERATIONS {
        multiply(threads, wide.view(), wide.t(), &mut gram);
        multiply(threads, gram.view(), gram.view(), &mut polynomial);
        polynomial.zip_mut_with(&gram, |square, &gram| *square = c * *square + b * gram);
        multiply(threads, polynomial.view(), wide.view(), &mut product);
        wide.zip_mut_with(&product, |wide, &product| *wide = a * *wide + product);
    }
    if is_tall { wide.reversed_axes() } else { wide }
}

/// ndarray's own product would round differently from one processor to another.
fn multiply<T: Real>(
    threads: &ThreadPool,
    left: ArrayView2<'_, T>,
    right: ArrayView2<'_, T>,
    result: &mut Array2<T>,
) {
    dist_nn::matmul(threads, left, right, result.view_mut()).expect("the shapes agree");
}
