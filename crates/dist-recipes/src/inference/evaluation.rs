//! A model's loss over all of some data.

use std::path::Path;

use dist_amp::{MixedLayer, Precision};
use dist_core::{BufferPool, Context, Error, LossSum, Mode, Result, Stash};
use dist_data::DataSummary;
use dist_train::Dataset;
use serde::Serialize;

use super::trained::thread_pool;
use super::{DataOptions, Trained};
use crate::language::{Feed, defaults};

/// Samples go through the model together until they have this many tokens.
const TOKENS_PER_PASS: usize = 512;

/// How well a model predicts some data. It serialises as the object that `distkit eval --json`
/// prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy of the tokens that have a loss, in nats.
    pub loss: f64,
    /// The perplexity, which is e to the power of `loss`.
    pub perplexity: f64,
    /// The number of tokens that `loss` is the mean over.
    pub tokens: u64,
    /// The most tokens of a sample that the model read.
    pub context: usize,
    /// A summary of the data that was read, and of what was cut or left out.
    pub data: DataSummary,
}

impl Evaluation {
    /// Runs `model`, which is anything that [`Generator::open`](crate::Generator::open) takes, over
    /// every sample once. Examples are by default cut only where the model's positions end, and a
    /// text goes in the windows of a run that counts epochs.
    ///
    /// The result does not depend on `threads`, which with 0 is one per core. `progress` is told
    /// how many samples are done, and how many there are.
    pub fn of(
        model: &Path,
        options: &DataOptions,
        threads: usize,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let threads = thread_pool(threads)?;
        let trained = Trained::open(model)?;
        let network = trained.description.network();
        let corpus = options.prepare(&trained.description, &mut |_, _| {})?;
        let context = options.context.unwrap_or(match corpus.text() {
            Some(_) => defaults::context(network, &corpus),
            None => network.context(),
        });
        let feed = Feed::new(corpus.samples(context)?, network);

        let mut layers = Vec::new();
        for layer in network.layers(&trained.options())? {
            let weights = Vec::from_iter(
                layer.parameters().iter().filter_map(|it| trained.weights.get(&it.name)),
            );
            layers.push((layer, weights));
        }
        let buffers = BufferPool::default();
        let pass = Context::new(Mode::Evaluate, &buffers, &threads);
        let loss_of = |samples: &[usize]| {
            let mut flowing = feed.inputs(samples, &buffers)?;
            for (layer, weights) in &layers {
                let layer = MixedLayer::new(&**layer, Precision::F32)?;
                flowing = layer.forward(&pass, weights, flowing, &mut Stash::new())?;
            }
            let targets = feed.targets(samples, &buffers)?;
            feed.loss().evaluate(&pass, flowing, &targets, 1.0).map(|(loss, _)| loss)
        };

        let mut total = LossSum::default();
        let mut waiting = Vec::new();
        let mut longest = 0;
        let samples = feed.samples.len();
        for number in 0..samples {
            waiting.push(number);
            longest = feed.samples.length(number)?.max(longest);
            if waiting.len() * longest >= TOKENS_PER_PASS || number + 1 == samples {
                total = total + threads.run(|| loss_of(&waiting))?;
                waiting.clear();
                longest = 0;
                progress(number as u64 + 1, samples as u64);
            }
        }
        let loss = total.mean().filter(|loss| loss.is_finite());
        let loss = loss.ok_or_else(|| Error::invalid(model.display(), "its loss is not finite"))?;
        Ok(Self {
            loss,
            perplexity: libm::exp(loss),
            tokens: total.weight as u64,
            context,
            data: feed.samples.summary(),
        })
    }
}
