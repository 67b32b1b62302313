//! Opening files that may be packed with gzip or zstd.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

/// The window of `zstd --long=31`, with which large corpora are often packed.
const ZSTD_WINDOW_LOG: u32 = 31;

/// A file's contents, unpacked as they are read. The reader must set a limit on them.
pub(super) struct Contents {
    pub(super) reader: Box<dyn Read>,
    pub(super) is_packed: bool,
}

/// Tells how a file is packed from its first bytes, never from its name.
pub(super) fn open(path: &Path) -> io::Result<Contents> {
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
