//! The second pass over the data: every file is read once, and its tokens are written to a store.

mod documents;
pub(crate) mod examples;
mod queue;

use dist_core::Result;
use dist_core::paths::at_path;
use dist_hf::{Cutter, Tokenizer};

pub(crate) use self::queue::Destination;
use self::queue::{Queue, Task};
use crate::errors::refuse;
use crate::files::encoding::{Chunks, count_line_ends, to_utf8, unify_line_ends};
use crate::records::{Layout, Record};
use crate::remarks::{Place, Remark};
use crate::survey::Survey;
use crate::{Source, files};

struct Reader<'a, 'b> {
    survey: &'a Survey,
    tokenizer: &'a Tokenizer,
    queue: Queue<'a, 'b>,
}

pub(crate) fn tokenize(
    survey: &Survey,
    source: &Source,
    tokenizer: &Tokenizer,
    to: Destination<'_>,
) -> Result<()> {
    let mut reader =
        Reader { survey, tokenizer, queue: Queue::new(survey, source, tokenizer, to)? };
    let read = (0..survey.inputs.len()).try_for_each(|file| reader.read(file));
    // A bad record that still waits in the queue comes before whatever stopped the reading.
    reader.queue.flush().and(read)
}

impl<'a> Reader<'a, '_> {
    fn read(&mut self, file: usize) -> Result<()> {
        let input = &self.survey.inputs[file];
        let end = self.queue.bytes_read + input.bytes;
        match &input.layout {
            Some(layout) => self.read_records(file, layout)?,
            None if input.bytes > 0 => self.read_document(file)?,
            None => {}
        }
        self.queue.bytes_read = end;
        // The tokens are kept under the hash that the first pass took.
        if input.path.metadata().and_then(|metadata| metadata.modified()).ok() != input.modified {
            return Err(refuse(input.path.display(), "it changed while it was being read"));
        }
        Ok(())
    }

    fn read_document(&mut self, file: usize) -> Result<()> {
        let path = &self.survey.inputs[file].path;
        let mut chunks = Chunks::new(to_utf8(files::open(path).map_err(at_path(path))?.reader));
        let mut cutter = Cutter::new(self.tokenizer);
        let mut place = Place { file, line: 1 };
        while let Some(mut chunk) = chunks.next().map_err(at_path(path))? {
            unify_line_ends(&mut chunk);
            self.queue.bytes_read += chunk.len() as u64;
            if !self.tokenizer.is_learned() {
                self.queue.push(place, chunk.len(), Task::Bytes(chunk))?;
                continue;
            }
            let text = str::from_utf8(&chunk).map_err(|error| {
                let line = place.line + count_line_ends(&chunk[..error.valid_up_to()]);
                let reason =
                    format_args!("the model's tokenizer needs UTF-8, and line {line} is not");
                refuse(path.display(), reason)
            })?;
            self.cut(&mut cutter, text, place)?;
            place.line += count_line_ends(&chunk);
        }
        if self.tokenizer.is_learned() { self.end_document(cutter, place) } else { Ok(()) }
    }

    fn read_records(&mut self, file: usize, layout: &'a Layout) -> Result<()> {
        let input = &self.survey.inputs[file];
        let in_file = |reason| refuse(input.path.display(), reason);
        let mut records = layout.open(&input.path).map_err(in_file)?;
        let start = self.queue.bytes_read;
        while let Some(Record { line, size, fields }) = records.next().map_err(in_file)? {
            self.queue.to.writer.footer.records += 1;
            self.queue.bytes_read = start + records.bytes_read().min(input.bytes);
            let place = Place { file, line };
            match fields {
                Err(remark) => self.queue.push(place, 0, Task::Dropped(remark))?,
                Ok(record) if layout.shape.is_text() => {
                    let text = layout.shape.text(&record);
                    let text =
                        text.map_err(|reason| refuse(self.survey.describe(place), reason))?;
                    self.add_text_record(text, place)?;
                }
                Ok(record) => self.queue.push(place, size, Task::Example(&layout.shape, record))?,
            }
        }
        Ok(())
    }

    fn add_text_record(&mut self, mut text: String, place: Place) -> Result<()> {
        if text.is_empty() {
            return self.queue.push(place, 0, Task::Dropped(Remark::NoText));
        }
        if !self.tokenizer.is_learned() {
            // Bytes have no end-of-text token, and unlike a file, a record seldom ends a line.
            if !text.ends_with('\n') {
                text.push('\n');
            }
            return self.queue.push(place, text.len(), Task::Bytes(text.into()));
        }
        let mut cutter = Cutter::new(self.tokenizer);
        self.cut(&mut cutter, &text, place)?;
        self.end_document(cutter, place)
    }

    fn cut(&mut self, cutter: &mut Cutter<'_>, text: &str, place: Place) -> Result<()> {
        for piece in
            cutter.push(text).map_err(|error| refuse(self.survey.describe(place), error))?
        {
            self.queue.push(place, piece.text().len(), Task::Piece(piece, false))?;
        }
        Ok(())
    }

    fn end_document(&mut self, cutter: Cutter<'_>, place: Place) -> Result<()> {
        let piece = cutter.finish();
        self.queue.push(place, piece.text().len(), Task::Piece(piece, true))
    }
}
