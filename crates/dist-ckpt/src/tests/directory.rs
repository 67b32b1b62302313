//! Keeping, pruning, resuming and saving in the background.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use dist_comm::ReduceOp;
use dist_core::state::Placement;

use super::simulated::{Disk, Fault};
use super::{Held, names_in, on_ranks, open, save_typical, small_chunks};
use crate::storage::Storage;
use crate::{Directory, Error};

#[test]
fn a_missing_empty_or_unfinished_directory_resumes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path().join("run");
    let resumes_nothing = || {
        let resume = |group: &_| open(&run, group, Storage::default()).resume(&mut Held::at(0));
        on_ranks(2, resume).into_iter().all(|resumed| resumed.unwrap().is_none())
    };
    assert!(resumes_nothing() && !run.exists());
    fs::create_dir(&run).unwrap();
    assert!(resumes_nothing());
    save_typical(&run, 1, 2);
    fs::remove_file(run.join("step-00000001/manifest.dkpt")).unwrap();
    assert!(resumes_nothing());
}

#[test]
fn pruning_removes_only_our_own_files() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path();
    (1..=3).for_each(|step| save_typical(run, step, 3));
    fs::create_dir(run.join("step-1")).unwrap();
    let theirs =
        ["notes", "step-00000009", "step-1/manifest.dkpt", "step-00000001/shard-best.dkpt"];
    theirs.iter().for_each(|name| fs::write(run.join(name), "mine").unwrap());
    let mut directory = Directory::new(run).keep_last(2);
    directory.save(4, &Held::typical(4, 0, 1)).unwrap();
    assert_eq!(directory.steps().unwrap(), [3, 4]);
    assert!(theirs.iter().all(|name| fs::read(run.join(name)).unwrap() == b"mine"));
    assert_eq!(names_in(directory.step_path(1)), ["shard-best.dkpt"]);
    assert!(!directory.step_path(2).exists());
}

#[test]
fn a_refusal_by_the_state_on_one_rank_is_an_error_on_all_with_no_fall_back() {
    let folder = tempfile::tempdir().unwrap();
    let other_model = Held::at(1).with("weight", &[4, 4], Placement::Replicated);
    Directory::new(folder.path()).save(1, &other_model).unwrap();
    save_typical(folder.path(), 2, 1);
    let errors = on_ranks(2, |group| {
        let mut state = if group.rank() == 1 { other_model.clone() } else { Held::at(0) };
        open(&folder, group, Storage::default()).keep_last(1).resume(&mut state).unwrap_err()
    });
    assert!(matches!(errors[1], Error::Invalid(dist_core::Error::Mismatch { .. })));
    assert_eq!(errors[0].to_string(), format!("rank 1: {}", errors[1]));
    assert_eq!(names_in(&folder).len(), 2);
}

#[test]
fn a_background_save_holds_the_state_as_of_the_call_while_training_goes_on() {
    let disk = Disk::default();
    on_ranks(3, |group| {
        let mut directory = open("/run", group, disk.storage());
        let mut state = Held::typical(1, group.rank(), 3);
        // No I/O happens until the state has changed.
        let gate = (group.rank() == 0).then(|| disk.gate.lock());
        directory.save_in_background(1, &state).unwrap();
        state.parts.iter_mut().for_each(|part| part.3.fill(9));
        group.barrier().unwrap();
        drop(gate);
        for step in 2..40 {
            let mut sum = [step + group.rank() as u64];
            group.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [3 * step + 3]);
            // The ranks start their saves on either side of the next collective.
            if step % 10 == group.rank() as u64 % 2 + 5 {
                directory
                    .save_in_background(0, &Held::typical(step / 10, group.rank(), 3))
                    .unwrap();
            }
        }
        directory.resume(&mut state).unwrap();
        assert_eq!(state, Held::typical(1, group.rank(), 3));
    });
}

#[test]
fn a_background_error_reaches_every_rank_at_the_next_save_or_wait() {
    let disk = Disk::default();
    on_ranks(2, |group| {
        let view = disk.with(if group.rank() == 1 { Fault::Full } else { Fault::None });
        let (mut directory, state) =
            (open("/run", group, view.storage()), Held::typical(1, group.rank(), 2));
        for next in 0..3 {
            directory.save_in_background(1, &state).unwrap();
            let result = match next {
                0 => directory.save(2, &state),
                1 => directory.save_in_background(2, &state),
                _ => directory.wait(),
            };
            let message = result.unwrap_err().to_string();
            assert!(message.contains("step-00000001") && message.contains("No space"), "{message}");
            directory.wait().unwrap();
        }
    });
}

#[test]
fn a_failed_background_save_is_reported_at_once_and_the_next_save_is_still_made() {
    for in_background in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("step-00000001"), "in the way").unwrap();
        let (sender, failures) = std::sync::mpsc::channel();
        let mut directory =
            Directory::new(folder.path()).with_failure_report(move |step, _| _ = sender.send(step));
        directory.save_in_background(1, &Held::typical(1, 0, 1)).unwrap();
        assert_eq!(failures.recv_timeout(Duration::from_secs(60)), Ok(1));
        let state = Held::typical(2, 0, 1);
        let next = match in_background {
            true => directory.save_in_background(2, &state),
            false => directory.save(2, &state),
        };
        assert!(matches!(next, Err(Error::EarlierSave { again: None, .. })), "{next:?}");
        assert_eq!(directory.steps().unwrap(), [2]);
    }
}

#[test]
fn a_folder_is_one_jobs_from_its_first_save_until_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let mut first = Directory::new(folder.path());
    first.save(1, &Held::at(1)).unwrap();
    let mut second = Directory::new(folder.path());
    assert_eq!(second.resume(&mut Held::at(0)).unwrap().unwrap().step, 1);
    let error = second.save(2, &Held::at(7)).unwrap_err();
    assert!(error.to_string().contains("another job is saving"), "{error}");
    first.save(2, &Held::at(2)).unwrap();
    drop(first);
    let error = second.save(2, &Held::at(7)).unwrap_err();
    assert!(error.to_string().contains("another job has saved there since"), "{error}");
    let mut state = Held::at(0);
    second.resume(&mut state).unwrap();
    assert_eq!(state.step, 2);
    second.save(3, &state).unwrap();
}

#[test]
fn one_step_is_not_taken_for_an_empty_directory() {
    let folder = tempfile::tempdir().unwrap();
    save_typical(folder.path(), 20, 2);
    let step = folder.path().join("step-00000020");
    let before = names_in(&step);
    let mut directory = Directory::new(&step);
    let errors = [directory.resume(&mut Held::at(0)).err(), directory.save(1, &Held::at(1)).err()];
    assert!(errors.iter().flatten().filter(|it| it.to_string().contains("one step")).count() == 2);
    assert_eq!(names_in(&step), before);
}

#[test]
fn dropping_a_directory_finishes_its_background_save() {
    let folder = tempfile::tempdir().unwrap();
    Directory::new(folder.path()).save_in_background(5, &Held::typical(5, 0, 1)).unwrap();
    assert_eq!(Directory::new(folder.path()).steps().unwrap(), [5]);
}

#[test]
fn a_rank_that_leaves_fails_the_save_and_keeps_the_last_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    save_typical(folder.path(), 1, 2);
    on_ranks(2, |group| {
        let mut directory = open(&folder, group, Storage::default()).keep_last(1);
        let aborter = group.clone();
        if group.rank() == 1 {
            let options = small_chunks(Storage::default());
            directory = directory
                .with_options(options.with_progress(move |_| aborter.abort("its host is gone")));
        }
        let error = directory.save(2, &Held::typical(2, group.rank(), 2)).unwrap_err();
        assert!(group.rank() == 1 || error.to_string().contains("its host is gone"), "{error}");
    });
    let mut state = Held::typical(0, 0, 1);
    Directory::new(folder.path()).resume(&mut state).unwrap();
    assert_eq!(state, Held::typical(1, 0, 1));
}

#[test]
fn ranks_at_different_steps_or_on_different_disks_are_told_so() {
    let (disk, other) = (Disk::default(), Disk::default());
    let messages = on_ranks(2, |group| {
        let (rank, state) = (group.rank(), Held::typical(1, group.rank(), 2));
        let unequal = open("/run", group, disk.storage()).save(rank as u64, &state);
        let apart = open("/run", group, [&disk, &other][rank].storage()).save(1, &state);
        [unequal, apart].map(|result| result.unwrap_err().to_string())
    });
    for [unequal, apart] in messages {
        assert!(unequal.contains("rank 0 is at step 0, rank 1 at step 1"), "{unequal}");
        assert!(apart.contains("must share a file system"), "{apart}");
    }
}

#[test]
fn a_second_job_cannot_save_while_the_first_does() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path().to_owned();
    let intrude = move |_| {
        let error = Directory::new(&run).save(2, &Held::at(2)).unwrap_err();
        assert!(error.to_string().contains("another job is saving"), "{error}");
    };
    let mut directory = Directory::new(folder.path())
        .with_options(small_chunks(Storage::default()).with_progress(intrude));
    directory.save(1, &Held::typical(1, 0, 1)).unwrap();
    assert_eq!(directory.steps().unwrap(), [1]);
}

#[test]
fn a_struct_is_shared_out_although_its_hash_maps_differ_in_order() {
    let disk = Disk::default();
    on_ranks(3, |group| {
        let tensor = |number: u16| (format!("layer{number}"), (0..100 * number).collect());
        let model: HashMap<String, Vec<u16>> = (0..9).map(tensor).collect();
        let mut directory = open("/run", group, disk.storage());
        directory.save_struct(1, &model).unwrap();
        directory.save_struct_in_background(2, &model).unwrap();
        let (loaded, resumed) = directory.resume_struct::<HashMap<_, _>>().unwrap().unwrap();
        assert_eq!((loaded, resumed.step), (model, 2));
    });
}

#[test]
fn without_stores_built_in_a_url_is_refused_and_touches_no_disk() {
    let disk = Disk::default();
    let options = small_chunks(disk.storage());
    let mut directory = Directory::new("s3://bucket/run").with_options(options.clone());
    for result in [directory.save_struct(1, &1), options.save("s3://bucket/a.dkpt", &1)] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("build with the feature `s3`"), "{message}");
    }
    assert_eq!(disk.calls(), 0);
}
