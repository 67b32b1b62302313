//! What to run after a divergence.

use dist_recipes::{Config, Diverged};

/// The error, and below it this process's own command with a lower learning rate.
pub(super) fn after(diverged: &Diverged, config: &Config) -> String {
    let mut changes = vec![("--lr", diverged.lower_lr)];
    if config.train.min_lr > 0.0 {
        let share = config.train.min_lr / config.train.lr;
        changes.push(("--min-lr", diverged.lower_lr * share.min(1.0)));
    }
    let mut words: Vec<_> = std::env::args_os().map(|it| it.display().to_string()).collect();
    for (option, value) in changes {
        if let Some(at) = words.iter().position(|word| word == option) {
            words.drain(at..words.len().min(at + 2));
        }
        words.retain(|word| !word.starts_with(&format!("{option}=")));
        words.extend([option.to_owned(), value.to_string()]);
    }
    let command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    let aim = if diverged.sound_checkpoint.is_some() { "go on from there" } else { "try again" };
    format!("{diverged}. To {aim} at a lower learning rate:\n    {command}")
}
