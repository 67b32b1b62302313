//! Zalando Research's Fashion-MNIST, as Debian's dataset-fashion-mnist installs it.

use std::fs::File;
use std::io::Read;

use anyhow::Context;
use burn::prelude::{Device, Int, Tensor, TensorData};
use flate2::read::GzDecoder;

const AREA: usize = 28 * 28;

pub(crate) struct Fashion {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Fashion {
    /// `set` is "train" or "t10k".
    pub(crate) fn read(set: &str) -> anyhow::Result<Self> {
        let labels = unpack(&format!("{set}-labels-idx1"), 8)?;
        let pixels = unpack(&format!("{set}-images-idx3"), 16)?;
        anyhow::ensure!(pixels.len() == labels.len() * AREA, "{set}: not one image per label");
        Ok(Self { pixels, labels })
    }

    /// The 64 samples of a step. The files are already shuffled.
    pub(crate) fn batch(&self, step: u64) -> Vec<usize> {
        (0..64).map(|place| (step as usize * 64 + place) % self.labels.len()).collect()
    }

    pub(crate) fn get(&self, samples: &[usize], device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
        let pixels = samples.iter().flat_map(|sample| &self.pixels[sample * AREA..][..AREA]);
        let pixels = Vec::from_iter(pixels.map(|&pixel| f32::from(pixel) / 255.0));
        let labels = Vec::from_iter(samples.iter().map(|&sample| i32::from(self.labels[sample])));
        let images = Tensor::from_data(TensorData::new(pixels, [samples.len(), 1, 28, 28]), device);
        (images, Tensor::from_data(&labels[..], device))
    }

    pub(crate) fn accuracy(&self, net: impl Fn(Tensor<4>) -> Tensor<2>) -> f64 {
        let all = Vec::from_iter(0..self.labels.len());
        let right = all.chunks(100).map(|samples| {
            let (images, labels) = self.get(samples, &Device::flex());
            net(images).argmax(1).flatten(0, 1).equal(labels).int().sum().into_scalar::<i32>()
        });
        f64::from(right.sum::<i32>()) / all.len() as f64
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
