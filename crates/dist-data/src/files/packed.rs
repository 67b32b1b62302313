//! Opening files that may be packed with gzip or zstd.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

/// The window of `zstd --long=31`, with which large corpora are often packed.
const ZSTD_WINDOW_LOG: u32 = 31;

/// A file's contents, decompressed as they are read. Nothing bounds their size, so the caller must
/// set a limit.
#[non_exhaustive]
pub struct Contents {
    /// The reader that gives the file's decompressed bytes.
    pub reader: Box<dyn Read>,
    /// Whether the file is compressed with gzip or zstd.
    pub is_packed: bool,
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Contents").field("is_packed", &self.is_packed).finish_non_exhaustive()
    }
}

/// Opens a file for reading, and decompresses it if it is in gzip or zstd. Its first bytes tell
/// which, and never its name.
pub fn open(path: &Path) -> io::Result<Contents> {
    let mut file = BufReader::new(File::open(path)?);
    let start = file.fill_buf()?;
    if infer::archive::is_gz(start) {
        Ok(Contents { reader: Box::new(MultiGzDecoder::new(file)), is_packed: true })
    } else if infer::archive::is_zst(start) {
        let mut decoder = zstd::Decoder::with_buffer(file)?;
        decoder.window_log_max(ZSTD_WINDOW_LOG)?;
        Ok(Contents { reader: Box::new(decoder), is_packed: true })
    } else {
        Ok(Contents { reader: Box::new(file), is_packed: false })
    }
}
