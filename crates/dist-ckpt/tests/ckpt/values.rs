//! Small values come back exactly, from a `State` and from a struct, through every format.

use std::collections::BTreeMap;
use std::fmt::Debug;

use dist_ckpt::{Checkpoint, SaveOptions, load, save};
use dist_core::state::{Restore, Snapshot};
use dist_core::{bf16, f16};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Scratch, assert_refused};

const INFINITY: f64 = f64::INFINITY;

#[derive(Serialize, Deserialize)]
struct Holder<T> {
    held: T,
}

/// What each way to save and load makes of `value`.
fn round_trips<T: Serialize + DeserializeOwned>(value: &T) -> Vec<T> {
    let scratch = Scratch::new();
    let mut snapshot = Snapshot::default();
    snapshot.value("held", value).unwrap();
    let mut loaded = vec![Restore::new(&snapshot).value("held").unwrap()];
    for path in [scratch.path("a.dkpt"), scratch.path("a.safetensors")] {
        SaveOptions::new().save_snapshot(&path, &snapshot).unwrap();
        loaded.push(Restore::new(&Checkpoint::open(&path).unwrap()).value("held").unwrap());
        loaded.push(load::<Holder<T>>(&path).unwrap().held);
        save(&path, value).unwrap();
        loaded.push(load(&path).unwrap());
    }
    loaded
}

/// Compares the `Debug` text, in which NaN equals itself and the two zeros differ.
#[track_caller]
fn assert_comes_back<T: Debug + Serialize + DeserializeOwned>(value: T) {
    for loaded in round_trips(&value) {
        assert_eq!(format!("{loaded:?}"), format!("{value:?}"));
    }
}

#[test]
fn floats_come_back_bit_for_bit() {
    let payload = f64::from_bits(0xfff0_0000_0000_1234);
    for wide in [INFINITY, -INFINITY, f64::NAN, payload, -0.0, 5e-324, f64::MAX] {
        for loaded in round_trips(&(wide, Some(wide))) {
            assert_eq!(loaded.0.to_bits(), wide.to_bits());
            assert_eq!(loaded.1.map(f64::to_bits), Some(wide.to_bits()));
        }
    }
    for narrow in [f32::INFINITY, f32::NEG_INFINITY, f32::from_bits(0x7fa0_1234), 0.1] {
        assert!(round_trips(&narrow).iter().all(|loaded| loaded.to_bits() == narrow.to_bits()));
    }
    assert_comes_back((f16::INFINITY, bf16::NEG_INFINITY));
    assert_comes_back((f16::PI, bf16::MAX, INFINITY));
}

#[test]
fn options_wide_integers_and_any_key_come_back() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Marker;
    #[derive(Debug, Serialize, Deserialize)]
    struct Wrapped(Option<u8>);
    assert_comes_back([None, Some(None), Some(Some(None)), Some(Some(Some(1u8)))]);
    assert_comes_back(Some(()));
    assert_comes_back(Some(Marker));
    assert_comes_back(Some(Wrapped(None)));
    assert_comes_back((u128::MAX, i128::MIN, 7u128, -7i128));
    assert_comes_back(BTreeMap::from([((1u8, 'a'), 0.5), ((2, 'b'), 1.5)]));
    assert_comes_back(BTreeMap::from([(None, 1u8), (Some("a".to_owned()), 2)]));
    assert_comes_back(BTreeMap::from([(-3i32, true), (4, false)]));
    assert_comes_back(BTreeMap::from([("distkit.tree".to_owned(), vec!["seq".to_owned()])]));
    assert_comes_back((std::ffi::CString::new("bytes").unwrap(), std::net::Ipv4Addr::LOCALHOST));
}

#[test]
fn enums_of_every_tagging_and_flattened_fields_come_back() {
    #[derive(Debug, Serialize, Deserialize)]
    enum External {
        Unit,
        Newtype(Option<f32>),
        Tuple(f64, u8),
        Struct { best: f64 },
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(f32),
        ByStep(BTreeMap<u64, Option<Option<f64>>>),
        Other(External),
        Text(String),
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Internal {
        Plateau { best: Option<f64>, seen: Vec<f32> },
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(tag = "kind", content = "of")]
    enum Adjacent {
        Unit,
        Bound(f64),
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct Flattened<T> {
        step: u64,
        #[serde(flatten)]
        rest: T,
    }
    let variants = || {
        let newtype = External::Newtype(Some(f32::NAN));
        [
            External::Unit,
            newtype,
            External::Tuple(-INFINITY, 1),
            External::Struct { best: INFINITY },
        ]
    };
    assert_comes_back(variants());
    assert_comes_back(variants().map(Untagged::Other));
    assert_comes_back([Untagged::Text("inf".into()), Untagged::Number(f32::INFINITY)]);
    assert_comes_back(Untagged::ByStep([(10, None), (20, Some(Some(0.5)))].into()));
    assert_comes_back(Untagged::ByStep([(10, Some(None))].into()));
    // Its shortest digits, read as an f64 and then narrowed, give the neighbouring f32.
    assert_comes_back(Untagged::Number(7.038_531e-26));
    assert_comes_back([Adjacent::Unit, Adjacent::Bound(-INFINITY)]);
    let rest = Internal::Plateau { best: Some(INFINITY), seen: vec![f32::NAN, 0.1] };
    assert_comes_back(Flattened { step: 3, rest });
    assert_comes_back(Flattened { step: 3, rest: BTreeMap::from([(5u32, INFINITY)]) });
}

#[test]
fn what_could_not_be_loaded_is_refused_at_the_save() {
    #[derive(Serialize)]
    struct Flattened<T> {
        step: u64,
        #[serde(flatten)]
        rest: T,
    }
    #[derive(Serialize)]
    #[serde(tag = "held")]
    enum Tagged {
        Variant(Holder<u8>),
    }
    #[track_caller]
    fn assert_unsavable(value: impl Serialize, expected: &str) {
        assert_refused(Snapshot::default().value("held", &value).map_err(Into::into), expected);
        assert_refused(save(Scratch::new().path("a"), &value), expected);
    }
    let deep = (0..200).fold(serde_json::json!(0), |inner, _| serde_json::json!([inner]));
    assert_unsavable(deep, "nests more than 120");
    assert_unsavable(Flattened { step: 1, rest: BTreeMap::from([("step", 2)]) }, "`step` twice");
    assert_unsavable(Tagged::Variant(Holder { held: 1 }), "`held` twice");
    assert_unsavable(Flattened { step: 1, rest: BTreeMap::from([((1, 2), 3)]) }, "flattened");
}

#[test]
fn the_deepest_value_that_is_saved_comes_back() {
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Nest {
        Leaf(f64),
        Inner(Vec<Nest>),
    }
    assert_comes_back((0..120).fold(Nest::Leaf(INFINITY), |inner, _| Nest::Inner(vec![inner])));
}

#[test]
fn a_null_that_the_first_release_wrote_for_a_float_loads_as_infinity() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Best {
        loss: f64,
        by_step: BTreeMap<u32, f32>,
        last: Option<f64>,
    }
    let text = r#"{"loss":null,"by_step":{"10":null,"20":0.1},"last":null}"#;
    let header = serde_json::json!({ "__metadata__": { "distkit.json.held": text } }).to_string();
    let scratch = Scratch::new();
    let length = (header.len() as u64).to_le_bytes();
    let path = scratch.write("old.safetensors", [&length, header.as_bytes()].concat());
    let by_step = [(10, f32::INFINITY), (20, 0.1)].into();
    let loaded: Best = Restore::new(&Checkpoint::open(&path).unwrap()).value("held").unwrap();
    assert_eq!(loaded, Best { loss: INFINITY, by_step, last: None });

    // A `None` that is saved today is never taken for one of those.
    let mut snapshot = Snapshot::default();
    snapshot.value("held", &None::<f64>).unwrap();
    assert!(Restore::new(&snapshot).value::<f64>("held").is_err());
}
