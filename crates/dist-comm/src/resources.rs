//! What a rank may use of its host, once a scheduler has bound or capped it.

use std::fs;

use bytemuck::cast_slice_mut;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Group, Result, os};

/// As many as Linux's masks of cores hold.
const MAX_CORES: usize = 1024;
const MASK_WORDS: usize = MAX_CORES / 64;
/// candle and rayon size their thread pools by it.
const THREADS_VARIABLE: &str = "RAYON_NUM_THREADS";

/// The share of its host that one rank may use, as [`Group::resources`] works it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// How many compute threads the rank should run, at least 1. A core counts in full if the rank
    /// is the only one bound to it, and is otherwise divided among those that may run on it. So is
    /// a container's CPU quota.
    pub cores: usize,
    /// How many ranks, this one included, share its container or Slurm step, and so its limit on
    /// memory.
    pub container_ranks: usize,
}

impl Group {
    /// Collective: works out how many cores this rank may use, and how many ranks share its memory
    /// limit, given the group's other ranks on its host.
    pub fn resources(&self) -> Result<Resources> {
        let own = Allowance::of_this_thread();
        let mut all = vec![[0u64; WORDS]; self.size()];
        self.all_gather(&own.to_words(), cast_slice_mut::<_, u64>(&mut all))?;
        let all: Vec<_> = all.iter().map(Allowance::from_words).collect();
        Ok(own.share(&all))
    }
}

const WORDS: usize = 3 + MASK_WORDS;

/// What the operating system lets one rank use.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Allowance {
    /// Equal for ranks on the same hardware, whatever containers they are in.
    machine: u64,
    container: u64,
    /// The number of cores in `mask`, or the container's CPU quota if that is less.
    usable: u64,
    /// The cores that the rank may run on, as bits.
    mask: [u64; MASK_WORDS],
}

impl Allowance {
    pub(crate) fn of_this_thread() -> Self {
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed = os::allowed_cores().unwrap_or_else(|| (0..usable).collect());
        let mut mask = [0; MASK_WORDS];
        for core in allowed.into_iter().filter(|&core| core < MAX_CORES) {
            mask[core / 64] |= 1 << (core % 64);
        }
        // Slurm limits a step, and gives each of its tasks a cgroup below that.
        let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let cgroups: String = cgroups.lines().flat_map(|it| it.split("/task_").next()).collect();
        let namespace = fs::read_link("/proc/self/ns/cgroup").unwrap_or_default();
        let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        Self {
            machine: digest(&machine.unwrap_or_else(|_| os::host_identity())),
            container: digest(&format!("{} {cgroups}", namespace.display())),
            usable: usable as u64,
            mask,
        }
    }

    /// `ranks` includes this one.
    pub(crate) fn share(&self, ranks: &[Self]) -> Resources {
        let neighbours: Vec<_> = self.neighbours(ranks).collect();
        let users = |core| neighbours.iter().filter(|rank| rank.has(core)).count().max(1);
        let bound: f64 = self.cores().map(|core| (users(core) as f64).recip()).sum();
        // Three thirds must count as one core.
        let mut cores = (bound + 1e-6) as usize;
        let container_ranks = neighbours.iter().filter(|it| it.container == self.container).count();
        let container_ranks = container_ranks.max(1);
        if (self.usable as usize) < self.cores().count() {
            cores = cores.min(self.usable as usize / container_ranks);
        }
        Resources { cores: cores.max(1), container_ranks }
    }

    /// Whether the ranks on this machine, which are among `ranks`, can all run at once.
    pub(crate) fn is_enough_for(&self, ranks: &[Self]) -> bool {
        let neighbours: Vec<_> = self.neighbours(ranks).collect();
        let is_used = |&core: &usize| neighbours.iter().any(|rank| rank.has(core));
        neighbours.len() <= (0..MAX_CORES).filter(is_used).count()
    }

    fn neighbours<'a>(&self, ranks: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        ranks.iter().filter(|rank| rank.machine == self.machine)
    }

    fn has(&self, core: usize) -> bool {
        self.mask[core / 64] & 1 << (core % 64) != 0
    }

    fn cores(&self) -> impl Iterator<Item = usize> {
        (0..MAX_CORES).filter(|&core| self.has(core))
    }

    fn to_words(self) -> Vec<u64> {
        [&[self.machine, self.container, self.usable][..], &self.mask].concat()
    }

    fn from_words(&[machine, container, usable, ref mask @ ..]: &[u64; WORDS]) -> Self {
        Self { machine, container, usable, mask: *mask }
    }
}

fn digest(text: &str) -> u64 {
    bytemuck::pod_read_unaligned(&Sha256::digest(text)[..8])
}

/// The right to set [`THREADS_VARIABLE`], without which candle counts every core of the machine.
///
/// This is tested here because a `#[test]` is never its process's only thread:
///
/// ```standalone_crate
/// # #[cfg(target_os = "linux")] {
/// use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
///
/// let mut one_core = CpuSet::new();
/// one_core.set(sched_getcpu());
/// sched_setaffinity(None, &one_core)?;
/// // SAFETY: there is no other thread.
/// unsafe { std::env::remove_var("RAYON_NUM_THREADS") };
/// dist_comm::Group::from_env(&Default::default())?;
/// assert_eq!(std::env::var("RAYON_NUM_THREADS").expect("a machine of several cores"), "1");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub(crate) struct ThreadLimit(());

impl ThreadLimit {
    /// `None` if the user has chosen, or if the process has a second thread: C code there could be
    /// reading the environment while it changes. Without `/proc`, that is assumed.
    pub(crate) fn claim() -> Option<Self> {
        let is_alone = fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
        (is_alone && std::env::var_os(THREADS_VARIABLE).is_none()).then_some(Self(()))
    }

    /// A rank that has the whole machine keeps the frameworks' own defaults.
    ///
    /// # Safety
    /// The only threads started since [`Self::claim`] are those of this crate's rendezvous and job.
    pub(crate) unsafe fn set(self, cores: usize) {
        // SAFETY: the call takes a constant and only returns a number.
        let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        if usize::try_from(online).is_ok_and(|online| cores < online) {
            // SAFETY: the caller vouches for the other threads, and those never look up a name or
            // call anything else in C that reads the environment.
            unsafe { std::env::set_var(THREADS_VARIABLE, cores.to_string()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn bound_to(cores: Range<usize>) -> Allowance {
        let mut mask = [0; MASK_WORDS];
        cores.clone().for_each(|core| mask[core / 64] |= 1 << (core % 64));
        Allowance { machine: 1, container: 1, usable: cores.len() as u64, mask }
    }

    fn cores(ranks: &[Allowance]) -> Vec<usize> {
        ranks.iter().map(|rank| rank.share(ranks).cores).collect()
    }

    #[test]
    fn a_core_is_divided_only_among_the_ranks_that_may_run_on_it() {
        assert_eq!(cores(&[0..8, 8..12, 256..272].map(bound_to)), [8, 4, 16]);
        assert_eq!(cores(&[0..24, 0..24, 0..24, 24..48].map(bound_to)), [8, 8, 8, 24]);
        assert_eq!(cores(&[0..2, 0..2, 0..2].map(bound_to)), [1, 1, 1]);
        assert_eq!(cores(&[bound_to(0..8), Allowance { machine: 2, ..bound_to(0..8) }]), [8, 8]);
    }

    #[test]
    fn a_quota_is_divided_only_within_its_container() {
        let capped = |container| Allowance { container, usable: 8, ..bound_to(0..64) };
        let ranks = [1, 1, 2].map(capped);
        assert_eq!(cores(&ranks), [4, 4, 8]);
        assert_eq!(ranks.map(|rank| rank.share(&ranks).container_ranks), [2, 2, 1]);
    }
}
