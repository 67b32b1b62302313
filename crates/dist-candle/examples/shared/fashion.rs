//! Zalando Research's Fashion-MNIST, as Debian's dataset-fashion-mnist installs it.

use std::fs::File;
use std::io::Read;

use anyhow::Context;
use candle_core::{DType, Device, ModuleT, Result, Tensor};
use flate2::read::GzDecoder;

pub(crate) struct Fashion {
    images: Tensor,
    labels: Tensor,
}

impl Fashion {
    /// `set` is "train" or "t10k".
    pub(crate) fn read(set: &str) -> anyhow::Result<Self> {
        let labels = unpack(&format!("{set}-labels-idx1"), 8)?;
        let pixels = unpack(&format!("{set}-images-idx3"), 16)?;
        let count = labels.len();
        Ok(Self {
            images: Tensor::from_vec(pixels, (count, 1, 28, 28), &Device::Cpu)?,
            labels: Tensor::from_vec(labels, count, &Device::Cpu)?.to_dtype(DType::U32)?,
        })
    }

    /// The 64 samples of a step. The files are already shuffled.
    pub(crate) fn batch(&self, step: u64) -> Vec<usize> {
        (0..64).map(|place| (step as usize * 64 + place) % self.labels.elem_count()).collect()
    }

    pub(crate) fn get(&self, samples: &[usize]) -> Result<(Tensor, Tensor)> {
        let rows = Tensor::from_iter(samples.iter().map(|&sample| sample as u32), &Device::Cpu)?;
        let images = self.images.index_select(&rows, 0)?.to_dtype(DType::F32)?;
        Ok(((images / 255.0)?, self.labels.index_select(&rows, 0)?))
    }

    pub(crate) fn accuracy(&self, net: &impl ModuleT) -> Result<f64> {
        let all = Vec::from_iter(0..self.labels.elem_count());
        let mut right = 0;
        for samples in all.chunks(100) {
            let (images, labels) = self.get(samples)?;
            let guesses = net.forward_t(&images, false)?.argmax(1)?;
            right += usize::from(guesses.eq(&labels)?.sum_all()?.to_scalar::<u8>()?);
        }
        Ok(right as f64 / all.len() as f64)
    }
}

/// The bytes of a gzipped IDX file, after its header.
fn unpack(name: &str, header: usize) -> anyhow::Result<Vec<u8>> {
    let folder =
        std::env::var("FASHION_MNIST").unwrap_or("/usr/share/datasets/fashion-mnist".into());
    let path = format!("{folder}/{name}-ubyte.gz");
    let file = File::open(&path)
        .with_context(|| format!("{path}: set FASHION_MNIST to the data set's folder"))?;
    let mut bytes = Vec::new();
    GzDecoder::new(file).read_to_end(&mut bytes)?;
    Ok(bytes.get(header..).with_context(|| format!("{path} is too short"))?.to_vec())
}
