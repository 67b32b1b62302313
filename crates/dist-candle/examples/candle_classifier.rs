//! Trains a BERT classifier on a CSV file with the columns `text` and `label`. Every tenth row is
//! held out, and the accuracy on those is printed after each epoch.
//!
//! ```sh
//! cargo build --release -p dist-candle --examples
//! distkit run -n 2 -- target/release/examples/candle_classifier DATA.csv NEW_FOLDER
//! ```

#[expect(dead_code, reason = "the sentence encoder's loss is there too")]
#[path = "shared/bert.rs"]
mod bert;
#[path = "shared/pretrained.rs"]
mod pretrained;
#[path = "shared/texts.rs"]
mod texts;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};
use dist_candle::nn::{VarMap, linear, loss::cross_entropy};
use dist_candle::{
    Config, DataParallel, Group, Mesh, Model, Options, Sampler, pretrained_variables,
    seeded_variables,
};
use dist_hf::Tokenizer;

use self::bert::Bert;
use self::pretrained::Pretrained;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const BATCH: usize = 32;
const EPOCHS: u64 = 3;

fn main() -> Result<()> {
    let [data, output] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        bail!("usage: candle_classifier DATA.csv NEW_FOLDER")
    };
    let output = Path::new(output);
    let group = Group::from_env(&Options::default())?;
    let device = dist_candle::device(&group)?;
    let pretrained = Pretrained::fetch(MODEL)?;
    let tokenizer = Tokenizer::open(&pretrained.folder)?;
    let rows = texts::read_columns(data, ["text", "label"])?;
    let classes = Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|[_, label]| label.as_str())));
    let labels = Vec::from_iter(
        rows.iter().map(|[_, label]| classes.partition_point(|it| **it < **label) as u32),
    );
    let tokens = rows.iter().map(|[text, _]| texts::tokenize(&tokenizer, text));
    let tokens = tokens.collect::<Result<Vec<_>>>()?;
    let (held_out, training): (Vec<_>, Vec<_>) = (0..rows.len()).partition(|row| row % 10 == 0);
    if group.rank() == 0 {
        std::fs::create_dir(output).with_context(|| output.display().to_string())?;
    }

    let mut config = Config::default();
    config.lr = 1e-4;
    config.micro_batch = 8;
    let vars = VarMap::new();
    let shape: bert::Config = pretrained.config()?;
    let bert = Bert::new(&shape, pretrained_variables(&vars, pretrained.weights(&device)?))?;
    let fresh = seeded_variables(&vars, config.seed, DType::F32, &device);
    let head = linear(shape.hidden_size, classes.len(), fresh.pp("classifier"))?;
    let logits = |rows: &[usize], train| {
        bert.encode(&Vec::from_iter(rows.iter().map(|&row| &tokens[row][..])), train)?.apply(&head)
    };

    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, Model::new(&vars)?)?;
    let sampler = Sampler::new(training.len(), BATCH, config.seed)?;
    for epoch in 1..=EPOCHS {
        for step in trainer.steps()..epoch * sampler.steps_per_epoch() {
            let batch = Vec::from_iter(sampler.batch(step).into_iter().map(|it| training[it]));
            trainer.step(&batch, |model, micro| {
                let targets =
                    Tensor::from_iter(micro.samples.iter().map(|&row| labels[row]), &device)?;
                model.backward(micro, cross_entropy(&logits(micro.samples, true)?, &targets)?)
            })?;
        }
        let right = trainer.evaluate_sums(&held_out[..], 1, |_, rows, sums| {
            let guesses = logits(rows, false)?.argmax(1)?.to_vec1::<u32>()?;
            sums[0] +=
                rows.iter().zip(guesses).filter(|&(&row, it)| labels[row] == it).count() as f64;
            Ok(())
        })?;
        if group.rank() == 0 {
            println!("epoch {epoch}: accuracy {:.3}", right[0] / held_out.len() as f64);
        }
    }
    if group.rank() == 0 {
        pretrained.export(&vars, output)?;
        std::fs::write(output.join("labels.json"), serde_json::to_string(&classes)?)?;
    }
    Ok(())
}
