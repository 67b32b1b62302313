//! How a linear layer is split among tensor-parallel ranks.

use dist_comm::{Group, ReduceOp};
use dist_core::{Error, ParameterSpec, Real, Result, Split};

#[derive(Clone, Debug)]
pub(super) enum Cut {
    Whole,
    /// Each rank has some outputs, and so a partial sum of the input's gradient.
    Columns {
        group: Group,
        runs: usize,
    },
    /// Each rank has some inputs, and so a partial sum of the output.
    Rows {
        group: Group,
    },
}

impl Cut {
    /// One rank's part of `width`.
    pub(super) fn divide(
        &self,
        layer: &str,
        width: usize,
        runs: usize,
        group: &Group,
    ) -> Result<usize> {
        if !matches!(self, Self::Whole) {
            return Err(Error::invalid(layer, "it is already split"));
        }
        if runs == 0 || !width.is_multiple_of(runs.saturating_mul(group.size())) {
            let expected = format_args!("a multiple of {runs} × {} ranks", group.size());
            return Err(Error::mismatch(format_args!("{layer}: width to split"), expected, width));
        }
        Ok(width / group.size())
    }

    /// Turns the declaration of this rank's part of a parameter into that of the whole.
    pub(super) fn declare(
        &self,
        mut spec: ParameterSpec,
        input_axis: Option<usize>,
        output_axis: Option<usize>,
    ) -> ParameterSpec {
        let (group, axis, runs) = match (self, input_axis, output_axis) {
            (Self::Columns { group, runs }, _, Some(axis)) => (group, axis, *runs),
            (Self::Rows { group }, Some(axis), _) => (group, axis, 1),
            _ => return spec,
        };
        spec.shape[axis] *= group.size();
        spec.with_split(Split::new(axis, group.rank(), group.size()).with_runs(runs))
    }

    /// Which part of the inputs this rank has, and how many parts there are.
    pub(super) fn part_of_inputs(&self) -> (usize, usize) {
        match self {
            Self::Rows { group } => (group.rank(), group.size()),
            _ => (0, 1),
        }
    }

    /// Of the ranks whose outputs are added up, only one may start from the bias.
    pub(super) fn adds_bias(&self) -> bool {
        !matches!(self, Self::Rows { group } if group.rank() > 0)
    }

    pub(super) fn finish_output<T: Real>(&self, output: &mut [T]) -> Result<()> {
        match self {
            Self::Rows { group } => Ok(group.all_reduce(output, ReduceOp::Sum)?),
            _ => Ok(()),
        }
    }

    pub(super) fn finish_input_gradient<T: Real>(&self, gradient: &mut [T]) -> Result<()> {
        match self {
            Self::Columns { group, .. } => Ok(group.all_reduce(gradient, ReduceOp::Sum)?),
            _ => Ok(()),
        }
    }
}
