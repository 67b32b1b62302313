//! Files that version 1 of the format wrote. Every release must open them: never write them again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_ckpt::Checkpoint;
use dist_ckpt::ndarray::{Array, Array0, Array1, Array2, Array3, arr0};
use dist_core::state::{Placement, Restore};
use dist_core::{bf16, f16};
use serde::{Deserialize, Serialize};

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(name)
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Schedule {
    Constant,
    Warm(u32),
    Steps(u8, Vec<f32>),
    Cosine { floor: f64, table: Vec<f64> },
}

type Integers = (Vec<u8>, Vec<i8>, Vec<u16>, Vec<i16>, Vec<u32>, Vec<i32>, Vec<u64>, Vec<i64>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Everything {
    integers: Integers,
    floats: (Array1<f16>, Array1<bf16>, Array2<f32>, Array3<f64>),
    mask: Array2<bool>,
    scalar: Array0<f32>,
    empty: Array3<i16>,
    /// Named for the codec and byte order that each is stored in.
    encoded: BTreeMap<String, Vec<f32>>,
    several_chunks: Vec<u32>,
    text: (String, char),
    numbers: (i8, u64, i128, u128, f32, f64, f32, f64, f16, bf16),
    options: [Option<Option<()>>; 3],
    schedules: Vec<Schedule>,
    keyed: BTreeMap<(u8, bool), Vec<u8>>,
}

pub(crate) fn everything() -> Everything {
    fn ramp<T>(len: i32, element: impl Fn(i32) -> T) -> Vec<T> {
        (0..len).map(|index| element(index * 37 - 100)).collect()
    }
    let names = ["none", "zstd", "gzip", "zlib", "deflate"].into_iter();
    let names = names.flat_map(|codec| [format!("{codec}-little"), format!("{codec}-big")]);
    Everything {
        integers: (
            ramp(5, |x| x as u8),
            ramp(5, |x| x as i8),
            ramp(5, |x| x as u16),
            ramp(5, |x| x as i16),
            ramp(5, |x| x as u32),
            ramp(5, |x| x),
            ramp(5, |x| x as u64),
            ramp(5, i64::from),
        ),
        floats: (
            ramp(4, |x| f16::from_f32(x as f32 / 8.0)).into(),
            ramp(4, |x| bf16::from_f32(x as f32 / 8.0)).into(),
            Array::from_shape_fn((2, 3), |(i, j)| i as f32 - j as f32 / 4.0).reversed_axes(),
            Array::from_shape_fn((2, 1, 2), |(i, _, k)| (1 + i + 2 * k) as f64 / 3.0),
        ),
        mask: Array::from_shape_fn((2, 2), |(i, j)| j <= i),
        scalar: arr0(2.5),
        empty: Array::zeros((2, 0, 3)),
        encoded: names.map(|name| (name, ramp(64, |x| (x % 4) as f32))).collect(),
        several_chunks: (0..600_000).map(|index| index / 50_000 * 0x0102_0304).collect(),
        text: ("naïve \"quotes\"\n".into(), '√'),
        numbers: (
            -8,
            u64::MAX,
            i128::MIN,
            u128::MAX,
            0.1,
            1e-300,
            f32::NEG_INFINITY,
            f64::INFINITY,
            f16::from_f32(1.5),
            bf16::from_f32(-3.0),
        ),
        options: [None, Some(None), Some(Some(()))],
        schedules: vec![
            Schedule::Constant,
            Schedule::Warm(100),
            Schedule::Steps(2, vec![0.5, 0.25]),
            Schedule::Cosine { floor: 0.1, table: Vec::new() },
        ],
        keyed: [((1, true), vec![1, 2]), ((2, false), vec![3])].into(),
    }
}

#[test]
fn a_version_1_struct_opens() {
    let checkpoint = Checkpoint::open(fixture("struct.dkpt")).unwrap();
    checkpoint.verify(drop).unwrap();
    assert!(checkpoint.load::<Everything>().unwrap() == everything());
    let encoded = checkpoint.tensors().filter(|tensor| tensor.name.starts_with("encoded."));
    let names = encoded.map(|it| (it.name, format!("encoded.{}-{}", it.codec, it.byte_order)));
    assert_eq!(names.filter(|(name, stored)| name == stored).count(), 10);
}

#[test]
fn a_version_1_directory_of_three_ranks_opens() {
    let checkpoint = Checkpoint::open(fixture("run")).unwrap();
    checkpoint.verify(drop).unwrap();
    assert_eq!(checkpoint.shards().len(), 3);
    let first = |name: &str| 3_000_000 + u32::from(name.as_bytes()[0]) * 1000;
    let shapes: [(&str, &[usize]); 7] = [
        ("all", &[9, 11]),
        ("buckets", &[3, 4, 5]),
        ("empty", &[2, 0, 3]),
        ("flat", &[6]),
        ("matrix", &[7, 9]),
        ("qkv", &[7, 9]),
        ("scalar", &[]),
    ];
    for (name, shape) in shapes {
        let tensor = checkpoint.tensor::<u32>(name).unwrap();
        assert_eq!(tensor.shape(), shape);
        assert!(tensor.iter().zip(first(name)..).all(|(&got, expected)| got == expected), "{name}");
    }
    let (from, mut own) = (Restore::new(&checkpoint), [0u32; 2]);
    from.tensor("own", &[2], &Placement::PerRank(2), &mut own).unwrap();
    assert_eq!(own, [first("own") + 200, first("own") + 201]);
    assert_eq!(from.value::<u64>("step").unwrap(), 3);
}
