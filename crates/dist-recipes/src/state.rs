//! What a run saves, and what its ranks and its checkpoints must agree on.

use std::collections::BTreeMap;

use dist_comm::Group;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Error, Result};
use dist_train::Trainer;

use crate::language::LanguageModel;
use crate::schedule::DecayEnd;
use crate::validations::Validations;
use crate::{Config, Recipe};

const MARKS_EXPORTS: &str = "marks-exports";

type Identity = BTreeMap<String, String>;

/// Everything that the rest of a run depends on. The sampler and dropout need only the step.
pub(crate) struct RunState<'a> {
    pub(crate) trainer: Trainer,
    pub(crate) loss: Option<f64>,
    pub(crate) validations: Validations,
    /// The decay that this run follows, if it follows one.
    pub(crate) decay: Option<DecayEnd>,
    /// That of the checkpoint that was loaded. The outer `None` means that it records nothing.
    pub(crate) saved_decay: Option<Option<DecayEnd>>,
    /// Whether every export of this run has named its step.
    marks_exports: bool,
    identity: Identity,
    model: Option<&'a LanguageModel>,
    has_frozen: bool,
}

impl<'a> RunState<'a> {
    /// Collective: fails unless all ranks have read the same data for the same model and plan.
    pub(crate) fn new(group: &Group, trainer: Trainer, recipe: &'a Recipe) -> Result<Self> {
        let identity = recipe.identity()?;
        let mut mine = identity.clone();
        mine.extend(plan(&recipe.config).map(|(key, value)| (key.into(), value)));
        let language = recipe.data.language();
        let validated = language.map(|it| it.validation_identity.clone()).unwrap_or_default();
        mine.insert("the validation data".into(), validated.clone());
        let all = group.all_gather_vecs(&serde_json::to_vec(&mine).map_err(Error::external)?)?;
        for (rank, json) in all.iter().enumerate() {
            let theirs = serde_json::from_slice(json).map_err(Error::external)?;
            require_same(&mine, &theirs, &format!("rank {rank}"))?;
        }
        let decay = DecayEnd::of(&recipe.config);
        Ok(Self {
            trainer,
            loss: None,
            validations: Validations::of(validated),
            decay,
            saved_decay: None,
            marks_exports: true,
            identity,
            model: language.map(|language| &language.model),
            has_frozen: recipe.sizes()?.frozen > 0,
        })
    }

    /// Fails unless `saved` is a checkpoint of this run.
    pub(crate) fn require_own(&self, saved: &Restore<'_>) -> Result<()> {
        require_same(&self.identity, &saved.value("run")?, "the checkpoint")
    }

    /// Catches up with the servers, if this rank runs ahead of them.
    pub(crate) fn settle(&mut self) -> Result<()> {
        if let Some(step) = self.trainer.settle()? {
            self.loss = step.loss.mean();
        }
        Ok(())
    }
}

/// What the ranks of a run must share, though a resumed run may change it.
fn plan(config: &Config) -> [(&'static str, String); 10] {
    fn shown(value: Option<impl ToString>) -> String {
        value.map_or("absent".into(), |value| value.to_string())
    }
    [
        ("steps", config.steps.to_string()),
        ("dropout", shown(config.dropout)),
        ("lora-dropout", shown(config.lora_dropout)),
        ("keep-best", config.keep_best.to_string()),
        ("patience", shown(config.patience)),
        ("eval-every", shown(config.eval_every)),
        ("ckpt-every", shown(config.ckpt_every)),
        // Hosts may mount one folder in different places.
        ("ckpt", shown(config.ckpt.as_ref().map(|_| "given"))),
        ("export", shown(config.export.as_ref().map(|_| "given"))),
        ("trace", shown(config.trace.as_ref().map(|_| "given"))),
    ]
}

/// Whether the run that saved this has named the step in every export.
pub(crate) fn marks_exports(saved: &Restore<'_>) -> Result<bool> {
    Ok(saved.optional_value(MARKS_EXPORTS)?.unwrap_or(false))
}

fn require_same(own: &Identity, other: &Identity, whose: &str) -> Result<()> {
    // Another model differs in much else, so it is named first.
    for key in std::iter::once("model").chain(own.keys().chain(other.keys()).map(String::as_str)) {
        let [there, here] = [other, own].map(|side| side.get(key).map_or("absent", String::as_str));
        if there != here {
            let reason = format_args!("`{key}` is {there} there and {here} here");
            return Err(Error::invalid(format_args!("{whose} is of another run"), reason));
        }
    }
    Ok(())
}

impl State for RunState<'_> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        to.value("run", &self.identity)?;
        to.value("loss", &self.loss)?;
        to.value(Validations::NAME, &self.validations)?;
        to.value("decay", &self.decay)?;
        to.value(MARKS_EXPORTS, &self.marks_exports)?;
        let describe = |to: &mut Snapshot<'a>| self.model.map_or(Ok(()), |it| it.save(to));
        // A tokenizer is small beside a whole model, but not beside the few weights of a frozen one.
        if self.has_frozen {
            to.constants(describe)?
        } else {
            describe(to)?
        }
        self.trainer.save(to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.require_own(from)?;
        self.loss = from.value("loss")?;
        // Losses on other data say nothing about these.
        let data = std::mem::take(&mut self.validations.data);
        let saved = from.optional_value::<Validations>(Validations::NAME)?;
        self.validations = saved.filter(|it| it.data == data).unwrap_or(Validations::of(data));
        self.saved_decay = from.optional_value("decay")?;
        self.marks_exports = marks_exports(from)?;
        self.trainer.load(from)
    }
}
