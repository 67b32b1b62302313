//! Layers of a user's own, with answers worked out on paper.

use dist_amp::Precision;
use dist_comm::Group;
use dist_core::{
    BufferPool, Context, Init, Layer, Loss, LossSum, ParameterSpec, Result, Role, Stash, Tensor,
};
use dist_pipeline::ScheduleKind::OneFOneB;
use dist_pipeline::{Pipeline, PipelineOptions, Schedule};

use crate::gradients::gradients;
use crate::reference::Layers;
use crate::{errors, results};

/// Adds `slope` × its one weight to its first input, and passes any others on.
struct Shift {
    spec: ParameterSpec,
    slope: f32,
}

fn shift(name: &str, slope: f32) -> Box<Shift> {
    Box::new(Shift { spec: ParameterSpec::new(name, &[1], Init::Constant(1.0)), slope })
}

impl Layer for Shift {
    fn parameters(&self) -> Vec<ParameterSpec> {
        vec![self.spec.clone()]
    }

    fn forward(
        &self,
        _: &Context<'_>,
        weights: &[&[f32]],
        mut inputs: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        inputs[0].as_slice_mut::<f32>()?.iter_mut().for_each(|x| *x += self.slope * weights[0][0]);
        Ok(inputs)
    }

    fn backward_input(
        &self,
        _: &Context<'_>,
        _: &[&[f32]],
        gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        stash.push_value(gradients[0].as_slice::<f32>()?.iter().sum::<f32>());
        Ok(gradients)
    }

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [f32]],
    ) -> Result<()> {
        gradients[0][0] = self.slope * stash.pop_value::<f32>()?;
        Ok(())
    }
}

/// The first output itself, where the second is true.
struct MaskedValue;

impl Loss for MaskedValue {
    fn evaluate(
        &self,
        _: &Context<'_>,
        mut outputs: Vec<Tensor>,
        _: &[Tensor],
        seed: f32,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let (mask, mut loss) = (outputs.remove(1), LossSum::default());
        for (value, &counts) in
            outputs[0].as_slice_mut::<f32>()?.iter_mut().zip(mask.as_slice::<bool>()?)
        {
            let weight = f32::from(counts);
            loss = loss + LossSum { sum: (weight * *value).into(), weight: weight.into() };
            *value = weight * seed;
        }
        Ok((loss, outputs))
    }
}

/// Rows of 0, 1, 2, ... under `mask`.
fn rows(mask: &[bool]) -> Result<[Tensor; 2]> {
    let (pool, shape) = (BufferPool::default(), [mask.len()]);
    let values: Vec<_> = (0..mask.len()).map(|row| row as f32).collect();
    Ok([Tensor::from_slice(&pool, &shape, &values)?, Tensor::from_slice(&pool, &shape, mask)?])
}

fn build(group: &Group, layers: Layers<f32>, options: &PipelineOptions) -> Result<Pipeline> {
    Pipeline::new(
        group,
        Schedule::generate(OneFOneB, group.size(), 1, 3)?,
        layers,
        MaskedValue,
        options,
    )
}

/// The model adds `tied + 4 × middle + 2 × tied`, which is 7 at first.
fn tied() -> Layers<f32> {
    vec![shift("tied", 1.0), shift("middle", 4.0), shift("tied", 2.0)]
}

#[test]
fn a_tied_weight_gets_the_sum_of_its_gradients_and_counts_once_in_the_norm() {
    for ranks in 1..=3 {
        let weights = results(ranks, |group| {
            let mut pipeline = build(group, tied(), &PipelineOptions::default())?;
            let mut weights = Vec::new();
            for step in 0..3 {
                pipeline.forward_backward(step, &rows(&[true; 4])?, &[])?;
                assert_eq!(pipeline.gradient_norm()?, 5.0, "the norm of 3 and 4");
                pipeline.visit(|spec, values, gradient| {
                    values[0] -= gradient.unwrap()[0];
                    weights.extend((spec.name == "tied").then_some(values[0]));
                    Ok(())
                })?;
            }
            Ok(weights)
        });
        assert_eq!([&weights[0], &weights[ranks - 1]], [&[-2.0, -5.0, -8.0]; 2]);
        assert!(ranks < 3 || weights[1].is_empty(), "the middle rank holds no copy");
    }
}

#[test]
fn the_loss_is_the_mean_over_what_counts_whichever_micro_batch_holds_it() {
    results(3, |group| {
        let mut pipeline = build(group, tied(), &PipelineOptions::default())?;
        let batch = rows(&[true, true, true, false, false, false, false, true])?;
        let expected = LossSum { sum: 10.0 + 4.0 * 7.0, weight: 4.0 };
        assert_eq!(pipeline.forward_backward(0, &batch, &[])?, expected);
        assert_eq!(pipeline.evaluate(&batch, &[])?, expected);
        assert_eq!(pipeline.gradient_norm()?, 5.0);
        for nothing in [&[false; 5][..], &[]] {
            assert_eq!(pipeline.forward_backward(0, &rows(nothing)?, &[])?, LossSum::default());
            assert!(gradients(&mut pipeline)?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn predictions_reach_the_last_rank_by_micro_batch() {
    let predictions = results(3, |group| {
        let mut pipeline = build(group, tied(), &PipelineOptions::default())?;
        let outputs = pipeline.predict(&rows(&[true; 8])?)?;
        outputs.iter().map(|it| Ok(it[0].as_slice::<f32>()?.to_vec())).collect::<Result<Vec<_>>>()
    });
    let last = vec![vec![7.0, 8.0, 9.0], vec![10.0, 11.0, 12.0], vec![13.0, 14.0]];
    assert_eq!(predictions, [vec![], vec![], last]);
}

#[test]
fn a_frozen_weight_gets_no_gradient() {
    results(2, |group| {
        let mut frozen = shift("frozen", 1.0);
        frozen.spec.role = Role::Frozen;
        let mut pipeline = build(group, vec![shift("trained", 2.0), frozen], &Default::default())?;
        pipeline.forward_backward(0, &rows(&[true; 4])?, &[])?;
        assert_eq!(gradients(&mut pipeline)?.len(), 1 - group.rank());
        assert_eq!(pipeline.gradient_norm()?, 2.0);
        Ok(())
    });
}

#[test]
fn a_loss_scale_leaves_the_gradients_alone_until_f16_overflows_for_every_rank() {
    let mut options = PipelineOptions::default();
    options.precision = Precision::F16;
    results(3, |group| {
        let mut pipeline = build(group, tied(), &options)?;
        for (scale, norm) in [(1e-9, 0.0), (1024.0, 5.0), (1e9, f64::INFINITY)] {
            pipeline.set_loss_scale(scale)?;
            pipeline.forward_backward(0, &rows(&[true; 4])?, &[])?;
            assert_eq!(pipeline.gradient_norm()?, norm);
        }
        assert!([0.0, -1.0, 1e99, f64::NAN].iter().all(|&it| pipeline.set_loss_scale(it).is_err()));
        Ok(())
    });
}

fn every_rank_is_told<R: Send>(
    ranks: usize,
    reason: &str,
    work: impl Fn(&Group) -> Result<R> + Sync,
) {
    for error in errors(ranks, work) {
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_model_that_does_not_fit_its_stages_is_refused() {
    let options = PipelineOptions::default();
    every_rank_is_told(4, "cutting 3 layers into 4 stages", |group| build(group, tied(), &options));
    every_rank_is_told(2, "ranks in the group, for its schedule: expected 3, got 2", |group| {
        Pipeline::new(group, Schedule::generate(OneFOneB, 3, 1, 3)?, tied(), MaskedValue, &options)
    });
    for counts in [vec![3], vec![3, 0], vec![1, 1], vec![usize::MAX, 4]] {
        let mut options = options.clone();
        options.layers_per_stage = Some(counts);
        let reason = "layers per stage: expected 2 counts above 0 that add up to 3";
        every_rank_is_told(2, reason, |group| build(group, tied(), &options));
    }
    every_rank_is_told(2, "tied parameter `tied` in layer 1", |group| {
        let mut wider = shift("tied", 1.0);
        wider.spec.shape = vec![2];
        build(group, vec![shift("tied", 1.0), wider], &options)
    });
    every_rank_is_told(2, "parameter `mean`: a layer cannot change what it borrows", |group| {
        let mut statistic = shift("mean", 1.0);
        statistic.spec.role = Role::Statistic;
        build(group, vec![shift("first", 1.0), statistic], &options)
    });
}

#[test]
fn ranks_that_differ_are_told_how() {
    every_rank_is_told(2, "step on rank 1, as on rank 0: expected 0, got 1", |group| {
        let mut pipeline = build(group, tied(), &PipelineOptions::default())?;
        pipeline.forward_backward(group.rank() as u64, &rows(&[true; 4])?, &[])
    });
    every_rank_is_told(2, "but rank 1 has ParameterSpec { name: \"b\"", |group| {
        let layers: Layers<f32> = vec![shift("first", 1.0), shift(["a", "b"][group.rank()], 1.0)];
        build(group, layers, &PipelineOptions::default())
    });
    every_rank_is_told(2, "seed 0, but rank 1 has f32, precision f32, seed 1", |group| {
        let mut options = PipelineOptions::default();
        options.seed = group.rank() as u64;
        build(group, tied(), &options)
    });
}

#[test]
fn a_batch_that_cannot_be_cut_is_refused() {
    let refused = |reason, shapes: [&[&[usize]]; 2]| {
        every_rank_is_told(2, reason, |group| {
            let zeros = |shape: &&[usize]| Tensor::zeros::<f32>(&BufferPool::default(), shape);
            let inputs = shapes[group.rank()].iter().map(zeros).collect::<Result<Vec<_>>>()?;
            build(group, tied(), &PipelineOptions::default())?.forward_backward(0, &inputs, &[])
        });
    };
    refused("the rank of the first stage was given no inputs", [&[], &[&[4]]]);
    refused("Tensor<f32>[] has no axis of rows", [&[&[]], &[]]);
    refused("rows of the batch's Tensor<f32>[5]: expected 4, got 5", [&[&[4], &[5]], &[]]);
    refused("on rank 1, as on rank 0: expected 4, got 5", [&[&[4]], &[&[5]]]);
}
