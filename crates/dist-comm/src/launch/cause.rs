//! Finds the root cause among the failures of one attempt.

use libc::{SIGKILL, SIGTERM};

use super::error::{signal_exit_code, signal_name};
use super::protocol::End;
use super::{Blame, LaunchError};

/// What is known of how an attempt ended.
#[derive(Default)]
pub(super) struct Evidence {
    /// In the order in which they came.
    pub(super) ends: Vec<(usize, End)>,
    pub(super) blames: Vec<Blame>,
    /// The signal that was passed to the ranks, if it came before any failure.
    pub(super) signal: Option<i32>,
}

impl Evidence {
    pub(super) fn end_of(&self, rank: usize) -> Option<&End> {
        self.ends.iter().find(|(ended, _)| *ended == rank).map(|(_, end)| end)
    }

    fn blamed_by(&self, rank: usize) -> Option<usize> {
        self.blames.iter().find(|blame| blame.rank == rank).map(|blame| blame.culprit)
    }

    pub(super) fn verdict(&self) -> Result<(), LaunchError> {
        let Some((mut rank, mut end)) = self.first_failure() else { return Ok(()) };
        let mut chain = vec![rank];
        while let Some(culprit) = self.blamed_by(rank) {
            let aside = match self.end_of(culprit) {
                None => break,
                Some(&End::SUCCESS) => format!(" after rank {culprit} had exited with code 0"),
                Some(_) if chain.contains(&culprit) => {
                    // Each side of a cut link blames the other. Tell it as the first one saw it.
                    let (first, other) = (chain[0], *chain.get(1).unwrap_or(&culprit));
                    let aside = format!(" after it lost contact with rank {other}");
                    return Err(self.describe(first, self.end_of(first).unwrap_or(end), &aside));
                }
                Some(culprit_end) => {
                    (rank, end) = (culprit, culprit_end);
                    chain.push(rank);
                    continue;
                }
            };
            return Err(self.describe(rank, end, &aside));
        }
        Err(self.describe(rank, end, ""))
    }

    /// A program that reports no blame leaves only the order of exits, which a busy host can
    /// muddle. But no rank gets SIGKILL because a peer failed, so that goes first.
    fn first_failure(&self) -> Option<(usize, &End)> {
        let failures = self.ends.iter().filter(|(_, end)| *end != End::SUCCESS);
        let precedence = |end: &End| match end {
            End::Killed(SIGKILL) => 0,
            _ if self.is_by_signal(end) => 2,
            _ => 1,
        };
        failures.min_by_key(|(_, end)| precedence(end)).map(|(rank, end)| (*rank, end))
    }

    fn is_by_signal(&self, end: &End) -> bool {
        self.signal.is_some_and(|signal| {
            // A rank that stops because its peers do may not know which signal they had.
            let codes = [signal, SIGTERM].map(|signal| End::Exited(signal_exit_code(signal)));
            codes.contains(end) || [End::Killed(signal), End::Cleared].contains(end)
        })
    }

    fn describe(&self, rank: usize, end: &End, aside: &str) -> LaunchError {
        if let Some(signal) = self.signal.filter(|_| self.is_by_signal(end)) {
            return LaunchError::Interrupted { signal };
        }
        let (exit_code, what) = match end {
            End::Unknown(error) => return error.clone(),
            End::Exited(code) => (*code, format!("exited with code {code}")),
            End::Killed(signal) => {
                (signal_exit_code(*signal), format!("was killed by {}", signal_name(*signal)))
            }
            End::Stopped => (1, "was stopped and not continued, so the launcher killed it".into()),
            End::Cleared => {
                (1, "failed its peers but did not exit, so the launcher ended it".into())
            }
        };
        LaunchError::Rank { rank, exit_code, what_happened: what + aside }
    }
}

#[cfg(test)]
mod tests {
    use libc::{SIGABRT, SIGINT};

    use super::End::{Cleared, Exited, Killed, Stopped};
    use super::*;

    fn verdict(ends: &[(usize, End)], blames: &[(usize, usize)], signal: Option<i32>) -> String {
        let blames = blames.iter().map(|&(rank, culprit)| Blame { rank, culprit }).collect();
        match (Evidence { ends: ends.to_vec(), blames, signal }).verdict() {
            Ok(()) => "ok".into(),
            Err(error) => format!("{}: {error}", error.exit_code()),
        }
    }

    #[test]
    fn without_blame_the_first_failure_counts() {
        assert_eq!(verdict(&[(0, Exited(0)), (1, Exited(0))], &[], None), "ok");
        let ends = [(2, Exited(0)), (1, Exited(7)), (0, Killed(SIGABRT)), (3, Cleared)];
        assert_eq!(verdict(&ends, &[], None), "7: rank 1 exited with code 7");
        let ends = [(0, Exited(1)), (1, Killed(SIGKILL))];
        assert_eq!(verdict(&ends, &[], None), "137: rank 1 was killed by SIGKILL");
    }

    #[test]
    fn blame_leads_to_the_rank_that_exits_last() {
        let ends = [(0, Exited(1)), (1, Exited(1)), (2, Exited(101))];
        assert_eq!(verdict(&ends, &[(0, 1), (1, 2)], None), "101: rank 2 exited with code 101");
        let stopped = verdict(&[(0, Exited(1)), (1, Stopped)], &[(0, 1)], None);
        assert!(stopped.starts_with("1: rank 1 was stopped"), "{stopped}");
    }

    #[test]
    fn blame_that_leads_to_no_failure_is_mentioned() {
        assert_eq!(
            verdict(&[(1, Exited(0)), (0, Exited(4))], &[(0, 1)], None),
            "4: rank 0 exited with code 4 after rank 1 had exited with code 0"
        );
        assert_eq!(
            verdict(&[(1, Exited(4)), (0, Exited(5))], &[(0, 1), (1, 0)], None),
            "4: rank 1 exited with code 4 after it lost contact with rank 0"
        );
        assert_eq!(verdict(&[(0, Exited(4))], &[(0, 9)], None), "4: rank 0 exited with code 4");
    }

    #[test]
    fn a_signal_hides_no_failure_of_another_kind() {
        let ends = [(0, Killed(SIGTERM)), (1, Exited(1)), (2, Exited(143))];
        assert_eq!(verdict(&ends, &[(1, 0)], Some(SIGTERM)), "143: ended by SIGTERM");
        assert_eq!(verdict(&ends, &[], Some(SIGTERM)), "1: rank 1 exited with code 1");
        let heard_of_it = [(1, Exited(143)), (0, Exited(130))];
        assert_eq!(verdict(&heard_of_it, &[], Some(SIGINT)), "130: ended by SIGINT");
        assert_eq!(verdict(&[(0, Exited(0))], &[], Some(SIGTERM)), "ok");
    }
}
