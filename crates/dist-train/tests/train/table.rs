//! Runs the table of features and trainers in `docs/layouts.md`. A cell that says "yes" must give
//! the bits of one process, and any other must be refused with the words that it has.

use dist_ckpt::Directory;
use dist_core::{LossSum, Result};
use dist_train::{DataParallel, Rule, Sampler, Segmented, Step, Trainer};

use crate::fronts::{Front, HELD_OUT, Own};
use crate::harness::{agreed, assert_fails, config, gpt, on_ranks};
use crate::lion::Lion;

const GROUPS: &str = r#"weight-decay=0.1 groups=[{"paths":["h.1"],"lr-factor":3},{"paths":["*.mlp"],"optimizer":"sgd"}]"#;
const FROZEN: &str =
    r#"groups=[{"paths":["w?e","h.0","h.2.mlp","*.c_attn.weight"],"frozen":true}]"#;
/// It keeps every element, so that the sum of two micro-batches is exact.
const LOSSLESS: &str = r#"compress=topk:1 compression={"warmup-steps":0,"min-elements":64}"#;

/// The ranks and the settings of each leg of a run. A leg resumes from the one before it.
type Legs = &'static [(usize, &'static str)];

/// For each row: the settings that one process has too, and the layouts that must give its bits.
fn cases(feature: &str) -> (&'static str, Vec<Legs>) {
    let sharded: Vec<Legs> =
        vec![&[(3, "zero=1")], &[(2, "zero=2 bucket-mb=0.004")], &[(4, "servers=2")]];
    match feature {
        "replicas" => ("", vec![&[(2, "")], &[(3, "threads=2 bucket-mb=0.004")]]),
        "ZeRO-1" => ("", vec![&[(2, "zero=1")], &[(3, "zero=1")]]),
        "ZeRO-2" => ("", vec![&[(2, "zero=2")], &[(5, "zero=2")]]),
        "ZeRO-3" => ("", vec![&[(2, "zero=3")], &[(5, "zero=3 overlap=false")]]),
        "stages" => {
            ("", vec![&[(3, "stages=3")], &[(4, "stages=2 zero=3 schedule=zero-bubble-v")]])
        }
        "tensor parallelism" => ("tensor=2", vec![&[(4, "zero=1")]]),
        "servers" => ("", vec![&[(3, "servers=1")], &[(4, "servers=2")]]),
        "staleness" => ("", vec![&[(3, "servers=1 staleness=2")]]),
        "bf16" => ("precision=bf16", sharded),
        "f16" => ("precision=f16", sharded),
        "compression" => ("micro-batch=7", vec![&[(2, LOSSLESS)]]),
        "recomputation" => {
            ("", vec![&[(2, "recompute=true")], &[(4, "recompute=true stages=2 zero=3")]])
        }
        "parameter groups" => (GROUPS, sharded),
        "frozen weights" => {
            (FROZEN, [sharded, vec![&[(2, ""), (3, "zero=1"), (2, "zero=2")]]].concat())
        }
        "Muon" => ("optimizer=muon", [sharded, vec![&[(2, "zero=1"), (3, "zero=2")]]].concat()),
        "your own rule" => ("lion", [sharded, vec![&[(2, "zero=1"), (3, "zero=2")]]].concat()),
        "evaluation" => ("", vec![&[(4, "zero=2")], &[(7, "")]]),
        "resuming on other ranks" => {
            ("", vec![&[(2, "zero=1"), (5, "zero=2"), (3, "servers=1"), (1, "")]])
        }
        other => panic!("the table's row `{other}` has no test"),
    }
}

#[derive(PartialEq)]
pub(crate) struct Outcome {
    last_step: Step,
    evaluation: (LossSum, Vec<f64>),
    pub(crate) weights: Vec<f64>,
}

/// Four steps, shared among the legs.
pub(crate) fn run<F: Front>(numerics: &str, legs: &[(usize, &str)]) -> Result<Outcome> {
    let folder = tempfile::tempdir().unwrap();
    let outcomes = legs.iter().enumerate().map(|(leg, &(ranks, words))| {
        let mut config = config(&format!("{} {words}", numerics.replace("lion", "")));
        config.rule = (numerics == "lion").then(|| Rule::new(Lion { beta1: 0.9, beta2: 0.99 }));
        let outcomes = on_ranks(ranks, |group| {
            let mut front = F::build(&group, &config, gpt())?;
            let mut batches = Sampler::new(29, 13, 0)?;
            let mut directory = Directory::shared(folder.path(), &group)?;
            let first = directory
                .resume(&mut (&mut front, &mut batches))?
                .map_or(0, |resumed| resumed.step);
            let last = (4 * (leg + 1) / legs.len()) as u64;
            let mut last_step = Step::default();
            for _ in first..last {
                let step = front.step(&mut batches)?;
                // A worker that waits for each of its steps is never stale.
                last_step = front.settle()?.unwrap_or(step);
            }
            if leg + 1 < legs.len() {
                directory.save(last, &(&mut front, &mut batches))?;
            }
            Ok(Outcome { last_step, evaluation: front.evaluate()?, weights: front.weights()? })
        });
        outcomes.map(agreed)
    });
    Ok(outcomes.collect::<Result<Vec<_>>>()?.pop().unwrap())
}

fn check_column<F: Front>() {
    let page = include_str!("../../../../docs/layouts.md");
    let lines = page.lines().skip_while(|line| !line.starts_with("| feature |"));
    let rows: Vec<Vec<_>> = lines
        .take_while(|line| line.starts_with('|'))
        .map(|line| line.split('|').map(str::trim).collect())
        .collect();
    let column = rows[0].iter().position(|heading| heading.trim_matches('`') == F::NAME).unwrap();
    assert_eq!(rows.len(), 2 + 18, "a row of the table is missing");
    let plain = run::<F>("", &[(1, "")]).unwrap();
    for row in &rows[2..] {
        let (numerics, layouts) = cases(row[1]);
        if let Some(reason) = row[column].strip_prefix("no: ") {
            assert_fails(run::<F>(numerics, layouts[0]), reason);
            continue;
        }
        assert!(row[column].starts_with("yes"), "{row:?}");
        let alone =
            run::<F>(numerics, &[(config(&numerics.replace("lion", "")).tensor, "")]).unwrap();
        assert!(
            alone.last_step.applied && (numerics.is_empty() || alone != plain),
            "{row:?} had no effect"
        );
        assert_eq!(
            alone.evaluation.1[0],
            f64::from((1 << HELD_OUT.len()) - 1),
            "each sample counts once"
        );
        for legs in layouts {
            let outcome = run::<F>(numerics, legs)
                .unwrap_or_else(|error| panic!("{row:?}, {legs:?}: {error}"));
            assert!(outcome == alone, "{row:?}, {legs:?}");
        }
    }
}

#[test]
fn the_column_of_trainer() {
    check_column::<Trainer>();
}

#[test]
fn the_column_of_data_parallel() {
    check_column::<DataParallel<Own>>();
}

#[test]
fn the_column_of_segmented() {
    check_column::<Segmented<Own>>();
}

#[test]
fn muon_groups_and_frozen_weights_keep_their_bits_under_zero_3_and_stages() {
    let tied_muon = r#"groups=[{"paths":["*"],"optimizer":"muon"}]"#;
    let only_the_end =
        r#"groups=[{"paths":["*"],"frozen":true},{"paths":["ln_f"],"frozen":false}]"#;
    for numerics in ["optimizer=muon", tied_muon, GROUPS, FROZEN, only_the_end, "lion"] {
        let alone = run::<Trainer>(numerics, &[(1, "")]).unwrap();
        for layout in
            [(3, "zero=3 threads=2"), (3, "stages=3"), (4, "stages=2 zero=3 schedule=zero-bubble")]
        {
            assert!(
                run::<Trainer>(numerics, &[layout]).unwrap() == alone,
                "{numerics}, {layout:?}"
            );
            assert!(
                run::<Segmented<Own>>(numerics, &[layout]).unwrap() == alone,
                "{numerics}, {layout:?}"
            );
        }
    }
}
