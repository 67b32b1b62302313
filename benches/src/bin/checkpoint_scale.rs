//! The time and the extra memory of saving, verifying and converting, as checkpoints grow tenfold in
//! bytes and in tensors. It needs 4 GB of memory and 14 GB under `TMPDIR`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use dist_benches::{Section, output};
use dist_ckpt::{Checkpoint, Codec, Directory, Encoding, SaveOptions};
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{RandomKey, State};

/// A name, the number of tensors, and the `f32`s in each.
const SIZES: [(&str, usize, usize); 4] = [
    ("350 MB", 5, 17_500_000),
    ("3.5 GB", 5, 175_000_000),
    ("10,000 tensors", 10_000, 256),
    ("100,000 tensors", 100_000, 256),
];
/// In this order, each finds the file that it reads.
const OPERATIONS: [&str; 7] = [
    "save a `State`",
    "save a struct",
    "verify",
    "convert to safetensors",
    "convert safetensors to zstd",
    "verify zstd",
    "save a `State` on 2 ranks, per rank",
];

struct Model(BTreeMap<String, Vec<f32>>);

impl Model {
    fn new(tensors: usize, len: usize) -> Self {
        // Longer than a chunk, so that repeating it helps no codec.
        let noise: Vec<f32> = (0..1 << 19).map(|at| RandomKey::new(0).normal(at) as f32).collect();
        let tensor = |number: usize| {
            let mut values = Vec::with_capacity(len);
            values.extend(noise.iter().cycle().skip(number).take(len));
            (format!("layers.{number}.attention.weight"), values)
        };
        Self((0..tensors).map(tensor).collect())
    }
}

impl State for Model {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> dist_core::Result<()> {
        let mut tensors = self.0.iter();
        tensors.try_for_each(|(name, it)| to.tensor(name, &[it.len()], Placement::Replicated, it))
    }

    fn load(&mut self, from: &Restore<'_>) -> dist_core::Result<()> {
        let mut tensors = self.0.iter_mut();
        tensors
            .try_for_each(|(name, it)| from.tensor(name, &[it.len()], &Placement::Replicated, it))
    }
}

fn status_mib(field: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("no such field")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

/// Runs in a process of its own, so that no memory that was freed earlier hides what it takes.
fn measure(operation: &str, (_, tensors, len): (&str, usize, usize), folder: &Path) -> Result<()> {
    let model = Model::new(if operation.starts_with("save") { tensors } else { 0 }, len);
    let [plain, safetensors, small] =
        ["a.dkpt", "a.safetensors", "zstd.dkpt"].map(|it| folder.join(it));
    let zstd = SaveOptions::new().with_encoding(|_| Encoding::new(Codec::Zstd));
    // Starts the peak again from what is resident now.
    fs::write("/proc/self/clear_refs", "5")?;
    let (before, start) = (status_mib("VmRSS:")?, Instant::now());
    let mut ranks = 1;
    match OPERATIONS.iter().position(|&known| known == operation) {
        Some(0) => Directory::new(folder.join("run")).save(1, &model)?,
        Some(1) => dist_ckpt::save(plain, &model.0)?,
        Some(2) => Checkpoint::open(plain)?.verify(drop)?,
        Some(3) => SaveOptions::new().convert(&Checkpoint::open(plain)?, safetensors)?,
        Some(4) => zstd.convert(&Checkpoint::open(safetensors)?, small)?,
        Some(5) => Checkpoint::open(small)?.verify(drop)?,
        Some(6) => {
            ranks = 2;
            let save = |group| Directory::shared(folder.join("run"), &group)?.save(1, &model);
            dist_comm::run_ranks(ranks, &Default::default(), save)?;
        }
        _ => bail!("unknown operation {operation}"),
    }
    let seconds = start.elapsed().as_secs_f64();
    print!("{seconds:.2} s, {:.0} MiB", (status_mib("VmHWM:")? - before) / ranks as f64);
    fs::remove_dir_all(folder.join("run")).ok();
    Ok(fs::File::open(folder)?.sync_all()?)
}

fn main() -> Result<()> {
    if let [_, operation, size, folder] = &env::args().collect::<Vec<_>>()[..] {
        let size = SIZES.into_iter().find(|known| known.0 == size).context("unknown size")?;
        return measure(operation, size, Path::new(folder));
    }
    let mut rows = OPERATIONS.map(String::from);
    for (size, ..) in SIZES {
        let folder = tempfile::tempdir()?;
        for (row, operation) in rows.iter_mut().zip(OPERATIONS) {
            let mut child = Command::new(env::current_exe()?);
            *row += &format!(" | {}", output(child.args([operation, size]).arg(folder.path()))?);
        }
    }
    let mut section = Section::new(1);
    section
        .table(format!("time, and peak memory added | {}", SIZES.map(|size| size.0).join(" | ")));
    rows.into_iter().for_each(|row| section.row(row));
    section.publish()
}
