//! All that comes before a run's first step, and before its next one after a regroup.

use dist_comm::{Environment, Group};
use dist_core::state::Restore;
use dist_core::{Error, Result};
use dist_nn::Lora;
use dist_train::{Mesh, Pair, Trainer};

use super::best::Best;
use super::records::Records;
use super::so_far::{Beginning, SoFar};
use super::{Observer, Run, RunKeeper, is_due, probe};
use crate::checkpoints::Checkpoints;
use crate::divergence::Watch;
use crate::median::Median;
use crate::state::RunState;
use crate::{Event, Recipe};

impl<'r, 'a> Run<'r, 'a> {
    /// Checks all that can be checked, and builds the model with its first weights, or with
    /// the state that the ranks had in their last group.
    pub(super) fn new(
        recipe: &'a Recipe,
        group: &'r Group,
        keeper: &'r mut RunKeeper<'a>,
        observe: Observer<'r>,
    ) -> Result<Self> {
        let config = &recipe.config;
        config.validate(group.size())?;
        let container_ranks = group.resources()?.container_ranks;
        // After a regroup, the state that a rank holds would be counted twice.
        if !has_regrouped(group) {
            recipe.check_memory(group.size(), container_ranks)?;
        }
        // A disk that is full for a while must not cost a run that is under way its state.
        if group.rank() == 0 && !has_regrouped(group) {
            recipe.check_outputs()?;
        }
        let mesh = Mesh::new(group, &config.resolved())?;
        let layers = recipe.layers(Some(mesh.tensor_group()))?;
        let mut state = RunState::new(group, Trainer::new(mesh, layers)?, recipe)?;
        let checkpoints = Checkpoints::open(config, group, has_regrouped(group))?;
        if let Some(model) = recipe.data.language().and_then(|it| it.model.pretrained.as_ref()) {
            // A new adapter keeps the weights that were drawn for it.
            let is_stored = |name: &str| model.lora().is_some() || !Lora::has(name);
            state.trainer.load_pretrained(&Restore::new(model), is_stored)?;
        }
        let watch = Watch::new(config, recipe.data.classes(), probe(&mut state.trainer, recipe)?);
        let Pair(state, so_far) = keeper.keep(group, Pair(state, SoFar::new(watch)))?;
        let mut rates = Median::new();
        so_far.recent.iter().for_each(|progress| rates.add(progress.tokens_per_s));
        Ok(Self {
            recipe,
            group,
            best: None,
            state,
            before_regroup: so_far.recent.back().copied(),
            so_far,
            checkpoints,
            rates,
            records: Records::default(),
            observe,
            observer_error: None,
        })
    }

    /// Collective: gets ready for the next step.
    pub(super) fn begin(&mut self) -> Result<Beginning> {
        if let Some(beginning) = self.so_far.beginning {
            return self.go_on().map(|()| beginning);
        }
        self.resume()?;
        // The first release saved weights that had diverged, so an error must not call those sound.
        let step = self.state.trainer.steps();
        let is_sound = step == 0 || self.examine()?.is_none();
        self.so_far.logged = step;
        Ok(*self.so_far.beginning.insert(Beginning { step, is_sound }))
    }

    /// After a regroup, does what the failure may have cut short of all that follows a step.
    fn go_on(&mut self) -> Result<()> {
        let config = &self.recipe.config;
        let step = self.state.trainer.steps();
        if let Some(ckpt) = config.ckpt.as_ref().filter(|_| config.keep_best) {
            self.best = Some(Best::open(ckpt, config, self.group, Some(self.state))?.0);
        }
        if is_due(config.eval_every, step) && !self.so_far.recent.is_empty() {
            self.validate_on_schedule()?;
        }
        let logged = self.so_far.logged;
        let drawn = logged.min(step - 1);
        self.records = Records::take_over(config, self.group, self.position(), drawn)?;
        let failures = self.records.catch_up(self.so_far.recent.make_contiguous(), logged, drawn);
        self.so_far.logged = step;
        self.tell(Event::Regrouped { step });
        self.warn_of(failures);
        // A save in the background may have been cut short too.
        if config.ckpt_every.is_some() && !self.is_done() && self.examine()?.is_none() {
            self.checkpoints.start_saving(self.state)?;
        }
        Ok(())
    }

    /// The step that the log should end with, and its loss if that is known.
    fn position(&self) -> (u64, Option<f64>) {
        // With stale updates, a step's line has the loss of an earlier step.
        let loss = self.state.loss.filter(|_| self.recipe.config.train.staleness == 0);
        (self.state.trainer.steps(), loss)
    }

    /// Goes on from the newest checkpoint. With none it saves the first state, so that a folder
    /// with no room for one shows at once.
    fn resume(&mut self) -> Result<()> {
        let config = &self.recipe.config;
        let resumed = self.checkpoints.resume(self.state)?;
        for skipped in resumed.iter().flat_map(|resumed| &resumed.skipped) {
            self.tell(Event::Warning(skipped.to_string()));
        }
        let step = self.state.trainer.steps();
        if let Some(ckpt) = config.ckpt.as_ref().filter(|_| config.keep_best) {
            let (best, warning) =
                Best::open(ckpt, config, self.group, resumed.as_ref().map(|_| &*self.state))?;
            self.best = Some(best);
            self.warn_of(warning);
        }
        // A checkpoint that records no schedule gives nothing to hold this one against.
        let is_comparable = resumed.is_none() || self.state.saved_decay.is_some();
        if let Some(decay) = self.state.decay.filter(|_| is_comparable && step < config.steps) {
            decay.check(config, self.state.saved_decay.flatten(), self.state.trainer.updates())?;
        }
        if has_regrouped(self.group) {
            self.records = Records::take_over(config, self.group, self.position(), step)?;
        } else if self.group.rank() == 0 {
            let is_restarted = Environment::detect().map_err(Error::external)?.restarts() > 0;
            let position = (resumed.is_some() || is_restarted).then(|| self.position());
            self.records = Records::open(config, position)?;
        }
        self.checkpoints.save(self.state)?;
        let sizes = self.recipe.sizes()?;
        self.tell(Event::Started {
            parameters: sizes.trained + sizes.frozen,
            frozen: sizes.frozen,
            step,
        });
        self.warn_of(self.recipe.doubts(self.group.size()));
        Ok(())
    }
}

fn has_regrouped(group: &Group) -> bool {
    group.generation().is_some_and(|generation| generation.regroups > 0)
}
