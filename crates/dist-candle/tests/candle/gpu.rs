//! Training on each rank's own device, in real processes. The tests named `on_a_gpu` take the feature
//! `cuda`, and the others run the same code on the CPU.

use std::collections::BTreeSet;

use candle_core::{DType, Device};
use dist_candle::nn::VarMap;
use dist_candle::{DataParallel, Group, Mesh, Model, Segmented, seeded_variables};
use dist_core::{BoxError, Result};
use serde_json::{Value, json};

use crate::common::{elements, texts, tiny_llama};
use crate::llama::Llama;
use crate::processes::{as_a_rank, report, reports};
use crate::segments::{in_parts_on, task};
use crate::suite::{batch, config, on_ranks, values};

const STEPS: u64 = 4;

/// Trains a small Llama, or for the layouts that need them, some segments.
fn train(group: &Group, orders: &Value) -> Result<Value, BoxError> {
    let device = match orders["device"].as_str() {
        Some("cpu") => Device::Cpu,
        Some("stream per thread") => Device::new_cuda(0)?,
        _ => dist_candle::device(group)?,
    };
    let mesh = Mesh::new(group, &config(orders["words"].as_str().unwrap()))?;
    let on_host = orders["host"] == true;
    let (mut model, stats) = if orders["cut"] == true {
        let (model, segments) = in_parts_on(&device)?;
        let task = task(&model);
        let mut trainer = Segmented::new(mesh, model.with_state_on_host(on_host), segments)?;
        (0..STEPS).try_for_each(|step| trainer.step(&batch(step), &task).map(drop))?;
        let stats = trainer.stats();
        (trainer.into_model()?, stats)
    } else {
        let vars = VarMap::new();
        let net = Llama::new(&tiny_llama(), seeded_variables(&vars, 0, DType::F32, &device))?;
        let mut trainer = DataParallel::new(mesh, Model::new(&vars)?.with_state_on_host(on_host))?;
        for step in 0..STEPS {
            trainer.step(&batch(step), |model, micro| {
                model.backward(micro, net.loss(&texts(micro.samples))?)
            })?;
        }
        let stats = trainer.stats();
        (trainer.into_model(), stats)
    };
    let weights = Vec::from_iter(values(&mut model, false).into_values().flatten());
    Ok(json!({"weights": weights, "downloaded": stats.bytes_from_device / STEPS}))
}

/// `device` and `backend` must give the bits of one rank on every layout, and nearly the host's.
fn trains_alike(device: &str, backend: &str) {
    if let Some((group, orders)) = as_a_rank() {
        return report(train(&group, &orders).unwrap());
    }
    let whole = [(2, "bucket-mb=0.002"), (3, "zero=1")];
    let cut = [(3, "zero=3"), (2, "stages=2")];
    for (is_cut, layouts) in [(false, whole), (true, cut)] {
        let run = |ranks, words: &str| {
            reports(
                ranks,
                json!({"device": device, "backend": backend, "words": words, "cut": is_cut}),
            )
        };
        let alone = run(1, "").remove(0);
        assert_eq!(alone["downloaded"], 128);
        for (ranks, words) in layouts {
            for rank in run(ranks, words) {
                assert!(rank["weights"] == alone["weights"], "{words}");
                // What passes between stages goes through the host on any back end.
                let has_links = backend == "nccl" && !words.contains("stages");
                assert!(!has_links || rank["downloaded"] == 128, "{words}: {}", rank["downloaded"]);
            }
        }
        // The segments have dropout, whose masks are others on the CPU.
        let reference = if is_cut { device } else { "cpu" };
        let on_host =
            reports(1, json!({"device": reference, "host": true, "words": "", "cut": is_cut}));
        let [ours, hosts] = [&alone, &on_host[0]].map(|it| it["weights"].as_array().unwrap());
        let gaps =
            ours.iter().zip(hosts).map(|(a, b)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs());
        let gap = gaps.fold(0.0, f64::max);
        assert!(gap < 1e-4, "a weight is {gap} from the host's");
    }
}

#[test]
fn candles_tensors_on_the_cpu_train_alike_on_any_layout() {
    trains_alike("cpu", "auto");
}

#[track_caller]
fn gpu() -> Device {
    Device::new_cuda_with_stream(0).expect("it needs the feature `cuda`, and a GPU")
}

#[test]
#[ignore = "gpu: run `cargo xtask test --gpu`"]
fn on_a_gpu_shards_travel_by_nccl() {
    gpu();
    trains_alike("own", "nccl");
}

#[test]
#[ignore = "gpu: run `cargo xtask test --gpu`"]
fn on_a_gpu_shards_travel_through_the_host() {
    gpu();
    trains_alike("own", "auto");
}

#[test]
#[ignore = "gpu: run `cargo xtask test --gpu`"]
fn on_a_gpu_transfers_wait_for_a_stream_per_thread() {
    gpu();
    trains_alike("stream per thread", "auto");
}

#[test]
#[ignore = "gpu: run `cargo xtask test --gpu`"]
fn on_a_gpu_candles_dropout_differs_between_micro_batches_and_repeats_between_runs() {
    let masks = || {
        let result = on_ranks(1, "micro-batch=1", |_, mesh| {
            let vars = VarMap::new();
            let weight = seeded_variables(&vars, 0, DType::F32, &gpu()).get(200, "w").unwrap();
            let mut masks = BTreeSet::new();
            DataParallel::new(mesh, Model::new(&vars)?)?.step(&[0, 1, 2], |model, micro| {
                let mask = elements(&candle_nn::ops::dropout(&weight.ones_like()?, 0.5)?);
                masks.insert(Vec::from_iter(mask.iter().map(|&it| it as u8)));
                model.backward(micro, weight.sum_all()?)
            })?;
            Ok(masks)
        });
        result.unwrap()
    };
    assert!(masks().len() == 3 && masks() == masks());
}
