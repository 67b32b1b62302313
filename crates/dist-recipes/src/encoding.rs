//! From a file's bytes to its text.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass as they are.
pub(crate) fn to_utf8(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

/// Turns CRLF into LF, so that the system that saved a text does not change a run.
pub(crate) fn unify_line_ends(text: &mut Vec<u8>) {
    text.dedup_by(|next, previous| {
        let is_line_end = *previous == b'\r' && *next == b'\n';
        if is_line_end {
            *previous = b'\n';
        }
        is_line_end
    });
}

/// A file's text after [`to_utf8`] and [`unify_line_ends`], or `None` if it has a zero byte.
pub(crate) fn decode(bytes: Vec<u8>) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(bytes.len());
    to_utf8(&bytes[..]).read_to_end(&mut text).ok()?;
    unify_line_ends(&mut text);
    (!text.contains(&0)).then_some(text)
}

/// Why these bytes, which are a file or the start of one, are not text.
pub(crate) fn why_not_text(bytes: &[u8]) -> Option<String> {
    // The start of a file may end in the middle of a character.
    let is_utf8 = str::from_utf8(bytes).err().is_none_or(|error| error.error_len().is_none());
    if is_utf8 && !bytes.contains(&0) {
        return None;
    }
    // A tar file of texts has as few zeros as a damaged text, so archives go by their signature.
    if !infer::is_archive(bytes) && has_only_stray_zeros(bytes, is_utf8) {
        return None;
    }
    Some(match infer::get(bytes) {
        Some(format) => format!("it is not text, but in the format {}", format.extension()),
        None => "it is binary, or UTF-16 with no byte-order mark".into(),
    })
}

fn has_only_stray_zeros(bytes: &[u8], is_utf8: bool) -> bool {
    let zeros = bytes.iter().filter(|&&byte| byte == 0).count();
    // Bell, backspace, the blanks and escape do occur in text.
    let controls = bytes.iter().filter(|byte| matches!(byte, 0..=6 | 14..=26 | 28..=31)).count();
    zeros == 0 || (controls <= bytes.len() / 10 && (is_utf8 || controls == zeros))
}
