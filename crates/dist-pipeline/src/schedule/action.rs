use std::fmt;

/// What a stage does with a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// The forward pass, written `F`, which turns a stage's inputs into its outputs.
    Forward,
    /// The whole backward pass, written `B`. It computes the gradients of both the inputs and the
    /// weights before anything is sent.
    Backward,
    /// The half of the backward pass that gives the inputs' gradients, written `I`. The previous
    /// stage waits for it.
    BackwardInput,
    /// The half of the backward pass that gives the weights' gradients, written `W`. No other stage
    /// waits for it.
    BackwardWeights,
}

impl Pass {
    pub(crate) const ALL: [Self; 4] =
        [Self::Forward, Self::Backward, Self::BackwardInput, Self::BackwardWeights];

    /// Its letter in the text form.
    pub(crate) fn letter(self) -> char {
        match self {
            Self::Forward => 'F',
            Self::Backward => 'B',
            Self::BackwardInput => 'I',
            Self::BackwardWeights => 'W',
        }
    }

    /// Returns a nominal cost for simulations: 2 for a whole backward pass, and 1 for a forward
    /// pass or either backward half.
    pub fn unit_cost(self) -> f64 {
        if self == Self::Backward { 2.0 } else { 1.0 }
    }

    pub(crate) fn gives_weight_gradients(self) -> bool {
        matches!(self, Self::Backward | Self::BackwardWeights)
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::BackwardInput => "backward to the inputs",
            Self::BackwardWeights => "backward to the weights",
        })
    }
}

/// One entry of a pipeline schedule: one pass of one stage over one micro-batch. It is written like
/// `2F5`, for stage 2, forward, micro-batch 5.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Action {
    /// The stage that computes, counted from 0 at the model's input.
    pub stage: usize,
    /// The pass that the stage runs: forward, backward, or one half of backward.
    pub pass: Pass,
    /// The micro-batch that the pass is for, counted from 0.
    pub micro_batch: usize,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{}{}", self.stage, self.pass.letter(), self.micro_batch))
    }
}

/// The tensors that a stage needs from its neighbour for one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Handover {
    /// The stage that receives them.
    pub(crate) stage: usize,
    pub(crate) micro_batch: usize,
    /// Whether they are gradients, from the stage after.
    pub(crate) backward: bool,
}

impl Handover {
    /// The stage that gives them.
    pub(crate) fn source(self) -> usize {
        if self.backward { self.stage + 1 } else { self.stage - 1 }
    }

    /// Its number among the `2 × stages × micro_batches` of a schedule.
    pub(crate) fn index(self, stages: usize) -> usize {
        (self.micro_batch * stages + self.stage) * 2 + usize::from(self.backward)
    }
}

impl Action {
    /// What it waits for, in a model of `stages` stages.
    pub(crate) fn takes(self, stages: usize) -> Option<Handover> {
        let Self { stage, micro_batch, .. } = self;
        let backward = self.direction()?;
        let starts_there = if backward { stage + 1 == stages } else { stage == 0 };
        (!starts_there).then_some(Handover { stage, micro_batch, backward })
    }

    /// What it passes on, in a model of `stages` stages.
    pub(crate) fn gives(self, stages: usize) -> Option<Handover> {
        let backward = self.direction()?;
        let stage = if backward { self.stage.checked_sub(1)? } else { self.stage + 1 };
        (stage < stages).then_some(Handover { stage, micro_batch: self.micro_batch, backward })
    }

    /// Whether its tensors flow backward, if any flow.
    fn direction(self) -> Option<bool> {
        (self.pass != Pass::BackwardWeights).then_some(self.pass != Pass::Forward)
    }
}
