use dist_core::{Context, Error, Loss, LossSum, Result, Tensor};

/// Counts the samples whose largest logit is their label's. As a [`Loss`] it works on any layout.
pub(crate) struct Accuracy;

impl Loss for Accuracy {
    fn evaluate(
        &self,
        _: &Context<'_>,
        outputs: Vec<Tensor>,
        targets: &[Tensor],
        _: f32,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let logits = outputs.first().and_then(|logits| Some((logits, *logits.shape().last()?)));
        let (logits, classes) =
            logits.ok_or_else(|| Error::invalid("the model", "it gave no logits"))?;
        // A row with a NaN has no guess. Where the NaN would sort depends on the processor.
        let best = |row: &[f32]| match row.iter().any(|logit| logit.is_nan()) {
            true => None,
            false => (0..classes).max_by(|&a, &b| row[a].total_cmp(&row[b])),
        };
        let guesses = logits.as_slice()?.chunks_exact(classes).map(best);
        let labels = targets[0].as_slice::<u32>()?;
        let right = guesses.zip(labels).filter(|&(guess, &label)| guess == Some(label as usize));
        Ok((LossSum { sum: right.count() as f64, weight: labels.len() as f64 }, Vec::new()))
    }
}
