//! What every framework's adapter must do. dist-candle's and dist-burn's tests include this file.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use dist_ckpt::{Checkpoint, Directory};
use dist_comm::{Group, Options, run_ranks};
use dist_core::state::{Placement, Restore};
use dist_core::{BoxError, LossSum, Parameters, RandomKey, Result, Role};
use dist_train::{
    Config, DataParallel, Keeper, Mesh, MicroBatch, Sampler, Segment, Segmented, Task,
};

use crate::processes;

pub(crate) const STEPS: u64 = 10;
pub(crate) const MICRO_BATCH: usize = 2;
pub(crate) const CONTEXT: usize = 8;
/// AdamW's learning rate, β₁, β₂, ε and weight decay, for the framework's optimizer and ours.
pub(crate) const ADAMW: [f64; 5] = [1e-3, 0.9, 0.999, 1e-5, 0.01];

pub(crate) type Weights = BTreeMap<String, Vec<f32>>;

/// A network in some framework.
pub(crate) trait Net: Sized {
    type Model: Parameters;

    /// With `dropout`, if the framework's can be seeded.
    fn build(dropout: bool) -> (Self, Self::Model);
    fn pass(&self, model: &Self::Model, micro: &mut MicroBatch<'_>) -> Result<LossSum, BoxError>;
    fn cut(&self, model: &Self::Model) -> Result<(Vec<Box<dyn Segment>>, Task<'static>)>;
    /// Trains on `batches()` with nothing of distkit's, and returns each step's loss.
    fn own_loop(&self, model: Self::Model) -> (Vec<f32>, Self::Model);
}

/// Batches of 7 and 3: a short last micro-batch, and a batch with too few for three ranks.
pub(crate) fn batch(step: u64) -> Vec<usize> {
    Sampler::new(17, 7, 0).unwrap().batch(step)
}

pub(crate) fn pixels(samples: &[usize]) -> Vec<f32> {
    let image =
        |&sample| (0..28 * 28).map(move |at| RandomKey::new(sample as u64).uniform(at) as f32);
    samples.iter().flat_map(image).collect()
}

pub(crate) fn labels(samples: &[usize]) -> Vec<u32> {
    samples.iter().map(|&sample| sample as u32 % 10).collect()
}

pub(crate) fn tokens(samples: &[usize], shift: usize) -> Vec<u32> {
    let row =
        |&sample| (shift..shift + CONTEXT).map(move |at| ((sample * 7 + at * at) % 256) as u32);
    samples.iter().flat_map(row).collect()
}

/// A configuration from `key=value` words.
pub(crate) fn config(words: &str) -> Config {
    let [lr, momentum, beta2, epsilon, decay] = ADAMW;
    let mut table = serde_json::json!({
        "threads": 1, "micro-batch": MICRO_BATCH, "lr": lr, "momentum": momentum, "beta2": beta2,
        "epsilon": epsilon, "weight-decay": decay,
    });
    for (key, value) in words.split_whitespace().filter_map(|word| word.split_once('=')) {
        table[key] = value.parse().unwrap_or_else(|_| value.into());
    }
    serde_json::from_value(table).unwrap()
}

pub(crate) fn options() -> Options {
    let mut options = Options::default();
    options.timeout = Duration::from_secs(120);
    options
}

/// The one result that all ranks must have.
pub(crate) fn on_ranks<R: PartialEq + Send>(
    ranks: usize,
    words: &str,
    work: impl Fn(&Group, Mesh) -> Result<R> + Sync,
) -> Result<R> {
    let mut results =
        run_ranks(ranks, &options(), |group| work(&group, Mesh::new(&group, &config(words))?))?;
    assert!(results.iter().all(|result| *result == results[0]), "the ranks disagree");
    Ok(results.swap_remove(0))
}

#[track_caller]
pub(crate) fn assert_fails<R>(result: Result<R>, expected: &str) {
    let error = result.err().expect("it should have failed").to_string();
    assert!(error.contains(expected), "{error}");
}

/// Draws the matrices by name, in place of the framework's unseeded numbers. Other ranks than 0
/// get others, which a trainer must replace.
fn seeded<N: Net>(rank: usize, dropout: bool) -> (N, N::Model) {
    let (net, mut model) = N::build(dropout);
    let draw = model.visit(&mut |it| {
        let (key, fan) = (RandomKey::new(rank as u64).named(it.name), it.values.len() as f64);
        let ones = it.values.iter().all(|&value| value == 1.0);
        for (value, at) in it.values.iter_mut().zip(0..).filter(|_| !ones) {
            *value = (key.normal(at) * 0.5 * fan.powf(-0.25)) as f32;
        }
        Ok(())
    });
    draw.map(|()| (net, model)).unwrap()
}

pub(crate) fn values(model: &mut impl Parameters, statistics: bool) -> Weights {
    let mut all = Weights::new();
    let visit = model.visit(&mut |it| {
        let wanted = (it.role == Role::Statistic) == statistics;
        all.extend(wanted.then(|| (it.name.to_owned(), it.values.to_vec())));
        Ok(())
    });
    visit.map(|()| all).unwrap()
}

#[derive(PartialEq)]
struct Outcome {
    losses: Vec<f64>,
    weights: Weights,
    statistics: Weights,
}

impl Outcome {
    fn new(losses: Vec<f64>, model: &mut impl Parameters) -> Self {
        Self { losses, weights: values(model, false), statistics: values(model, true) }
    }

    #[track_caller]
    fn assert_same_bits(&self, other: &Self, layout: &str) {
        assert_eq!(self.losses, other.losses, "{layout}");
        assert!(self.weights == other.weights, "{layout}: the weights differ");
    }

    #[track_caller]
    fn assert_within(&self, other: &Self, tolerance: f64) {
        assert_eq!(self.losses.len(), other.losses.len());
        for (ours, theirs) in self.losses.iter().zip(&other.losses) {
            assert!((ours - theirs).abs() <= tolerance, "loss {ours} against {theirs}");
        }
        for (name, theirs) in &other.weights {
            let gaps = self.weights[name].iter().zip(theirs).map(|(a, b)| f64::from(a - b).abs());
            let gap = gaps.max_by(f64::total_cmp).unwrap();
            assert!(gap <= tolerance, "{name} is off by {gap}");
        }
    }
}

/// Trains up to step `until`, from the checkpoint in `folder` if there is one, and saves there.
fn whole<N: Net>(ranks: usize, words: &str, until: u64, folder: Option<&Path>) -> Outcome {
    let outcome = on_ranks(ranks, words, |group, mesh| {
        let (net, model) = seeded::<N>(group.rank(), false);
        let (mut trainer, mut losses) = (DataParallel::new(mesh, model)?, Vec::new());
        let mut directory = folder.map(|folder| Directory::shared(folder, group)).transpose()?;
        directory.as_mut().map(|it| it.resume(&mut trainer)).transpose()?;
        for step in trainer.steps()..until {
            losses.extend(
                trainer.step(&batch(step), |model, micro| net.pass(model, micro))?.loss.mean(),
            );
        }
        directory.as_mut().map(|it| it.save(until, &trainer)).transpose()?;
        Ok(Outcome::new(losses, trainer.model()))
    });
    outcome.unwrap()
}

fn segmented<N: Net>(ranks: usize, words: &str, folder: Option<&Path>) -> (Outcome, LossSum) {
    let outcome = on_ranks(ranks, words, |group, mesh| {
        let (net, model) = seeded::<N>(group.rank(), false);
        let (segments, task) = net.cut(&model)?;
        let (mut trainer, mut losses) = (Segmented::new(mesh, model, segments)?, Vec::new());
        if let Some(folder) = folder {
            Directory::shared(folder, group)?.resume(&mut trainer)?;
        }
        for step in trainer.steps()..STEPS {
            losses.extend(trainer.step(&batch(step), &task)?.loss.mean());
        }
        let held_out = trainer.evaluate(&[20, 21, 22], &task)?;
        Ok((Outcome::new(losses, &mut trainer.into_model()?), held_out))
    });
    outcome.unwrap()
}

pub(crate) fn same_bits_on_any_ranks<N: Net>() {
    let alone = whole::<N>(1, "", STEPS, None);
    assert!(alone.losses[STEPS as usize - 1] < alone.losses[0], "{:?}", alone.losses);
    for (ranks, words) in [(2, ""), (3, "zero=1 bucket-mb=0.01")] {
        let outcome = whole::<N>(ranks, words, STEPS, None);
        outcome.assert_same_bits(&alone, &format!("{ranks} ranks, {words}"));
        let first = values(&mut seeded::<N>(0, false).1, true);
        assert!(first.iter().all(|(name, first)| outcome.statistics[name] != *first));
    }
}

/// Ranks 0 and 1 take four steps. Then rank 0 is lost, and the rest go on with ranks that are new.
pub(crate) fn a_keeper_carries_it_to_other_ranks<N: Net>() {
    let alone = whole::<N>(1, "", STEPS, None);
    let (in_segments, _) = segmented::<N>(1, "", None);
    let carried = run_ranks(4, &options(), |world| -> Result<_> {
        let rank = world.rank();
        let mut whole = Keeper::default();
        let mut cut = Keeper::default();
        let mut outcomes = None;
        for (is_member, steps) in [(rank < 2, 0..4), (rank > 0, 4..STEPS)] {
            let group = &world.split(is_member.into(), 0)?;
            if !is_member {
                continue;
            }
            // Other first weights, so that only the state can bring the right ones.
            let seed = group.rank() + steps.start as usize;
            let (net, model) = seeded::<N>(seed, false);
            let trainer = DataParallel::new(Mesh::new(group, &config(""))?, model)?;
            let trainer = whole.keep(group, trainer)?;
            let (cut_net, model) = seeded::<N>(seed, false);
            let (segments, task) = cut_net.cut(&model)?;
            let segmented = Segmented::new(Mesh::new(group, &config(""))?, model, segments)?;
            let segmented = cut.keep(group, segmented)?;
            assert_eq!([trainer.steps(), segmented.steps()], [steps.start; 2]);
            let mut losses = Vec::new();
            for step in steps {
                trainer.step(&batch(step), |model, micro| net.pass(model, micro))?;
                losses.extend(segmented.step(&batch(step), &task)?.loss.mean());
            }
            outcomes = Some((values(trainer.model(), false), losses));
        }
        Ok(outcomes)
    });
    for (weights, losses) in carried.unwrap().into_iter().skip(1).map(Option::unwrap) {
        assert!(weights == alone.weights, "the weights differ");
        assert_eq!(losses, in_segments.losses[4..]);
    }
}

pub(crate) fn close_to_the_frameworks_own_loop<N: Net>() {
    let (net, model) = seeded::<N>(0, false);
    let (losses, mut model) = net.own_loop(model);
    let own = Outcome::new(losses.into_iter().map(f64::from).collect(), &mut model);
    // The frameworks decay vectors too.
    let words = format!(r#"clip=0 groups=[{{"paths":["*"],"weight-decay":{}}}]"#, ADAMW[4]);
    whole::<N>(2, &words, STEPS, None).assert_within(&own, 1e-5);
    // A power of two changes no bit, so the loss scale must come out again without a trace.
    let scaled = whole::<N>(2, &format!("{words} precision=f16"), STEPS, None);
    scaled.assert_within(&own, 1e-5);
}

pub(crate) fn compressed_gradients_keep_the_replicas_equal<N: Net>() {
    let [exact, lossy] = ["", r#"compress=quant:8 compression={"warmup-steps":0}"#]
        .map(|words| whole::<N>(2, words, STEPS, None));
    assert!(lossy.weights != exact.weights, "nothing was compressed");
    lossy.assert_within(&exact, 0.1);
}

pub(crate) fn segments_give_the_same_bits_on_any_layout<N: Net>() {
    let (alone, held_out) = segmented::<N>(1, "", None);
    let folder = tempfile::tempdir().unwrap();
    alone.assert_within(&whole::<N>(1, "", STEPS, None), 1e-5);
    for (ranks, words) in [
        (2, "stages=2"),
        (4, "stages=2 schedule=zero-bubble zero=1"),
        (3, "zero=3"),
        (2, "bucket-mb=0.001"),
    ] {
        let (outcome, loss) = segmented::<N>(ranks, words, None);
        outcome.assert_same_bits(&alone, words);
        // With one replica, the statistics too have seen the same micro-batches in the same order.
        if alone.statistics.is_empty() || words == "stages=2" {
            assert!(outcome.statistics == alone.statistics && loss == held_out, "{words}");
        }
    }
    let early = whole::<N>(2, "zero=2", 4, Some(folder.path()));
    let (mut resumed, _) = segmented::<N>(2, "stages=2", Some(folder.path()));
    resumed.losses.splice(..0, early.losses);
    resumed.assert_within(&alone, 1e-5);
}

pub(crate) fn a_group_freezes_weights_at_rank_0s_values<N: Net>() {
    let first = values(&mut seeded::<N>(0, false).1, false);
    let frozen = Vec::from_iter(first.keys().step_by(2));
    let words = format!("groups={}", serde_json::json!([{"paths": frozen, "frozen": true}]));
    let (alone, _) = segmented::<N>(1, &words, None);
    for (name, values) in &first {
        assert_eq!(alone.weights[name] == *values, frozen.contains(&name), "{name}");
    }
    let folder = tempfile::tempdir().unwrap();
    let early = whole::<N>(2, &words, 4, Some(folder.path()));
    let (mut resumed, _) = segmented::<N>(2, &format!("{words} zero=3"), Some(folder.path()));
    resumed.losses.splice(..0, early.losses);
    resumed.assert_within(&alone, 1e-5);
}

pub(crate) fn weights_are_updated_where_they_lie<N: Net>() {
    let addresses = |model: &mut N::Model| {
        let mut all = BTreeMap::new();
        let visit = model.visit_roles(&[Role::Trained], &mut |it| {
            all.insert(it.name.to_owned(), it.values.as_ptr() as usize);
            Ok(())
        });
        visit.map(|()| all)
    };
    let moved = on_ranks(1, "", |_, mesh| {
        let (net, model) = seeded::<N>(0, false);
        let mut trainer = DataParallel::new(mesh, model)?;
        let before = addresses(trainer.model())?;
        trainer.step(&batch(0), |model, micro| net.pass(model, micro))?;
        let after = addresses(trainer.model())?;
        Ok(Vec::from_iter(before.into_iter().filter(|(name, address)| after[name] != *address)))
    });
    assert_eq!(moved.unwrap(), []);
}

/// The bytes that come from the device in a step of two micro-batches on rank 0, after the first.
fn downloaded<N: Net>(ranks: usize, words: &str, is_cut: bool) -> u64 {
    let bytes = run_ranks(ranks, &options(), |group| -> Result<u64> {
        let mesh = Mesh::new(&group, &config(words))?;
        let (net, model) = seeded::<N>(0, false);
        let batch = [0, 1, 2, 3];
        let stats = if is_cut {
            let (segments, task) = net.cut(&model)?;
            let mut trainer = Segmented::new(mesh, model, segments)?;
            [(); 2].map(|()| trainer.step(&batch, &task).map(|_| trainer.stats()))
        } else {
            let mut trainer = DataParallel::new(mesh, model)?;
            let pass = |model: &mut _, micro: &mut MicroBatch<'_>| net.pass(model, micro);
            [(); 2].map(|()| trainer.step(&batch, pass).map(|_| trainer.stats()))
        };
        let [first, second] = stats;
        Ok(second?.bytes_from_device - first?.bytes_from_device)
    });
    bytes.unwrap().into_iter().sum::<u64>() / ranks as u64
}

pub(crate) fn a_step_moves_only_scalars_and_exchanged_shards_to_the_host<N: Net>() {
    let weights = values(&mut seeded::<N>(0, false).1, false);
    let model: u64 = weights.values().map(|values| size_of_val(&values[..]) as u64).sum();
    // The squared norm comes as 32 numbers.
    let norm = 32 * 4;
    for words in ["", "optimizer=sgd zero=2"] {
        assert_eq!(downloaded::<N>(1, words, false), norm, "{words}");
    }
    // A model that its user can reach is watched for changes, with one number for each weight.
    let alone = downloaded::<N>(1, "zero=3 recompute=true", true);
    assert!([norm, norm + 4 * weights.len() as u64].contains(&alone), "{alone}");
    // Half of a rank's gradient goes to its peer, and then its half of the sum or of the weights.
    for words in ["", "zero=1"] {
        assert_eq!(downloaded::<N>(2, words, false), norm + model, "{words}");
    }
    // A rule that only the host knows shows that the counter counts.
    assert!(downloaded::<N>(1, "optimizer=muon", false) > model);
    println!("of a model of {model} bytes, a step on one rank moves {norm} to the host");
}

/// Runs this test program again as the ranks of real jobs, of which the first loses rank 1.
pub(crate) fn resumes_exactly_after_a_kill<N: Net>() {
    if let Some((group, orders)) = processes::as_a_rank() {
        let outcome =
            worker::<N>(&group, orders["folder"].as_str().unwrap(), orders["fatal"].as_u64());
        return outcome.unwrap_or_else(|error| panic!("{error}"));
    }
    let job = |ranks: usize, folder: &Path, fatal_step: Option<u64>| {
        processes::job(ranks, serde_json::json!({"folder": folder, "fatal": fatal_step}))
    };
    let [calm, disturbed] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let killed = job(2, disturbed.path(), Some(5));
    assert_eq!(killed[1].status.signal(), Some(9));
    assert!(String::from_utf8_lossy(&killed[0].stdout).contains("rank 1"), "{:?}", killed[0]);
    assert_eq!(Directory::new(disturbed.path()).steps().unwrap(), [2, 4]);
    for ended in job(3, disturbed.path(), None).into_iter().chain(job(1, calm.path(), None)) {
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stdout));
    }
    let [calm, disturbed] = [calm, disturbed].map(|folder| {
        let saved = Checkpoint::open(Directory::new(folder.path()).step_path(STEPS)).unwrap();
        let (from, mut model) = (Restore::new(&saved).nest("model"), N::build(false).1);
        model
            .visit(&mut |it| from.tensor(it.name, it.shape, &Placement::Replicated, it.values))
            .unwrap();
        values(&mut model, false)
    });
    assert!(calm == disturbed, "the weights differ");
}

fn worker<N: Net>(group: &Group, folder: &str, fatal_step: Option<u64>) -> Result<()> {
    let rank = group.rank();
    let (net, model) = seeded::<N>(rank, true);
    let mut trainer = DataParallel::new(Mesh::new(group, &config("zero=1"))?, model)?;
    let mut directory = Directory::shared(folder, group)?;
    directory.resume(&mut trainer)?;
    for step in trainer.steps()..STEPS {
        trainer.step(&batch(step), |model, micro| {
            if rank == 1 && fatal_step == Some(step) {
                rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                )?;
            }
            net.pass(model, micro)
        })?;
        if trainer.steps() % 2 == 0 {
            directory.save(trainer.steps(), &trainer)?;
        }
    }
    Ok(())
}

/// A module `$name` with the tests above for the network `$net`, whose trainer keeps its state on the
/// host or, if so marked, on the network's device.
macro_rules! adapter_tests {
    ($name:ident, $net:ty) => {
        adapter_tests!($name, $net: a_keeper_carries_it_to_other_ranks
            same_bits_on_any_ranks close_to_the_frameworks_own_loop
            compressed_gradients_keep_the_replicas_equal segments_give_the_same_bits_on_any_layout
            a_group_freezes_weights_at_rank_0s_values weights_are_updated_where_they_lie
            resumes_exactly_after_a_kill);
    };
    ($name:ident, $net:ty, on its device) => {
        adapter_tests!($name, $net: a_keeper_carries_it_to_other_ranks
            same_bits_on_any_ranks close_to_the_frameworks_own_loop
            compressed_gradients_keep_the_replicas_equal segments_give_the_same_bits_on_any_layout
            a_group_freezes_weights_at_rank_0s_values
            a_step_moves_only_scalars_and_exchanged_shards_to_the_host);
    };
    ($name:ident, $net:ty: $($(#[$attribute:meta])* $test:ident)+) => {
        mod $name {
            $(#[test]
            $(#[$attribute])*
            fn $test() {
                $crate::suite::$test::<$net>();
            })+
        }
    };
}
