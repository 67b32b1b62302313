//! Safetensors, against its reference crate.

use std::collections::{BTreeMap, HashMap};

use dist_ckpt::ndarray::{Array2, ArrayD, array};
use dist_ckpt::{ByteOrder, Checkpoint, Codec, Encoding, SaveOptions, load};
use dist_core::state::{Placement, Snapshot};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::{Scratch, assert_refused};

fn contents(file: &[u8]) -> BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)> {
    let tensors = SafeTensors::deserialize(file).unwrap().tensors().into_iter();
    tensors.map(|(name, it)| (name, (it.dtype(), it.shape().into(), it.data().into()))).collect()
}

#[test]
fn every_element_type_goes_in_and_comes_out_under_every_encoding() {
    use Dtype::*;
    let types = [
        BOOL,
        F4,
        F6_E2M3,
        F6_E3M2,
        U8,
        I8,
        F8_E5M2,
        F8_E4M3,
        F8_E8M0,
        F8_E4M3FNUZ,
        F8_E5M2FNUZ,
        I16,
        U16,
        F16,
        BF16,
        I32,
        U32,
        F32,
        C64,
        F64,
        I64,
        U64,
    ];
    let data: Vec<u8> = (0..4000).map(|index| index as u8 % 24).collect();
    let shapes: [&[usize]; 3] = [&[25, 12], &[2, 0, 3], &[]];
    let tensors = types.into_iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape)));
    let tensors = tensors.filter_map(|(dtype, shape)| {
        let bits = shape.iter().product::<usize>() * dtype.bitsize();
        let view = TensorView::new(dtype, shape.into(), &data[..bits / 8]);
        Some((format!("{dtype}{shape:?}"), view.ok()?))
    });
    let metadata = HashMap::from([("format".into(), "pt".into()), ("n".into(), "1".into())]);
    let original = safetensors::serialize(tensors, Some(metadata.clone())).unwrap();
    assert_eq!(contents(&original).len(), 22 * 3 - 3, "a scalar of 4 or 6 bits is no whole byte");

    let scratch = Scratch::new();
    let source = Checkpoint::open(scratch.write("in.safetensors", &original)).unwrap();
    let (middle, end) = (scratch.path("a.dkpt"), scratch.path("out.safetensors"));
    for &codec in Codec::ALL {
        for order in [ByteOrder::Little, ByteOrder::Big] {
            let encoding = Encoding::new(codec).with_byte_order(order);
            SaveOptions::new().with_encoding(move |_| encoding).convert(&source, &middle).unwrap();
            SaveOptions::new().convert(&Checkpoint::open(&middle).unwrap(), &end).unwrap();
            let written = std::fs::read(&end).unwrap();
            assert!(contents(&written) == contents(&original), "{encoding:?}");
            let (header_bytes, header) = SafeTensors::read_metadata(&written).unwrap();
            assert_eq!(header.metadata(), &Some(metadata.clone()));
            for tensor in header.tensors().into_values() {
                let start = 8 + header_bytes + tensor.data_offsets.0;
                assert!(start.is_multiple_of(tensor.dtype.bitsize().div_ceil(8)));
            }
        }
    }
    assert_refused(source.tensor::<u8>("F8_E4M3[]"), "expected u8, got f8_e4m3");
    assert_refused(source.tensor::<bool>("BOOL[25, 12]"), "neither 0 nor 1");
}

fn model() -> Snapshot<'static> {
    let mut snapshot = Snapshot::default();
    for layer in 0..11 {
        let weight = vec![layer as f32, 0.5, -1.0, 2.0];
        snapshot
            .tensor(&format!("h.{layer}.weight"), &[2, 2], Placement::Replicated, weight)
            .unwrap();
    }
    snapshot.value("format", "pt").unwrap();
    snapshot.value("betas", &[0.9, 0.95]).unwrap();
    snapshot
}

#[test]
fn a_file_with_no_tree_loads_into_a_struct_or_a_map_by_its_names() {
    #[derive(Deserialize)]
    struct Block {
        weight: Array2<f32>,
        bias: Option<Vec<f32>>,
    }
    #[derive(Deserialize)]
    struct Model {
        h: Vec<Block>,
        format: String,
        betas: (f64, f64),
    }
    let scratch = Scratch::new();
    for path in [scratch.path("a.dkpt"), scratch.path("a.safetensors")] {
        SaveOptions::new().save_snapshot(&path, &model()).unwrap();
        let Model { h, format, betas } = load(&path).unwrap();
        assert_eq!((h.len(), format.as_str(), betas), (11, "pt", (0.9, 0.95)));
        assert_eq!((&h[10].weight, &h[10].bias), (&array![[10.0, 0.5], [-1.0, 2.0]], &None));
        let map: BTreeMap<String, ArrayD<f32>> = load(&path).unwrap();
        assert_eq!((map.len(), map["h.2.weight"][[0, 0]]), (11, 2.0));
    }
}

#[test]
fn a_sharded_index_lists_every_tensor_in_the_file_that_has_it() {
    let scratch = Scratch::new();
    let (path, options) = (scratch.path("model.safetensors.index.json"), SaveOptions::new());
    options.clone().with_max_shard_bytes(64).save_snapshot(&path, &model()).unwrap();
    let index: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert_eq!(index["metadata"]["total_size"], 11 * 16);
    let mut found = 0;
    for name in (1..=3).map(|number| format!("model-{number:05}-of-00003.safetensors")) {
        let tensors = contents(&std::fs::read(scratch.path(&name)).unwrap());
        assert!(tensors.keys().all(|tensor| index["weight_map"][tensor] == name));
        found += tensors.len();
    }
    assert_eq!(found, 11);
    let opened = Checkpoint::open(scratch.path("")).unwrap();
    assert_eq!(opened.tensor::<f32>("h.9.weight").unwrap()[[0, 0]], 9.0);
    assert_refused(options.save_snapshot(&path, &model()), "cannot be replaced at once");
}

#[test]
fn what_safetensors_cannot_hold_is_refused() {
    let scratch = Scratch::new();
    let path = scratch.path("a.safetensors");
    let compressed = SaveOptions::new().with_encoding(|_| Encoding::new(Codec::Zstd));
    assert_refused(compressed.save_snapshot(&path, &model()), "always uncompressed");
    let reserved = BTreeMap::from([("__metadata__", vec![1u8])]);
    assert_refused(dist_ckpt::save(&path, &reserved), "`__metadata__` is taken");
    assert!(!path.exists());
}
