//! LoRA, and the builders of variables.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{VarBuilder, VarMap};
use dist_candle::{DataParallel, Lora, nn, pretrained_variables};

use crate::common::{assert_close, elements, normal, seeded, texts, tiny_llama, variable};
use crate::llama::Llama;
use crate::suite::{assert_fails, on_ranks, values};

/// The weights of a tiny Llama, as constants.
fn pretrained() -> VarBuilder<'static> {
    let (vars, builder) = seeded(0, DType::F32);
    Llama::new(&tiny_llama(), builder).unwrap();
    let vars = vars.data().lock().unwrap();
    let tensors = HashMap::from_iter(vars.iter().map(|(name, var)| (name.clone(), var.detach())));
    VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu)
}

#[test]
fn an_adapted_layer_adds_the_scaled_product_of_its_matrices() {
    let path = "model.layers.0.mlp.up_proj";
    let lora = Lora::new(2, 6.0).unwrap();
    let layer = nn::linear_no_bias(16, 24, lora.builder(pretrained(), 0).pp(path)).unwrap();
    let x = normal(1, (3, 16));
    let plain = |weight: &Tensor| x.matmul(&weight.t().unwrap()).unwrap();
    assert_close(&layer.forward(&x).unwrap(), &plain(layer.weight()), 1e-6, "at the start");

    let up = normal(2, (24, 2));
    lora.vars().clone().set_one(format!("{path}.lora_B.weight"), &up).unwrap();
    let down = variable(lora.vars(), &format!("{path}.lora_A.weight"));
    assert!(elements(&down).iter().all(|value| value.abs() <= 0.25 && *value != 0.0));
    let merged = (layer.weight() + (up.matmul(&down).unwrap() * 3.0).unwrap()).unwrap();
    assert_close(&layer.forward(&x).unwrap(), &plain(&merged), 1e-5, "once trained");
}

#[test]
fn lora_trains_only_its_targets_to_the_same_bits_on_any_ranks() {
    let train = |ranks, targets: &[&str]| {
        on_ranks(ranks, "lr=0.01", |_, mesh| {
            let lora = Lora::new(2, 4.0)?.with_targets(targets.iter().copied());
            let net = Llama::new(&tiny_llama(), lora.builder(pretrained(), 0)).unwrap();
            let mut trainer = DataParallel::new(mesh, lora.model()?)?;
            let mut losses = Vec::new();
            for _ in 0..3 {
                let step = trainer.step(&[0, 1, 2], |model, micro| {
                    model.backward(micro, net.loss(&texts(micro.samples))?)
                });
                losses.push(step?.loss.sum);
            }
            assert!(losses[2] < losses[0] && lora.layers().len() == 14);
            assert_eq!(lora.matrices()?.len(), 6);
            Ok(values(trainer.model(), false))
        })
    };
    let targets = ["q_proj", "1.mlp.up_proj"];
    assert!(train(1, &targets).unwrap() == train(2, &targets).unwrap());
    assert_fails(train(1, &["q_proj", "proj"]), "LoRA's target `proj`: it adapts no layer");
    assert_fails(Lora::new(0, 1.0), "LoRA's rank");
    assert_fails(Lora::new(2, 4.0).unwrap().model(), "it adapts no layer");
}

#[test]
fn pretrained_variables_are_copies_and_a_missing_one_is_an_error() {
    let vars = VarMap::new();
    let builder = pretrained_variables(&vars, pretrained());
    Llama::new(&tiny_llama(), builder.clone()).unwrap();
    assert_eq!(vars.all_vars().len(), 20);
    let name = "model.embed_tokens.weight";
    assert_eq!(
        elements(&variable(&vars, name)),
        elements(&pretrained().get((32, 16), name).unwrap())
    );
    assert!(builder.get(3, "classifier.bias").unwrap_err().to_string().contains("classifier.bias"));
    assert!(builder.get(3, name).unwrap_err().to_string().contains("has the shape [32, 16]"));
}
