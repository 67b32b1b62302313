//! Trains a small GPT on two ranks, exports it as a Hugging Face folder, and writes text with it.

use std::sync::atomic::AtomicBool;

use dist_recipes::{Config, Event, Generator, Recipe, Sampling};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let text = folder.path().join("text.txt");
    let export = folder.path().join("model");
    std::fs::write(
        &text,
        "Many ranks make light work, and all end with the same bits.\n".repeat(20),
    )?;

    let mut config = Config::default();
    config.data = text;
    config.export = Some(export.clone());
    config.layers = Some(1);
    config.width = Some(32);
    config.context = Some(16);
    config.steps = 150;
    config.train.lr = 0.01;
    config.sample_tokens = 0;
    let recipe = Recipe::load(config)?;
    dist_comm::run_ranks(2, &Default::default(), |group| {
        recipe.run(&group, &AtomicBool::new(false), &mut |event| {
            if let Event::Step(progress) = event
                && let (0, 0, Some(loss)) = (group.rank(), progress.step % 30, progress.loss)
            {
                println!("step {:3}  loss {loss:.3}", progress.step);
            }
            Ok(())
        })
    })?;

    let mut sampling = Sampling::default();
    sampling.tokens = 50;
    sampling.temperature = 0.0;
    print!("Many ranks");
    Generator::open(export)?.write("Many ranks", &sampling, &mut |text| {
        print!("{text}");
        Ok(())
    })?;
    Ok(())
}
