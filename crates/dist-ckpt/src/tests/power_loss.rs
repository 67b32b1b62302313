//! Whatever happens at any I/O call of a save, the old checkpoint or the new one is left whole.

use std::path::Path;

use super::simulated::{Disk, Fault, Image};
use super::{Held, on_ranks, open, small_chunks};
use crate::{Checkpoint, Directory, Result};

const RUN: &str = "/runs/a";
/// The states are told apart by the step that they record, whatever step they are saved as.
const OLD: u64 = 7;
const NEW: u64 = 8;

/// A save with "keep 1", and what the disk held before.
#[derive(Clone, Copy, Debug)]
struct Case {
    old_step: Option<u64>,
    new_step: u64,
    ranks: usize,
}

const CASES: [Case; 5] = [
    Case { old_step: None, new_step: 1, ranks: 2 },
    Case { old_step: Some(1), new_step: 2, ranks: 1 },
    Case { old_step: Some(1), new_step: 2, ranks: 3 },
    Case { old_step: Some(1), new_step: 1, ranks: 1 },
    Case { old_step: Some(1), new_step: 1, ranks: 3 },
];

fn save(views: &[Disk], step: u64, state: u64) -> Vec<Result<()>> {
    on_ranks(views.len(), |group| {
        let mut directory = open(RUN, group, views[group.rank()].storage()).keep_last(1);
        directory.save(step, &Held::typical(state, group.rank(), group.size()))
    })
}

impl Case {
    fn disk(self) -> Disk {
        let disk = Disk::default();
        if let Some(step) = self.old_step {
            assert!(save(&[disk.clone(), disk.clone()], step, OLD).iter().all(Result::is_ok));
        }
        Disk::new(disk.image())
    }

    /// Each rank's view of a new disk, after the save has run with these faults.
    fn run(self, fault: impl Fn(usize) -> Fault) -> (Vec<Disk>, Vec<Result<()>>) {
        let disk = self.disk();
        let views: Vec<Disk> = (0..self.ranks).map(|rank| disk.with(fault(rank))).collect();
        let results = save(&views, self.new_step, NEW);
        (views, results)
    }

    /// Whether a loss of power now leaves an allowed state, with nothing damaged beside it.
    fn survives(self, image: &Image, must_be_new: bool) -> bool {
        image.after_power_loss().into_iter().all(|outcome| {
            let storage = Disk::new(outcome).storage();
            let mut directory = Directory::new(RUN).with_options(small_chunks(storage.clone()));
            let is_sound = |&step: &u64| {
                let manifest = storage.open(&directory.step_path(step).join("manifest.dkpt"));
                Checkpoint::open_file(&storage, manifest.unwrap())
                    .and_then(|it| it.verify(drop))
                    .is_ok()
            };
            let mut state = Held::typical(0, 0, 1);
            directory.steps().unwrap().iter().all(is_sound)
                && match directory.resume(&mut state).unwrap().map(|resumed| resumed.step) {
                    Some(step) if state == Held::typical(NEW, 0, 1) => step == self.new_step,
                    _ if must_be_new => false,
                    None => self.old_step.is_none(),
                    step => step == self.old_step && state == Held::typical(OLD, 0, 1),
                }
        })
    }

    fn survives_throughout(self, fault: Fault) -> bool {
        let (views, results) = self.run(|_| fault);
        assert!(results.iter().all(Result::is_ok), "{results:?}");
        let history = views[0].history();
        assert!(history.len() > 20);
        history.iter().all(|image| self.survives(image, false))
            && self.survives(&views[0].image(), true)
    }
}

#[test]
fn power_loss_at_every_call_leaves_the_old_step_or_the_new() {
    for case in CASES {
        assert!(case.survives_throughout(Fault::None), "{case:?}");
    }
}

#[test]
fn the_simulation_notices_a_missing_sync() {
    for case in CASES {
        assert!(!case.survives_throughout(Fault::IgnoresFileSyncs), "{case:?}");
        assert!(!case.survives_throughout(Fault::IgnoresFolderSyncs), "{case:?}");
    }
}

#[test]
fn one_rank_failing_at_every_call_fails_all_and_loses_nothing() {
    for case in CASES {
        for (victim, view) in case.run(|_| Fault::None).0.iter().enumerate() {
            for fault in (0..view.calls()).flat_map(|at| [Fault::DiesAt(at), Fault::FailsAt(at)]) {
                let (views, results) =
                    case.run(|rank| if rank == victim { fault } else { Fault::None });
                let is_saved = results[0].is_ok();
                assert!(results.iter().all(|result| result.is_ok() == is_saved), "{results:?}");
                assert!(case.survives(&views[0].image(), is_saved), "{case:?}: {results:?}");
            }
        }
    }
}

#[test]
fn a_save_after_a_kill_at_any_call_removes_the_leftovers_and_is_itself_safe() {
    for case in [CASES[2], CASES[4]] {
        // A killed process leaves its writes visible, and not yet durable.
        for killed in case.run(|_| Fault::None).0[0].history() {
            let disk = Disk::new(killed);
            let again = Case { new_step: 2, ..case };
            assert!(save(std::slice::from_ref(&disk), 2, NEW)[0].is_ok());
            assert_eq!(disk.image().file_count(), 2, "a manifest and one shard");
            let survives = |image| case.survives(image, false) || again.survives(image, false);
            assert!(disk.history().iter().take(8).all(survives));
            assert!(again.survives(&disk.image(), true));
        }
    }
}

#[test]
fn a_full_disk_on_one_rank_is_an_error_on_all_and_keeps_the_only_checkpoint() {
    let case = CASES[2];
    for victim in 0..case.ranks {
        let (views, results) =
            case.run(|rank| if rank == victim { Fault::Full } else { Fault::None });
        for (rank, result) in results.into_iter().enumerate() {
            let message = result.unwrap_err().to_string();
            assert!(message.contains("No space left"), "{message}");
            assert_eq!(message.starts_with(&format!("rank {victim}: ")), rank != victim);
        }
        assert_eq!(views[0].image().file_count(), 3, "the old manifest and its two shards");
        assert!(Case { new_step: u64::MAX, ..case }.survives(&views[0].image(), false));
    }
}

#[test]
fn power_loss_while_replacing_one_file_leaves_the_old_or_the_new() {
    let (old, new): (Vec<u32>, Vec<u32>) = ((0..20).collect(), (100..130).collect());
    for path in ["/a.dkpt", "/a.safetensors"] {
        let disk = Disk::default();
        small_chunks(disk.storage()).save(path, &old).unwrap();
        let before = disk.image();
        let outcomes = |image: &Image| {
            image.after_power_loss().into_iter().map(|outcome| {
                let storage = Disk::new(outcome).storage();
                let file = storage.open(Path::new(path)).unwrap();
                Checkpoint::open_file(&storage, file).unwrap().load::<Vec<u32>>().unwrap()
            })
        };
        let clean = Disk::new(before.clone());
        small_chunks(clean.storage()).save(path, &new).unwrap();
        assert!(clean.history().iter().flat_map(outcomes).all(|held| held == old || held == new));
        assert!(outcomes(&clean.image()).all(|held| held == new));
        for call in 0..clean.calls() {
            let disk = Disk::new(before.clone()).with(Fault::FailsAt(call));
            let is_saved = small_chunks(disk.storage()).save(path, &new).is_ok();
            assert!(outcomes(&disk.image()).all(|held| held == new || held == old && !is_saved));
            assert_eq!(disk.image().file_count(), 1, "no temporary file is left");
        }
    }
}

#[test]
fn a_hugging_face_index_appears_only_with_all_its_shards() {
    let (disk, path) = (Disk::default(), Path::new("/model.safetensors.index.json"));
    let tensors = vec![vec![1u32; 4], vec![2; 4], vec![3; 4]];
    small_chunks(disk.storage()).with_max_shard_bytes(16).save(path, &tensors).unwrap();
    let mut complete = 0;
    for outcome in disk.history().iter().flat_map(Image::after_power_loss) {
        let storage = Disk::new(outcome).storage();
        if let Ok(file) = storage.open(path) {
            let loaded: Vec<Vec<u32>> =
                Checkpoint::open_file(&storage, file).unwrap().load().unwrap();
            assert_eq!(loaded, tensors);
            complete += 1;
        }
    }
    assert!(complete > 0);
}

#[test]
fn power_loss_while_a_file_and_an_index_replace_each_other_leaves_the_old_or_the_new() {
    let old = vec![vec![1u32; 4], vec![2; 4]];
    let new = vec![vec![3u32; 4], vec![4; 4]];
    let single = "/model.safetensors";
    let index = "/model.safetensors.index.json";
    let outcomes = |image: &Image| {
        image.after_power_loss().into_iter().map(|outcome| {
            let storage = Disk::new(outcome).storage();
            let file = storage.open(Path::new(single)).or_else(|_| storage.open(Path::new(index)));
            Checkpoint::open_file(&storage, file.unwrap()).unwrap().load::<Vec<Vec<u32>>>().unwrap()
        })
    };
    for (first, second, files) in [(index, single, 1), (single, index, 3)] {
        let before = Disk::default();
        small_chunks(before.storage()).with_max_shard_bytes(16).save(first, &old).unwrap();
        let disk = Disk::new(before.image());
        small_chunks(disk.storage()).with_max_shard_bytes(16).save(second, &new).unwrap();
        assert!(disk.history().iter().flat_map(outcomes).all(|held| held == old || held == new));
        assert!(outcomes(&disk.image()).all(|held| held == new));
        assert!(disk.image().after_power_loss().iter().all(|image| image.file_count() == files));
    }
}
