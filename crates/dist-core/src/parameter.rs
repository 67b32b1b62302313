use crate::device::DeviceModel;
use crate::{DType, RandomKey, Real, Result};

/// How a parameter's initial values are drawn, like the functions of `torch.nn.init`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element starts as this constant.
    Constant(f64),
    /// The elements are drawn from a normal distribution with mean 0.
    Normal {
        /// The standard deviation of the normal distribution.
        std: f64,
    },
    /// The elements are drawn uniformly from `-bound` to `bound`.
    Uniform {
        /// The largest magnitude that an element can have.
        bound: f64,
    },
    /// The elements are drawn uniformly within ±√(6 ÷ (`fan_in` + `fan_out`)), as by
    /// `torch.nn.init.xavier_uniform_`.
    Xavier {
        /// The number of inputs that feed one output.
        fan_in: usize,
        /// The number of outputs that one input feeds.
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

/// Whether and how training updates a parameter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The parameter is updated at every step, and a step in which no micro-batch gives it a
    /// gradient is an error. This is the default.
    #[default]
    Trained,
    /// The parameter is updated in the steps that give it a gradient, and left alone in the others,
    /// as under DDP's `find_unused_parameters`.
    Optional,
    /// The parameter is never updated, and has no gradient and no optimizer state, as with
    /// `requires_grad=False`.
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
    /// The axis of the parameter that is cut among the ranks.
    pub axis: usize,
    /// The number of equal runs along the axis, each of which is cut separately: usually 1, and 3
    /// for fused queries, keys and values.
    pub runs: usize,
    /// The tensor-parallel rank, counted from 0, which says what part of each run is held.
    pub rank: usize,
    /// The number of tensor-parallel ranks, and so of parts in each run.
    pub ranks: usize,
}

impl Split {
    /// Describes part `rank` of a parameter that is cut into `ranks` equal parts along `axis`.
    pub fn new(axis: usize, rank: usize, ranks: usize) -> Self {
        Self { axis, runs: 1, rank, ranks }
    }

    /// Sets the number of equal runs along the axis that are each cut separately, such as 3 for
    /// fused queries, keys and values. The default is 1.
    pub fn with_runs(self, runs: usize) -> Self {
        Self { runs, ..self }
    }
}

/// A parameter that a [`Layer`](crate::Layer) declares. Two declarations of one name are one tied
/// parameter, and must agree.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParameterSpec {
    /// The parameter's name within the whole model, like a key of PyTorch's `state_dict`.
    pub name: String,
    /// The shape of the whole parameter, before any tensor-parallel split. It is row-major.
    pub shape: Vec<usize>,
    /// The part of the parameter that this rank's layer gets under tensor parallelism, or `None`
    /// for all of it.
    pub split: Option<Split>,
    /// How the parameter's initial values are drawn.
    pub init: Init,
    /// Whether and how training updates the parameter.
    pub role: Role,
    /// The type, bf16 or f16, in which the parameter is held and saved while it is frozen, or
    /// `None` for the model's own. A layer is lent its values in full precision all the same.
    pub frozen_storage: Option<DType>,
}

impl ParameterSpec {
    /// Declares a parameter that is trained, and not split among ranks.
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

    /// Sets whether and how training updates the parameter. The default is [`Role::Trained`].
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Has the parameter held in `storage`, bf16 or f16, while it is frozen. That loses nothing for
    /// weights that come from a file of that type.
    pub fn with_frozen_storage(self, storage: DType) -> Self {
        Self { frozen_storage: Some(storage), ..self }
    }

    /// Splits the parameter among tensor-parallel ranks, of which this one gets the part `split`.
    pub fn with_split(self, split: Split) -> Self {
        Self { split: Some(split), ..self }
    }
}

/// One parameter of a [`Parameters`] model, lent for the length of a visit.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parameter<'a, T> {
    /// The parameter's name, which must be unique within the model.
    pub name: &'a str,
    /// The size of each of the parameter's axes.
    pub shape: &'a [usize],
    /// The parameter's values, in row-major order. What the visitor leaves here is the model's from
    /// then on.
    pub values: &'a mut [T],
    /// Whether and how training updates the parameter.
    pub role: Role,
    /// The type in which the model holds the values between visits.
    pub storage: DType,
}

impl<'a, T: Real> Parameter<'a, T> {
    /// Wraps the `values` of a parameter that is trained, and that the model stores as `T`.
    pub fn new(name: &'a str, shape: &'a [usize], values: &'a mut [T]) -> Self {
        Self { name, shape, values, role: Role::Trained, storage: T::DTYPE }
    }

    /// Sets whether and how training updates the parameter. The default is [`Role::Trained`].
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Says that the model stores the parameter as `storage`, f16 or bf16, and has widened it for
    /// the visit. A trainer then keeps the bits that those types lack, so that small updates add
    /// up.
    pub fn with_storage(self, storage: DType) -> Self {
        Self { storage, ..self }
    }
}

/// The callback that a [`Parameters`] model calls with each of its parameters.
pub type Visitor<'a, T = f32> = &'a mut dyn FnMut(Parameter<'_, T>) -> Result<()>;

/// The callback that a [`Parameters`] model calls with the name and the bytes of each buffer, which
/// is a tensor that is not floating-point.
pub type BufferVisitor<'a> = &'a mut dyn FnMut(&str, &mut [u8]) -> Result<()>;

/// A model that keeps its own storage and runs its own backward pass. It shows a trainer its
/// parameters by name, like PyTorch's `Module.named_parameters`.
pub trait Parameters<T: Real = f32> {
    /// Calls `visitor` once on every parameter. Any order will do, a hash map's too: parameters
    /// are matched by name.
    fn visit(&mut self, visitor: Visitor<'_, T>) -> Result<()>;

    /// Calls `visitor` once on every parameter that has one of these `roles`, and perhaps on
    /// others: by default on all. Implement it if lending a parameter takes a copy, as from a GPU.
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

    /// Is called before each forward pass, with a key that does not depend on the rank. Implement
    /// it to seed the generator that the model's dropout draws from.
    fn seed(&mut self, key: RandomKey) {
        let _ = key;
    }

    /// Returns the model as a `DeviceModel` if it is on a device such as a GPU, and by default
    /// `None`. A trainer then keeps the gradient's sums and the optimizer's state on that device,
    /// and updates the weights where they lie.
    fn on_device(&mut self) -> Option<&mut dyn DeviceModel> {
        None
    }

    /// Returns the model as a [`Releasable`] if it can free its weights, and by default `None`. A
    /// trainer of segments then takes the weights over, so that no rank holds more than its part of
    /// the model.
    fn releasable(&mut self) -> Option<&mut dyn Releasable> {
        None
    }
}

/// A [`Parameters`] model that gives its weights away one at a time, and need never hold them all.
/// It keeps its running statistics and its buffers.
pub trait Releasable {
    /// Describes every parameter without making its values, in an order that is the same in every
    /// process. The [`frozen_storage`](ParameterSpec::frozen_storage) of each is the type in which
    /// the model holds it.
    fn list(&self) -> Vec<ParameterSpec>;

    /// Returns the values of the weight `name`, and frees the model's memory for it.
    fn take(&mut self, name: &str) -> Result<Vec<f32>>;

    /// Gives the weight `name` memory again, and sets it to `values`, in row-major order.
    fn put(&mut self, name: &str, values: &[f32]) -> Result<()>;

    /// Frees the memory of all the model's weights.
    fn release(&mut self) -> Result<()>;
}
