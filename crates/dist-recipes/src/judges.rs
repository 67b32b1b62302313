//! Questions put to a model through [`Trainer::evaluate`], which answers on any layout with no
//! rank ever holding all the weights. Each is a [`Loss`] whose sum is the answer.

use dist_core::{Context, Error, Loss, LossSum, RandomKey, Result, Tensor};
use dist_train::Trainer;

use crate::Config;
use crate::data::Text;

const TEMPERATURE: f64 = 0.8;

fn logit_rows(outputs: &[Tensor]) -> Result<std::slice::ChunksExact<'_, f32>> {
    let logits = outputs.first().and_then(|logits| Some((logits, *logits.shape().last()?)));
    let (logits, classes) =
        logits.ok_or_else(|| Error::invalid("the model", "it gave no logits"))?;
    Ok(logits.as_slice()?.chunks_exact(classes))
}

fn best(scores: impl Iterator<Item = f64>) -> usize {
    scores.enumerate().max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(index, _)| index)
}

/// Counts the samples whose largest logit is their label's.
pub(crate) struct Accuracy;

impl Loss for Accuracy {
    fn evaluate(
        &self,
        _: &Context<'_>,
        outputs: Vec<Tensor>,
        targets: &[Tensor],
        _: f32,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let labels = targets[0].as_slice::<u32>()?;
        let guesses = logit_rows(&outputs)?.map(|row| best(row.iter().map(|&logit| logit.into())));
        let right = guesses.zip(labels).filter(|&(guess, &label)| guess == label as usize).count();
        Ok((LossSum { sum: right as f64, weight: labels.len() as f64 }, Vec::new()))
    }
}

/// Draws the token that follows one sequence.
struct NextToken(RandomKey);

impl Loss for NextToken {
    fn evaluate(
        &self,
        _: &Context<'_>,
        outputs: Vec<Tensor>,
        _: &[Tensor],
        _: f32,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let logits = logit_rows(&outputs)?.next_back().unwrap_or_default();
        // The largest of the logits plus Gumbel noise is a draw from their softmax.
        let noisy =
            |(&logit, token)| f64::from(logit) / TEMPERATURE - (-self.0.uniform(token).ln()).ln();
        Ok((
            LossSum { sum: best(logits.iter().zip(0..).map(noisy)) as f64, weight: 1.0 },
            Vec::new(),
        ))
    }
}

/// Collective: what the model writes after the start of the held-out text.
pub(crate) fn continue_text(trainer: &mut Trainer, text: &Text, config: &Config) -> Result<String> {
    let (key, context) = (RandomKey::new(config.train.seed).named("sample"), text.context);
    let mut written = Text { bytes: text.bytes[text.held_out()][..context].to_vec(), context };
    for position in 0..u64::from(config.sample_bytes) {
        let token =
            trainer.evaluate(&written, &[position as usize], &NextToken(key.at(position)))?;
        written.bytes.push(token.sum as u8);
    }
    Ok(String::from_utf8_lossy(&written.bytes[context..]).into_owned())
}
