//! What stands for `cut.rs` without the feature `comm`, when no layer can be split.

use dist_core::{ParameterSpec, Result};

#[derive(Clone, Debug)]
pub(super) enum Cut {
    Whole,
}

impl Cut {
    pub(super) fn declare(
        &self,
        spec: ParameterSpec,
        _: Option<usize>,
        _: Option<usize>,
    ) -> ParameterSpec {
        spec
    }

    pub(super) fn part_of_inputs(&self) -> (usize, usize) {
        (0, 1)
    }

    pub(super) fn adds_bias(&self) -> bool {
        true
    }

    pub(super) fn finish_output<T>(&self, _: &mut [T]) -> Result<()> {
        Ok(())
    }

    pub(super) fn finish_input_gradient<T>(&self, _: &mut [T]) -> Result<()> {
        Ok(())
    }
}
