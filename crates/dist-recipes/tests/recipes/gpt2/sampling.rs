use dist_recipes::{Generator, Sampling};

use super::folder::Model;
use super::{greedy, written};
use crate::{assert_fails, run, small_gpt};

#[test]
fn a_model_recites_what_it_learned_far_beyond_its_context() {
    let folder = Model::new().write();
    // Characters of one to four bytes, which must come out whole.
    folder.put("text.txt", "aé世🦀".repeat(40));
    let mut config = small_gpt(&folder.path("text.txt"));
    (config.steps, config.batch, config.train.lr) = (60, 16, 0.02);
    (config.ckpt, config.export) = (Some(folder.path("run")), Some(folder.path("out")));
    run(config, 2).unwrap();
    for path in ["run", "run/step-00000060", "out"] {
        let text = written(&folder.path(path), "aé世🦀aé世🦀", greedy(52));
        assert_eq!(text, "aé世🦀".repeat(5) + "a\u{fffd}", "{path}");
    }
}

#[test]
fn a_fine_tuned_checkpoint_writes_without_the_folder_that_it_came_from() {
    let folder = Model::new().write();
    let mut config = folder.config(2);
    (config.ckpt, config.export) = (Some(folder.path("run")), Some(folder.path("out")));
    (config.train.tensor, config.train.zero) = (2, 3);
    run(config, 4).unwrap();
    std::fs::remove_dir_all(folder.path("model")).unwrap();
    let [saved, exported] =
        ["run", "out"].map(|it| written(&folder.path(it), "", Sampling::default()));
    assert!(saved == exported && saved.len() >= 240, "{saved} {exported}");
}

#[test]
fn the_text_depends_on_the_seed_and_not_on_the_threads() {
    let folder = Model::new().write();
    let text = |seed, threads, top_k| {
        let mut sampling = greedy(40);
        (sampling.temperature, sampling.seed) = (2.0, seed);
        (sampling.threads, sampling.top_k) = (threads, top_k);
        written(&folder.path("model"), "the", sampling)
    };
    assert_eq!(text(1, 1, 0), text(1, 3, 0));
    assert_ne!(text(1, 1, 0), text(2, 1, 0));
    assert_eq!(text(1, 1, 1), written(&folder.path("model"), "the", greedy(40)));
}

#[test]
fn the_end_of_text_token_ends_the_text() {
    let mut model = Model::new();
    let endless = written(&model.write().path("model"), "the", Sampling::default());
    model.config["eos_token_id"] = model.tokenizer["model"]["vocab"]["Ġ"].clone();
    let ended = written(&model.write().path("model"), "the", Sampling::default());
    assert_eq!(ended, endless.split_once(' ').unwrap().0);
}

#[test]
fn a_model_whose_logits_are_not_finite_says_so() {
    let mut model = Model::new();
    model.tensors.get_mut("ln_f.bias").unwrap().1[0] = f32::NAN;
    let generator = Generator::open(model.write().path("model")).unwrap();
    assert_fails(generator.write("the", &greedy(1), &mut |_| Ok(())), "logits are not finite");
}
