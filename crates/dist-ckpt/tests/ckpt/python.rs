//! Against Python's safetensors, and a reader written from `docs/checkpoint-format.md` alone.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use dist_ckpt::ndarray::{Array, ArrayD, arr0, s};
use dist_ckpt::{ByteOrder, Checkpoint, Codec, Directory, Encoding, SaveOptions};
use dist_core::state::{Placement, Restore, Snapshot, State};

use crate::fixture::{everything, fixture};
use crate::{Scratch, assert_refused};

fn python(script: &str, arguments: &[&Path]) {
    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python").join(script);
    let mut command = Command::new(Path::new(&peers).join("torch/bin/python"));
    let output = command.arg(script).args(arguments).output().expect("the peers' Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn convert(from: &Path, to: &Path, encoding: Encoding) {
    let options = SaveOptions::new().with_encoding(move |_| encoding).with_max_shard_bytes(2000);
    options.convert(&Checkpoint::open(from).unwrap(), to).unwrap();
}

struct Frozen;

impl State for Frozen {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> dist_core::Result<()> {
        to.constants(|to| to.tensor("frozen", &[3], Placement::Replicated, vec![1.5f32, -2.0, 7.0]))
    }

    fn load(&mut self, _: &Restore<'_>) -> dist_core::Result<()> {
        Ok(())
    }
}

#[test]
#[ignore = "system: needs Python with numpy and safetensors in $DISTKIT_PEERS"]
fn an_independent_reader_gets_the_same_tensors() {
    let scratch = Scratch::new();
    let mut files = vec![fixture("struct.dkpt"), fixture("run/step-00000003/manifest.dkpt")];
    for &codec in Codec::ALL {
        let (path, encoding) = (scratch.path(&codec.to_string()), Encoding::new(codec));
        let options =
            SaveOptions::new().with_encoding(move |_| encoding.with_byte_order(ByteOrder::Big));
        options.save(&path, &everything()).unwrap();
        files.push(path);
    }
    let mut directory = Directory::new(scratch.path("linked"));
    (1..=2).for_each(|step| directory.save(step, &Frozen).unwrap());
    files.push(directory.step_path(2).join("manifest.dkpt"));
    for file in files {
        convert(&file, &scratch.path("expected.safetensors"), Encoding::default());
        python("read_checkpoint.py", &[&file, &scratch.path("expected.safetensors")]);
    }
}

#[test]
#[ignore = "system: needs Python with torch and safetensors in $DISTKIT_PEERS"]
fn safetensors_goes_both_ways_with_python() {
    let scratch = Scratch::new();
    python("safetensors_peer.py", &[Path::new("write"), &scratch.path("")]);
    let theirs = Checkpoint::open(scratch.path("theirs.safetensors.index.json")).unwrap();
    let counted = Array::from_shape_fn((25, 12), |(row, column)| (row * 12 + column) as i16);
    assert_eq!(theirs.tensor::<i16>("torch.int16").unwrap(), counted.view().into_dyn());
    for pickle in ["zip.pt", "legacy.pt"] {
        assert_refused(Checkpoint::open(scratch.path(pickle)), "pickle");
    }

    let encoding = Encoding::new(Codec::Zstd).with_byte_order(ByteOrder::Big);
    let middle = scratch.path("middle.dkpt");
    for suffix in ["safetensors", "safetensors.index.json"] {
        convert(&scratch.path(&format!("theirs.{suffix}")), &middle, encoding);
        convert(&middle, &scratch.path(&format!("ours.{suffix}")), Encoding::default());
    }
    let (scalar, empty) = (arr0(5).into_dyn(), ArrayD::zeros(vec![2, 0, 3]));
    let views = BTreeMap::from([
        ("scalar", scalar.view()),
        ("empty", empty.view()),
        ("tied", counted.view().into_dyn()),
        ("tied_too", counted.view().into_dyn()),
        ("transposed", counted.t().into_dyn()),
        ("reversed", counted.slice(s![..;-1, ..;-2]).into_dyn()),
    ]);
    dist_ckpt::save(scratch.path("views.safetensors"), &views).unwrap();
    let nothing = Snapshot::default();
    SaveOptions::new().save_snapshot(scratch.path("nothing.safetensors"), &nothing).unwrap();
    assert_eq!(
        Checkpoint::open(scratch.path("theirs-nothing.safetensors")).unwrap().tensors().count(),
        0
    );
    python("safetensors_peer.py", &[Path::new("check"), &scratch.path("")]);
}
