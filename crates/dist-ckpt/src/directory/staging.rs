use crate::label::Label;
use crate::sink::Sink;
use crate::{Result, memory};

const SLAB_BYTES: usize = 64 << 20;

/// A copy of what is being saved in the background. The next save reuses its memory, since fresh
/// pages cost more than the copy itself.
#[derive(Default)]
pub(super) struct Staging {
    values: Vec<(String, String)>,
    labels: Vec<Label>,
    /// The parts' bytes, end to end.
    slabs: Vec<Vec<u8>>,
    filled: usize,
}

impl Staging {
    pub(super) fn clear(&mut self) {
        self.values.clear();
        self.labels.clear();
        self.slabs.iter_mut().for_each(Vec::clear);
        self.filled = 0;
    }

    pub(super) fn emit(&self, sink: &mut dyn Sink) -> Result<()> {
        self.values.iter().try_for_each(|(name, json)| sink.value(name, json))?;
        let mut end = 0;
        for label in &self.labels {
            let mut at = end;
            end += label.bytes();
            let is_wanted = sink.begin(label.clone())?;
            while is_wanted && at < end {
                let rest = &self.slabs[at / SLAB_BYTES][at % SLAB_BYTES..];
                let bytes = &rest[..rest.len().min(end - at)];
                sink.write(bytes)?;
                at += bytes.len();
            }
        }
        Ok(())
    }
}

impl Sink for Staging {
    fn value(&mut self, name: &str, json: &str) -> Result<()> {
        self.values.push((name.to_owned(), json.to_owned()));
        Ok(())
    }

    fn begin(&mut self, label: Label) -> Result<bool> {
        self.labels.push(label);
        Ok(true)
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.filled == self.slabs.len() * SLAB_BYTES {
                self.slabs.push(memory::reserved(SLAB_BYTES)?);
            }
            let slab = &mut self.slabs[self.filled / SLAB_BYTES];
            let (now, later) = bytes.split_at(bytes.len().min(SLAB_BYTES - slab.len()));
            slab.extend_from_slice(now);
            self.filled += now.len();
            bytes = later;
        }
        Ok(())
    }
}
