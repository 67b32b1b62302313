use dist_core::RandomKey;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    KillRank,
    StopRank,
    KillLauncher,
    KillAll,
    /// SIGTERM to the launcher.
    Terminate,
    /// The link between two hosts goes silent.
    Cut,
}

pub(super) struct Draws {
    key: RandomKey,
    drawn: u64,
}

impl Draws {
    pub(super) fn new(seed: u64) -> Self {
        Self { key: RandomKey::new(seed), drawn: 0 }
    }

    pub(super) fn below(&mut self, bound: u64) -> u64 {
        self.drawn += 1;
        self.key.below(self.drawn, bound)
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    pub(super) fn fault(&mut self) -> Fault {
        use Fault::{Cut, KillAll, KillLauncher, KillRank, StopRank, Terminate};
        self.pick(&[KillRank, KillRank, KillRank, StopRank, KillLauncher, KillAll, Terminate, Cut])
    }

    /// A number of ranks, and options that must not change the bits.
    pub(super) fn layout(&mut self, fault: Fault) -> (usize, String) {
        let (ranks, backends) = match fault {
            Fault::Cut => (self.pick(&[2, 4]), &["auto", "tcp"][..]),
            _ => (self.pick(&[2, 3, 4]), &["auto", "shm", "tcp"][..]),
        };
        let zero = format!("--zero {}", self.below(4));
        let strategy = match self.below(5) {
            0 => format!("--sync server --servers {}", 1 + self.below(ranks as u64 - 1)),
            1 | 2 => {
                let stages = if ranks == 3 { 3 } else { 2 };
                let schedules = ["1f1b", "gpipe", "interleaved", "zero-bubble", "zero-bubble-v"];
                format!("--stages {stages} --schedule {} {zero}", self.pick(&schedules))
            }
            _ => zero,
        };
        let extra = self.pick(&["", "", "--no-overlap", "--recompute", "--bucket-mb 0.004"]);
        (
            ranks,
            format!(
                "{strategy} --backend {} --threads {} {extra}",
                self.pick(backends),
                1 + self.below(2)
            ),
        )
    }
}
