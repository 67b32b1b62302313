//! Tokenizes a batch of tasks on all threads, and writes the results in their order.

use std::io;

use dist_core::{Error, Result, ThreadPool};
use dist_hf::{Piece, Tokenizer};
use minijinja::Value;

use super::documents::Documents;
use super::examples::ExampleEncoder;
use crate::errors::{Checked, refuse};
use crate::records::Shape;
use crate::remarks::{Place, Remark};
use crate::store::Writer;
use crate::survey::Survey;
use crate::{Sample, Source};

/// How much text a batch has for each thread, and at most.
const BATCH_BYTES_PER_THREAD: usize = 256 << 10;
const MAX_BATCH_BYTES: usize = 2 << 20;
/// What a task counts for on top of its text, so that a batch of tiny records stays small too.
const TASK_BYTES: usize = 128;

pub(super) enum Task<'a> {
    /// Text whose tokens are its bytes.
    Bytes(Vec<u8>),
    /// A piece of a document, and whether it is the last.
    Piece(Piece, bool),
    Example(&'a Shape, Value),
    Dropped(Remark),
}

/// What a thread makes of a [`Task`].
#[derive(Default)]
struct Output {
    piece: Vec<u32>,
    example: Option<Sample>,
    remarks: Vec<Remark>,
}

/// Where the tokens go, and who hears of it.
pub(crate) struct Destination<'a> {
    pub(crate) writer: &'a mut Writer,
    /// Makes an error of a failure to write.
    pub(crate) explain: &'a dyn Fn(io::Error) -> Error,
    /// Is told how many bytes of the files are done.
    pub(crate) progress: &'a mut dyn FnMut(u64),
}

pub(super) struct Queue<'a, 'b> {
    survey: &'a Survey,
    tokenizer: &'a Tokenizer,
    examples: Option<ExampleEncoder<'a>>,
    documents: Documents<'a>,
    threads: ThreadPool,
    tasks: Vec<(Place, Task<'a>)>,
    task_bytes: usize,
    /// How many bytes of the files have been read.
    pub(super) bytes_read: u64,
    pub(super) to: Destination<'b>,
}

impl<'a, 'b> Queue<'a, 'b> {
    pub(super) fn new(
        survey: &'a Survey,
        source: &Source,
        tokenizer: &'a Tokenizer,
        to: Destination<'b>,
    ) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let examples =
            survey.has_examples.then(|| ExampleEncoder::new(tokenizer, &source.template));
        Ok(Self {
            survey,
            tokenizer,
            examples: examples.transpose()?,
            documents: Documents::new(tokenizer)?,
            threads: ThreadPool::new(source.threads.unwrap_or(cores))?,
            tasks: Vec::new(),
            task_bytes: 0,
            bytes_read: 0,
            to,
        })
    }

    /// Adds a task with `bytes` of text, and runs the batch if that fills it.
    pub(super) fn push(&mut self, place: Place, bytes: usize, task: Task<'a>) -> Result<()> {
        self.tasks.push((place, task));
        self.task_bytes += bytes + TASK_BYTES;
        let full = MAX_BATCH_BYTES.min(self.threads.threads() * BATCH_BYTES_PER_THREAD);
        if self.task_bytes >= full { self.flush() } else { Ok(()) }
    }

    /// Runs the batch. Its first bad record is the one named, on any number of threads.
    pub(super) fn flush(&mut self) -> Result<()> {
        let tasks = std::mem::take(&mut self.tasks);
        self.task_bytes = 0;
        let mut outputs = Vec::from_iter(tasks.iter().map(|_| Ok(Output::default())));
        let tokenizer = self.tokenizer;
        let examples = self.examples.as_ref();
        self.threads.for_each(tasks.iter().zip(&mut outputs), |((_, task), output)| {
            *output = run(task, tokenizer, examples);
        });
        for ((place, task), output) in tasks.into_iter().zip(outputs) {
            let output = output.map_err(|reason| refuse(self.survey.describe(place), reason))?;
            let writer = &mut *self.to.writer;
            for remark in output.remarks {
                writer.footer.remarks.add(remark, place);
            }
            let written = match task {
                Task::Bytes(bytes) => writer.add_bytes(&bytes),
                Task::Piece(_, is_last) => {
                    writer.add_tokens(&self.documents.push(&output.piece, is_last)?)
                }
                _ => output.example.map_or(Ok(()), |sample| writer.add_example(&sample)),
            };
            written.map_err(self.to.explain)?;
        }
        (self.to.progress)(self.bytes_read);
        Ok(())
    }
}

fn run(
    task: &Task<'_>,
    tokenizer: &Tokenizer,
    examples: Option<&ExampleEncoder<'_>>,
) -> Checked<Output> {
    let mut output = Output::default();
    match (task, examples) {
        (Task::Piece(piece, _), _) => {
            output.piece = tokenizer.encode_piece(piece).map_err(|error| error.to_string())?;
        }
        (Task::Example(shape, record), Some(examples)) => {
            output.example = examples.encode(shape, record, &mut output.remarks)?;
        }
        (Task::Dropped(remark), _) => output.remarks.push(*remark),
        _ => {}
    }
    Ok(output)
}
