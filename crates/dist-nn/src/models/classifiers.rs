use dist_core::{Error, Layer, Real, Result};

use crate::{Conv2d, Flatten, Linear, Pool2d, Relu, Sequential};

/// Builds the layers of a multilayer perceptron with hidden widths of 256 and 128. It takes samples
/// of `features` values in any shape, and gives `classes` logits for each.
pub fn mlp<T: Real>(features: usize, classes: usize) -> Vec<Box<dyn Layer<T>>> {
    vec![
        Box::new(
            Sequential::new().then(Flatten).then(Linear::new("fc1", features, 256)).then(Relu),
        ),
        Box::new(Sequential::new().then(Linear::new("fc2", 256, 128)).then(Relu)),
        Box::new(Linear::new("fc3", 128, classes)),
    ]
}

/// Builds the layers of a convolutional classifier for images of `[channels, height, width]`: two
/// rounds of 3 × 3 convolution (32 and 64 channels) and 2 × 2 max pooling, then a hidden layer
/// of 128. It fails if the images are smaller than 4 × 4.
pub fn cnn<T: Real>(image: [usize; 3], classes: usize) -> Result<Vec<Box<dyn Layer<T>>>> {
    let [channels, height, width] = image;
    if height < 4 || width < 4 {
        return Err(Error::mismatch(
            "cnn: image size",
            "at least 4 × 4",
            format!("{height} × {width}"),
        ));
    }
    let round = |name: &str, inputs, outputs| {
        let convolution = Conv2d::new(name, inputs, outputs, 3).with_padding(1);
        Box::new(Sequential::new().then(convolution).then(Pool2d::max(2)).then(Relu))
    };
    let features = dist_core::element_count(&[64, height / 4, width / 4])?;
    Ok(vec![
        round("conv1", channels, 32),
        round("conv2", 32, 64),
        Box::new(
            Sequential::new().then(Flatten).then(Linear::new("fc1", features, 128)).then(Relu),
        ),
        Box::new(Linear::new("fc2", 128, classes)),
    ])
}
