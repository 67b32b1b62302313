use std::fmt;

/// What a stage does with a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// `F`: inputs to outputs.
    Forward,
    /// `B`: both halves of the backward pass, before anything is sent.
    Backward,
    /// `I`: the half that gives the inputs' gradients, which the stage before waits for.
    BackwardInput,
    /// `W`: the half that gives the weights' gradients, which nothing waits for.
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

    /// Its cost if the forward pass and each backward half cost 1.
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

/// One step of a schedule. It is written `2F5`: stage 2, forward, micro-batch 5.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Action {
    /// Which part of the model, counted from its input.
    pub stage: usize,
    /// What is computed.
    pub pass: Pass,
    /// Which part of the batch.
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
