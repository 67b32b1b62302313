//! A contrastive loss across ranks.

use candle_core::{DType, Tensor};
use candle_nn::{Init, VarMap, linear};
use dist_candle::{DataParallel, Mesh, Model, Options, WholeBatchLoss, nn};
use dist_comm::{ReduceOp, run_ranks};
use dist_core::Result;

use crate::bert::in_batch_loss;
use crate::common::{assert_close, elements, rows, seeded, showing_gradients, variable};
use crate::suite::{assert_fails, on_ranks};

const BATCH: [usize; 5] = [3, 1, 4, 0, 2];
const NAMES: [&str; 3] = ["encoder.weight", "encoder.bias", "offset"];

type Noise = fn(&Tensor) -> candle_core::Result<Tensor>;

struct Net {
    vars: VarMap,
    encoder: candle_nn::Linear,
    /// A weight that only the loss uses.
    offset: Tensor,
}

impl Net {
    fn new() -> Self {
        let (vars, builder) = seeded(0, DType::F32);
        let encoder = linear(4, 6, builder.pp("encoder")).unwrap();
        Self {
            vars,
            encoder,
            offset: builder.get_with_hints(6, "offset", Init::Const(0.5)).unwrap(),
        }
    }

    fn encode(&self, samples: &[usize]) -> candle_core::Result<Tensor> {
        rows(samples, 8).reshape(((), 2, 4))?.apply(&self.encoder)?.tanh()
    }

    fn loss(&self, pairs: &Tensor) -> candle_core::Result<Tensor> {
        in_batch_loss(&pairs.broadcast_add(&self.offset)?)
    }
}

/// The loss, and each weight's gradient.
fn gradients(ranks: usize, zero: u8, noise: Noise) -> Result<(f64, [Tensor; 3])> {
    let results = run_ranks(ranks, &Options::default(), |group| -> Result<_> {
        let net = Net::new();
        let mut config = showing_gradients(2);
        config.zero = zero;
        let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, Model::new(&net.vars)?)?;
        let encode = |samples: &[usize]| Ok(noise(&net.encode(samples)?)?);
        let loss = trainer.step_on_whole_batch(&BATCH, encode, |all| Ok(net.loss(all)?))?.loss;
        Ok((loss.sum / loss.weight, NAMES.map(|name| variable(&net.vars, name))))
    });
    Ok(results?.swap_remove(0))
}

#[test]
fn the_gradient_is_that_of_one_process_on_the_whole_batch() {
    let net = Net::new();
    let loss = net.loss(&net.encode(&BATCH).unwrap()).unwrap();
    let expected = loss.backward().unwrap();
    let (mean, actual) = gradients(2, 0, |x| Ok(x.clone())).unwrap();
    assert!((mean - elements(&loss)[0]).abs() < 1e-5);
    for (name, actual) in NAMES.iter().zip(&actual) {
        assert_close(actual, expected.get(&variable(&net.vars, name)).unwrap(), 1e-5, name);
    }
}

#[test]
fn it_has_the_same_bits_on_any_layout_with_dropout_that_repeats() {
    let bits = |ranks, zero| {
        let (loss, gradients) = gradients(ranks, zero, |x| nn::ops::dropout(x, 0.2)).unwrap();
        (loss, gradients.each_ref().map(elements))
    };
    for (ranks, zero) in [(2, 0), (2, 2), (4, 1)] {
        assert_eq!(bits(ranks, zero), bits(1, 0));
    }
    let unseeded = gradients(2, 0, |x| candle_nn::ops::dropout(x, 0.5));
    assert_fails(unseeded, "they differ when `encode` runs again");
    assert_fails(gradients(2, 0, |x| x.sum(0)), "every sample must have one of the same length");
}

#[test]
fn a_collective_in_the_closure_is_an_error_if_it_cannot_match() {
    let step = |batch: &[usize]| {
        on_ranks(2, "micro-batch=1", |group, mesh| {
            let net = Net::new();
            let step =
                DataParallel::new(mesh, Model::new(&net.vars)?)?.step(batch, |model, micro| {
                    group.all_reduce(&mut [1f32], ReduceOp::Sum)?;
                    model.backward(
                        micro,
                        net.encode(micro.samples)?.broadcast_add(&net.offset)?.mean_all()?,
                    )
                });
            Ok(step?.applied)
        })
    };
    assert!(step(&[0, 1, 2, 3]).unwrap());
    for batch in [&[0, 1, 2][..], &[0]] {
        assert_fails(step(batch), "made a collective call, which cannot match");
    }
}
