//! Parameter groups, and what they make of each parameter.

use dist_core::{Error, ParameterSpec, Real, Result, Role};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::{Config, Optimizer, require, require_rate};
use crate::rules::{AdamW, Muon, Rule, Sgd};

const MAX_PATTERNS: usize = 4096;
const MAX_PATTERN_BYTES: usize = 1024;

/// Settings for some of the parameters, in place of those of the [`Config`], like an entry of a
/// PyTorch optimizer's `param_groups`. Where several groups match a parameter, each setting comes
/// from the last group that gives it.
///
/// ```
/// use dist_train::{Config, ParameterGroup};
///
/// let mut config = Config::default();
/// config.groups = vec![
///     ParameterGroup::new(["*"]).with_frozen(true),
///     ParameterGroup::new(["h.3", "ln_f"]).with_frozen(false),
///     ParameterGroup::new(["*.bias"]).with_lr_factor(2.0),
/// ];
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct ParameterGroup {
    /// The patterns that select the group's parameters, in which `*` stands for any text and `?`
    /// for one character. One matches a parameter's whole name or the name up to a dot: `h.1`
    /// matches `h.1.ln_1.bias`, and not `h.10.ln_1.bias`. A pattern that matches no parameter is an
    /// error.
    pub paths: Vec<String>,
    /// The factor on the learning rate of the group's parameters. If no group sets one, it is 1.
    pub lr_factor: Option<f64>,
    /// The weight decay of the group's parameters. Unlike [`Config::weight_decay`], it applies to
    /// vectors too.
    pub weight_decay: Option<f64>,
    /// The built-in optimizer for the group's parameters, in place of the config's. Muon then takes
    /// every matrix of the group, embeddings and heads included.
    pub optimizer: Option<Optimizer>,
    /// An update rule of your own for the group's parameters. It is an error to set `optimizer`
    /// too, and a configuration file cannot give it.
    #[serde(skip)]
    pub rule: Option<Rule>,
    /// Whether the parameters are frozen, whatever role the model gives them. A burn parameter that
    /// requires no gradient has to be thawed in its module, with `set_require_grad`.
    pub frozen: Option<bool>,
}

impl ParameterGroup {
    /// Creates a group of the parameters that match one of these [patterns](ParameterGroup::paths).
    /// Give it at least one setting, or the config is refused.
    pub fn new(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { paths: paths.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Multiplies the learning rate of the group's parameters by `factor`.
    pub fn with_lr_factor(self, factor: f64) -> Self {
        Self { lr_factor: Some(factor), ..self }
    }

    /// Sets the weight decay of the group's parameters, vectors such as biases included.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// Has the group's parameters updated by this built-in optimizer.
    pub fn with_optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer: Some(optimizer), ..self }
    }

    /// Has the group's parameters updated by a rule of your own.
    pub fn with_rule(self, rule: Rule) -> Self {
        Self { rule: Some(rule), ..self }
    }

    /// Freezes the group's parameters, or with `false` trains those that would be frozen.
    pub fn with_frozen(self, frozen: bool) -> Self {
        Self { frozen: Some(frozen), ..self }
    }

    fn has(&self, name: &str) -> bool {
        self.paths.iter().any(|pattern| matches(pattern, name))
    }

    fn validate(&self) -> Result<()> {
        require(!self.paths.is_empty(), "groups.paths", "at least one pattern", "none")?;
        let longest = self.paths.iter().map(String::len).max().unwrap_or(0);
        let expected = format!("patterns of at most {MAX_PATTERN_BYTES} bytes");
        require(longest <= MAX_PATTERN_BYTES, "groups.paths", &expected, longest)?;
        self.lr_factor.map_or(Ok(()), |factor| require_rate("groups.lr-factor", factor))?;
        self.weight_decay.map_or(Ok(()), |decay| require_rate("groups.weight-decay", decay))?;
        let refuse = |reason| Err(Error::invalid(format_args!("group {:?}", self.paths), reason));
        if self.optimizer.is_some() && self.rule.is_some() {
            return refuse("it has both an optimizer and a rule");
        }
        if *self == Self::new(&self.paths) {
            return refuse("it sets none of lr-factor, weight-decay, optimizer and frozen");
        }
        Ok(())
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    WildMatch::new(pattern).matches(name) || WildMatch::new(&format!("{pattern}.*")).matches(name)
}

/// How one parameter is trained, once the groups have been applied.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) role: Role,
    pub(crate) lr_factor: f64,
    pub(crate) weight_decay: f64,
    pub(crate) rule: Rule,
}

impl Config {
    pub(super) fn validate_groups(&self) -> Result<()> {
        let patterns: usize = self.groups.iter().map(|group| group.paths.len()).sum();
        require(
            patterns <= MAX_PATTERNS,
            "groups",
            &format!("at most {MAX_PATTERNS} patterns"),
            patterns,
        )?;
        self.groups.iter().try_for_each(ParameterGroup::validate)
    }

    /// Fails unless each pattern of each group matches one of the model's `names`.
    pub(crate) fn check_patterns(&self, names: &[&str]) -> Result<()> {
        let mut patterns = self.groups.iter().flat_map(|group| &group.paths);
        let unmatched = patterns.find(|pattern| !names.iter().any(|name| matches(pattern, name)));
        let Some(pattern) = unmatched else { return Ok(()) };
        let text = pattern.trim_matches('*').to_lowercase();
        let similar = names.iter().find(|name| name.to_lowercase().contains(&text));
        let example = similar.or(names.first()).copied().unwrap_or_default();
        let reason = format_args!(
            "it matches none of the model's parameters, which have names like `{example}`"
        );
        Err(Error::invalid(format_args!("pattern `{pattern}`"), reason))
    }

    /// Returns the role that the parameter `name` has once the groups have frozen or thawed it.
    /// `declared` is the role that its model gives it. A running statistic always stays one.
    pub fn role_of(&self, name: &str, declared: Role) -> Role {
        let mut groups = self.groups.iter().rev().filter(|group| group.has(name));
        match (declared, groups.find_map(|group| group.frozen)) {
            (Role::Statistic, _) => declared,
            (_, Some(true)) => Role::Frozen,
            (Role::Frozen, Some(false)) => Role::Trained,
            _ => declared,
        }
    }

    pub(crate) fn settings_of<T: Real>(&self, spec: &ParameterSpec) -> Settings {
        let groups: Vec<_> =
            self.groups.iter().rev().filter(|group| group.has(&spec.name)).collect();
        let is_matrix = spec.shape.len() >= 2;
        let default_decay = if is_matrix { self.weight_decay } else { 0.0 };
        let chosen = groups.iter().find_map(|group| {
            let built_in = || Some(self.built_in::<T>(group.optimizer?, is_matrix));
            group.rule.clone().or_else(built_in)
        });
        let is_hidden = is_matrix && !is_embedding_or_head(&spec.name);
        Settings {
            role: self.role_of(&spec.name, spec.role),
            lr_factor: groups.iter().find_map(|group| group.lr_factor).unwrap_or(1.0),
            weight_decay: groups
                .iter()
                .find_map(|group| group.weight_decay)
                .unwrap_or(default_decay),
            rule: chosen
                .or(self.rule.clone())
                .unwrap_or_else(|| self.built_in::<T>(self.optimizer, is_hidden)),
        }
    }

    fn built_in<T: Real>(&self, optimizer: Optimizer, suits_muon: bool) -> Rule {
        let Self { momentum, beta2, epsilon, .. } = *self;
        match optimizer {
            Optimizer::Sgd => Rule::of::<T>(Sgd { momentum }),
            Optimizer::Muon if suits_muon => Rule::of::<T>(Muon { momentum }),
            Optimizer::AdamW | Optimizer::Muon => {
                Rule::of::<T>(AdamW { beta1: momentum, beta2, epsilon })
            }
        }
    }
}

/// Judges by the name alone, which is all that every kind of model shows.
fn is_embedding_or_head(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_named_so = |part: &str| {
        ["wte", "wpe", "head", "lm_head", "classifier", "score"].contains(&part)
            || part.split('_').any(|word| word == "emb" || word.starts_with("embed"))
    };
    name.starts_with("output") || name.split('.').any(is_named_so)
}
