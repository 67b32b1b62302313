//! A user's own types, through serde.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use dist_ckpt::ndarray::{Array, Array1, Array2, ArrayD, Axis, Slice, array, s};
use dist_ckpt::{ByteOrder, Checkpoint, Codec, Directory, Encoding, SaveOptions, load, save};
use dist_core::{Element, RandomKey, bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::fixture::{Everything, everything};
use crate::{Scratch, assert_refused};

fn names(path: &std::path::Path) -> Vec<String> {
    Checkpoint::open(path).unwrap().tensors().map(|tensor| tensor.name.to_owned()).collect()
}

#[test]
fn every_kind_of_field_round_trips_in_every_format() {
    let scratch = Scratch::new();
    for name in ["a.dkpt", "a.safetensors", "a.safetensors.index.json"] {
        SaveOptions::new()
            .with_max_shard_bytes(500)
            .save(scratch.path(name), &everything())
            .unwrap();
        assert!(load::<Everything>(scratch.path(name)).unwrap() == everything(), "{name}");
    }
}

#[test]
fn arrays_and_vectors_become_tensors_named_by_their_paths() {
    let scratch = Scratch::new();
    let (path, matrix) = (scratch.path("a"), array![[1.0f32, 2.0], [3.0, 4.0]]);
    let nested = HashMap::from([(7, [Some(Box::<[u8]>::from([1]))])]);
    let views = (matrix.t(), &matrix, matrix.to_shared(), matrix.broadcast((3, 2, 2)).unwrap());
    save(&path, &(views, nested, &[1i8, 2][..], vec![3usize], array![4usize])).unwrap();
    assert_eq!(names(&path), ["0.0", "0.1", "0.2", "0.3", "1.7.0", "2"]);
    let checkpoint = Checkpoint::open(&path).unwrap();
    assert_eq!(checkpoint.tensor::<f32>("0.0").unwrap(), matrix.t().into_dyn());
    assert_eq!(checkpoint.tensor::<f32>("0.3").unwrap(), matrix.broadcast(vec![3, 2, 2]).unwrap());
    type Ignored = serde::de::IgnoredAny;
    let (.., sizes): (Ignored, Ignored, Ignored, Ignored, Array1<usize>) = load(&path).unwrap();
    assert_eq!(sizes, array![4]);
}

#[test]
fn paths_that_read_alike_and_one_tensor_under_two_names_round_trip() {
    type Nested = BTreeMap<String, BTreeMap<String, Vec<u8>>>;
    let entry =
        |outer: &str, inner: &str, value| (outer.into(), [(inner.into(), vec![value])].into());
    let nested: Nested = [entry("a", "b.c", 1), entry("a.b", "c", 2), entry("", "", 3)].into();
    let (scratch, tied) = (Scratch::new(), array![1u16, 2]);
    for path in [scratch.path("a.dkpt"), scratch.path("a.safetensors")] {
        save(&path, &(&nested, &tied, &tied)).unwrap();
        assert_eq!(load(&path).ok(), Some((nested.clone(), tied.clone(), tied.clone())));
        save(&path, &()).unwrap();
        assert!(names(&path).is_empty() && load::<()>(&path).is_ok());
    }
}

#[test]
fn a_long_text_and_many_small_tensors_round_trip() {
    let (scratch, text) = (Scratch::new(), "é√\"\n".repeat(40_000));
    let tensors: Vec<Vec<u16>> =
        (0..5000).map(|number| vec![number; usize::from(number % 3)]).collect();
    save(scratch.path("a"), &(&text, &tensors)).unwrap();
    assert!(load(scratch.path("a")).ok() == Some((text, tensors)));
}

#[test]
fn serde_attributes_work() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Layer {
        Dense { weight: Array2<bf16>, bias: Option<Vec<f32>>, scale: f16 },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Model {
        #[serde(flatten)]
        layer: Layer,
        #[serde(rename = "history", default, skip_serializing_if = "VecDeque::is_empty")]
        losses: VecDeque<f32>,
    }
    let weight = array![[bf16::ONE, bf16::MAX]];
    let layer = Layer::Dense { weight, bias: Some(vec![0.5]), scale: f16::PI };
    let (scratch, model) = (Scratch::new(), Model { layer, losses: [2.0, 1.0].into() });
    save(scratch.path("a"), &model).unwrap();
    assert_eq!(load::<Model>(scratch.path("a")).unwrap(), model);
}

#[test]
fn the_bits_of_nan_and_negative_zero_survive() {
    let (scratch, nan) = (Scratch::new(), f32::from_bits(0x7fa0_1234));
    save(scratch.path("a"), &(nan, -0.0f64, array![nan])).unwrap();
    let (scalar, zero, array): (f32, f64, Array1<f32>) = load(scratch.path("a")).unwrap();
    assert_eq!([scalar, array[0]].map(f32::to_bits), [0x7fa0_1234; 2]);
    assert_eq!(zero.to_bits(), 1 << 63);
}

#[test]
fn loading_as_the_wrong_type_names_the_field() {
    #[derive(Serialize, Deserialize)]
    struct Outer<T> {
        layers: [Inner<T>; 1],
    }
    #[derive(Serialize, Deserialize)]
    struct Inner<T> {
        weight: T,
    }
    fn reload<T: DeserializeOwned>(weight: impl Serialize) -> dist_ckpt::Result<Outer<T>> {
        let scratch = Scratch::new();
        save(scratch.path("a"), &Outer { layers: [Inner { weight }] })?;
        load(scratch.path("a"))
    }
    let halves = vec![f16::ONE];
    assert_refused(reload::<Vec<f32>>(&halves), "`layers.0.weight`: expected f32, got f16");
    assert_refused(reload::<Array1<bf16>>(&halves), "expected bf16, got f16");
    assert_refused(reload::<VecDeque<f32>>(&halves), "at `layers.0.weight.0`");
    assert_refused(reload::<f32>(f16::ONE), "at `layers.0.weight`");
    assert_refused(reload::<bf16>(f16::ONE), "no bf16");
    assert_refused(
        reload::<Array1<u8>>(array![[1u8]]),
        "`layers.0.weight.dim`: expected 1 items, got 2",
    );
    assert_refused(reload::<Inner<u8>>(BTreeMap::from([("bias", 1)])), "missing field `weight`");
}

#[test]
fn a_value_that_cannot_be_saved_leaves_the_old_file() {
    let scratch = Scratch::new();
    let path = scratch.path("a");
    save(&path, &1).unwrap();
    let deep = (0..200).fold(serde_json::json!(0), |inner, _| serde_json::json!([inner]));
    assert_refused(save(&path, &deep), "nests more than 120");
    assert_refused(save(&path, &[ArrayD::<u8>::zeros(vec![1; 33])]), "`0`: it has 33 axes");
    assert_refused(save(scratch.path(""), &1), "a folder");
    assert_refused(save(scratch.path("missing/a"), &1), "missing/a: No such file");
    assert_eq!(load::<u8>(&path).unwrap(), 1);
    assert_eq!(std::fs::read_dir(scratch.path("")).unwrap().count(), 1);
}

#[test]
fn levels_shrink_the_file_and_threads_leave_it_the_same() {
    let (scratch, key) = (Scratch::new(), RandomKey::new(1));
    let words: Vec<u32> =
        (0..600_000).map(|at| key.below(at / 3, 50) as u32 * 0x0101_0101).collect();
    let file = |encoding: Encoding, threads| {
        let options = SaveOptions::new().with_encoding(move |_| encoding).with_threads(threads);
        options.save(scratch.path("a"), &words).unwrap();
        assert!(load::<Vec<u32>>(scratch.path("a")).unwrap() == words);
        std::fs::read(scratch.path("a")).unwrap()
    };
    for (codec, low, high) in [(Codec::Zstd, -7, 5), (Codec::Zlib, 1, 6)] {
        let [low, high] = [low, high].map(|level| Encoding::new(codec).with_level(level).unwrap());
        assert!(file(high, 1).len() < file(low, 1).len());
        assert!(file(low, 1) == file(low, 5));
    }
    let big_endian = file(Encoding::default().with_byte_order(ByteOrder::Big), 2);
    assert_eq!(big_endian[48..52], words[0].to_be_bytes());
    assert_refused(Encoding::new(Codec::Gzip).with_level(10), "expected 0 to 9");
    assert_refused(Encoding::default().with_level(1), "no levels");
}

#[test]
fn progress_rises_from_nothing_to_the_total() {
    let (scratch, seen) = (Scratch::new(), Arc::new(Mutex::new(Vec::new())));
    let record = seen.clone();
    let options =
        SaveOptions::new().with_progress(move |progress| record.lock().unwrap().push(progress));
    options.save(scratch.path("a"), &(vec![1u8; 9 << 20], array![[1.0f64]])).unwrap();
    let mut verified = Vec::new();
    Checkpoint::open(scratch.path("a"))
        .unwrap()
        .verify(|progress| verified.push(progress))
        .unwrap();
    assert!(seen.lock().unwrap().len() > 3);
    for reports in [seen.lock().unwrap().clone(), verified] {
        let total = (9 << 20) + 8;
        assert!(
            reports.iter().all(|it| it.total == total) && reports.is_sorted_by_key(|it| it.done)
        );
        assert_eq!((reports[0].done, reports[reports.len() - 1].done), (0, total));
    }
}

#[test]
fn a_large_tensor_is_saved_in_the_background_converted_and_sliced() {
    let scratch = Scratch::new();
    let matrix = Array::from_shape_fn((3001, 5900), |(row, column)| (row * 7919 + column) as u32);
    let mut directory = Directory::new(scratch.path("run"));
    directory.save_struct_in_background(1, &(vec![1u8; 3], &matrix)).unwrap();
    directory.wait().unwrap();
    let options = SaveOptions::new().with_encoding(|_| Encoding::new(Codec::Zstd));
    options.convert(&Checkpoint::open(scratch.path("run")).unwrap(), scratch.path("a")).unwrap();
    let checkpoint = Checkpoint::open(scratch.path("a")).unwrap();
    assert!(checkpoint.tensor::<u32>("1").unwrap() == matrix.view().into_dyn());
    let slice = checkpoint.slice::<u32>("1", &[5..2999, 1000..2500]).unwrap();
    assert!(slice == matrix.slice(s![5..2999, 1000..2500]).into_dyn());
    assert_refused(checkpoint.slice::<u32>("1", &[0..1, 0..5901]), "not inside [3001, 5900]");
    assert_refused(checkpoint.tensor::<u32>("2"), "has none");
}

#[test]
fn saving_over_a_mapped_or_open_file_damages_neither() {
    let scratch = Scratch::new();
    let weights: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
    for path in [scratch.path("a.dkpt"), scratch.path("a.safetensors")] {
        save(&path, &weights).unwrap();
        let (before, opened) = (std::fs::read(&path).unwrap(), Checkpoint::open(&path).unwrap());
        // SAFETY: only this test has the file, and that it is never written in place is the point.
        let mapped = unsafe { memmap2::Mmap::map(&std::fs::File::open(&path).unwrap()) }.unwrap();
        save(&path, &mapped[1000..]).unwrap();
        assert!(mapped[..] == before && load::<Vec<u8>>(&path).unwrap() == before[1000..]);
        SaveOptions::new().convert(&opened, &path).unwrap();
        assert!(load::<Vec<u8>>(&path).unwrap() == weights);
    }
}

/// Random bits of `T`, permuted, reversed and strided, come back bit for bit.
fn strided_round_trip<T>(axes: &[(usize, isize)], seed: u64, encoding: Encoding)
where
    T: Element + Serialize + DeserializeOwned,
{
    let shape: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
    let mut array = ArrayD::<T>::default(shape);
    let mask = if size_of::<T>() == 1 || seed.is_multiple_of(2) { 1 } else { 0xff };
    T::fill_bytes(array.as_slice_mut().unwrap(), |bytes| {
        (0..).zip(bytes).for_each(|(at, byte)| *byte = RandomKey::new(seed).bits(at) as u8 & mask);
        Ok(())
    })
    .unwrap();
    let mut view = array.view();
    for (axis, &(_, step)) in axes.iter().enumerate() {
        view.slice_axis_inplace(Axis(axis), Slice::new(0, None, step));
        view.swap_axes(axis, RandomKey::new(seed).below(axis as u64, axis as u64 + 1) as usize);
    }
    let (scratch, flat) = (Scratch::new(), view.iter().copied().collect::<Vec<T>>());
    SaveOptions::new()
        .with_encoding(move |_| encoding)
        .save(scratch.path("a"), &(&view, &flat))
        .unwrap();
    let (loaded, vector): (ArrayD<T>, Vec<T>) = load(scratch.path("a")).unwrap();
    assert_eq!((loaded.shape(), names(&scratch.path("a")).len()), (view.shape(), 2));
    for values in [loaded.as_slice().unwrap(), &vector] {
        assert_eq!(bytemuck::cast_slice::<T, u8>(values), bytemuck::cast_slice::<T, u8>(&flat));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf(i64, f64, String),
    Tensor(Vec<i16>),
    Maybe(Option<Box<Tree>>),
    List(Vec<Tree>),
    Table { entries: BTreeMap<String, Tree> },
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaves = prop_oneof![
        any::<(i64, f64, String)>().prop_map(|(whole, real, text)| Tree::Leaf(whole, real, text)),
        any::<Vec<i16>>().prop_map(Tree::Tensor),
    ];
    leaves.prop_recursive(5, 40, 4, |inner| {
        let entries = prop::collection::btree_map("[a.#0\"]{0,3}", inner.clone(), 0..4);
        prop_oneof![
            prop::option::of(inner.clone().prop_map(Box::new)).prop_map(Tree::Maybe),
            prop::collection::vec(inner, 0..4).prop_map(Tree::List),
            entries.prop_map(|entries| Tree::Table { entries }),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_type_strides_and_encoding_round_trip(
        round_trip in prop::sample::select(vec![
            strided_round_trip::<bool> as fn(&[(usize, isize)], u64, Encoding),
            strided_round_trip::<u8>, strided_round_trip::<i8>, strided_round_trip::<u16>,
            strided_round_trip::<i16>, strided_round_trip::<u32>, strided_round_trip::<i32>,
            strided_round_trip::<u64>, strided_round_trip::<i64>, strided_round_trip::<f16>,
            strided_round_trip::<bf16>, strided_round_trip::<f32>, strided_round_trip::<f64>,
        ]),
        axes in prop::collection::vec((0..14usize, prop::sample::select(vec![1, 1, -1, 2, -3])), 0..5),
        seed: u64,
        codec in prop::sample::select(Codec::ALL),
        order in prop::sample::select(vec![ByteOrder::Little, ByteOrder::Big, ByteOrder::NATIVE]),
    ) {
        round_trip(&axes, seed, Encoding::new(codec).with_byte_order(order));
    }

    #[test]
    fn any_nesting_round_trips(tree in trees(), name in "a\\.(dkpt|safetensors)") {
        let scratch = Scratch::new();
        save(scratch.path(&name), &tree).unwrap();
        prop_assert_eq!(load::<Tree>(scratch.path(&name)).unwrap(), tree);
    }
}
