//! Short texts from a CSV file.

use anyhow::{Context, Result};
use dist_hf::Tokenizer;

/// The most tokens of a text, the special ones around it included.
const MAX_TOKENS: usize = 128;

/// The two columns with these `names`, for each row of the file.
pub(crate) fn read_columns(path: &str, names: [&str; 2]) -> Result<Vec<[String; 2]>> {
    let mut reader = csv::Reader::from_path(path).with_context(|| path.to_owned())?;
    let header = reader.headers()?.clone();
    let column = |name: &str| {
        let found = header.iter().position(|heading| heading == name);
        found.with_context(|| format!("{path} has no column `{name}`"))
    };
    let columns = [column(names[0])?, column(names[1])?];
    let rows = reader.records().map(|row| {
        let row = row.with_context(|| path.to_owned())?;
        Ok(columns.map(|column| row[column].to_owned()))
    });
    rows.collect()
}

/// A text that is too long loses its end, and keeps the special token after it.
pub(crate) fn tokenize(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let mut tokens = tokenizer.encode_prompt(text)?;
    if tokens.len() > MAX_TOKENS {
        tokens.drain(MAX_TOKENS - 1..tokens.len() - 1);
    }
    Ok(tokens)
}
