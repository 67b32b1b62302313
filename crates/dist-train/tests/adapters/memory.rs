//! What stages and ZeRO-3 save a model whose state is most of its memory.

use dist_core::Result;
use dist_train::Mesh;
use serde_json::json;

use crate::processes::{as_a_rank, report, reports};
use crate::suite::config;

/// The model: this many square matrices, which take 96 MiB.
pub(crate) const LAYERS: usize = 24;
pub(crate) const WIDTH: usize = 1024;
pub(crate) const STEPS: usize = 2;
/// One micro-batch for each of two ranks, with which plain data parallelism needs the least.
pub(crate) const BATCH: [usize; 4] = [0, 1, 2, 3];

fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// `train` builds the model, in one piece or in segments, trains it and returns the last loss.
pub(crate) fn stages_and_zero_3_save_memory(train: fn(Mesh, bool) -> Result<f64>) {
    if let Some((group, orders)) = as_a_rank() {
        let words = orders["words"].as_str().unwrap();
        let loss = train(Mesh::new(&group, &config(words)).unwrap(), !words.is_empty()).unwrap();
        return report(json!([peak_mib(), loss]));
    }
    let run = |words: &str| {
        let ranks = reports(2, json!({ "words": words }));
        let peak = ranks.iter().map(|rank| rank[0].as_f64().unwrap()).fold(0.0, f64::max);
        (peak, ranks[0][1].as_f64().unwrap())
    };
    let (plain, plain_loss) = run("");
    for words in ["stages=2", "zero=3", "zero=3 recompute=true"] {
        let (peak, loss) = run(words);
        println!("{words}: {peak:.0} MiB, which is {:.2} of {plain:.0} MiB", peak / plain);
        assert!((loss / plain_loss - 1.0).abs() < 1e-5, "{words}: {loss} against {plain_loss}");
        assert!(peak <= 0.65 * plain, "{words}");
    }
}
