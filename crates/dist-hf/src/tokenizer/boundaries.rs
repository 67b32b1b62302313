//! Between which two characters a tokenizer always starts a new token.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::class::{QWEN2_PATTERN, steps};

const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The pattern of Mistral's models from NeMo on.
const TEKKEN_PATTERN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Punctuation that ends a word in text that has no blanks.
const STOPS: [char; 5] = [',', '.', '，', '。', '、'];
/// What SentencePiece writes for a space.
const SPACE: char = '▁';

pub(super) enum Boundaries {
    /// Text is split into words by GPT-2's pattern.
    Gpt2,
    /// Text is split by a pattern like Llama 3's, in which punctuation takes the line ends after it.
    Llama3,
    /// Text is not split at all, as by Llama 2, so only the vocabulary keeps characters apart.
    /// These pairs, of any character and then a blank or a stop, occur inside some token.
    Unsplit(HashSet<(char, char)>),
    Unknown,
}

impl Boundaries {
    /// Those of the tokenizer with this `tokenizer.json`.
    pub(super) fn of(file: &Value) -> Self {
        Self::of_words(file).or_else(|| Self::of_unsplit(file)).unwrap_or(Self::Unknown)
    }

    fn of_words(file: &Value) -> Option<Self> {
        if !steps(&file["normalizer"]).all(|step| step["type"] == "NFC") {
            return None;
        }
        let is_like_llama3 = |step: &Value| {
            let patterns = [LLAMA3_PATTERN, QWEN2_PATTERN, TEKKEN_PATTERN];
            let is_known = patterns.iter().any(|pattern| step["pattern"]["Regex"] == *pattern);
            is_known && step["behavior"] == "Isolated" && step["invert"] == false
        };
        // Splitting digits first only adds boundaries.
        let splitters = steps(&file["pre_tokenizer"]).skip_while(|step| step["type"] == "Digits");
        match Vec::from_iter(splitters)[..] {
            [only] if only["type"] == "ByteLevel" && only["use_regex"] != false => Some(Self::Gpt2),
            [first, last] if is_like_llama3(first) && last["type"] == "ByteLevel" => {
                Some(Self::Llama3)
            }
            _ => None,
        }
    }

    fn of_unsplit(file: &Value) -> Option<Self> {
        let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE});
        let marks_spaces = |step: &Value| {
            let is_metaspace = step["type"] == "Metaspace" && step["replacement"] == json!(SPACE);
            is_metaspace || *step == replace || step["type"] == "Prepend"
        };
        let model = &file["model"];
        let affixes = [&model["continuing_subword_prefix"], &model["end_of_word_suffix"]];
        let has_affix = affixes.iter().any(|it| it.as_str().is_some_and(|it| !it.is_empty()));
        let mut all_steps = steps(&file["normalizer"]).chain(steps(&file["pre_tokenizer"]));
        if !model["merges"].is_array() || has_affix || !all_steps.all(marks_spaces) {
            return None;
        }
        let mut joined = HashSet::new();
        for token in model["vocab"].as_object()?.keys() {
            let token = token.replace(SPACE, " ");
            let pairs = token.chars().zip(token.chars().skip(1));
            joined.extend(pairs.filter(|&(_, right)| is_blank_or_stop(right)));
        }
        Some(Self::Unsplit(joined))
    }

    /// Whether no token, added ones aside, can hold both `left` and the `right` that follows it.
    pub(super) fn separate(&self, left: char, right: char) -> bool {
        let ends_word = !left.is_whitespace() && left != SPACE;
        let is_stop = is_plain_letter(left) && STOPS.contains(&right);
        match self {
            Self::Gpt2 => is_stop || (ends_word && matches!(right, ' ' | '\n')),
            Self::Llama3 => {
                is_stop || (ends_word && right == ' ') || (left == '\n' && right.is_alphanumeric())
            }
            Self::Unsplit(joined) => {
                ends_word && is_blank_or_stop(right) && !joined.contains(&(left, right))
            }
            Self::Unknown => false,
        }
    }
}

fn is_blank_or_stop(character: char) -> bool {
    matches!(character, ' ' | '\n') || STOPS.contains(&character)
}

/// Whether this is a letter or a digit to every pattern: ASCII, hiragana or a Chinese character.
fn is_plain_letter(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, 'ぁ'..='ゖ' | '一'..='龥')
}
