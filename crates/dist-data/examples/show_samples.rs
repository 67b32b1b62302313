//! Prints what some data would be trained on, with the tokens that have a loss in ⟦brackets⟧.
//!
//! `cargo run -p dist-data --example show_samples -- DATA [MODEL_FOLDER [SAMPLES [FIELDS]]]`
//!
//! With no model, or `-` for it, the tokens are bytes. The summary goes to standard error.

use dist_core::BoxError;
use dist_data::{Corpus, Source};
use dist_hf::Tokenizer;

const CONTEXT: usize = 1024;

fn show() -> Result<(), BoxError> {
    let mut arguments = std::env::args().skip(1);
    let mut source = Source::new([arguments.next().ok_or("name a data file or a folder")?]);
    let model = arguments.next().filter(|folder| folder != "-");
    let tokenizer = model.map_or(Ok(Tokenizer::bytes()), Tokenizer::open)?;
    let shown = arguments.next().map_or(Ok(3), |number| number.parse())?;
    source.fields = arguments.next().map(|fields| fields.parse()).transpose()?;

    let samples = Corpus::prepare(&source, &tokenizer)?.samples(CONTEXT)?;
    eprintln!("{}", samples.summary());
    for index in 0..samples.len().min(shown) {
        for span in samples.get(index)?.spans(&tokenizer)? {
            if span.has_loss { print!("⟦{}⟧", span.text) } else { print!("{}", span.text) }
        }
        println!("\n");
    }
    Ok(())
}

fn main() {
    if let Err(error) = show() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
