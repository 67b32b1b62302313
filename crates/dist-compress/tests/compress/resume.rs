use std::ops::Range;

use dist_comm::Group;
use dist_compress::CompressedSum;
use dist_core::state::{Placement, Restore, Snapshot, Source, TensorInfo};
use dist_core::{Result, State};

use crate::ranks::{TENSORS, added, bucket, gradient, on_ranks, residual};
use crate::{SETTINGS, codec, distance};

/// The snapshots of all ranks, read as one checkpoint.
struct Checkpoint<'a>(Vec<Snapshot<'a>>);

impl<'a> Checkpoint<'a> {
    fn of(buckets: &'a [CompressedSum]) -> Self {
        Self(buckets.iter().map(|bucket| Snapshot::of(bucket).unwrap()).collect())
    }
}

impl Source for Checkpoint<'_> {
    fn value(&self, name: &str) -> Result<Option<String>> {
        Source::value(&self.0[0], name)
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        let copies = self.0.iter().filter_map(|snapshot| snapshot.describe(name).unwrap());
        Ok(copies.reduce(|all, copy| {
            TensorInfo::new(all.dtype, all.shape, [all.ranks, copy.ranks].concat())
        }))
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        let rank = if let Placement::PerRank(rank) = placement { *rank } else { 0 };
        self.0[rank].read(name, placement, bytes)
    }
}

/// Returns the last step's sum.
fn train(group: &Group, bucket: &mut CompressedSum, steps: Range<u64>) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for step in steps {
        values = gradient(group.rank(), step);
        bucket.sum(group, &mut values, 1.0, step)?;
        bucket.commit();
    }
    Ok(values)
}

fn trained(ranks: usize, setting: &str, steps: u64) -> (Vec<CompressedSum>, Vec<Vec<f32>>) {
    let results = on_ranks(ranks, |group| {
        let mut bucket = bucket(&group, codec(setting), &TENSORS)?;
        train(&group, &mut bucket, 0..steps).map(|sum| (bucket, sum))
    });
    results.into_iter().unzip()
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    for setting in SETTINGS {
        let (saved, _) = trained(3, setting, 2);
        let checkpoint = Checkpoint::of(&saved);
        let resumed = on_ranks(3, |group| {
            let mut bucket = bucket(&group, codec(setting), &TENSORS)?;
            bucket.load(&Restore::new(&checkpoint))?;
            train(&group, &mut bucket, 2..4)
        });
        assert!(resumed == trained(3, setting, 4).1, "{setting}");
    }
}

#[test]
fn what_is_owed_survives_other_ranks_buckets_and_methods() {
    for from in 1..=4 {
        let (saved, _) = trained(from, "powersgd:2", 2);
        let owed = added(saved.chunks(1).map(residual));
        assert!(distance(&owed, &added([])) > 1.0);
        let checkpoint = Checkpoint::of(&saved);
        for (to, setting) in (1..=4).zip(["powersgd:2", "powersgd:3", "topk:0.1", "quant:2"]) {
            let loaded = on_ranks(to, |group| {
                let mut buckets = Vec::new();
                for tensors in TENSORS.chunks(2) {
                    buckets.push(bucket::<f32>(&group, codec(setting), tensors)?);
                }
                buckets
                    .iter_mut()
                    .try_for_each(|bucket| bucket.load(&Restore::new(&checkpoint)))?;
                Ok(residual(&buckets))
            });
            assert!(distance(&added(loaded), &owed) < 1e-5, "from {from} ranks to {to}");
        }
    }
}
