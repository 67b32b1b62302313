//! Lends a module's integer, boolean and quantized parameters as their bytes.

use burn::module::{Module, ModuleMapper, Param};
use burn::prelude::{Bool, Int, Tensor, TensorData};
use burn::tensor::DType;
use dist_core::{BufferVisitor, Error, Result};

/// Returns the module with what `visitor` left in its buffers, after an error too.
pub(crate) fn visit<M: Module>(module: M, visitor: BufferVisitor<'_>) -> (M, Result<()>) {
    let mut lender = Lender { path: Vec::new(), visitor, outcome: Ok(()) };
    (module.map(&mut lender), lender.outcome)
}

struct Lender<'a> {
    path: Vec<String>,
    visitor: BufferVisitor<'a>,
    outcome: Result<()>,
}

impl Lender<'_> {
    /// The new contents of the parameter at the present path, if the visitor has changed them.
    fn lend(&mut self, data: Result<TensorData>) -> Option<TensorData> {
        self.outcome.as_ref().ok()?;
        let changed = data.and_then(|data| {
            let mut bytes = data.as_bytes().to_vec();
            (self.visitor)(&self.path.join("."), &mut bytes)?;
            if bytes == data.as_bytes() {
                return Ok(None);
            }
            let changed = TensorData::try_from_bytes_vec(bytes, data.shape().clone(), data.dtype());
            changed.map(Some).map_err(Error::external)
        });
        changed.unwrap_or_else(|error| {
            self.outcome = Err(error);
            None
        })
    }
}

/// The three kinds of tensor share these methods, and no public trait that has them.
macro_rules! lent {
    ($lender:expr, $param:expr) => {
        $param.map(|tensor| {
            match $lender.lend(tensor.clone().try_into_data().map_err(Error::external)) {
                Some(data) => Tensor::from_data(data, (&tensor.device(), tensor.dtype())),
                None => tensor,
            }
        })
    };
}

impl ModuleMapper for Lender<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if matches!(param.dtype(), DType::QFloat(_)) { lent!(self, param) } else { param }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        lent!(self, param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        lent!(self, param)
    }
}
