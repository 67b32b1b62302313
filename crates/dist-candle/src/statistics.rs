//! Copies of a model's running statistics, with which a pass's changes can be undone.

use candle_core::{Tensor, Var};
use dist_core::Result;

use crate::host::{External, read};

#[derive(Default)]
pub(crate) struct Statistics(Vec<(Var, Tensor)>);

impl Statistics {
    pub(crate) fn copy<'a>(vars: impl Iterator<Item = &'a Var>) -> Result<Self> {
        let copies = vars.map(|var| Ok((var.clone(), var.detach().copy().external()?)));
        copies.collect::<Result<_>>().map(Self)
    }

    pub(crate) fn put_back(&self) -> Result<()> {
        self.0.iter().try_for_each(|(var, copy)| var.set(copy).external())
    }

    /// A batch norm that sees one value per channel divides its variance by zero. Undoing that at
    /// once keeps what the step's other micro-batches have added.
    pub(crate) fn put_back_if_not_finite(&self) -> Result<()> {
        self.0.iter().try_for_each(|(var, copy)| {
            let is_finite = read(var, |values| Ok(values.iter().all(|value| value.is_finite())))?;
            if is_finite { Ok(()) } else { var.set(copy).external() }
        })
    }
}
