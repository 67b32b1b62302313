//! The forward and backward passes of one rank's stages over one global batch.
//!
//! A replica that joins a round without a micro-batch makes the same collective calls as the
//! others, and computes nothing.

use std::collections::HashMap;
use std::ops::Range;

use dist_core::{Context, Error, Mode, RandomKey, Result, Stash};

use super::stages::Stage;
use super::{Engine, Objective};
use crate::assignment::Assignment;
use crate::block::{Block, Gradients, Holding, Pass, Target};
use crate::device::{Transport, View};
use crate::gradients::{Places, Sums};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::stats::Meter;
use crate::totals::Totals;
use crate::weights::Store;

/// What a block keeps of one round for its backward pass.
enum Kept<T> {
    Tape(Stash),
    /// Its inputs, from which the tape is computed again.
    Inputs(Vec<T>),
}

pub(super) struct Passes<'a, D: Transport, B> {
    pub(super) mesh: &'a Mesh,
    pub(super) device: &'a D,
    pub(super) meter: &'a mut Meter,
    pub(super) store: &'a mut Store<D>,
    pub(super) assignment: Assignment,
    layout: &'a Layout,
    stages: &'a [Stage],
    sums: &'a mut Sums<D>,
    blocks: &'a mut [B],
    objective: &'a mut dyn Objective<D>,
    totals: &'a mut Totals,
    context: Context<'a>,
    loss_factor: f64,
    /// Per block, whether its copy of the weights has been brought up to date.
    is_loaded: Vec<bool>,
    /// By block and round.
    kept: HashMap<(usize, usize), Kept<D::Tensor>>,
    kept_bytes: usize,
    /// By round.
    loss_gradients: HashMap<usize, Vec<D::Tensor>>,
}

impl<'a, D: Transport, B: Block<D>> Passes<'a, D, B> {
    /// They are an evaluation's if there is no `loss_factor`.
    pub(super) fn new(
        engine: &'a mut Engine<D>,
        blocks: &'a mut [B],
        objective: &'a mut dyn Objective<D>,
        totals: &'a mut Totals,
        loss_factor: Option<f64>,
    ) -> Result<Self> {
        let Engine { mesh, device, threads, meter, layout, stages, store, sums, progress, .. } =
            engine;
        Error::expect_equal("blocks of the model", layout.blocks.len(), blocks.len())?;
        let mode = if loss_factor.is_some() { Mode::Train } else { Mode::Evaluate };
        let mut context = Context::new(mode, device.host_buffers(), threads);
        context.key = RandomKey::new(mesh.config.seed).named("layers").at(progress.steps);
        Ok(Self {
            assignment: Assignment::new(mesh, objective.size()),
            is_loaded: vec![store.is_copied; blocks.len()],
            mesh,
            device,
            meter,
            store,
            layout,
            stages,
            sums,
            blocks,
            objective,
            totals,
            context,
            loss_factor: loss_factor.unwrap_or(1.0),
            kept: HashMap::new(),
            kept_bytes: 0,
            loss_gradients: HashMap::new(),
        })
    }

    pub(super) fn is_training(&self) -> bool {
        self.context.mode == Mode::Train
    }

    /// `None` in a round without a micro-batch. The loss counts as the block after the last.
    fn pass(&self, block: usize, round: usize) -> Option<Pass<'a>> {
        let positions = self.assignment.positions(round)?;
        let mut context = self.context.for_layer(block);
        context.first_sample = positions.start;
        context.needs_input_gradients = block > self.layout.first_trained;
        let uses = self.layout.blocks.get(block).map(|block| &block.uses);
        context.needs_weight_gradients = uses.is_some_and(|uses| !uses.is_empty());
        Some(Pass { context, positions, loss_factor: self.loss_factor })
    }

    /// The blocks of a stage that have a backward pass, which ends at the first that is trained.
    fn backward_blocks(&self, stage: usize) -> Range<usize> {
        let blocks = &self.stages[stage].blocks;
        blocks.start.max(self.layout.first_trained)..blocks.end
    }

    /// Makes a block's weights ready for a pass, and starts on those of the `later` blocks' first.
    fn fetch(&mut self, block: usize, mut later: impl Iterator<Item = usize>) -> Result<()> {
        let needs_fetch = |block: &usize| match self.layout.blocks[*block].holding {
            Holding::Borrowed => true,
            Holding::Copied | Holding::CopiedIfTrained => !self.is_loaded[*block],
            Holding::Owned => false,
        };
        if !needs_fetch(&block) {
            return Ok(());
        }
        self.store.fetch(self.meter, block, later.find(needs_fetch))?;
        if self.layout.blocks[block].holding != Holding::Borrowed {
            self.is_loaded[block] = true;
            let weights: Vec<_> = self.store.of(block).collect();
            self.meter.compute("forward", || self.blocks[block].load(&weights))?;
        }
        Ok(())
    }

    fn bytes(&self, kept: &Kept<D::Tensor>) -> usize {
        match kept {
            Kept::Tape(tape) => tape.bytes(),
            Kept::Inputs(inputs) => {
                inputs.iter().map(|input| self.device.tensor_bytes(input)).sum()
            }
        }
    }

    fn keep(&mut self, block: usize, round: usize, kept: Kept<D::Tensor>) {
        self.kept_bytes += self.bytes(&kept);
        let peak = &mut self.meter.stats.peak_activation_bytes;
        *peak = self.kept_bytes.max(*peak);
        self.kept.insert((block, round), kept);
    }

    /// The pass and the tape for a block's backward pass. `None` in a round without a micro-batch.
    fn take_tape(&mut self, block: usize, round: usize) -> Result<Option<(Pass<'a>, Stash)>> {
        let Some((pass, kept)) = self.pass(block, round).zip(self.kept.remove(&(block, round)))
        else {
            return Ok(None);
        };
        self.kept_bytes -= self.bytes(&kept);
        let tape = match kept {
            Kept::Tape(tape) => tape,
            Kept::Inputs(inputs) => {
                let mut tape = Stash::new();
                let weights = borrowed(self.layout, self.store, block);
                self.meter.compute("recompute", || {
                    self.blocks[block].forward(&pass, &weights, inputs, &mut tape)
                })?;
                tape
            }
        };
        Ok(Some((pass, tape)))
    }

    pub(super) fn run_forward(
        &mut self,
        stage: usize,
        round: usize,
        mut flowing: Vec<D::Tensor>,
    ) -> Result<Vec<D::Tensor>> {
        let blocks = self.stages[stage].blocks.clone();
        if let Some(pass) = self.pass(0, round).filter(|_| stage == 0) {
            flowing = self.meter.compute("data", || self.objective.inputs(&pass))?;
        }
        for block in blocks.clone() {
            self.fetch(block, block + 1..blocks.end)?;
            let Some(mut pass) = self.pass(block, round) else { continue };
            let has_backward = self.is_training() && block >= self.layout.first_trained;
            let duplicates = flowing.iter().map(|input| self.device.duplicate(input));
            let inputs = (has_backward && self.mesh.config.recompute)
                .then(|| duplicates.collect())
                .transpose()?;
            if inputs.is_some() && self.layout.blocks[block].holding == Holding::Borrowed {
                // This tape is dropped, so the block need not begin on any gradient.
                pass.context.needs_input_gradients = false;
                pass.context.needs_weight_gradients = false;
            }
            let mut tape = Stash::new();
            let weights = borrowed(self.layout, self.store, block);
            flowing = self.meter.compute("forward", || {
                self.blocks[block].forward(&pass, &weights, flowing, &mut tape)
            })?;
            if has_backward {
                self.keep(block, round, inputs.map_or(Kept::Tape(tape), Kept::Inputs));
            }
        }
        match self.pass(blocks.end, round).filter(|_| stage + 1 == self.stages.len()) {
            Some(pass) => self.judge(&pass, round, flowing).map(|()| Vec::new()),
            None => Ok(flowing),
        }
    }

    fn judge(&mut self, pass: &Pass<'_>, round: usize, outputs: Vec<D::Tensor>) -> Result<()> {
        // The ranks that split a layer all see the same outputs.
        let counts = self.mesh.tensor.rank() == 0;
        if self.is_training() {
            let (loss, gradients) =
                self.meter.compute("loss", || self.objective.loss(pass, outputs))?;
            self.loss_gradients.insert(round, gradients);
            return if counts { self.totals.add_loss(loss) } else { Ok(()) };
        }
        let mut terms = vec![0.0; self.totals.len()];
        self.objective.measure(pass, outputs, &mut terms)?;
        if counts {
            self.totals.add(&terms);
        }
        Ok(())
    }

    /// The backward pass. With `puts_off_weights`, the blocks whose pass has halves run only that
    /// to their inputs, and wait for [`Passes::run_backward_weights`].
    pub(super) fn run_backward(
        &mut self,
        stage: usize,
        round: usize,
        mut flowing: Vec<D::Tensor>,
        puts_off_weights: bool,
    ) -> Result<Vec<D::Tensor>> {
        let blocks = self.backward_blocks(stage);
        if stage + 1 == self.stages.len() {
            flowing = self.loss_gradients.remove(&round).unwrap_or_default();
        }
        let Self { mesh, layout, .. } = *self;
        let borrows =
            |block: &usize| mesh.config.recompute || layout.blocks[*block].backward_borrows;
        for block in blocks.clone().rev() {
            if borrows(&block) {
                self.fetch(block, (blocks.start..block).rev().filter(borrows))?;
            }
            let taken = self.take_tape(block, round)?;
            if !(puts_off_weights && self.layout.blocks[block].splits_backward) {
                let backward = taken.map(|(pass, tape)| {
                    let flowing = &mut flowing;
                    move |block: &mut B,
                          weights: &[View<'_, D::Buffer>],
                          gradients: &mut Gradients<'_, D>| {
                        *flowing = block.backward(
                            &pass,
                            weights,
                            std::mem::take(flowing),
                            tape,
                            gradients,
                        )?;
                        Ok(())
                    }
                });
                self.record(block, round, backward)?;
            } else if let Some((pass, mut tape)) = taken {
                let weights = borrowed(self.layout, self.store, block);
                flowing = self.meter.compute("backward", || {
                    self.blocks[block].backward_input(&pass, &weights, flowing, &mut tape)
                })?;
                self.keep(block, round, Kept::Tape(tape));
            }
        }
        Ok(if blocks.start > self.layout.first_trained { flowing } else { Vec::new() })
    }

    #[cfg(feature = "pipeline")]
    pub(super) fn run_backward_weights(&mut self, stage: usize, round: usize) -> Result<()> {
        let blocks = self.backward_blocks(stage).rev();
        for block in blocks.filter(|&block| self.layout.blocks[block].splits_backward) {
            let backward = self.take_tape(block, round)?.map(|(pass, tape)| {
                move |block: &mut B, _: &[View<'_, D::Buffer>], gradients: &mut Gradients<'_, D>| {
                    block.backward_weights(&pass, tape, gradients)
                }
            });
            self.record(block, round, backward)?;
        }
        Ok(())
    }

    /// Runs a pass that gives a block's gradients, if the round has one, and adds them to the sums.
    fn record(
        &mut self,
        block: usize,
        round: usize,
        mut backward: Option<
            impl FnOnce(&mut B, &[View<'_, D::Buffer>], &mut Gradients<'_, D>) -> Result<()>,
        >,
    ) -> Result<()> {
        let Self { mesh, device, layout, meter, store, sums, blocks, totals, assignment, .. } =
            self;
        let slots = &layout.blocks[block].slots;
        let has_micro_batch = backward.is_some();
        let fill = &mut |Places { buffers, uses }: Places<'_, D::Buffer>| {
            let targets = slots.iter().map(|slot| {
                let (buffer, start) = uses[slot.gradient?];
                Some(Target { buffer, range: start + slot.range.start..start + slot.range.end })
            });
            let mut gradients = Gradients::new(*device, buffers, targets.collect());
            if let Some(backward) = backward.take() {
                backward(&mut blocks[block], &borrowed(layout, store, block), &mut gradients)?;
            }
            let (reached, loss) = gradients.finish()?;
            for (slot, reached) in slots.iter().zip(reached) {
                totals.reached[slot.parameter] += i64::from(reached);
            }
            if mesh.tensor.rank() == 0 { totals.add_loss(loss) } else { Ok(()) }
        };
        sums.record(meter, assignment, block, round, has_micro_batch.then_some(fill))
    }
}

/// The weights that a block's passes are lent.
fn borrowed<'a, D: Transport>(
    layout: &Layout,
    store: &'a Store<D>,
    block: usize,
) -> Vec<View<'a, D::Buffer>> {
    match layout.blocks[block].holding {
        Holding::Borrowed => store.of(block).flatten().collect(),
        _ => Vec::new(),
    }
}
