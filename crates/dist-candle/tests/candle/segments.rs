//! A model that is built one segment at a time.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Init, VarBuilder};
use dist_candle::{DataParallel, Lora, Model, Segmented, Segments, nn, seeded_weights};
use dist_ckpt::Directory;
use dist_core::Result;
use dist_train::{Segment, Task};

use crate::common::{elements, rows, seeded};
use crate::memory;
use crate::suite::{Weights, assert_fails, batch, on_ranks, values};

const WIDTH: usize = 48;
const LAYERS: usize = 4;

/// A layer with dropout and a norm. The first and the last also share a view of one matrix.
fn layer(
    index: usize,
    builder: VarBuilder<'_>,
) -> candle_core::Result<impl FnMut(Tensor, bool) -> candle_core::Result<Tensor> + Send + use<>> {
    let linear = nn::linear(WIDTH, WIDTH, builder.pp(index))?;
    let norm = nn::rms_norm(WIDTH, 1e-5, builder.pp(index).pp("norm"))?;
    let small = Init::Randn { mean: 0.0, stdev: 0.1 };
    let is_end = index.is_multiple_of(LAYERS - 1);
    let tied =
        is_end.then(|| builder.get_with_hints((WIDTH, WIDTH), "tied", small)?.t()).transpose()?;
    Ok(move |x: Tensor, train| {
        let x = tied.as_ref().map_or(Ok(x.clone()), |tied| x.matmul(tied))?;
        nn::Dropout::new(0.1).forward(&norm.forward(&linear.forward(&x)?.tanh()?)?, train)? + x
    })
}

fn in_parts() -> Result<(Model, Vec<Box<dyn Segment>>)> {
    in_parts_on(&Device::Cpu)
}

pub(crate) fn in_parts_on(device: &Device) -> Result<(Model, Vec<Box<dyn Segment>>)> {
    let weights = seeded_weights(0, DType::F32, device);
    let mut segments = Segments::new();
    for index in 0..LAYERS {
        segments.push(&weights, move |builder| layer(index, builder))?;
    }
    segments.finish()
}

fn built_whole() -> Result<(Model, Vec<Box<dyn Segment>>)> {
    let (vars, builder) = seeded(0, DType::F32);
    let layers = Vec::from_iter((0..LAYERS).map(|index| layer(index, builder.clone()).unwrap()));
    let model = Model::new(&vars)?;
    let segments = layers.into_iter().enumerate().map(|(index, forward)| {
        let paths = [&index.to_string()[..], "tied"].map(str::to_owned);
        let count = if index.is_multiple_of(LAYERS - 1) { 2 } else { 1 };
        model.segment(&Vec::from_iter(paths[..count].iter().map(String::as_str)), forward)
    });
    Ok((model.clone(), segments.collect::<Result<_>>()?))
}

pub(crate) fn task(model: &Model) -> Task<'static> {
    model.task(|samples| Ok(rows(samples, WIDTH)), |y: Tensor, _| y.sqr()?.mean_all())
}

type Build = fn() -> Result<(Model, Vec<Box<dyn Segment>>)>;

/// The weights at step `until`, from the checkpoint in `folder`. The model is read half-way.
fn train(
    build: Build,
    ranks: usize,
    words: &str,
    on_host: bool,
    folder: &Path,
    until: u64,
) -> Weights {
    let result = on_ranks(ranks, words, |group, mesh| {
        let (model, segments) = build()?;
        let task = task(&model);
        let mut trainer = Segmented::new(mesh, model.with_state_on_host(on_host), segments)?;
        let mut directory = Directory::shared(folder, group)?;
        directory.resume(&mut trainer)?;
        for step in trainer.steps()..until {
            trainer.step(&batch(step), &task)?;
            if step == 2 {
                trainer.model()?;
            }
        }
        directory.save(until, &trainer)?;
        let mut visited = BTreeMap::new();
        trainer.visit_weights(|name, _, values| {
            visited.insert(name.to_owned(), values.to_vec());
            Ok(())
        })?;
        assert!(visited == values(&mut trainer.into_model()?, false));
        Ok(visited)
    });
    result.unwrap()
}

#[test]
fn it_gives_the_bits_of_a_model_that_was_built_whole_on_any_layout() {
    let frozen = r#"groups=[{"paths":["1.*"],"frozen":true}]"#;
    for on_host in [true, false] {
        let expected =
            train(built_whole, 1, frozen, on_host, tempfile::tempdir().unwrap().path(), 4);
        let layouts =
            [(1, ""), (2, "stages=2"), (3, "zero=3"), (4, "stages=2 zero=3 recompute=true")];
        for (ranks, words) in layouts {
            let folder = tempfile::tempdir().unwrap();
            train(in_parts, ranks, &format!("{frozen} {words}"), on_host, folder.path(), 2);
            let resumed =
                train(in_parts, 2, &format!("{frozen} zero=3"), on_host, folder.path(), 4);
            assert!(resumed == expected, "{words}, state on the host: {on_host}");
        }
    }
}

#[test]
fn its_weights_can_be_saved_only_while_the_model_has_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let result = on_ranks(1, "", |_, mesh| {
        let (model, segments) = in_parts()?;
        let task = task(&model);
        let mut trainer = Segmented::new(mesh, model.clone(), segments)?;
        trainer.step(&[0, 1], &task)?;
        trainer.model()?.save(&path)?;
        let expected = values(&mut model.clone(), false);
        trainer.step(&[0, 1], &task)?;
        assert_fails(model.save(&path), "`0.bias`: the trainer holds it");
        Ok(expected)
    });
    let saved = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
    let narrow = |tensor| Vec::from_iter(elements(tensor).into_iter().map(|it| it as f32));
    let saved = Weights::from_iter(saved.iter().map(|(name, it)| (name.clone(), narrow(it))));
    assert!(saved == result.unwrap());
}

#[test]
fn a_cut_gradient_is_found_when_weights_come_and_go() {
    for words in ["zero=3", "zero=3 recompute=true"] {
        let step = on_ranks(2, words, |_, mesh| {
            let weights = seeded_weights(0, DType::F32, &Device::Cpu);
            let mut segments = Segments::new();
            segments.push(&weights, |builder| layer(1, builder))?;
            segments.push(&weights, |builder| {
                let linear = nn::linear(WIDTH, WIDTH, builder.pp("last"))?;
                Ok(move |x: Tensor, _| linear.forward(&(x.detach().sqr()? + x)?))
            })?;
            let (model, segments) = segments.finish()?;
            let task = task(&model);
            Segmented::new(mesh, model, segments)?.step(&[0, 1], &task).map(|step| step.applied)
        });
        assert_fails(step, r#"the gradient of the segment of ["last"] is cut"#);
    }
}

#[test]
fn a_builder_of_variables_is_refused() {
    let constants = seeded_weights(0, DType::F32, &Device::Cpu);
    let adapted = Lora::new(2, 4.0).unwrap().builder(constants, 0);
    for builder in [seeded(0, DType::F32).1, adapted] {
        assert_fails(Segments::new().push(&builder, |it| layer(1, it)), "is a variable already");
    }
}

#[test]
#[ignore = "system: takes a minute, and Linux's count of a process's memory"]
fn stages_and_zero_3_save_memory() {
    fn layer(index: usize, builder: VarBuilder<'_>) -> candle_core::Result<nn::Linear> {
        nn::linear_no_bias(memory::WIDTH, memory::WIDTH, builder.pp(index))
    }
    memory::stages_and_zero_3_save_memory(|mesh, is_cut| {
        let inputs = |samples: &[usize]| Ok(rows(samples, memory::WIDTH));
        let mut last = Default::default();
        // The check's copy of the weights would flatter the segments, which check one at a time.
        if is_cut {
            let weights = seeded_weights(0, DType::F32, &Device::Cpu);
            let mut segments = Segments::new().without_gradient_check();
            for index in 0..memory::LAYERS {
                segments.push(&weights, move |builder| {
                    let layer = layer(index, builder)?;
                    Ok(move |x: Tensor, _| x.apply(&layer)?.tanh())
                })?;
            }
            let (model, segments) = segments.finish()?;
            let task = model.task(inputs, |y: Tensor, _| y.sqr()?.mean_all());
            let mut trainer = Segmented::new(mesh, model, segments)?;
            for _ in 0..memory::STEPS {
                last = trainer.step(&memory::BATCH, &task)?.loss;
            }
            return Ok(last.sum);
        }
        let (vars, builder) = seeded(0, DType::F32);
        let layers =
            Vec::from_iter((0..memory::LAYERS).map(|it| layer(it, builder.clone()).unwrap()));
        let mut trainer = DataParallel::new(mesh, Model::new(&vars)?.without_gradient_check())?;
        for _ in 0..memory::STEPS {
            let step = trainer.step(&memory::BATCH, |model, micro| {
                let y =
                    layers.iter().try_fold(inputs(micro.samples)?, |x, it| x.apply(it)?.tanh())?;
                model.backward(micro, y.sqr()?.mean_all()?)
            });
            last = step?.loss;
        }
        Ok(last.sum)
    });
}
