//! Text to tokens and back.

use std::collections::BTreeMap;

use dist_core::{Error, Result, ThreadPool};
use serde_json::{Value, json};
use tokenizers::{Encoding, PreTokenizerWrapper, Token};

/// A long text is encoded in pieces of about this size, since encoding takes a hundred times as much.
const PIECE_BYTES: usize = 1 << 16;
/// How many tokens of blanks may follow an end-of-text token that a document already ends with.
const MAX_TRAILING_BLANKS: usize = 8;

pub(crate) enum Tokenizer {
    /// Each byte is its own token, so a text need not be UTF-8.
    Bytes,
    Learned(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    /// [`Tokenizer::Bytes`] as a `tokenizer.json`: GPT-2's kind, with no merges.
    pub(crate) fn bytes_json() -> String {
        // GPT-2 writes a visible Latin-1 byte as itself, and the others as U+0100 and up.
        let mut stand_ins = '\u{100}'..;
        let letter = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some((char::from(byte), byte)),
            _ => Some((stand_ins.next()?, byte)),
        };
        let vocabulary: BTreeMap<_, _> = (0..=u8::MAX).filter_map(letter).collect();
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model})
            .to_string()
    }

    /// Reads a `tokenizer.json` for a model with this many tokens.
    pub(crate) fn parse(json: &str, vocabulary: usize) -> Result<Self> {
        if json == Self::bytes_json() && vocabulary == 256 {
            return Ok(Self::Bytes);
        }
        let mut json: Value = serde_json::from_str(json).map_err(Error::external)?;
        // The first two are left over from the last batch that it encoded, and would cut or pad
        // the text. The third would encode it differently on each rank.
        for setting in ["/truncation", "/padding", "/model/dropout"] {
            json.pointer_mut(setting).map(Value::take);
        }
        let tokenizer = tokenizers::Tokenizer::from_bytes(json.to_string());
        Ok(Self::Learned(Box::new(tokenizer.map_err(Error::external)?)))
    }

    pub(crate) fn is_learned(&self) -> bool {
        matches!(self, Self::Learned(_))
    }

    /// The tokens of each text, with no special token added.
    pub(crate) fn encode_texts(&self, texts: &[&str]) -> Result<Vec<Vec<u32>>> {
        let Self::Learned(tokenizer) = self else {
            return texts.iter().map(|text| self.encode_prompt(text)).collect();
        };
        let blanks = safe_cuts(tokenizer);
        let mut jobs = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            jobs.extend(pieces(text, blanks).into_iter().map(|piece| (index, piece, Vec::new())));
        }
        let threads = ThreadPool::new(crate::cores().min(jobs.len()).max(1))?;
        threads.try_for_each(jobs.iter_mut(), |(_, piece, tokens)| {
            *tokens =
                tokenizer.encode_fast(*piece, false).map_err(Error::external)?.get_ids().into();
            Ok(())
        })?;
        let mut encoded = vec![Vec::new(); texts.len()];
        for (index, _, tokens) in jobs {
            encoded[index].extend(tokens);
        }
        Ok(encoded)
    }

    /// The tokens to train on. Each document gets the special tokens that a prompt would, and ends
    /// with one `end`, whether its text, the tokenizer or neither puts that there.
    pub(crate) fn encode_documents(&self, texts: &[&str], end: Option<u32>) -> Result<Vec<u32>> {
        let (before, after) = self.tokens_around_a_text()?;
        let mut all = Vec::new();
        for mut tokens in self.encode_texts(texts)? {
            if let Some(end) = end {
                self.strip_end(&mut tokens, end)?;
            }
            all.extend(&before);
            all.extend(tokens);
            all.extend(&after);
            all.extend(end.filter(|end| after.last() != Some(end)));
        }
        Ok(all)
    }

    /// Removes an `end` that is followed by nothing but blanks, such as a file's last line end.
    fn strip_end(&self, tokens: &mut Vec<u32>, end: u32) -> Result<()> {
        let mut last = (0..tokens.len()).rev().take(MAX_TRAILING_BLANKS + 1);
        if let Some(at) = last.find(|&at| tokens[at] == end)
            && self.decode(&tokens[at + 1..])?.trim().is_empty()
        {
            tokens.truncate(at);
        }
        Ok(())
    }

    /// What the post-processor puts before a text, and what after it. A long text is encoded in
    /// pieces, so the post-processor is shown one token that stands for all of it.
    fn tokens_around_a_text(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        const TEXT: u32 = u32::MAX;
        let Self::Learned(tokenizer) = self else { return Ok(Default::default()) };
        let text = Encoding::from_tokens(vec![Token::new(TEXT, "text".into(), (0, 4))], 0);
        let processed = tokenizer.post_process(text, None, true).map_err(Error::external)?;
        let mut sides = processed.get_ids().split(|&token| token == TEXT).map(Vec::from);
        let before = sides.next().unwrap_or_default();
        Ok((before, sides.next().unwrap_or_default()))
    }

    /// The tokens of a prompt, with any special ones that the tokenizer puts around it.
    pub(crate) fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        match self {
            Self::Bytes => Ok(prompt.bytes().map(u32::from).collect()),
            Self::Learned(tokenizer) => {
                Ok(tokenizer.encode_fast(prompt, true).map_err(Error::external)?.get_ids().into())
            }
        }
    }

    /// Bytes that are no whole character become U+FFFD.
    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Bytes => {
                let bytes: Vec<_> = tokens.iter().map(|&token| token as u8).collect();
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            Self::Learned(tokenizer) => tokenizer.decode(tokens, false).map_err(Error::external),
        }
    }
}

/// The blanks before which a text can be cut after a word with no change to its tokens. GPT-2's
/// pattern always splits there; of other kinds of tokenizer that is not known.
fn safe_cuts(tokenizer: &tokenizers::Tokenizer) -> &'static [u8] {
    let added = tokenizer.get_added_tokens_decoder();
    let spans_blanks = added.values().any(|it| it.rstrip || it.content.contains([' ', '\n']));
    match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::ByteLevel(level))
            if level.use_regex && tokenizer.get_normalizer().is_none() && !spans_blanks =>
        {
            if level.add_prefix_space { b" " } else { b" \n" }
        }
        _ => b"",
    }
}

fn pieces<'a>(mut text: &'a str, blanks: &[u8]) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    while let Some(cut) = (PIECE_BYTES..text.len()).find(|&at| {
        blanks.contains(&text.as_bytes()[at]) && !text[..at].ends_with(char::is_whitespace)
    }) {
        pieces.push(&text[..cut]);
        text = &text[cut..];
    }
    pieces.push(text);
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_gets_the_tokens_that_it_would_in_one_piece() {
        let text: String = (0..9000).map(|n| format!("a{n}  a\n\n \n世界 ' a ")).collect();
        for add_prefix_space in [false, true] {
            let mut json: Value = Tokenizer::bytes_json().parse().unwrap();
            let merges = [["Ġ", "a"], ["Ċ", "Ċ"], ["Ġ", "Ġ"], ["Ġ", "Ċ"], ["a", "Ġ"]];
            for (pair, token) in merges.iter().zip(256..) {
                json["model"]["vocab"][pair.concat()] = token.into();
            }
            json["model"]["merges"] = json!(merges);
            json["pre_tokenizer"]["add_prefix_space"] = add_prefix_space.into();
            let tokenizer = Tokenizer::parse(&json.to_string(), 261).unwrap();
            let Tokenizer::Learned(whole) = &tokenizer else { panic!("it has merges") };
            assert!(pieces(&text, safe_cuts(whole)).len() > 2);
            let expected = whole.encode_fast(&text[..], false).unwrap();
            assert!(tokenizer.encode_texts(&[&text]).unwrap() == [expected.get_ids()]);
        }
    }
}
