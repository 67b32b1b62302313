use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use dist_core::{BufferPool, Error, Result, Tensor};
use dist_train::Dataset;

use super::idx;
use crate::at_path;

/// Labelled grey images: the training set, and after it the test set.
pub(crate) struct Images {
    pub(crate) pixels: Vec<u8>,
    pub(crate) labels: Vec<u8>,
    /// `[channels, height, width]`.
    pub(crate) shape: [usize; 3],
    pub(crate) training_samples: usize,
}

impl Images {
    /// Reads the four files of a folder laid out as MNIST's.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut all =
            Self { pixels: Vec::new(), labels: Vec::new(), shape: [0; 3], training_samples: 0 };
        for (index, sets) in [&["train"][..], &["t10k", "test"]].into_iter().enumerate() {
            let (images, labels) = (find(folder, sets, "images")?, find(folder, sets, "labels")?);
            let [count, height, width] = read_idx(&images, &mut all.pixels)?;
            let [label_count] = read_idx(&labels, &mut all.labels)?;
            Error::expect_equal(
                format_args!("{}: number of labels", labels.display()),
                count,
                label_count,
            )?;
            if index == 0 {
                (all.shape, all.training_samples) = ([1, height, width], count);
            }
            Error::expect_equal(
                format_args!("{}: image size", images.display()),
                &all.shape[1..],
                &[height, width],
            )?;
        }
        Ok(all)
    }

    pub(crate) fn classes(&self) -> usize {
        self.labels.iter().max().map_or(0, |&label| usize::from(label) + 1)
    }
}

/// The file whose name has `SET-KIND` in it. A plain one sorts before its gzipped twin.
fn find(folder: &Path, sets: &[&str], kind: &str) -> Result<PathBuf> {
    let entries = folder.read_dir().map_err(at_path(folder))?.flatten();
    let matching = entries.filter(|entry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        !name.starts_with('.')
            && entry.path().is_file()
            && sets.iter().any(|set| name.contains(&format!("{set}-{kind}")))
    });
    matching.map(|entry| entry.path()).min().ok_or_else(|| {
        Error::invalid(
            folder.display(),
            format_args!("it has no IDX file named `{}-{kind}…`", sets[0]),
        )
    })
}

fn read_idx<const N: usize>(path: &Path, values: &mut Vec<u8>) -> Result<[usize; N]> {
    let file = BufReader::new(File::open(path).map_err(at_path(path))?);
    idx::read(file, values).map_err(at_path(path))
}

impl Dataset for Images {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        let [channels, height, width] = self.shape;
        let area = channels * height * width;
        let mut images = Tensor::scratch::<f32>(pool, &[samples.len(), channels, height, width])?;
        for (image, sample) in images.as_slice_mut::<f32>()?.chunks_exact_mut(area).zip(samples) {
            image
                .iter_mut()
                .zip(&self.pixels[sample * area..])
                .for_each(|(value, pixel)| *value = f32::from(*pixel) / 255.0);
        }
        Ok(vec![images])
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        let labels: Vec<u32> = samples.iter().map(|&sample| self.labels[sample].into()).collect();
        Ok(vec![Tensor::from_slice(pool, &[samples.len()], &labels)?])
    }
}
