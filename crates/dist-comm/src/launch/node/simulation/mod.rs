//! The membership protocol in virtual time, under random faults. `SIMULATION_SEEDS` sets how many
//! runs each test makes.

mod host;
mod world;

use self::world::{Proposal, World};

const TICKS_PER_SECOND: usize = 50;

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SIMULATION_SEEDS").map_or(300, |text| text.parse().unwrap())
}

impl World {
    /// The generations that all their hosts have accepted, of the first job, in order.
    fn formed(&self) -> Vec<&Proposal> {
        let formed = self.proposals.iter().filter(|it| it.accepted_by.len() == it.hosts.len());
        let mut formed = Vec::from_iter(formed.filter(|it| it.job == self.proposals[0].job));
        formed.sort_by_key(|proposal| proposal.generation);
        formed
    }

    /// The proposals whose ranks could take a step, had none been told to stop.
    fn possible(&self) -> Vec<usize> {
        let holds = |host: usize, proposal| {
            self.hosts[host].is_alive && self.hosts[host].accepted == Some(proposal)
        };
        let mut held = Vec::from_iter(self.hosts.iter().filter_map(|host| host.accepted));
        held.sort_unstable();
        held.dedup();
        held.retain(|&number| {
            let proposal = &self.proposals[number];
            proposal.job == self.proposals[0].job
                && proposal.hosts.iter().all(|&host| holds(host, number))
        });
        held
    }

    fn run(&mut self, ticks: usize, seed: u64) {
        for _ in 0..ticks {
            self.tick();
            assert!(self.possible().len() <= 1, "two jobs with seed {seed}");
        }
    }

    /// Runs until every living host trains in one generation.
    #[track_caller]
    fn settle(&mut self, seed: u64) {
        for tick in 1..20 * TICKS_PER_SECOND {
            if tick % (3 * TICKS_PER_SECOND) == 0 {
                let living = self.hosts.iter_mut().filter(|host| host.is_alive);
                living.for_each(|host| host.force_restart(self.now));
            }
            self.run(1, seed);
            let living = self.living();
            let has_all = |&number: &usize| self.proposals[number].hosts.len() == living.len();
            if self.possible().iter().any(has_all)
                && living.iter().all(|&it| self.hosts[it].is_training)
            {
                // So that all hear that it was agreed.
                return self.run(15, seed);
            }
        }
        panic!("the hosts did not come together with seed {seed}");
    }

    /// Each generation must descend from the one before it, or a step could be taken twice.
    fn check_lineage(&self, seed: u64) {
        for pair in self.formed().windows(2) {
            let has_heir = pair[0].hosts.iter().any(|host| pair[1].hosts.contains(host));
            let is_extinct = pair[0].hosts.iter().all(|&host| !self.hosts[host].is_alive);
            assert!(pair[0].generation < pair[1].generation, "a generation twice with seed {seed}");
            assert!(has_heir || is_extinct, "a fork with seed {seed}");
        }
    }

    fn any_living(&mut self) -> Option<usize> {
        let living = self.living();
        (!living.is_empty()).then(|| living[self.below(living.len())])
    }

    fn split(&mut self, nodes: usize) {
        let sides = Vec::from_iter((0..nodes).map(|_| self.below(2)));
        let pairs = (0..nodes).flat_map(|one| (0..one).map(move |other| [one, other]));
        self.cuts = pairs.filter(|&[one, other]| sides[one] != sides[other]).collect();
    }

    fn heal(&mut self) {
        self.cuts.clear();
        self.hosts.iter_mut().for_each(|host| host.is_frozen = false);
    }

    /// Sixty faults, many of them in the middle of a regroup. Only if `is_lethal` do hosts end.
    fn suffer(&mut self, nodes: usize, is_lethal: bool, seed: u64) {
        for _ in 0..60 {
            let Some(host) = self.any_living() else { return };
            match self.below(if is_lethal { 11 } else { 6 }) {
                0 | 1 => self.split(nodes),
                2 => {
                    let pair = [self.below(nodes), self.below(nodes)];
                    self.cuts.extend((pair[0] != pair[1]).then_some(pair));
                }
                3 => self.hosts[host].is_frozen = true,
                4 | 5 => self.heal(),
                6 => self.kill(host, true),
                7 => {
                    let has_power = self.below(2) == 0;
                    self.kill(host, has_power);
                }
                8 if self.hosts[host].is_running() => self.terminate(host),
                _ => self.replace_the_dead(),
            }
            let longest = [4, 20, 2 * TICKS_PER_SECOND][self.below(3)];
            let ticks = self.below(longest);
            self.run(ticks, seed);
        }
    }
}

/// A job of two to six hosts, with the number of those. Every fourth cannot regroup, and restarts.
fn job(seed: u64) -> (World, usize) {
    let nodes = 2 + seed as usize % 5;
    let mut world = World::new(seed, 1, nodes, seed % 4 != 3);
    world.settle(seed);
    (world, nodes)
}

#[test]
fn no_mix_of_kills_cuts_stops_and_joins_makes_two_jobs() {
    let mut generations = 0;
    for seed in seeds() {
        let (mut world, nodes) = job(seed);
        world.suffer(nodes, true, seed);
        world.heal();
        world.run(3 * TICKS_PER_SECOND, seed);
        world.check_lineage(seed);
        generations += world.formed().len() as u64;
    }
    // Hosts that never went on would pass the checks above.
    assert!(generations > 3 * seeds().end, "only {generations} generations");
}

#[test]
fn hosts_that_were_only_cut_off_or_stopped_all_come_back() {
    for seed in seeds() {
        let (mut world, nodes) = job(seed);
        world.suffer(nodes, false, seed);
        world.heal();
        world.settle(seed);
        world.check_lineage(seed);
        assert_eq!(world.living().len(), nodes, "seed {seed}");
    }
}

#[test]
fn a_job_outlives_all_its_first_hosts_if_they_are_replaced_one_at_a_time() {
    for seed in seeds() {
        let (mut world, nodes) = job(seed);
        for host in 0..nodes {
            // Of two hosts, the second cannot tell the first one's loss of power from a cut link.
            let has_power = nodes == 2 || world.below(2) == 0;
            world.kill(host, has_power);
            world.settle(seed);
            world.replace_the_dead();
            world.settle(seed);
        }
        world.check_lineage(seed);
        assert!(world.living().iter().all(|&host| host >= nodes), "seed {seed}");
    }
}

#[test]
fn of_an_even_split_only_the_side_with_rank_0_goes_on() {
    for seed in seeds().take(20) {
        let mut world = World::new(seed, 1, 4, true);
        world.settle(seed);
        world.cuts = [[0, 1], [0, 2], [3, 1], [3, 2]].into();
        world.run(10 * TICKS_PER_SECOND, seed);
        assert_eq!(world.proposals[world.possible()[0]].hosts, [0, 3]);
        assert!(!world.hosts[1].is_training && !world.hosts[2].is_training);
    }
}
