use std::path::{Path, PathBuf};

use dist_core::paths::at_path;
use dist_core::{BufferPool, Error, Result, Tensor};
use dist_data::DataSummary;
use dist_data::files::{admit, list, open};
use dist_train::Dataset;

use super::{exclusions, idx};
use crate::Config;

/// Labelled grey images: the training set, and after it the test set.
#[derive(Default)]
pub(crate) struct Images {
    pub(crate) pixels: Vec<u8>,
    pub(crate) labels: Vec<u8>,
    /// `[channels, height, width]`.
    pub(crate) shape: [usize; 3],
    pub(crate) training_samples: usize,
    pub(crate) summary: DataSummary,
}

impl Images {
    /// Reads the four files of a folder laid out as MNIST's.
    pub(crate) fn read(config: &Config) -> Result<Self> {
        let folder = &config.data;
        let exclusions = exclusions(config, &config.data_paths());
        let mut all = Self::default();
        let mut unread = Vec::new();
        for path in list(folder)? {
            if admit(&path, &exclusions, &mut all.summary.left_out)?.is_some() {
                unread.push(path);
            }
        }
        for (index, sets) in [&["train"][..], &["t10k", "test"]].into_iter().enumerate() {
            let mut find = |kind| {
                take_named(&mut unread, sets, kind).ok_or_else(|| {
                    let name = format!("{}-{kind}…", sets[0]);
                    let omissions = all.summary.omissions();
                    let reason = format_args!("it has no IDX file named `{name}`{omissions}");
                    Error::invalid(folder.display(), reason)
                })
            };
            let images = find("images")?;
            let labels = find("labels")?;
            all.summary.files += 2;
            let [count, height, width] = read_idx(&images, &mut all.pixels)?;
            let [label_count] = read_idx(&labels, &mut all.labels)?;
            Error::expect_equal(
                format_args!("{}: number of labels", labels.display()),
                count,
                label_count,
            )?;
            if index == 0 {
                all.shape = [1, height, width];
                all.training_samples = count;
            }
            Error::expect_equal(
                format_args!("{}: image size", images.display()),
                &all.shape[1..],
                &[height, width],
            )?;
        }
        for path in unread {
            all.summary
                .leave_out(&path, "only the first IDX file of each of the four kinds is read");
        }
        all.summary.left_out.sort_by(|a, b| a.path.cmp(&b.path));
        all.summary.bytes = all.pixels.len() + all.labels.len();
        all.summary.images = Some(all.labels.len());
        Ok(all)
    }

    pub(crate) fn classes(&self) -> usize {
        self.labels.iter().max().map_or(0, |&label| usize::from(label) + 1)
    }
}

/// Removes the first file whose name has `SET-KIND` in it. A plain one sorts before its packed twin.
fn take_named(paths: &mut Vec<PathBuf>, sets: &[&str], kind: &str) -> Option<PathBuf> {
    let index = paths.iter().position(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        path.is_file() && sets.iter().any(|set| name.contains(&format!("{set}-{kind}")))
    })?;
    Some(paths.remove(index))
}

fn read_idx<const N: usize>(path: &Path, values: &mut Vec<u8>) -> Result<[usize; N]> {
    open(path).and_then(|file| idx::read(file.reader, values)).map_err(at_path(path))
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
