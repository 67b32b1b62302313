//! Cuts Rust source into tokens, just well enough to find its paths.

/// How the conditions start under which code is built only for tests or for fuzzing.
const TEST_CONDITIONS: [&[&str]; 4] =
    [&["test"], &["fuzzing"], &["all", "(", "test"], &["any", "(", "test", ",", "fuzzing", ")"]];

/// The tokens of `text`, without its comments and its test code. A literal is one token.
pub(crate) fn product_tokens(text: &str) -> Vec<&str> {
    let all = tokens(text);
    let mut rest = &all[..];
    let mut kept = Vec::new();
    while let Some(&first) = rest.first() {
        let condition = rest.strip_prefix(&["#", "[", "cfg", "("]).unwrap_or_default();
        if TEST_CONDITIONS.iter().any(|start| condition.starts_with(start)) {
            rest = &rest[item_len(rest)..];
        } else {
            kept.push(first);
            rest = &rest[1..];
        }
    }
    kept
}

/// How many tokens the first item, statement or field has, with its attributes.
fn item_len(tokens: &[&str]) -> usize {
    let mut depth = 0;
    let mut is_generic = false;
    for (at, &token) in tokens.iter().enumerate() {
        match token {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" if depth == 0 => return at,
            ")" | "]" | "}" => depth -= 1,
            "<" => is_generic = true,
            _ => {}
        }
        if depth == 0 && (token == "}" || token == ";" || token == "," && !is_generic) {
            return at + 1;
        }
    }
    tokens.len()
}

fn tokens(text: &str) -> Vec<&str> {
    let mut rest = text.trim_start();
    let mut tokens = Vec::new();
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_len(rest).unwrap_or(rest.len()));
        if !token.starts_with("//") && !token.starts_with("/*") {
            tokens.push(token);
        }
        rest = after.trim_start();
    }
    tokens
}

/// The bytes of the first token or comment, or `None` if it runs to the end.
fn token_len(text: &str) -> Option<usize> {
    let through = |start: usize, end: &str| Some(start + text.get(start..)?.find(end)? + end.len());
    let word = text.find(|c: char| !c.is_alphanumeric() && c != '_')?;
    let hashes = text[word..].bytes().take_while(|&byte| byte == b'#').count();
    if ["r", "br", "cr"].contains(&&text[..word]) && text[word + hashes..].starts_with('"') {
        return through(word + hashes + 1, &format!("\"{}", "#".repeat(hashes)));
    }
    match text.as_bytes() {
        _ if word > 0 => Some(word),
        [b'/', b'/', ..] => through(2, "\n"),
        [b'/', b'*', ..] => through(2, "*/"),
        [b':', b':', ..] => Some(2),
        [b'\'', b'\\', ..] => through(3, "'"),
        // Without the closing quote it is a lifetime.
        [b'\'', ..] if text.chars().nth(2) == Some('\'') => through(1, "'"),
        [b'"', bytes @ ..] => {
            let mut at = 0;
            while *bytes.get(at)? != b'"' {
                at += if bytes[at] == b'\\' { 2 } else { 1 };
            }
            Some(at + 2)
        }
        _ => text.chars().next().map(char::len_utf8),
    }
}
