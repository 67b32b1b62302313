use std::fs;
use std::path::Path;

use dist_recipes::{Config, Model, Recipe};

use crate::{assert_fails, gzip, run, zstd};

fn idx(extents: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let header = [0, 0, 8, extents.len() as u8]
        .into_iter()
        .chain(extents.iter().flat_map(|extent| extent.to_be_bytes()));
    header.chain(values).collect()
}

/// Images of 4 × 6 in which the row of the label is bright. A fifth of the test labels are wrong.
fn write_set(folder: &Path, pack: impl Fn(&[u8]) -> Vec<u8>, suffix: &str) {
    for (set, count) in [("train", 37), ("t10k", 10)] {
        let pixels = (0..count * 24)
            .map(|at| if at % 24 / 6 == at / 24 % 3 { 200 } else { (at * 7 % 40) as u8 });
        let labels =
            (0..count).map(|image| (image + u32::from(set == "t10k" && image < 2)) as u8 % 3);
        fs::write(
            folder.join(format!("{set}-images-idx3-ubyte{suffix}")),
            pack(&idx(&[count, 4, 6], pixels)),
        )
        .unwrap();
        fs::write(
            folder.join(format!("{set}-labels-idx1-ubyte{suffix}")),
            pack(&idx(&[count], labels)),
        )
        .unwrap();
    }
}

fn config(folder: &Path, model: Model) -> Config {
    let mut config = Config::default();
    (config.data, config.model, config.steps, config.batch) = (folder.into(), model, 30, 8);
    config.train.lr = 0.005;
    config
}

#[test]
fn classifiers_learn_from_plain_and_gzipped_files_alike() {
    let (plain, gzipped) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write_set(plain.path(), <[u8]>::to_vec, "");
    write_set(gzipped.path(), gzip, ".gz");
    for model in [Model::Mlp, Model::Cnn] {
        let (alone, shared) = (
            run(config(plain.path(), model), 1).unwrap(),
            run(config(gzipped.path(), model), 3).unwrap(),
        );
        assert_eq!((alone.val_accuracy, shared.val_accuracy), (Some(0.8), Some(0.8)), "{model:?}");
        assert_eq!(alone.weights_hash, shared.weights_hash);
    }
}

#[test]
fn the_files_of_an_image_folder_that_are_not_read_are_named() {
    let plain = tempfile::tempdir().unwrap();
    write_set(plain.path(), <[u8]>::to_vec, "");
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    write_set(folder.path(), zstd, ".zst");
    fs::write(path("train-images-part2"), idx(&[1, 4, 6], 0..24)).unwrap();
    std::os::unix::fs::symlink("missing", path("gone")).unwrap();
    // Its name sorts before that of the images.
    fs::write(path("log-train-images"), "").unwrap();
    let mut logged = config(folder.path(), Model::Mlp);
    logged.log = Some(path("log-train-images"));

    let summary = Recipe::load(logged.clone()).unwrap().data_summary().clone();
    assert_eq!((summary.files, summary.bytes), (4, 47 * 25));
    assert_eq!((summary.images, summary.tokens), (Some(47), None));
    let left_out = Vec::from_iter(summary.left_out.into_iter().map(|entry| entry.path));
    assert_eq!(left_out, ["gone", "log-train-images", "train-images-part2"].map(path));
    let expected = run(config(plain.path(), Model::Mlp), 1).unwrap().weights_hash;
    assert_eq!(run(logged, 1).unwrap().weights_hash, expected);
}

#[test]
fn malformed_files_are_refused_by_name() {
    let mut damaged = gzip(&idx(&[10], 0..10));
    let checksum = damaged.len() - 8;
    damaged[checksum] ^= 1;
    for (file, content, expected) in [
        ("train-images-idx3-ubyte", Vec::new(), "no IDX header"),
        (
            "train-images-idx3-ubyte",
            b"<html>Not found</html>".to_vec(),
            "not an IDX file of unsigned bytes with 3 axes",
        ),
        ("train-images-idx3-ubyte", idx(&[u32::MAX; 3], []), "is empty or above 4 GiB"),
        ("train-images-idx3-ubyte", idx(&[0, 4, 6], []), "is empty or above 4 GiB"),
        (
            "train-images-idx3-ubyte",
            idx(&[1000, 1000, 1000], [1, 2]),
            "fewer than the 1000000000 bytes",
        ),
        (
            "t10k-images-idx3-ubyte",
            idx(&[10, 6, 4], [0; 240]),
            "image size: expected [4, 6], got [6, 4]",
        ),
        ("t10k-labels-idx1-ubyte", idx(&[10], 0..11), "more than the 10 bytes"),
        ("t10k-labels-idx1-ubyte", idx(&[9], 0..9), "number of labels: expected 10, got 9"),
        ("t10k-labels-idx1-ubyte", damaged, "checksum"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        write_set(folder.path(), <[u8]>::to_vec, "");
        fs::write(folder.path().join(file), content).unwrap();
        assert_fails(Recipe::load(config(folder.path(), Model::Mlp)), file);
        assert_fails(Recipe::load(config(folder.path(), Model::Mlp)), expected);
    }
    let empty = tempfile::tempdir().unwrap();
    assert_fails(
        Recipe::load(config(empty.path(), Model::Cnn)),
        "no IDX file named `train-images…`",
    );
}

#[test]
#[ignore = "system: needs Debian's dataset-fashion-mnist"]
fn the_cnn_learns_fashion_mnist() {
    let mut config = config(Path::new("/usr/share/datasets/fashion-mnist"), Model::Cnn);
    (config.steps, config.batch, config.train.micro_batch, config.train.lr) = (200, 32, 16, 0.002);
    let accuracy = run(config, 2).unwrap().val_accuracy;
    assert!(accuracy > Some(0.78), "{accuracy:?}");
}
