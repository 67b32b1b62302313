//! One of a model's floating-point variables, whose memory may be let go while no pass needs it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, MetalStorage, Tensor, Var};
use dist_core::device::Elements;
use dist_core::{DType, Error, Result, Role};

use crate::device::tensor_of;
use crate::host::{External, lend, read};

#[derive(Clone)]
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) var: Var,
    pub(crate) role: Role,
    pub(crate) storage: DType,
    /// If no user can reach it, so that its memory may be let go.
    pub(crate) tenancy: Option<Arc<Tenancy>>,
}

/// Makes a variable's first values.
pub(crate) type Draw = Box<dyn Fn() -> candle_core::Result<Tensor> + Send + Sync>;

/// Whether a variable has memory, and where its values are.
///
/// candle cannot make a tensor that has none. So the variable's storage is swapped for one of a
/// single element, as FSDP does. Views of it and graphs that use it share that storage, and work
/// again once it has been refilled. Until then nothing may compute with it, since candle would read
/// past its end: that is why no user ever gets such a variable outside a pass.
pub(crate) struct Tenancy(Mutex<State>);

struct State {
    has_memory: bool,
    values: Values,
}

enum Values {
    /// They are still the first ones, which can be drawn again. That keeps their source alive.
    First(Draw),
    /// In the variable.
    Here,
    /// With a trainer. The variable may have a copy, for the passes.
    Taken,
}

impl Tenancy {
    /// For a variable that has just been drawn.
    pub(crate) fn new(draw: Draw) -> Self {
        Self(Mutex::new(State { has_memory: true, values: Values::First(draw) }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Variable {
    /// Those named `running_mean` and `running_var` are statistics, and the rest are trained.
    pub(crate) fn new(name: &str, var: &Var) -> Result<Self> {
        let storage = match var.dtype() {
            candle_core::DType::F32 => DType::F32,
            candle_core::DType::F16 => DType::F16,
            candle_core::DType::BF16 => DType::BF16,
            other => {
                let what = format_args!("type of variable `{name}`");
                return Err(Error::mismatch(what, "f32, bf16 or f16", other.as_str()));
            }
        };
        let role = match name.rsplit('.').next() {
            Some("running_mean" | "running_var") => Role::Statistic,
            _ => Role::Trained,
        };
        Ok(Self { name: name.to_owned(), var: var.clone(), role, storage, tenancy: None })
    }

    pub(crate) fn is_under(&self, path: &str) -> bool {
        let rest = self.name.strip_prefix(path);
        rest.is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('.'))
    }

    fn resize(&self, has_memory: bool) -> Result<()> {
        let Some(tenancy) = &self.tenancy else { return Ok(()) };
        let mut state = tenancy.state();
        if state.has_memory != has_memory {
            let len = if has_memory { self.var.elem_count() } else { 1 };
            self.var.inplace_op1(&Resize(len)).external()?;
            state.has_memory = has_memory;
        }
        Ok(())
    }

    fn note(&self, values: Values) {
        if let Some(tenancy) = &self.tenancy {
            tenancy.state().values = values;
        }
    }

    /// Overwrites the values.
    pub(crate) fn set(&self, values: Elements<'_>) -> Result<()> {
        let what = format_args!("elements of variable `{}`", self.name);
        Error::expect_equal(what, self.var.elem_count(), values.len())?;
        self.resize(true)?;
        match values {
            Elements::Host(values) => lend(&self.var, &mut |place| {
                place.copy_from_slice(values);
                Ok(())
            }),
            Elements::Device(array) => {
                let values = tensor_of(array.cast(self.storage)?.reshape(self.var.dims())?)?;
                self.var.set(&values).external()
            }
        }
    }

    /// Lets the memory go, if no user can reach it. The values must be kept elsewhere.
    pub(crate) fn release(&self) -> Result<()> {
        self.resize(false)
    }

    /// Gives it its first values again, if it has let them go.
    pub(crate) fn redraw(&self) -> Result<()> {
        let Some(tenancy) = &self.tenancy else { return Ok(()) };
        let first = match &*tenancy.state() {
            State { has_memory: false, values: Values::First(draw) } => draw().external()?,
            _ => return Ok(()),
        };
        self.resize(true)?;
        self.var.set(&first).external()
    }

    /// Fails unless the variable has its values, or can draw them. It then keeps them.
    pub(crate) fn require_values(&self) -> Result<()> {
        if self.tenancy.as_ref().is_some_and(|it| matches!(it.state().values, Values::Taken)) {
            let reason = "the trainer holds it; use the model that `Segmented::model` returns, \
                          before the next step";
            return Err(Error::invalid(format_args!("variable `{}`", self.name), reason));
        }
        self.redraw().map(|()| self.note(Values::Here))
    }

    /// Gives the values to a trainer.
    pub(crate) fn take(&self) -> Result<Vec<f32>> {
        self.require_values()?;
        let values = read(&self.var, |values| Ok(values.to_vec()))?;
        self.give_up().map(|()| values)
    }

    /// Lets the memory go, since a trainer has the values.
    pub(crate) fn give_up(&self) -> Result<()> {
        self.note(Values::Taken);
        self.release()
    }

    /// Takes the values back from a trainer.
    pub(crate) fn put(&self, values: &[f32]) -> Result<()> {
        self.set(Elements::Host(values)).map(|()| self.note(Values::Here))
    }
}

/// Replaces a tensor's storage with this many zeros.
struct Resize(usize);

impl Resize {
    fn run<S: BackendStorage<Device: BackendDevice<Storage = S>>>(
        &self,
        storage: &mut S,
    ) -> candle_core::Result<()> {
        *storage = storage.device().zeros_impl(&self.0.into(), storage.dtype())?;
        Ok(())
    }
}

impl InplaceOp1 for Resize {
    fn name(&self) -> &'static str {
        "distkit's change of a variable's memory"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        self.run(storage)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        self.run(storage)
    }

    fn metal_fwd(&self, storage: &mut MetalStorage, _: &Layout) -> candle_core::Result<()> {
        self.run(storage)
    }
}
