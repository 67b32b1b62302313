//! What a run saves, and when.

use std::collections::BTreeMap;
use std::path::Path;

use dist_ckpt::{Directory, SaveOptions};
use dist_comm::Group;
use dist_core::state::{Placement, Restore, Snapshot, State};
use dist_core::{Error, Result};
use dist_train::Trainer;

use crate::gpt2::{Description, WEIGHTS_FILE, exported_name};
use crate::recipe::shapes;
use crate::sample::Weights;
use crate::{Config, Recipe};

type Identity = BTreeMap<String, String>;

/// Everything that the rest of a run depends on. The sampler and dropout need only the step.
pub(crate) struct RunState<'a> {
    pub(crate) trainer: Trainer,
    pub(crate) loss: Option<f64>,
    identity: Identity,
    description: Option<&'a Description>,
}

impl<'a> RunState<'a> {
    /// Collective: fails unless all ranks have read the same data for the same model and plan.
    pub(crate) fn new(group: &Group, trainer: Trainer, recipe: &'a Recipe) -> Result<Self> {
        let identity = recipe.identity()?;
        let mut mine = identity.clone();
        mine.extend(plan(&recipe.config).map(|(key, value)| (key.into(), value)));
        let all = group.all_gather_vecs(&serde_json::to_vec(&mine).map_err(Error::external)?)?;
        for (rank, json) in all.iter().enumerate() {
            let theirs = serde_json::from_slice(json).map_err(Error::external)?;
            require_same(&mine, &theirs, &format!("rank {rank}"))?;
        }
        let description = recipe.data.language().map(|language| &language.description);
        Ok(Self { trainer, loss: None, identity, description })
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
fn plan(config: &Config) -> [(&'static str, String); 6] {
    fn shown(value: Option<impl ToString>) -> String {
        value.map_or("absent".into(), |value| value.to_string())
    }
    [
        ("steps", config.steps.to_string()),
        ("dropout", shown(config.dropout)),
        ("eval-every", shown(config.eval_every)),
        ("ckpt-every", shown(config.ckpt_every)),
        // Hosts may mount one folder in different places.
        ("ckpt", shown(config.ckpt.as_ref().map(|_| "given"))),
        ("export", shown(config.export.as_ref().map(|_| "given"))),
    ]
}

fn require_same(own: &Identity, other: &Identity, whose: &str) -> Result<()> {
    // Another model differs in much else, so it is named first.
    for key in std::iter::once("model").chain(own.keys().map(String::as_str)) {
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
        self.description.map_or(Ok(()), |description| description.save(to))?;
        self.trainer.save(to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        require_same(&self.identity, &from.value("run")?, "the checkpoint")?;
        self.loss = from.value("loss")?;
        self.trainer.load(from)
    }
}

/// A run's folder of checkpoints, if it has one. Every call is collective.
pub(crate) struct Checkpoints {
    directory: Option<Directory>,
    newest: Option<u64>,
}

impl Checkpoints {
    pub(crate) fn open(config: &Config, group: &Group) -> Result<Self> {
        let directory =
            config.ckpt.as_ref().map(|path| Directory::shared(path, group)).transpose()?;
        Ok(Self { directory: directory.map(|it| it.keep_last(config.ckpt_keep)), newest: None })
    }

    /// Loads the newest sound checkpoint, and returns a warning for each one that it passed over.
    /// With none, it saves the first state, so that a folder that cannot be written shows at once.
    pub(crate) fn resume(&mut self, state: &mut RunState<'_>) -> Result<Vec<String>> {
        let Some(directory) = &mut self.directory else { return Ok(Vec::new()) };
        let Some(resumed) = directory.resume(state)? else {
            return self.finish(state).map(|()| Vec::new());
        };
        self.newest = Some(resumed.step);
        Ok(resumed.skipped.iter().map(ToString::to_string).collect())
    }

    /// Copies the state, and writes it while training goes on.
    pub(crate) fn start_saving(&mut self, state: &mut RunState<'_>) -> Result<()> {
        let Some(directory) = &mut self.directory else { return Ok(()) };
        state.settle()?;
        self.newest = Some(state.trainer.steps());
        Ok(directory.save_in_background(state.trainer.steps(), state)?)
    }

    /// Returns once the state as it is now is on disk.
    pub(crate) fn finish(&mut self, state: &mut RunState<'_>) -> Result<()> {
        state.settle()?;
        let (Some(directory), step) = (&mut self.directory, state.trainer.steps()) else {
            return Ok(());
        };
        directory.wait()?;
        if self.newest.replace(step) != Some(step) {
            directory.save(step, state)?;
        }
        Ok(())
    }
}

/// Writes `weights` to `folder`, and for a GPT all else that `transformers` needs to load them.
pub(crate) fn export(recipe: &Recipe, weights: &Weights, folder: &Path) -> Result<()> {
    let (language, shapes) = (recipe.data.language(), shapes(&recipe.layers(None)?));
    let mut snapshot = Snapshot::default();
    for (name, values) in weights {
        let exported = language.map_or(name.clone(), |_| exported_name(name));
        snapshot.tensor(&exported, &shapes[name], Placement::Replicated, values)?;
    }
    // Hugging Face's loaders ask for this.
    snapshot.value("format", "pt")?;
    SaveOptions::new().save_snapshot(folder.join(WEIGHTS_FILE), &snapshot)?;
    language.map_or(Ok(()), |language| language.description.write(folder))
}
