use crate::device::DeviceModel;
use crate::{DType, RandomKey, Real, Result};

/// How a parameter's first values are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element is this.
    Constant(f64),
    /// Normal, with mean 0.
    Normal {
        /// The standard deviation.
        std: f64,
    },
    /// Uniform, with mean 0.
    Uniform {
        /// The largest magnitude.
        bound: f64,
    },
    /// Uniform within ±√(6 ÷ (`fan_in` + `fan_out`)), after Glorot and Bengio.
    Xavier {
        /// Inputs that feed one output.
        fan_in: usize,
        /// Outputs that one input feeds.
        fan_out: usize,
    },
}

impl Init {
    /// Fills `values` with the elements from index `first` on, so that a shard can be drawn
    /// without the rest of its tensor.
    pub fn fill<T: Real>(self, key: RandomKey, first: usize, values: &mut [T]) {
        for (value, index) in values.iter_mut().zip(first as u64..) {
            *value = T::of(match self {
                Self::Constant(constant) => constant,
                Self::Normal { std } => std * key.normal(index),
                Self::Uniform { bound } => bound * (2.0 * key.uniform(index) - 1.0),
                Self::Xavier { fan_in, fan_out } => {
                    (6.0 / (fan_in + fan_out) as f64).sqrt() * (2.0 * key.uniform(index) - 1.0)
                }
            });
        }
    }
}

/// What training does with a parameter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is updated, and a step in which no micro-batch gives it a gradient is an error.
    #[default]
    Trained,
    /// It is updated in the steps that give it a gradient, and left alone in the others.
    Optional,
    /// It is never updated, and has no gradient and no optimizer state.
    Frozen,
    /// A running statistic of a [`Parameters`] model, such as a batch norm's mean. Forward passes
    /// change it, and each step ends with its mean over the ranks whose passes did.
    Statistic,
}

/// One rank's part of a parameter under tensor parallelism.
///
/// The axis is cut into `runs` equal runs (three for fused queries, keys and values), and each
/// run into `ranks` equal parts. A rank holds its part of every run, side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// The axis that is cut.
    pub axis: usize,
    /// The runs along that axis.
    pub runs: usize,
    /// Which part of each run this is.
    pub rank: usize,
    /// The parts of each run.
    pub ranks: usize,
}

impl Split {
    /// Part `rank` of `ranks` along `axis`, in one run.
    pub fn new(axis: usize, rank: usize, ranks: usize) -> Self {
        Self { axis, runs: 1, rank, ranks }
    }

    /// The same with this many runs.
    pub fn with_runs(self, runs: usize) -> Self {
        Self { runs, ..self }
    }
}

/// A parameter that a [`Layer`](crate::Layer) declares. Two declarations of one name are one tied
/// parameter, and must agree.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParameterSpec {
    /// The name within the whole model.
    pub name: String,
    /// The extent of each axis of the whole parameter, row-major.
    pub shape: Vec<usize>,
    /// The part of it that this rank's layer is lent, if not all.
    pub split: Option<Split>,
    /// How its first values are drawn.
    pub init: Init,
    /// What training does with it.
    pub role: Role,
    /// The type in which it is held and saved while it is frozen, if that is bf16 or f16. A layer
    /// is lent its values in full precision all the same.
    pub frozen_storage: Option<DType>,
}

impl ParameterSpec {
    /// A trained parameter.
    pub fn new(name: impl Into<String>, shape: &[usize], init: Init) -> Self {
        Self {
            name: name.into(),
            shape: shape.to_vec(),
            split: None,
            init,
            role: Role::Trained,
            frozen_storage: None,
        }
    }

    /// The same with another role.
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The same, held in bf16 or f16 while it is frozen. That loses nothing for weights that come
    /// from a file of that type.
    pub fn with_frozen_storage(self, storage: DType) -> Self {
        Self { frozen_storage: Some(storage), ..self }
    }

    /// The same, split among tensor-parallel ranks.
    pub fn with_split(self, split: Split) -> Self {
        Self { split: Some(split), ..self }
    }
}

/// One parameter of a [`Parameters`] model, lent for the length of a visit.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parameter<'a, T> {
    /// The name, unique within the model.
    pub name: &'a str,
    /// The extent of each axis, row-major.
    pub shape: &'a [usize],
    /// The values. What the visitor leaves here is the model's from then on.
    pub values: &'a mut [T],
    /// What training does with it.
    pub role: Role,
    /// The type in which the model holds the values between visits.
    pub storage: DType,
}

impl<'a, T: Real> Parameter<'a, T> {
    /// A trained parameter that is stored as `T`.
    pub fn new(name: &'a str, shape: &'a [usize], values: &'a mut [T]) -> Self {
        Self { name, shape, values, role: Role::Trained, storage: T::DTYPE }
    }

    /// The same with another role.
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The same, stored as f16 or bf16 and widened for the visit. A trainer then keeps the bits
    /// that those types lack, so that small updates add up.
    pub fn with_storage(self, storage: DType) -> Self {
        Self { storage, ..self }
    }
}

/// What [`Parameters`] shows each parameter to.
pub type Visitor<'a, T = f32> = &'a mut dyn FnMut(Parameter<'_, T>) -> Result<()>;

/// What [`Parameters`] shows the name and the bytes of each buffer to.
pub type BufferVisitor<'a> = &'a mut dyn FnMut(&str, &mut [u8]) -> Result<()>;

/// A model that keeps its own storage and runs its own backward pass.
pub trait Parameters<T: Real = f32> {
    /// Calls `visitor` once on every parameter. Any order will do, a hash map's too: parameters
    /// are matched by name.
    fn visit(&mut self, visitor: Visitor<'_, T>) -> Result<()>;

    /// [`Parameters::visit`], which may leave out the parameters that have none of these `roles`.
    /// Implement it if lending takes a copy, as from a GPU.
    fn visit_roles(&mut self, roles: &[Role], visitor: Visitor<'_, T>) -> Result<()> {
        let _ = roles;
        self.visit(visitor)
    }

    /// Calls `visitor` once on every tensor that is not floating-point, such as a table of indices,
    /// a mask or a quantized weight. What the visitor leaves in its bytes is the model's from then
    /// on. A trainer starts all ranks with rank 0's, and saves rank 0's.
    fn visit_buffers(&mut self, visitor: BufferVisitor<'_>) -> Result<()> {
        let _ = visitor;
        Ok(())
    }

    /// Comes before each forward pass, with a key that does not depend on the rank. Implement it
    /// to seed the generator that the model's dropout draws from.
    fn seed(&mut self, key: RandomKey) {
        let _ = key;
    }

    /// The model as one on a device such as a GPU. A trainer then keeps the gradient's sums and the
    /// optimizer's state there, and updates the weights where they lie.
    fn on_device(&mut self) -> Option<&mut dyn DeviceModel> {
        None
    }

    /// The model as one that can do without its weights. A trainer of segments then takes them
    /// over, so that no rank holds more than its part of the model.
    fn releasable(&mut self) -> Option<&mut dyn Releasable> {
        None
    }
}

/// A [`Parameters`] model that gives its weights away one at a time, and need never hold them all.
/// It keeps its running statistics and its buffers.
pub trait Releasable {
    /// Every parameter, in an order that is the same in every process, without making its values.
    /// The [`frozen_storage`](ParameterSpec::frozen_storage) is the type in which the model has it.
    fn list(&self) -> Vec<ParameterSpec>;

    /// The values of a weight, whose memory the model lets go.
    fn take(&mut self, name: &str) -> Result<Vec<f32>>;

    /// Gives a weight back.
    fn put(&mut self, name: &str, values: &[f32]) -> Result<()>;

    /// Lets the memory of all the weights go.
    fn release(&mut self) -> Result<()>;
}
