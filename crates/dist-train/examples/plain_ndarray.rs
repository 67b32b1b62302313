//! A network in plain ndarray, with its backward pass written by hand, learns two spirals. It ends
//! on the same bits with any number of processes:
//!
//! ```sh
//! cargo build --release -p dist-train --examples
//! distkit run -n 3 -- target/release/examples/plain_ndarray
//! ```

use dist_comm::{Group, Options};
use dist_core::ndarray::{Array2, Axis};
use dist_core::{BoxError, LossSum, Parameter, Parameters, RandomKey, Result, Visitor};
use dist_train::{Config, DataParallel, Mesh, MicroBatch, Sampler};

const POINTS: usize = 512;
const NAMES: [&str; 2] = ["hidden", "head"];

struct Network([Array2<f32>; 2]);

impl Parameters for Network {
    fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
        self.0.iter_mut().zip(NAMES).try_for_each(|(weights, name)| {
            let shape = weights.shape().to_vec();
            visitor(Parameter::new(name, &shape, weights.as_slice_mut().expect("it is row-major")))
        })
    }
}

/// Points as rows of (x, y, 1), and +1 or -1 for the spiral that each lies on.
fn spirals(samples: &[usize]) -> (Array2<f32>, Array2<f32>) {
    let side = |row: usize| if samples[row].is_multiple_of(2) { 1.0 } else { -1.0 };
    let points = Array2::from_shape_fn((samples.len(), 3), |(row, column)| {
        let angle = 1.0 + 6.0 * samples[row] as f32 / POINTS as f32;
        [angle.cos() * angle * side(row) / 3.0, angle.sin() * angle * side(row) / 3.0, 1.0][column]
    });
    (points, Array2::from_shape_fn((samples.len(), 1), |(row, _)| side(row)))
}

fn pass(
    Network([hidden, head]): &mut Network,
    micro: &mut MicroBatch<'_>,
) -> Result<LossSum, BoxError> {
    let (points, sides) = spirals(micro.samples);
    let features = points.dot(hidden).mapv(f32::tanh);
    let errors = features.dot(head) - sides;

    let slopes = &errors * (2.0 * micro.loss_factor);
    let inner = slopes.dot(&head.t()) * features.mapv(|value| 1.0 - value * value);
    for (name, gradient) in
        NAMES.into_iter().zip([points.t().dot(&inner), features.t().dot(&slopes)])
    {
        micro.add_gradient(name, &Vec::from_iter(gradient))?;
    }
    Ok(LossSum { sum: errors.pow2().sum().into(), weight: errors.len_of(Axis(0)) as f64 })
}

fn main() -> Result<()> {
    let key = RandomKey::new(0);
    let random = |shape: (usize, usize), scale: f64| {
        Array2::from_shape_fn(shape, |(row, column)| {
            (scale * key.at(row as u64).normal(column as u64)) as f32
        })
    };
    let network = Network([random((3, 64), 1.5), random((64, 1), 0.1)]);

    let group = Group::from_env(&Options::default())?;
    let mut config = Config::default();
    config.lr = 0.01;
    config.micro_batch = 8;
    let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, network)?;
    let sampler = Sampler::new(POINTS, 64, config.seed)?;
    for step in 0..1000 {
        let loss = trainer.step(&sampler.batch(step), pass)?.loss;
        if group.rank() == 0 && step % 200 == 199 {
            println!("step {:4}: loss {}", step + 1, loss.sum / loss.weight);
        }
    }
    Ok(())
}
