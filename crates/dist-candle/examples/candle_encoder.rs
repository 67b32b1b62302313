//! Trains a sentence encoder for one epoch on a CSV file with the columns `query` and `passage`. Each
//! query's negatives are the other passages of the whole batch, whichever ranks encode them.
//!
//! ```sh
//! cargo build --release -p dist-candle --examples
//! distkit run -n 2 -- target/release/examples/candle_encoder DATA.csv NEW_FOLDER
//! ```

#[path = "shared/bert.rs"]
mod bert;
#[path = "shared/pretrained.rs"]
mod pretrained;
#[path = "shared/texts.rs"]
mod texts;

use std::path::Path;

use anyhow::{Context, Result, bail};
use dist_candle::nn::VarMap;
use dist_candle::{
    Config, DataParallel, Group, Mesh, Model, Options, Sampler, WholeBatchLoss,
    pretrained_variables,
};
use dist_hf::Tokenizer;

use self::bert::{Bert, in_batch_loss};
use self::pretrained::Pretrained;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const BATCH: usize = 64;

fn main() -> Result<()> {
    let [data, output] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        bail!("usage: candle_encoder DATA.csv NEW_FOLDER")
    };
    let output = Path::new(output);
    let group = Group::from_env(&Options::default())?;
    let device = dist_candle::device(&group)?;
    let pretrained = Pretrained::fetch(MODEL)?;
    let tokenizer = Tokenizer::open(&pretrained.folder)?;
    let mut pairs = Vec::new();
    for [query, passage] in texts::read_columns(data, ["query", "passage"])? {
        pairs.push([texts::tokenize(&tokenizer, &query)?, texts::tokenize(&tokenizer, &passage)?]);
    }
    if group.rank() == 0 {
        std::fs::create_dir(output).with_context(|| output.display().to_string())?;
    }

    let mut config = Config::default();
    config.lr = 2e-5;
    config.micro_batch = 8;
    let vars = VarMap::new();
    let bert = Bert::new(
        &pretrained.config()?,
        pretrained_variables(&vars, pretrained.weights(&device)?),
    )?;

    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, Model::new(&vars)?)?;
    let sampler = Sampler::new(pairs.len(), BATCH, config.seed)?;
    for step in 0..sampler.steps_per_epoch() {
        let encode = |rows: &[usize]| {
            let texts = Vec::from_iter(rows.iter().flat_map(|&row| &pairs[row]).map(Vec::as_slice));
            Ok(bert.encode(&texts, true)?.reshape((rows.len(), 2, ()))?)
        };
        let outcome = trainer
            .step_on_whole_batch(&sampler.batch(step), encode, |all| Ok(in_batch_loss(all)?))?;
        if group.rank() == 0 {
            println!("step {}: loss {:.4}", step + 1, outcome.loss.sum / outcome.loss.weight);
        }
    }
    if group.rank() == 0 {
        pretrained.export(&vars, output)?;
    }
    Ok(())
}
