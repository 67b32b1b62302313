//! A trainer whose state is in candle's own tensors, as on a GPU. Here they are on the CPU.

use std::any::Any;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use candle_nn::{Init, VarMap};
use dist_candle::{DataParallel, Group, Model, Segmented};
use dist_core::device::{Accelerator, Array, ArrayVisitor, DeviceModel, Links};
use dist_core::{BoxError, LossSum, Parameters, Result, Visitor};
use dist_train::{MicroBatch, Segment, Task};

use crate::common::{elements, normal, seeded};
use crate::gpt::Gpt;
use crate::suite::{Net, assert_fails, batch, on_ranks, values};

pub(crate) struct Transformer((Gpt, VarMap));

impl Net for Transformer {
    type Model = Model;

    fn build(dropout: bool) -> (Self, Model) {
        let (net, model) = Net::build(dropout);
        (Self(net), Model::with_state_on_host(model, false))
    }

    fn pass(&self, model: &Model, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError> {
        self.0.pass(model, micro)
    }

    fn cut(&self, model: &Model) -> Result<(Vec<Box<dyn Segment>>, Task<'static>)> {
        self.0.cut(model)
    }

    fn own_loop(&self, model: Model) -> (Vec<f32>, Model) {
        self.0.own_loop(model)
    }
}

/// The norm of a step whose gradient is `gradient`, or `None` if the step is skipped.
fn norm_of(gradient: &Tensor, ranks: usize) -> Option<f64> {
    let step = on_ranks(ranks, "zero=1", |_, mesh| {
        let (vars, builder) = seeded(0, DType::F32);
        let weight = builder.get(gradient.shape(), "w").unwrap();
        let model = Model::new(&vars)?.without_gradient_check().with_state_on_host(false);
        let step = DataParallel::new(mesh, model)?
            .step(&[0], |model, micro| model.backward(micro, (&weight * gradient)?.sum_all()?))?;
        Ok(step.applied.then_some(step.gradient_norm))
    });
    step.unwrap()
}

#[test]
fn the_norm_is_right_at_any_magnitude_and_the_same_on_any_ranks() {
    for magnitude in [1e-12, 1e-3, 1.0, 1e15] {
        let gradient = (normal(1, 5_000) * magnitude).unwrap();
        let expected = elements(&gradient).iter().map(|it| it * it).sum::<f64>().sqrt();
        let alone = norm_of(&gradient, 1).unwrap();
        assert!((alone / expected - 1.0).abs() < 1e-6, "{alone} against {expected}");
        assert_eq!(norm_of(&gradient, 3), Some(alone));
    }
    for wild in [f32::INFINITY, f32::NAN, 1e30] {
        assert_eq!(norm_of(&Tensor::new(&[1.0, wild, 2.0], &Device::Cpu).unwrap(), 2), None);
    }
}

#[test]
fn sgd_with_momentum_and_decay_is_the_hosts() {
    let train = |on_host: bool| {
        let words = r#"optimizer=sgd lr=0.1 groups=[{"paths":["*"],"weight-decay":0.1}]"#;
        let result = on_ranks(1, words, |_, mesh| {
            let (vars, builder) = seeded(0, DType::F32);
            let weight =
                builder.get_with_hints(7, "w", Init::Uniform { lo: 1.0, up: 2.0 }).unwrap();
            let mut trainer =
                DataParallel::new(mesh, Model::new(&vars)?.with_state_on_host(on_host))?;
            for _ in 0..4 {
                trainer
                    .step(&[0], |model, micro| model.backward(micro, weight.sqr()?.sum_all()?))?;
            }
            Ok(elements(&weight))
        });
        result.unwrap()
    };
    let (ours, hosts) = (train(false), train(true));
    assert!(ours.iter().zip(&hosts).all(|(a, b)| (a - b).abs() < 1e-6), "{ours:?} {hosts:?}");
}

/// A model whose device has links of its own, as one with NCCL has.
struct Linked(Model);
struct WithLinks(Arc<dyn Accelerator>);
struct Wire(Arc<dyn Accelerator>, Group);

impl Parameters for Linked {
    fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
        self.0.visit(visitor)
    }

    fn on_device(&mut self) -> Option<&mut dyn DeviceModel> {
        Some(self)
    }
}

impl DeviceModel for Linked {
    fn accelerator(&self) -> Arc<dyn Accelerator> {
        Arc::new(WithLinks(self.0.accelerator()))
    }

    fn lend_arrays(
        &mut self,
        wanted: &dyn Fn(&str) -> bool,
        visitor: ArrayVisitor<'_>,
    ) -> Result<()> {
        self.0.lend_arrays(wanted, visitor)
    }
}

impl Accelerator for WithLinks {
    fn zeros(&self, dtype: dist_core::DType, len: usize) -> Result<Array> {
        self.0.zeros(dtype, len)
    }

    fn upload(&self, dtype: dist_core::DType, bytes: &[u8]) -> Result<Array> {
        self.0.upload(dtype, bytes)
    }

    fn links(&self, group: &dyn Any) -> Result<Option<Box<dyn Links>>> {
        Ok(Some(Box::new(Wire(self.0.clone(), group.downcast_ref::<Group>().unwrap().clone()))))
    }
}

impl Wire {
    fn exchange(&self, sent: Array, copies: usize, lengths: [&[usize]; 2]) -> Result<Array> {
        let dtype = sent.dtype();
        let [sent_bytes, received_bytes] =
            lengths.map(|lengths| Vec::from_iter(lengths.iter().map(|len| len * dtype.size())));
        let mut received = vec![0u8; received_bytes.iter().sum()];
        sent.read(&mut |bytes| {
            let bytes = bytes[..sent_bytes.iter().sum::<usize>() / copies].repeat(copies);
            Ok(self.1.all_to_all_uneven(&bytes, &sent_bytes, &mut received, &received_bytes)?)
        })?;
        // The result may be longer than its shards.
        received.extend([0xff; 4]);
        self.0.upload(dtype, &received)
    }
}

impl Links for Wire {
    fn all_gather(&self, own: Array, lengths: &[usize]) -> Result<Array> {
        self.exchange(own, lengths.len(), [&vec![lengths[self.1.rank()]; lengths.len()], lengths])
    }

    fn all_to_all(&self, sent: Array, to: &[usize], from: &[usize]) -> Result<Array> {
        self.exchange(sent, 1, [to, from])
    }
}

#[test]
fn a_devices_own_links_carry_every_shard_and_change_no_bit() {
    let train = |ranks, words: &str| {
        let result = on_ranks(ranks, words, |_, mesh| {
            let (vars, builder) = seeded(0, DType::F32);
            let net = (Gpt::new(2, 16, crate::suite::CONTEXT, builder).unwrap(), vars);
            let model = Model::new(&net.1)?.without_gradient_check();
            let (segments, task) = net.cut(&model)?;
            let mut trainer = Segmented::new(mesh, Linked(model), segments)?;
            for step in 0..3 {
                trainer.step(&batch(step), &task)?;
            }
            // For each of 17 samples, a stage passes on its tokens, activations and their gradient.
            let activations = if words.contains("stages") { 17 * (32 + 512 + 512) } else { 0 };
            assert!(
                trainer.stats().bytes_from_device < 1024 + activations,
                "{:?}",
                trainer.stats()
            );
            Ok(values(&mut trainer.into_model()?, false))
        });
        result.unwrap()
    };
    let alone = train(1, "");
    for (ranks, words) in [(3, ""), (3, "zero=3"), (3, "stages=3"), (4, "stages=2 zero=1")] {
        assert!(train(ranks, words) == alone, "{words}");
    }
    assert!(train(3, "precision=bf16 zero=3") == train(1, "precision=bf16"));
}

#[test]
fn a_change_to_the_var_map_under_segments_is_refused() {
    let step = |ranks, words: &str, change: f64| {
        on_ranks(ranks, words, |_, mesh| {
            let (net, model) = Transformer::build(false);
            let (segments, task) = net.cut(&model.clone().without_gradient_check())?;
            let mut trainer = Segmented::new(mesh, model, segments)?;
            trainer.step(&[0, 1], &task)?;
            let bias = net.0.1.data().lock().unwrap()["norm.bias"].clone();
            bias.set(&(bias.as_tensor() + change).unwrap()).unwrap();
            trainer.step(&[0, 1], &task).map(|step| step.applied)
        })
    };
    for (ranks, words) in [(1, ""), (2, "stages=2")] {
        assert!(step(ranks, words, 0.0).unwrap());
        assert_fails(step(ranks, words, 1e-4), "`norm.bias`: it was changed in the model");
    }
}
