use crate::storage::OpenFile;
use crate::{Error, Result};

pub(crate) const MAGIC: &[u8; 8] = b"\x89DKPT\r\n\x1a";
pub(crate) const HEADER_BYTES: u64 = 48;
/// A file has the lowest version that can describe it, so that older readers open all that they can.
pub(crate) const FIRST_VERSION: u32 = 1;
/// From this version on, a manifest may list shards that an earlier save wrote.
pub(crate) const LINKING_VERSION: u32 = 2;
const CHECKED_BYTES: usize = 44;

/// The start of every `.dkpt` file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) version: u32,
    /// A shard holds only chunks, which another file's index describes.
    pub(crate) is_shard: bool,
    /// The same in a manifest and the shards that its save wrote, and 0 in a file that stands alone.
    pub(crate) save_id: u64,
    /// Where the chunks end and the index starts.
    pub(crate) index_offset: u64,
    pub(crate) index_bytes: u64,
    pub(crate) index_checksum: u32,
}

impl Header {
    pub(crate) fn write(&self, file: &OpenFile) -> Result<()> {
        let mut bytes = [
            &MAGIC[..],
            &self.version.to_le_bytes(),
            &u32::from(self.is_shard).to_le_bytes(),
            &self.save_id.to_le_bytes(),
            &self.index_offset.to_le_bytes(),
            &self.index_bytes.to_le_bytes(),
            &self.index_checksum.to_le_bytes(),
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        file.write_at(0, &bytes)
    }

    /// Reads the header, and checks it against its checksum and the file's length.
    pub(crate) fn read(file: &OpenFile) -> Result<Self> {
        let damaged = |reason: &str| Err(Error::damaged(file.path(), reason));
        let mut bytes = [0; HEADER_BYTES as usize];
        file.read_at(0, &mut bytes)?;
        let u32_at = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| bytes[at + index]));
        let u64_at = |at: usize| u64::from(u32_at(at)) | u64::from(u32_at(at + 4)) << 32;
        if !bytes.starts_with(MAGIC) {
            return damaged("it does not start as a checkpoint file does");
        }
        if crc32fast::hash(&bytes[..CHECKED_BYTES]) != u32_at(CHECKED_BYTES) {
            return damaged("its header fails its checksum");
        }
        if !(FIRST_VERSION..=LINKING_VERSION).contains(&u32_at(8)) {
            return Err(Error::Version { path: file.path().to_owned(), version: u32_at(8) });
        }
        let header = Self {
            version: u32_at(8),
            is_shard: u32_at(12) == 1,
            save_id: u64_at(16),
            index_offset: u64_at(24),
            index_bytes: u64_at(32),
            index_checksum: u32_at(40),
        };
        if u32_at(12) > 1 || header.index_offset < HEADER_BYTES {
            return damaged("its header is malformed");
        }
        let claimed = u128::from(header.index_offset) + u128::from(header.index_bytes);
        match file.len()? {
            len if u128::from(len) == claimed => Ok(header),
            len => damaged(&format!("it has {len} bytes where its header says {claimed}")),
        }
    }
}
