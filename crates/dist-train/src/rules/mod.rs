//! Update rules: how a parameter's gradient changes its weights.

mod adamw;
mod muon;
mod sgd;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use dist_core::{Error, Real, Result, ThreadPool};

pub use self::adamw::AdamW;
pub use self::muon::Muon;
pub use self::sgd::Sgd;

/// An optimizer's arithmetic. The trainer allocates its state, shards it under ZeRO, saves it, and
/// loads it on any layout. Give it to [`Config::rule`](crate::Config::rule) or to a
/// [`ParameterGroup`](crate::ParameterGroup).
///
/// ```
/// use dist_train::{Config, Rule, StateSpec, Update, UpdateRule};
///
/// /// Steps against the sign of a moving average of the gradient.
/// struct Signum;
///
/// impl UpdateRule for Signum {
///     fn name(&self) -> &str {
///         "signum"
///     }
///
///     fn state(&self, _shape: &[usize]) -> Vec<StateSpec> {
///         vec![StateSpec::per_weight("average")]
///     }
///
///     fn apply(
///         &self,
///         update: &Update<'_>,
///         weights: &mut [f32],
///         gradient: &[f32],
///         state: &mut [&mut [f32]],
///     ) {
///         for ((weight, gradient), average) in
///             weights.iter_mut().zip(gradient).zip(&mut *state[0])
///         {
///             *average = 0.9 * *average + 0.1 * gradient;
///             *weight -= update.lr as f32 * average.signum();
///         }
///     }
/// }
///
/// let mut config = Config::default();
/// config.rule = Some(Rule::new(Signum));
/// ```
pub trait UpdateRule<T: Real = f32>: Any + Send + Sync {
    /// Returns the name under which a checkpoint records the rule. Optimizer state that a rule of
    /// another name wrote is refused.
    fn name(&self) -> &str;

    /// Declares the state tensors that the rule keeps for a parameter of this shape, such as a
    /// momentum. They start as zeros.
    fn state(&self, shape: &[usize]) -> Vec<StateSpec>;

    /// Whether one weight's update depends on the others of its parameter, as through a norm or a
    /// matrix product. Shards are then cut only between parameters. The default is false.
    fn needs_whole_tensors(&self) -> bool {
        false
    }

    /// Updates `weights` and `state`, which has one slice for each of [`UpdateRule::state`].
    /// `gradient` is the mean over the batch, after clipping.
    ///
    /// Unless it needs whole tensors, it is called on runs of a parameter that differ by layout,
    /// from several threads, so each element's result must depend on that element alone. It cannot
    /// fail, since the step has been decided on by then.
    fn apply(&self, update: &Update<'_>, weights: &mut [T], gradient: &[T], state: &mut [&mut [T]]);
}

/// One tensor that an [`UpdateRule`] keeps for a parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateSpec {
    /// The state tensor's name. A checkpoint holds the tensor as `optimizer.NAME.PARAMETER`.
    pub name: String,
    /// The state tensor's shape, or `None` if it has the parameter's.
    pub shape: Option<Vec<usize>>,
}

impl StateSpec {
    /// Declares a state tensor with one value for each weight of the parameter.
    pub fn per_weight(name: impl Into<String>) -> Self {
        Self { name: name.into(), shape: None }
    }

    /// Declares a state tensor of another shape than the parameter's, such as one value per row.
    /// The rule's [`UpdateRule::needs_whole_tensors`] must then return true.
    pub fn with_shape(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: Some(shape.to_vec()) }
    }
}

/// What an [`UpdateRule`] is told about one update of one parameter.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter's name.
    pub name: &'a str,
    /// The shape of the whole parameter.
    pub shape: &'a [usize],
    /// The number of this update of the parameter, counted from 1, like `step` in the state of
    /// PyTorch's Adam.
    pub count: u64,
    /// The learning rate, after the schedule and the group's factor.
    pub lr: f64,
    /// The parameter's weight decay, which is the rule's to apply.
    pub weight_decay: f64,
    /// The threads that a rule which needs whole tensors may compute on.
    pub threads: &'a ThreadPool,
}

/// An [`UpdateRule`] in the form that a [`Config`](crate::Config) holds. Clones share it.
#[derive(Clone)]
pub struct Rule {
    name: String,
    needs_whole_tensors: bool,
    /// A `Box<dyn UpdateRule<T>>`. A `Config` serves models of any type `T`.
    rule: Arc<dyn Any + Send + Sync>,
}

impl Rule {
    /// Wraps an update rule for a model that computes in f32.
    pub fn new(rule: impl UpdateRule) -> Self {
        Self::of::<f32>(rule)
    }

    /// Wraps an update rule for a model that computes in `T`. A trainer of another type refuses it.
    pub fn of<T: Real>(rule: impl UpdateRule<T>) -> Self {
        Self {
            name: rule.name().to_owned(),
            needs_whole_tensors: rule.needs_whole_tensors(),
            rule: Arc::new(Box::new(rule) as Box<dyn UpdateRule<T>>),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn needs_whole_tensors(&self) -> bool {
        self.needs_whole_tensors
    }

    pub(crate) fn typed<T: Real>(&self) -> Result<&dyn UpdateRule<T>> {
        let rule = self.rule.downcast_ref::<Box<dyn UpdateRule<T>>>().ok_or_else(|| {
            let reason =
                format_args!("the model computes in {0}, so it takes `Rule::of::<{0}>`", T::DTYPE);
            Error::invalid(format_args!("update rule `{}`", self.name), reason)
        })?;
        Ok(&**rule)
    }
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.rule, &other.rule)
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rule({})", self.name)
    }
}

/// A moving average whose gradient stays 0 decays into the subnormal numbers and sticks there,
/// where every later operation on it is many times slower. This ends it just above them.
#[inline(always)]
fn flushed<T: Real>(average: T) -> T {
    if average.abs() < T::min_positive_value() * T::of(4096.0) { T::zero() } else { average }
}
