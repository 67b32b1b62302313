//! Names a module's parameters by their paths, since their ids are random, and finds their roles.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::prelude::Tensor;
use burn::tensor::{DType as BurnType, Gradients};
use dist_core::device::Elements;
use dist_core::{DType, Error, Result, Role};
use dist_train::GradientSink;

use crate::array::{Native, our_type};
use crate::host;

#[derive(Clone, Debug)]
pub(crate) struct Known {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
    pub(crate) storage: DType,
}

/// Every floating-point parameter that is not quantized. A tied one has the first of its paths.
pub(crate) type Table = HashMap<ParamId, Known>;

/// It initializes no parameter that burn has put off, so that a model too large to hold can be
/// listed.
pub(crate) fn of<M: Module>(module: &M) -> Result<Table> {
    // A running statistic looks like a frozen parameter, but keeps its id through a mapper.
    let statistics = ids(&module.clone().map(&mut Renumber)).into_iter().collect();
    let mut walk = Walk { path: Vec::new(), statistics, found: HashMap::new(), outcome: Ok(()) };
    module.visit(&mut walk);
    walk.outcome?;
    Ok(walk.found.into_iter().map(|(id, (known, _))| (id, known)).collect())
}

/// The id of each floating-point parameter, in the order of a visit.
pub(crate) fn ids<M: Module>(module: &M) -> Vec<ParamId> {
    struct Ids(Vec<ParamId>);

    impl ModuleVisitor for Ids {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.id);
        }
    }

    let mut ids = Ids(Vec::new());
    module.visit(&mut ids);
    ids.0
}

/// Passes to `sink` the name and gradient of each of the module's weights that has one.
pub(crate) fn hand_over<M: Module>(
    (module, table): (&M, &Table),
    gradients: &mut Gradients,
    sink: GradientSink<'_>,
) -> Result<()> {
    struct HandOver<'a, S>(&'a Table, &'a mut Gradients, S, Result<()>);

    impl<S: FnMut(&str, Elements<'_>) -> Result<()>> ModuleVisitor for HandOver<'_, S> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let Self(table, gradients, sink, outcome) = self;
            let weight = table.get(&param.id).filter(|known| known.role != Role::Statistic);
            if let (Ok(()), Some(known), Some(gradient)) =
                (&outcome, weight, param.grad_remove(gradients))
            {
                *outcome =
                    Native::float(gradient).and_then(|it| sink(&known.name, Elements::Device(it)));
            }
        }
    }

    let mut visitor = HandOver(table, gradients, sink, Ok(()));
    module.visit(&mut visitor);
    visitor.3
}

struct Renumber;

impl ModuleMapper for Renumber {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.id = ParamId::new();
        param
    }
}

struct Walk {
    path: Vec<String>,
    statistics: HashSet<ParamId>,
    /// With the values, if it has any yet, against which a second parameter of the same id is
    /// checked.
    found: HashMap<ParamId, (Known, Option<Tensor<1>>)>,
    outcome: Result<()>,
}

impl Walk {
    fn note(&mut self, id: ParamId, known: Known, values: Option<Tensor<1>>) -> Result<()> {
        let Some((first, theirs)) = self.found.get(&id) else {
            self.found.insert(id, (known, values));
            return Ok(());
        };
        let is_same = match theirs.clone().zip(values) {
            Some((first, second)) => host::read(first, |a| host::read(second, |b| Ok(a == b)))?,
            None => true,
        };
        if (first.role, &first.shape) == (known.role, &known.shape) && is_same {
            return Ok(());
        }
        let what = format_args!("parameters `{}` and `{}`", first.name, known.name);
        Err(Error::invalid(what, "they share an id, which ties them, but they differ"))
    }
}

impl ModuleVisitor for Walk {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let name = self.path.join(".");
        // A stand-in tells whether it requires a gradient, and has the type that it will be drawn in.
        let probe = if param.is_initialized() {
            param.clone()
        } else {
            host::without_values(param.clone())
        };
        if self.outcome.is_err() || matches!(probe.dtype(), BurnType::QFloat(_)) {
            return;
        }
        let role = match (self.statistics.contains(&param.id), probe.is_require_grad()) {
            (true, _) => Role::Statistic,
            (false, true) => Role::Trained,
            (false, false) => Role::Frozen,
        };
        let shape = param.lazy_shape().to_vec();
        let values =
            param.is_initialized().then(|| param.base().without_autodiff().flatten(0, D - 1));
        self.outcome = storage_of(&name, probe.dtype())
            .and_then(|storage| self.note(param.id, Known { name, shape, role, storage }, values));
    }
}

/// The type in which the parameter `name` is stored, if a trainer can work with that.
pub(crate) fn storage_of(name: &str, dtype: BurnType) -> Result<DType> {
    our_type(dtype).filter(|&ours| ours != DType::F64).ok_or_else(|| {
        Error::mismatch(
            format_args!("type of parameter `{name}`"),
            "f32, bf16 or f16",
            dtype.name(),
        )
    })
}
