//! The examples' pretrained models against `transformers` and PEFT.

use std::path::Path;
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use dist_candle::{
    DataParallel, Lora, Mesh, Model, Options, Step, WholeBatchLoss, pretrained_variables,
};
use dist_comm::run_ranks;
use dist_core::Result;
use dist_hf::{Adapter, AdapterConfig, Base, Tokenizer};
use serde_json::{Value, json};

use crate::bert::{Bert, in_batch_loss};
use crate::common::{normal, showing_gradients};
use crate::llama::Llama;
use crate::pretrained::Pretrained;

/// Runs `gradients_peer.py`, which fails unless PyTorch agrees.
fn ask_pytorch(question: &Value) {
    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let mut python = Command::new("timeout");
    python.arg("900").arg(Path::new(&peers).join("hf/bin/python"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/gradients_peer.py"));
    let output = python.arg(question.to_string()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    print!("{}", String::from_utf8_lossy(&output.stdout));
}

/// Widened once, since that is slow in a build for tests.
fn weights(pretrained: &Pretrained) -> VarBuilder<'static> {
    let stored =
        candle_core::safetensors::load(pretrained.folder.join("model.safetensors"), &Device::Cpu);
    let widen = |(name, tensor): (String, Tensor)| (name, tensor.to_dtype(DType::F32).unwrap());
    VarBuilder::from_tensors(
        stored.unwrap().into_iter().map(widen).collect(),
        DType::F32,
        &Device::Cpu,
    )
}

/// Takes one step on one, two and three ranks, which must all give the same gradient. Leaves that in
/// `file`, and returns the loss.
fn same_on_any_ranks(file: &Path, step: impl Fn(Mesh, &VarMap) -> Result<Step> + Sync) -> f64 {
    let run = |ranks| {
        let losses = run_ranks(ranks, &Options::default(), |group| -> Result<_> {
            let vars = VarMap::new();
            let loss = step(Mesh::new(&group, &showing_gradients(1))?, &vars)?.loss;
            if group.rank() + 1 == ranks {
                vars.save(file).unwrap();
            }
            Ok(loss.sum / loss.weight)
        });
        (losses.unwrap()[0], std::fs::read(file).unwrap())
    };
    let alone = run(1);
    assert!(run(2) == alone && run(3) == alone, "the bits depend on the ranks");
    alone.0
}

#[test]
#[ignore = "system: needs Python with transformers and PEFT in $DISTKIT_PEERS, and SmolLM2"]
fn smollm2_has_pytorchs_gradients_on_any_ranks_and_peft_loads_its_adapter() {
    let pretrained = Pretrained::fetch("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let tokenizer = Tokenizer::open(&pretrained.folder).unwrap();
    let config = pretrained.config().unwrap();
    let weights = weights(&pretrained);
    let samples = [
        "The cat sat on the mat.",
        "Two and two make four",
        "Rust has no garbage collector, they say",
    ]
    .map(|text| {
        let tokens = tokenizer.encode(text).unwrap();
        let has_loss = Vec::from_iter((0..tokens.len()).map(|at| at >= 2));
        (tokens, has_loss)
    });
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("gradients.safetensors");
    let loss = same_on_any_ranks(&file, |mesh, vars| {
        let net = Llama::new(&config, pretrained_variables(vars, weights.clone())).unwrap();
        // The check would take longer than all the rest, and PyTorch is a stricter one.
        let mut trainer = DataParallel::new(mesh, Model::new(vars)?.without_gradient_check())?;
        trainer.step(&[0, 1, 2], |model, micro| {
            model.backward(micro, net.loss(&samples[micro.positions.clone()])?)
        })
    });

    let lora = Lora::new(2, 6.0).unwrap();
    let net = Llama::new(&config, lora.builder(weights, 0)).unwrap();
    for (name, var) in
        lora.vars().data().lock().unwrap().iter().filter(|it| it.0.contains("lora_B"))
    {
        var.set(&(normal(name.len() as u64, var.shape()) * 0.02).unwrap()).unwrap();
    }
    let matrices = lora.matrices().unwrap();
    let matrices = Vec::from_iter(matrices.iter().map(|(name, matrix)| (name.clone(), matrix)));
    let adapter = folder.path().join("adapter");
    let settings = AdapterConfig::new(Base::default(), 2, 6.0);
    Adapter::write(&adapter, &settings, &matrices, &lora.layers(), 0).unwrap();
    let adapted_loss: f32 = net.loss(&samples).unwrap().0.to_scalar().unwrap();
    assert!((f64::from(adapted_loss) - loss).abs() > 0.01);

    ask_pytorch(&json!({
        "model": pretrained.folder, "samples": samples, "loss": loss, "gradients": file,
        "adapter": adapter, "adapted_loss": adapted_loss,
    }));
}

#[test]
#[ignore = "system: needs Python with transformers in $DISTKIT_PEERS, and all-MiniLM-L6-v2"]
fn minilm_has_pytorchs_gradients_for_the_whole_batch_on_any_ranks() {
    let pretrained = Pretrained::fetch("sentence-transformers/all-MiniLM-L6-v2").unwrap();
    let tokenizer = Tokenizer::open(&pretrained.folder).unwrap();
    let config = pretrained.config().unwrap();
    let weights = weights(&pretrained);
    let texts = [
        ["a cat", "The dog barked twice."],
        ["a dog", "Cats purr"],
        ["pets at home", "A fish"],
        ["animals", "birds sing"],
    ];
    let pairs = texts.map(|pair| pair.map(|text| tokenizer.encode_prompt(text).unwrap()));
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("gradients.safetensors");
    let loss = same_on_any_ranks(&file, |mesh, vars| {
        let bert = Bert::new(&config, pretrained_variables(vars, weights.clone())).unwrap();
        let encode = |rows: &[usize]| {
            let texts = pairs[rows[0]].each_ref().map(Vec::as_slice);
            Ok(bert.encode(&texts, false)?.unsqueeze(0)?)
        };
        let mut trainer = DataParallel::new(mesh, Model::new(vars)?.without_gradient_check())?;
        trainer.step_on_whole_batch(&[0, 1, 2, 3], encode, |all| Ok(in_batch_loss(all)?))
    });
    ask_pytorch(
        &json!({"model": pretrained.folder, "pairs": texts, "loss": loss, "gradients": file}),
    );
}
