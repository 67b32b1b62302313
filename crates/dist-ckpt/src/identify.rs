//! Tells what a file is from its first bytes, never from its name.

use crate::format::header::MAGIC;
use crate::storage::OpenFile;
use crate::{Error, Result};

#[derive(PartialEq)]
pub(crate) enum FileType {
    Distkit,
    Safetensors,
    Json,
}

/// Files that people mistake for checkpoints.
const IMPOSTORS: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the real file"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch pickle (.pt); export it as safetensors"),
    (b"\x80\x02", PICKLE),
    (b"\x80\x03", PICKLE),
    (b"\x80\x04", PICKLE),
    (b"\x80\x05", PICKLE),
    (b"\x93NUMPY", "a NumPy array"),
    (b"GGUF", "a GGUF model"),
    (b"\x89HDF", "an HDF5 file"),
    (b"\x1f\x8b", "a gzip archive; unpack it first"),
    (b"<", "an HTML or XML page, perhaps from a download that failed"),
];
const PICKLE: &str = "a Python pickle, which can run code when loaded; export it as safetensors";

pub(crate) fn identify(file: &OpenFile) -> Result<FileType> {
    let mut start = vec![0; file.len()?.min(64) as usize];
    file.read_at(0, &mut start)?;
    if start.starts_with(MAGIC) {
        Ok(FileType::Distkit)
    } else if start.trim_ascii_start().starts_with(b"{") && !start.contains(&0) {
        // The length that starts a safetensors file may start with `{`, but it has zeros.
        Ok(FileType::Json)
    } else if start.get(8) == Some(&b'{') {
        Ok(FileType::Safetensors)
    } else {
        let what = match IMPOSTORS.iter().find(|(magic, _)| start.starts_with(magic)) {
            Some((_, what)) => what,
            None if start.is_empty() => "an empty file",
            None => "neither in distkit's format nor safetensors",
        };
        Err(Error::foreign(file.path(), what))
    }
}
