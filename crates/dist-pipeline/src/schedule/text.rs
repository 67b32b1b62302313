use std::fmt;
use std::str::FromStr;

use super::{Action, Pass, Schedule, ScheduleError};

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.actions.iter().try_for_each(|actions| {
            let words: Vec<_> = actions.iter().map(Action::to_string).collect();
            writeln!(f, "{}", words.join(" "))
        })
    }
}

impl FromStr for Schedule {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        if text.len() > Self::MAX_TEXT_BYTES {
            let limit = Self::MAX_TEXT_BYTES >> 20;
            return Err(ScheduleError::new(format_args!("the text is longer than {limit} MiB")));
        }
        let mut ranks = Vec::new();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let line = line.split_once('#').map_or(line, |(actions, _comment)| actions);
            let words = line.split(|c: char| c == ',' || c.is_whitespace());
            let actions = words
                .filter(|word| !word.is_empty())
                .map(|word| parse_action(word).ok_or_else(|| not_an_action(number, word)))
                .collect::<Result<Vec<_>, _>>()?;
            if !actions.is_empty() {
                ranks.push(actions);
            }
        }
        Self::new(ranks)
    }
}

fn parse_action(word: &str) -> Option<Action> {
    Pass::ALL.into_iter().find_map(|pass| {
        let (stage, micro_batch) =
            word.split_once(|letter: char| letter.eq_ignore_ascii_case(&pass.letter()))?;
        Some(Action { stage: stage.parse().ok()?, pass, micro_batch: micro_batch.parse().ok()? })
    })
}

fn not_an_action(line: usize, word: &str) -> ScheduleError {
    let start: String = word.chars().take(24).collect();
    ScheduleError::new(format_args!(
        "line {line}: {start:?} is not an action such as 2F5 (stage, then F, B, I or W, then \
         micro-batch)"
    ))
}
