//! `distkit ckpt`.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use dist_ckpt::{ByteOrder, Checkpoint, Codec, Directory, Encoding, Progress, SaveOptions, files};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use crate::Usage;

/// How much of a small value `inspect` shows.
const VALUE_CHARS: usize = 100;
/// Formats that we do not write, so that a file of ours under such a name would mislead.
const FOREIGN_EXTENSIONS: [&str; 7] = ["pt", "pth", "npy", "npz", "gguf", "onnx", "h5"];
/// The weights that may lie beside a run's steps, in the order in which a reader looks for them.
const EXPORTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

#[derive(clap::Args)]
#[command(after_help = "A path to read may be a run's directory, one step in it, a checkpoint \
    file, a .safetensors file, a Hugging Face index, or a model's folder. With the \
    feature s3, any path may be s3://BUCKET/PATH.")]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the tensors and values of a checkpoint, or of a directory's newest.
    Inspect {
        path: PathBuf,
        /// Print one JSON object.
        #[arg(long)]
        json: bool,
    },
    /// Check every checksum of a checkpoint, or of all those in a directory.
    Verify { path: PathBuf },
    /// Write a checkpoint, or a directory's newest, as one file or as safetensors.
    Convert(Conversion),
}

#[derive(clap::Args)]
struct Conversion {
    from: PathBuf,
    /// NAME.safetensors, NAME.safetensors.index.json for shards, or NAME.dkpt.
    to: PathBuf,
    /// none, zstd, gzip, zlib or deflate.
    #[arg(long, default_value_t)]
    codec: Codec,
    /// -7 to 19 for zstd (default 1); 0 to 9 for the others (default 6).
    #[arg(long, allow_negative_numbers = true)]
    level: Option<i32>,
    /// The order of the bytes of each number.
    #[arg(long, value_enum, ignore_case = true, default_value = "little")]
    byte_order: Order,
    /// The most megabytes in each shard of a Hugging Face index.
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    shard_mb: u32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Order {
    Little,
    Big,
    Native,
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::Inspect { path, json } => match inspect(&path, json) {
            // The reader, such as `head`, has seen enough.
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
            }
            result => result?,
        },
        Command::Verify { path } => verify(&path)?,
        Command::Convert(conversion) => convert(&conversion)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Draws on standard error if that is a terminal, until it is dropped.
fn progress_bar() -> Result<impl Fn(Progress) + Send + Sync + 'static> {
    let style =
        ProgressStyle::with_template("{wide_bar} {decimal_bytes} of {decimal_total_bytes}")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    Ok(move |progress: Progress| {
        if progress.done == 0 {
            bar.set_length(progress.total);
        }
        bar.set_position(progress.done);
    })
}

/// Prints a line. A reader that has gone away, as `head` does, changes no result.
fn print_line(line: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// The committed steps, if `path` is a run's directory.
fn steps_in(path: &Path) -> Result<Vec<u64>> {
    Ok(if files::is_folder(path)? { Directory::new(path).steps()? } else { Vec::new() })
}

fn summary(checkpoint: &Checkpoint) -> String {
    let (mut count, mut bytes, mut stored) = (0, 0, 0);
    for tensor in checkpoint.tensors() {
        (count, bytes, stored) = (count + 1, bytes + tensor.bytes, stored + tensor.stored_bytes);
    }
    let tensors = if count == 1 { "tensor" } else { "tensors" };
    let mut text = format!("{count} {tensors}, {}", DecimalBytes(bytes));
    if stored != bytes {
        text +=
            &format!(" stored in {} ({:.3})", DecimalBytes(stored), stored as f64 / bytes as f64);
    }
    match checkpoint.shards().len() {
        0 | 1 => text,
        shards => format!("{text}, {shards} shards"),
    }
}

/// Text from a file, made safe for a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn inspect(path: &Path, as_json: bool) -> Result<()> {
    let (checkpoint, steps) = (Checkpoint::open(path)?, steps_in(path)?);
    let mut output = BufWriter::new(io::stdout().lock());
    if as_json {
        writeln!(output, "{}", describe(&checkpoint, &steps)?)?;
        return Ok(output.flush()?);
    }
    if !steps.is_empty() {
        writeln!(output, "steps: {steps:?}")?;
    }
    writeln!(output, "{}: {}", checkpoint.path().display(), summary(&checkpoint))?;
    let width = checkpoint.tensors().map(|tensor| tensor.name.len()).max().unwrap_or(0).min(60);
    for tensor in checkpoint.tensors() {
        let (name, shape) = (printable(tensor.name), format!("{:?}", tensor.shape));
        let bytes = DecimalBytes(tensor.bytes).to_string();
        write!(output, "  {name:width$}  {:7} {shape:18} {bytes:>10}", tensor.element_type)?;
        if tensor.codec != Codec::None {
            write!(output, "  {} to {}", tensor.codec, DecimalBytes(tensor.stored_bytes))?;
        }
        if tensor.byte_order == ByteOrder::Big {
            write!(output, "  big-endian")?;
        }
        if !tensor.ranks.is_empty() {
            write!(output, "  per rank {:?}", tensor.ranks)?;
        } else if tensor.parts > 1 {
            write!(output, "  {} pieces", tensor.parts)?;
        }
        writeln!(output)?;
    }
    for (name, json) in checkpoint.values() {
        let shown = &json[..json.floor_char_boundary(VALUE_CHARS)];
        let more = if shown.len() < json.len() { "…" } else { "" };
        writeln!(output, "  {} = {}{more}", printable(name), printable(shown))?;
    }
    Ok(output.flush()?)
}

fn describe(checkpoint: &Checkpoint, steps: &[u64]) -> Result<serde_json::Value> {
    let tensors = checkpoint.tensors().map(|tensor| {
        json!({
            "name": tensor.name, "dtype": tensor.element_type, "shape": tensor.shape,
            "ranks": tensor.ranks, "parts": tensor.parts, "codec": tensor.codec,
            "byte_order": tensor.byte_order, "bytes": tensor.bytes,
            "stored_bytes": tensor.stored_bytes,
        })
    });
    let values = checkpoint.values().map(|(name, json)| Ok((name.into(), json.parse()?)));
    Ok(json!({
        "path": checkpoint.path().to_string_lossy(),
        "steps": steps,
        "shards": checkpoint.shards().len(),
        "checksums": checkpoint.has_checksums(),
        "tensors": tensors.collect::<Vec<_>>(),
        "values": values.collect::<Result<serde_json::Map<_, _>>>()?,
    }))
}

/// The line that says that the checkpoint is sound.
fn verify_one(path: &Path) -> Result<String> {
    let checkpoint = Checkpoint::open(path)?;
    checkpoint.verify(progress_bar()?)?;
    let finding = match checkpoint.has_checksums() {
        true => "ok",
        false => "ok as far as can be told (safetensors has no checksums)",
    };
    Ok(format!("{}: {finding}: {}", path.display(), summary(&checkpoint)))
}

fn verify(path: &Path) -> Result<()> {
    let steps = steps_in(path)?;
    if steps.is_empty() {
        return Ok(print_line(verify_one(path)?)?);
    }
    let (directory, mut failed) = (Directory::new(path), Vec::new());
    for &step in &steps {
        match verify_one(&directory.step_path(step)) {
            Ok(line) => print_line(line)?,
            Err(error) => {
                // The exit code still tells of the damage if nobody reads this.
                writeln!(io::stderr(), "step {step}: {error}").ok();
                failed.push(step);
            }
        }
    }
    ensure!(failed.is_empty(), "of steps {steps:?}, these are not sound: {failed:?}");
    for export in EXPORTS.map(|name| path.join(name)) {
        if files::exists(&export)? {
            return Ok(print_line(verify_one(&export)?)?);
        }
    }
    Ok(())
}

impl Conversion {
    fn encoding(&self) -> Result<Encoding, Usage> {
        let order = match self.byte_order {
            Order::Little => ByteOrder::Little,
            Order::Big => ByteOrder::Big,
            Order::Native => ByteOrder::NATIVE,
        };
        let encoding = Encoding::new(self.codec).with_byte_order(order);
        let ends_with = |suffix: &str| self.to.to_string_lossy().ends_with(&format!(".{suffix}"));
        if let Some(extension) = FOREIGN_EXTENSIONS.into_iter().find(|&suffix| ends_with(suffix)) {
            return Err(Usage(format!("cannot write .{extension}: use .dkpt or .safetensors")));
        }
        let is_safetensors = ends_with("safetensors") || ends_with("safetensors.index.json");
        if is_safetensors && encoding != Encoding::default() {
            return Err(Usage("safetensors has no --codec and no --byte-order: use .dkpt".into()));
        }
        let leveled = self.level.map_or(Ok(encoding), |level| encoding.with_level(level));
        leveled.map_err(|error| Usage(error.to_string()))
    }
}

fn convert(conversion: &Conversion) -> Result<()> {
    let encoding = conversion.encoding()?;
    let from = Checkpoint::open(&conversion.from)?;
    SaveOptions::new()
        .with_encoding(move |_| encoding)
        .with_max_shard_bytes(u64::from(conversion.shard_mb) * 1_000_000)
        .with_progress(progress_bar()?)
        .convert(&from, &conversion.to)?;
    let source = from.path().to_owned();
    drop(from);
    let written = summary(&Checkpoint::open(&conversion.to)?);
    Ok(print_line(format_args!("{} -> {}: {written}", source.display(), conversion.to.display()))?)
}
