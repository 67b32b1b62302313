use std::thread::{self, sleep};
use std::time::Duration;

use dist_comm::{Backend, Group, Options, run_ranks};
use dist_core::{BufferPool, DType, Error, Result, Tensor, bf16};
use dist_pipeline::ScheduleKind::{GPipe, Interleaved, OneFOneB};
use dist_pipeline::{Action, Pass, Schedule, ScheduleKind, Stages, Timings, execute};

use crate::unbuffered::unbuffered;
use crate::{errors, results};

/// Stages that are one closure.
struct Each<F>(F);

impl<F: FnMut(Action, Vec<Tensor>) -> Result<Vec<Tensor>>> Stages for Each<F> {
    fn forward(&mut self, stage: usize, index: usize, given: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.0(Action { stage, pass: Pass::Forward, micro_batch: index }, given)
    }

    fn backward(&mut self, stage: usize, index: usize, given: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.0(Action { stage, pass: Pass::Backward, micro_batch: index }, given)
    }

    fn backward_input(
        &mut self,
        stage: usize,
        i: usize,
        given: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        self.0(Action { stage, pass: Pass::BackwardInput, micro_batch: i }, given)
    }

    fn backward_weights(&mut self, stage: usize, micro_batch: usize) -> Result<()> {
        self.0(Action { stage, pass: Pass::BackwardWeights, micro_batch }, Vec::new()).map(drop)
    }
}

fn run(
    group: &Group,
    schedule: &Schedule,
    pool: &BufferPool,
    each: impl FnMut(Action, Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Timings> {
    execute(group, schedule, pool, &mut Each(each))
}

/// Zero to five tensors, whose count, types, shapes and values tell who sent them.
fn parcel(pool: &BufferPool, stage: usize, index: usize, forward: bool) -> Result<Vec<Tensor>> {
    let sender = [stage as i64, index as i64, forward.into()];
    let flags: Vec<_> =
        (0..2 * (index + 1)).map(|place| (place + stage).is_multiple_of(3)).collect();
    let mut tensors = vec![
        Tensor::from_slice(pool, &[3], &sender)?,
        Tensor::from_slice(pool, &[index + 1, 2], &flags)?,
        Tensor::from_slice(pool, &[], &[bf16::from_f32(index as f32)])?,
        Tensor::zeros::<f32>(pool, &[stage, 0, 3])?,
        Tensor::from_slice(pool, &[1, 1, 1, 1, 1], &[stage as f64 / 7.0])?,
    ];
    tensors.truncate((stage + index + 1) % 6);
    Ok(tensors)
}

fn contents(tensors: &[Tensor]) -> Vec<(DType, &[usize], &[u8])> {
    tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape(), tensor.as_bytes())).collect()
}

/// Runs `schedule`, and checks that every action comes in its turn with its neighbour's parcel.
fn pass_parcels(group: &Group, schedule: &Schedule) -> Result<()> {
    let (pool, mut called) = (BufferPool::default(), Vec::new());
    run(group, schedule, &pool, |action, given| {
        let Action { stage, pass, micro_batch } = action;
        let sender = match pass {
            Pass::Forward => stage.checked_sub(1),
            Pass::BackwardWeights => None,
            _ => Some(stage + 1).filter(|&next| next < schedule.stages()),
        };
        let parcel = |stage| parcel(&pool, stage, micro_batch, pass == Pass::Forward);
        let expected = sender.map(parcel).transpose()?.unwrap_or_default();
        assert_eq!(contents(&given), contents(&expected), "{action} of\n{schedule}");
        called.push(action);
        parcel(stage)
    })?;
    assert_eq!(called, schedule.actions(group.rank()));
    assert_eq!(pool.stats().lent_bytes, 0);
    Ok(())
}

#[test]
fn every_generator_runs_to_the_end_with_no_buffering() {
    let check = |kind, ranks| {
        results(ranks, |group| {
            let (group, pool) = (unbuffered(group), BufferPool::default());
            (0..=17).try_for_each(|micro_batches| {
                let schedule = Schedule::generate(kind, ranks, 2, micro_batches)?;
                let timings = run(&group, &schedule, &pool, |action, given| {
                    let index = [action.micro_batch as u64];
                    assert!(given.iter().all(|it| it.as_slice::<u64>().unwrap() == index));
                    Ok(vec![Tensor::from_slice(&pool, &[], &index)?])
                })?;
                assert_eq!(timings.spans.len(), schedule.actions(group.rank()).len());
                Ok(())
            })
        })
    };
    // Side by side, since on a loaded machine the time goes to waiting for a core.
    thread::scope(|scope| {
        for &kind in ScheduleKind::ALL {
            scope.spawn(move || (1..=8).for_each(|ranks| drop(check(kind, ranks))));
        }
    });
}

#[test]
fn lists_of_any_length_type_and_shape_reach_their_stage() {
    results(3, |group| {
        ScheduleKind::ALL.iter().try_for_each(|&kind| {
            let schedule = Schedule::generate(kind, 3, 3, 7)?;
            pass_parcels(group, &schedule)?;
            pass_parcels(group, &schedule.forward_only())
        })
    });
}

#[test]
fn a_written_schedule_may_place_stages_anywhere_and_take_tensors_out_of_order() {
    let schedule: Schedule = "
        2F1 2F0 2B0 2B1
        0F1 0F0 1F0 1F1 3F0 3F1 3I1 3I0 1I1 1I0 0B0 0B1 1W0 1W1 3W0 3W1"
        .parse()
        .unwrap();
    results(2, |group| pass_parcels(&unbuffered(group), &schedule));
}

#[test]
fn a_rank_goes_on_computing_while_its_large_sends_wait() {
    let schedule = Schedule::generate(GPipe, 2, 1, 4).unwrap().forward_only();
    results(2, |group| {
        let pool = BufferPool::default();
        run(&unbuffered(group), &schedule, &pool, |action, given| {
            // Rank 1 is held in its first action until rank 0 is in its last.
            match (action.stage, action.micro_batch) {
                (0, 3) => group.send(&[0u8], 1, 2)?,
                (1, 0) => group.recv(&mut [0u8], 0, 2)?,
                _ => {}
            }
            let values: Vec<_> =
                (0..1 << 18).map(|place| place + action.micro_batch as u32).collect();
            assert!(action.stage == 0 || given[0].as_slice::<u32>()? == values);
            Ok(vec![Tensor::from_slice(&pool, &[values.len()], &values)?])
        })
    });
}

#[test]
fn small_and_large_tensors_cross_shared_memory_and_tcp_both_ways_at_once() {
    for (backend, &kind) in [Backend::Shm, Backend::Tcp]
        .into_iter()
        .flat_map(|it| ScheduleKind::ALL.iter().map(move |kind| (it, kind)))
    {
        let mut options = Options::default();
        options.backend = backend;
        let schedule = Schedule::generate(kind, 2, 2, 4).unwrap();
        let large = |micro_batch: usize| (micro_batch as u32..1 << 20).collect::<Vec<_>>();
        let work = |group: Group| {
            pass_parcels(&group, &schedule)?;
            let pool = BufferPool::default();
            run(&group, &schedule, &pool, |action, given| {
                let values = large(action.micro_batch);
                assert!(given.iter().all(|tensor| tensor.as_slice::<u32>().unwrap() == values));
                Ok(vec![Tensor::from_slice(&pool, &[values.len()], &values)?])
            })
        };
        run_ranks(2, &options, work).unwrap();
    }
}

#[test]
fn stages_on_one_rank_share_the_very_same_memory() {
    let schedule = Schedule::generate(Interleaved, 1, 4, 1).unwrap();
    results(1, |group| {
        let pool = BufferPool::default();
        run(group, &schedule, &pool, |action, given| match (action.stage, action.pass) {
            (0, Pass::Forward) => Ok(vec![Tensor::zeros::<f32>(&pool, &[9])?]),
            _ => Ok(given),
        })?;
        let stats = pool.stats();
        assert_eq!((stats.allocations, stats.reuses, group.stats().calls), (1, 0, 0));
        Ok(())
    });
}

#[test]
fn many_steps_allocate_no_more_than_one_step_can_hold() {
    let schedule = Schedule::generate(OneFOneB, 3, 1, 4).unwrap();
    results(3, |group| {
        let pool = BufferPool::default();
        for _ in 0..50 {
            run(group, &schedule, &pool, |_, _| Ok(vec![Tensor::zeros::<f32>(&pool, &[999])?]))?;
        }
        // In a step, a rank makes 8 tensors and receives at most 8.
        assert!(pool.stats().allocations <= 16, "{pool:?}");
        Ok(())
    });
}

#[test]
fn time_is_told_apart_into_actions_and_waiting() {
    let schedule = Schedule::generate(OneFOneB, 2, 1, 1).unwrap();
    let pause = Duration::from_millis(20);
    let timings = results(2, |group| {
        run(group, &schedule, &BufferPool::default(), |action, given| {
            sleep(pause * action.stage as u32);
            Ok(given)
        })
    });
    assert!(timings[1].spans.iter().map(|span| &span.action).eq(schedule.actions(1)));
    assert!(timings[1].spans.iter().all(|span| span.end - span.start >= pause.as_secs_f64()));
    assert!(timings[0].waiting >= 2 * pause);
}

#[test]
fn ranks_with_different_schedules_are_told_before_anything_runs() {
    let ours = Schedule::generate(OneFOneB, 3, 1, 4).unwrap();
    for (theirs, difference) in [
        (Schedule::generate(GPipe, 3, 1, 4).unwrap(), "3 stages and 4 micro-batches (hash"),
        (Schedule::generate(OneFOneB, 3, 1, 0).unwrap(), "3 stages and 0 micro-batches"),
        (ours.forward_only(), "3 stages and 4 micro-batches, forward only"),
    ] {
        for error in errors(3, |group| {
            let schedule = if group.rank() == 2 { &theirs } else { &ours };
            run(group, schedule, &BufferPool::default(), |action, _| panic!("{action} ran"))
        }) {
            assert!(error.contains("run different schedules: rank 0 has 3 stages"), "{error}");
            assert!(error.contains(&format!("but rank 2 has {difference}")), "{error}");
        }
    }
}

#[test]
fn a_schedule_for_another_number_of_ranks_is_refused() {
    let schedule = Schedule::generate(OneFOneB, 3, 1, 4).unwrap();
    for error in errors(2, |group| run(group, &schedule, &BufferPool::default(), |_, it| Ok(it))) {
        assert_eq!(error, "ranks in the group, for its schedule: expected 3, got 2");
    }
}

#[test]
fn one_stage_s_error_reaches_every_rank() {
    let schedule = Schedule::generate(OneFOneB, 3, 1, 8).unwrap();
    let errors = errors(3, |group| {
        run(group, &schedule, &BufferPool::default(), |action, given| match &*action.to_string() {
            "1B2" => Err(Error::invalid("my layer", "it broke")),
            _ => Ok(given),
        })
    });
    let heard = "rank 1 aborted: stage 1, backward, micro-batch 2: my layer: it broke";
    assert_eq!(errors, [heard, "my layer: it broke", heard]);
}

#[test]
fn a_tensor_with_too_many_axes_is_refused_by_its_sender() {
    let schedule = Schedule::generate(OneFOneB, 2, 1, 1).unwrap();
    for error in errors(2, |group| {
        let pool = BufferPool::default();
        run(group, &schedule, &pool, |_, _| Ok(vec![Tensor::zeros::<f32>(&pool, &[1; 17])?]))
    }) {
        assert!(error.ends_with("between stages: expected at most 16, got 17"), "{error}");
    }
}
