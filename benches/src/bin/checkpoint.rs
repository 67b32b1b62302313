//! Saves and loads distilgpt2 beside a plain write, safetensors, `torch.save` and PyTorch's
//! distributed checkpoints. Files go under `TMPDIR`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use dist_benches::{
    Conversation, HUGE_PAGES, Rounds, Section, output, peer_file, peers_folder, python, rounds,
};
use dist_ckpt::ndarray::ArrayD;
use dist_ckpt::{Checkpoint, Codec, Directory, Encoding, SaveOptions};
use dist_core::State;
use dist_core::state::{Placement, Restore, Snapshot};

const LOADS: usize = 12;
/// The peer as its users run it, with no allocator settings.
const PLAIN: &str = "safetensors, default allocator";

type Tensors = BTreeMap<String, ArrayD<f32>>;

struct Model(Tensors);

impl Model {
    fn slices(&self) -> impl Iterator<Item = &[f32]> {
        self.0.values().flat_map(|tensor| tensor.as_slice())
    }
}

impl State for Model {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> dist_core::Result<()> {
        self.0.iter().zip(self.slices()).try_for_each(|((name, tensor), values)| {
            to.tensor(name, tensor.shape(), Placement::Replicated, values)
        })
    }

    fn load(&mut self, from: &Restore<'_>) -> dist_core::Result<()> {
        self.0.iter_mut().try_for_each(|(name, tensor)| {
            let shape = tensor.shape().to_vec();
            from.tensor(
                name,
                &shape,
                &Placement::Replicated,
                tensor.as_slice_mut().unwrap_or(&mut []),
            )
        })
    }
}

/// A model's weights, downloaded once into the peers' folder.
fn fetch(owner: &str, name: &str) -> Result<PathBuf> {
    let path = peers_folder()?.join("models").join(format!("{name}.safetensors"));
    if !path.exists() {
        let url = format!("https://huggingface.co/{owner}/{name}/resolve/main/model.safetensors");
        let partial = path.with_extension("partial");
        let options = ["-fsSL", "--max-time", "1800", "--create-dirs", "-o"];
        output(Command::new("curl").args(options).arg(&partial).arg(url))?;
        fs::rename(partial, &path)?;
    }
    Ok(path)
}

/// The seconds that `work` takes, not counting the drop of what it returns.
fn seconds<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    let start = Instant::now();
    let result = black_box(work().map_err(Into::into)?);
    let elapsed = start.elapsed().as_secs_f64();
    drop(result);
    Ok(elapsed)
}

/// The fastest of several, as the peer takes it. On a VM, the first few after a save also wait for
/// the host to give memory back, which can take ten times as long as the load itself.
fn load_seconds<T>(mut load: impl FnMut() -> dist_ckpt::Result<T>) -> Result<f64> {
    (0..LOADS).try_fold(f64::INFINITY, |least, _| Ok(least.min(seconds(&mut load)?)))
}

/// Empties `folder`, and waits for the disk, so that the next save pays for none of it.
fn clear(folder: &Path) -> Result<()> {
    fs::remove_dir_all(folder)?;
    fs::create_dir(folder)?;
    Ok(File::open(folder)?.sync_all()?)
}

fn zstd() -> SaveOptions {
    SaveOptions::new().with_encoding(|_| Encoding::new(Codec::Zstd))
}

fn time_files(
    model: &mut Model,
    [peer, plain_peer]: &mut [Conversation; 2],
    folder: &Path,
    times: &mut Rounds,
) -> Result<()> {
    let file = folder.join("model.dkpt");
    let bytes: Vec<[u8; 4]> = model.slices().flatten().map(|value| value.to_le_bytes()).collect();
    clear(folder)?;
    let plain = || {
        File::create(&file)
            .and_then(|mut file| file.write_all(bytes.as_flattened()).and(file.sync_all()))
    };
    times.record("plain save", seconds(plain)?);
    for (name, options) in [("struct", SaveOptions::new()), ("struct, zstd", zstd())] {
        clear(folder)?;
        times.record(format!("{name} save"), seconds(|| options.save(&file, &model.0))?);
        times.record(format!("{name} load"), load_seconds(|| dist_ckpt::load::<Tensors>(&file))?);
        ensure!(dist_ckpt::load::<Tensors>(&file)? == model.0, "{name} changed the weights");
    }
    clear(folder)?;
    let mut directory = Directory::new(folder);
    times.record("directory save", seconds(|| directory.save(1, model))?);
    times.record("directory load", load_seconds(|| directory.resume(model))?);
    for format in ["safetensors", "torch.save", "torch DCP"] {
        clear(folder)?;
        let [save, load] = peer.ask(format)?;
        times.record(format!("{format} save"), save);
        times.record(format!("{format} load"), load);
    }
    clear(folder)?;
    let [save, load] = plain_peer.ask("safetensors")?;
    times.record(format!("{PLAIN} save"), save);
    times.record(format!("{PLAIN} load"), load);
    Ok(())
}

fn time_pauses(model: &Model, folder: &Path, times: &mut Rounds) -> Result<()> {
    let start = Instant::now();
    let mut copy: Vec<Vec<f32>> = black_box(model.slices().map(<[f32]>::to_vec).collect());
    times.record("fresh copy", start.elapsed().as_secs_f64());
    let overwrite = || {
        copy.iter_mut().zip(model.slices()).for_each(|(to, from)| to.copy_from_slice(from));
        anyhow::Ok(black_box(&copy).len())
    };
    times.record("warm copy", seconds(overwrite)?);
    drop(copy);
    let mut directory = Directory::new(folder);
    for name in ["first", "later", "later, struct"] {
        clear(folder)?;
        let start = || match name {
            "later, struct" => directory.save_struct_in_background(1, &model.0),
            _ => directory.save_in_background(1, model),
        };
        times.record(name, seconds(start)?);
        directory.wait()?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let gpt2 = fetch("distilbert", "distilgpt2")?;
    let smol = fetch("HuggingFaceTB", "SmolLM2-135M-Instruct")?;
    let (scratch, mut times) = (tempfile::tempdir()?, Rounds::default());
    let (folder, mut model) = (scratch.path(), Model(dist_ckpt::load(&gpt2)?));
    let start_peer = |allocator: Option<(&str, &str)>| {
        let mut command = python()?;
        command.env_remove("OMP_NUM_THREADS").envs(allocator);
        command.arg(peer_file("checkpoint_torch.py")).args([&gpt2, folder]);
        let mut peer = Conversation::start(&mut command)?;
        // This also waits until the peer has started.
        peer.ask::<2>("safetensors").map(|_| peer)
    };
    let mut peers = [start_peer(Some(HUGE_PAGES))?, start_peer(None)?];
    let mut section = Section::new(rounds(5));
    for _ in 0..section.rounds() {
        time_files(&mut model, &mut peers, folder, &mut times)?;
        time_pauses(&model, folder, &mut times)?;
    }
    peers.into_iter().try_for_each(Conversation::finish)?;

    let ms = |name: &str| format!("{:.0}", times.median(name) * 1e3);
    section.table("distilgpt2 | durable save, ms | ÷ plain write | ÷ safetensors | warm load, ms | ÷ safetensors");
    section.row(format!("plain write and fsync | {} | | | |", ms("plain save")));
    let peers = ["safetensors", PLAIN, "torch.save", "torch DCP"];
    for name in ["struct", "struct, zstd", "directory"].into_iter().chain(peers) {
        let (save, load) = (format!("{name} save"), format!("{name} load"));
        let against = |ours, theirs| match ours == theirs {
            true => String::new(),
            false => times.ratio(ours, theirs).to_string(),
        };
        let (plain, saves) = (against(&save, "plain save"), against(&save, "safetensors save"));
        let loads = against(&load, "safetensors load");
        section.row(format!(
            "{name} | {} | {plain} | {saves} | {} | {loads}",
            ms(&save),
            ms(&load)
        ));
    }
    for action in ["save", "load"] {
        for name in ["struct", "struct, zstd", "directory"] {
            let ratio = times.ratio(&format!("safetensors {action}"), &format!("{name} {action}"));
            section.bar(format!("{action}: {name}"), ratio);
        }
    }
    section.plot_bars("times as fast as safetensors")?;
    section.table("background save | pause, ms | one copy, ms | ratio");
    for (name, copy) in
        [("first", "fresh copy"), ("later", "warm copy"), ("later, struct", "warm copy")]
    {
        section.row(format!(
            "{name} | {} | {} ({copy}) | {}",
            ms(name),
            ms(copy),
            times.ratio(name, copy)
        ));
    }
    section.table("with zstd | raw, MB | file ÷ raw");
    for (name, path) in [("distilgpt2, f32", gpt2), ("SmolLM2-135M-Instruct, bf16", smol)] {
        let (source, file) = (Checkpoint::open(path)?, folder.join("small.dkpt"));
        zstd().convert(&source, &file)?;
        let raw = source.tensors().map(|tensor| tensor.bytes).sum::<u64>() as f64;
        section.row(format!(
            "{name} | {:.0} | {:.3}",
            raw / 1e6,
            file.metadata()?.len() as f64 / raw
        ));
    }
    section.publish()
}
