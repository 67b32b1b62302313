use dist_core::{
    BufferPool, Context, Layer, Mode, RandomKey, Real, Result, Stash, Tensor, ThreadPool,
};

pub(crate) struct Bench {
    pub(crate) buffers: BufferPool,
    pub(crate) threads: ThreadPool,
}

pub(crate) fn normals<T: Real>(name: &str, len: usize) -> Vec<T> {
    (0..len).map(|index| T::of(RandomKey::new(5).named(name).normal(index as u64))).collect()
}

/// Weights of ordinary size, the biases too, so that no term of a gradient vanishes.
pub(crate) fn weights_for<T: Real>(layer: &dyn Layer<T>) -> Vec<Vec<T>> {
    let draw = |spec: dist_core::ParameterSpec| {
        let values = normals::<T>(&spec.name, spec.shape.iter().product());
        values.into_iter().map(|value| value * T::of(0.4)).collect()
    };
    layer.parameters().into_iter().map(draw).collect()
}

pub(crate) fn slices<T>(weights: &[Vec<T>]) -> Vec<&[T]> {
    weights.iter().map(Vec::as_slice).collect()
}

#[derive(Debug, PartialEq)]
pub(crate) struct Pass<T> {
    pub(crate) output: Vec<T>,
    pub(crate) input_gradient: Option<Vec<T>>,
    pub(crate) gradients: Vec<Vec<T>>,
}

impl Bench {
    pub(crate) fn new(threads: usize) -> Self {
        Self { buffers: BufferPool::default(), threads: ThreadPool::new(threads).unwrap() }
    }

    pub(crate) fn context(&self) -> Context<'_> {
        Context::new(Mode::Train, &self.buffers, &self.threads)
    }

    pub(crate) fn tensor<T: dist_core::Element>(&self, shape: &[usize], values: &[T]) -> Tensor {
        Tensor::from_slice(&self.buffers, shape, values).unwrap()
    }

    pub(crate) fn random<T: Real>(&self, name: &str, shape: &[usize]) -> Tensor {
        self.tensor(shape, &normals::<T>(name, shape.iter().product()))
    }

    pub(crate) fn tokens(&self, shape: [usize; 2], vocabulary: u64) -> Tensor {
        let draw = |index| RandomKey::new(2).below(index as u64, vocabulary) as u32;
        self.tensor(&shape, &(0..shape[0] * shape[1]).map(draw).collect::<Vec<_>>())
    }

    pub(crate) fn forward<T: Real>(
        &self,
        layer: &dyn Layer<T>,
        weights: &[Vec<T>],
        input: &Tensor,
    ) -> Result<(Tensor, Stash)> {
        let (inputs, mut stash) = (vec![input.duplicate(&self.buffers)?], Stash::new());
        let mut outputs = layer.forward(&self.context(), &slices(weights), inputs, &mut stash)?;
        Ok((outputs.remove(0), stash))
    }

    /// Forward, then backward from the output gradient `normals("direction", ..)`.
    pub(crate) fn pass<T: Real>(
        &self,
        layer: &dyn Layer<T>,
        weights: &[Vec<T>],
        input: &Tensor,
        in_halves: bool,
    ) -> Pass<T> {
        let (output, mut stash) = self.forward(layer, weights, input).unwrap();
        let direction = vec![self.random::<T>("direction", output.shape())];
        // NaN shows any element that the layer adds to instead of overwriting.
        let mut gradients: Vec<_> =
            weights.iter().map(|weight| vec![T::nan(); weight.len()]).collect();
        let mut targets: Vec<_> = gradients.iter_mut().map(Vec::as_mut_slice).collect();
        let (context, weights) = (self.context(), slices(weights));
        let input_gradients = if in_halves {
            let result = layer.backward_input(&context, &weights, direction, &mut stash).unwrap();
            layer.backward_weights(&context, stash, &mut targets).unwrap();
            result
        } else {
            layer.backward(&context, &weights, direction, stash, &mut targets).unwrap()
        };
        let values = |tensor: &Tensor| tensor.as_slice::<T>().unwrap().to_vec();
        Pass {
            output: values(&output),
            input_gradient: input_gradients.first().map(values),
            gradients,
        }
    }
}

#[track_caller]
pub(crate) fn assert_close<T: Real>(what: &str, actual: &[T], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(1.0f64, |largest, value| largest.max(value.abs()));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (actual.as_f64() - expected).abs();
        assert!(error <= tolerance * scale, "{what}[{index}]: {actual} against {expected}");
    }
}
