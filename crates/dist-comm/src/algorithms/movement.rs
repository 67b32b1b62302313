//! The collectives that move data without combining it. Those with a root start with a barrier,
//! since not every rank would hear from the others.

use super::{GATHERED_BYTES, Runner, Scratch, Sink, doublings, even_share, grown};
use crate::Result;
use crate::collective::Shares;

/// From here up, a broadcast is a scatter and an all-gather.
const SCATTERED_BROADCAST_BYTES: usize = 1 << 20;

impl Runner<'_> {
    /// Down a tree, the root sending n⌈log₂ W⌉ bytes; or when long, with no rank sending over 2n.
    pub(super) fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        self.barrier()?;
        let (len, size) = (data.len(), self.size());
        if size <= 4 || len < SCATTERED_BROADCAST_BYTES {
            return self.pass_down(data, root);
        }
        let share = |rank| even_share(len, size, 1, rank);
        if self.rank() == root {
            for rank in (0..size).filter(|&rank| rank != root) {
                self.wire.step(Some((rank, &data[share(rank)])), None)?;
            }
        } else {
            self.wire.step(None, Some((root, Sink::copy(&mut data[share(self.rank())]))))?;
        }
        self.ring_all_gather(data, &share)
    }

    /// ⌈log₂ W⌉ steps when short, otherwise W − 1; a rank sends about n(W − 1) ÷ W bytes.
    pub(super) fn all_gather(
        &mut self,
        data: &mut [u8],
        shares: &Shares,
        scratch: &mut Scratch,
    ) -> Result<()> {
        if self.size() <= 3 || data.len() > GATHERED_BYTES {
            return self.ring_all_gather(data, &|rank| shares.bytes(rank));
        }
        let order: Vec<_> = (0..self.size()).map(|back| shares.bytes(self.behind(back))).collect();
        let staging = grown(&mut scratch.staging, data.len());
        staging[..order[0].len()].copy_from_slice(&data[order[0].clone()]);
        self.gather_backwards(staging, |count| order[..count].iter().map(|it| it.len()).sum())?;
        let mut start = 0;
        for share in order {
            let end = start + share.len();
            data[share].copy_from_slice(&staging[start..end]);
            start = end;
        }
        Ok(())
    }

    /// Bruck's all-gather. `blocks` starts with this rank's block, and ends up with those of
    /// rank − 1, rank − 2 and so on after it. `bytes` is the length of the first so many.
    #[inline]
    pub(crate) fn gather_backwards(
        &mut self,
        blocks: &mut [u8],
        bytes: impl Fn(usize) -> usize,
    ) -> Result<()> {
        for held in doublings(self.size()) {
            let count = held.min(self.size() - held);
            let (known, unknown) = blocks[..bytes(held + count)].split_at_mut(bytes(held));
            self.shift(held, &known[..bytes(count)], unknown)?;
        }
        Ok(())
    }

    /// W − 1 steps at the root; every other rank sends its share.
    pub(super) fn gather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
        shares: &Shares,
        root: usize,
    ) -> Result<()> {
        self.barrier()?;
        if self.rank() != root {
            return self.wire.step(Some((root, mine)), None);
        }
        all[shares.bytes(root)].copy_from_slice(mine);
        (0..self.size()).filter(|&rank| rank != root).try_for_each(|rank| {
            self.wire.step(None, Some((rank, Sink::copy(&mut all[shares.bytes(rank)]))))
        })
    }

    /// W − 1 steps at the root, which sends every other share.
    pub(super) fn scatter(
        &mut self,
        all: &[u8],
        mine: &mut [u8],
        shares: &Shares,
        root: usize,
    ) -> Result<()> {
        self.barrier()?;
        if self.rank() != root {
            return self.wire.step(None, Some((root, Sink::copy(mine))));
        }
        mine.copy_from_slice(&all[shares.bytes(root)]);
        (0..self.size())
            .filter(|&rank| rank != root)
            .try_for_each(|rank| self.wire.step(Some((rank, &all[shares.bytes(rank)])), None))
    }

    /// W − 1 steps; a rank sends all but its own share.
    pub(super) fn all_to_all(
        &mut self,
        input: &[u8],
        sent: &Shares,
        output: &mut [u8],
        received: &Shares,
    ) -> Result<()> {
        output[received.bytes(self.rank())].copy_from_slice(&input[sent.bytes(self.rank())]);
        (1..self.size()).try_for_each(|distance| {
            let (to, from) = (self.ahead(distance), self.behind(distance));
            self.shift(distance, &input[sent.bytes(to)], &mut output[received.bytes(from)])
        })
    }
}
