//! Constants are stored once, and every step is whole all the same.

use std::path::Path;

use dist_core::State;
use dist_core::state::{Placement, Restore, Snapshot};

use super::simulated::{Disk, Fault};
use super::{Held, names_in, on_ranks, open, piece, share, small_chunks};
use crate::storage::Storage;
use crate::{Checkpoint, Directory};

const RUN: &str = "/run";

#[derive(Debug, PartialEq)]
struct Tuned {
    trained: Held,
    frozen: Held,
}

impl Tuned {
    /// `base` decides the constants. Rank 2 has none, as a pipeline's stage may not.
    fn new(step: u64, base: u64, len: usize, rank: usize, ranks: usize) -> Self {
        let own = share(9, rank, ranks.min(2));
        let frozen = match rank {
            2 => Held::at(base),
            _ => Held::at(base).with("base", &[len], Placement::Replicated).with(
                "cut",
                &[9],
                piece(&[own.start], &[own.len()], None),
            ),
        };
        Self { trained: Held::typical(step, rank, ranks), frozen }
    }
}

impl State for Tuned {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> dist_core::Result<()> {
        self.trained.save(to)?;
        to.constants(|to| to.nest("frozen", |to| self.frozen.save(to)))
    }

    fn load(&mut self, from: &Restore<'_>) -> dist_core::Result<()> {
        self.trained.load(from)?;
        self.frozen.load(&from.nest("frozen"))
    }
}

fn resumed(path: impl AsRef<Path>, storage: Storage, len: usize) -> Option<Tuned> {
    let mut state = Tuned::new(0, 0, len, 0, 1);
    let mut directory = Directory::new(path.as_ref()).with_options(small_chunks(storage));
    let resumed = directory.resume(&mut state).unwrap();
    resumed.map(|_| state)
}

#[test]
fn constants_are_written_again_only_if_they_change_or_cannot_be_linked() {
    const LEN: usize = 10_000;
    for (ranks, in_background, fault) in [
        (1, false, Fault::None),
        (3, false, Fault::None),
        (3, true, Fault::None),
        (3, true, Fault::HasNoLinks),
    ] {
        let disk = Disk::default();
        let written = on_ranks(ranks, |group| {
            let fault = if group.rank() == 1 { fault } else { Fault::None };
            let mut options = small_chunks(disk.with(fault).storage());
            options.chunk_bytes = 1 << 12;
            let mut directory =
                Directory::shared(RUN, group).unwrap().with_options(options).keep_last(1);
            [(1, 5), (2, 5), (2, 5), (3, 6), (4, 6)].map(|(step, base)| {
                let before = disk.image().bytes_written();
                group.barrier().unwrap();
                let state = Tuned::new(step, base, LEN, group.rank(), ranks);
                match in_background {
                    true => {
                        directory.save_in_background(step, &state).and_then(|()| directory.wait())
                    }
                    false => directory.save(step, &state),
                }
                .unwrap();
                assert_eq!(
                    resumed(RUN, disk.storage(), LEN),
                    Some(Tuned::new(step, base, LEN, 0, 1))
                );
                disk.image().bytes_written() - before > 4 * LEN
            })
        });
        let unlinked = fault == Fault::HasNoLinks;
        assert_eq!(written[0], [true, unlinked, unlinked, true, unlinked]);
        assert_eq!(disk.image().file_count(), 1 + 2 * ranks);
    }
}

#[test]
fn power_loss_while_linking_leaves_the_old_step_or_the_new() {
    for new_step in [1, 2] {
        let disk = Disk::default();
        let first_calls = on_ranks(2, |group| {
            let mut directory = open(RUN, group, disk.storage()).keep_last(1);
            directory.save(1, &Tuned::new(7, 5, 12, group.rank(), 2)).unwrap();
            let first_calls = disk.history().len();
            group.barrier().unwrap();
            directory.save(new_step, &Tuned::new(8, 5, 12, group.rank(), 2)).unwrap();
            first_calls
        });
        let [old, new] = [7, 8].map(|step| Some(Tuned::new(step, 5, 12, 0, 1)));
        let left = |outcome| resumed(RUN, Disk::new(outcome).storage(), 12);
        let history = disk.history();
        let outcomes = history[first_calls[0]..].iter().flat_map(|image| image.after_power_loss());
        assert!(outcomes.map(left).all(|state| state == old || state == new));
        assert!(disk.image().after_power_loss().into_iter().map(left).all(|state| state == new));
    }
}

#[test]
fn a_step_stands_alone_and_a_damaged_shard_is_not_linked() {
    let folder = tempfile::tempdir().unwrap();
    let mut directory = Directory::new(folder.path());
    let state = |step| Tuned::new(step, 5, 100, 0, 1);
    let version = |directory: &Directory, step| {
        Checkpoint::open(directory.step_path(step)).unwrap().header.unwrap().version
    };
    directory.save(1, &state(1)).unwrap();
    directory.save(2, &state(2)).unwrap();
    assert_eq!([version(&directory, 1), version(&directory, 2)], [1, 2]);
    std::fs::remove_dir_all(directory.step_path(1)).unwrap();
    assert_eq!(resumed(folder.path(), Storage::default(), 100), Some(state(2)));

    let damages: [fn(&mut Vec<u8>); 2] = [|bytes| bytes.truncate(60), |bytes| bytes[200] ^= 1];
    for (last, damage) in (2..).zip(damages) {
        let constants =
            directory.step_path(last).join(names_in(directory.step_path(last)).pop().unwrap());
        let mut bytes = std::fs::read(&constants).unwrap();
        damage(&mut bytes);
        std::fs::write(constants, bytes).unwrap();
        directory.save(last + 1, &state(last + 1)).unwrap();
        assert_eq!(resumed(folder.path(), Storage::default(), 100), Some(state(last + 1)));
    }
}
