//! Which of two claimants goes first, if both are of one job.

use std::cmp::Ordering;

/// One of the groups that a job has had. Each restart or regrouping makes a later one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Generation {
    pub(crate) job: u64,
    pub(crate) number: u64,
}

impl Generation {
    /// What a claim's line says of its holder's generation.
    pub(super) fn word(generation: Option<Self>) -> String {
        generation.map_or("-".into(), |Self { job, number }| format!("{job:016x}/{number}"))
    }

    /// Whether this one is earlier or later than the holder of the claim with this `line`. `None`
    /// if that is another job.
    pub(super) fn compare_with_holder(self, line: &[u8]) -> Option<Ordering> {
        let (job, number) = str::from_utf8(line).ok()?.split(' ').nth(2)?.split_once('/')?;
        let number: u64 = number.parse().ok()?;
        (u64::from_str_radix(job, 16) == Ok(self.job)).then(|| self.number.cmp(&number))
    }
}
