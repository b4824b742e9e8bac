//! Traffic among more processes than there are cores.

use anyhow::Result;

use super::buffer::Buffers;
use super::fabric::Endpoint;
use super::port::Port;
use super::team::Member;
use super::turns::Contender;

/// One member's endpoint, with every other member in its address vector.
pub struct AllToAll<'a> {
    endpoint: Endpoint,
    buffers: &'a Buffers,
    rank: usize,
    /// The peer that is `n + 1` ranks ahead, for each `n`.
    peers: Vec<u64>,
    /// The sizes of the messages that each peer gets in one repetition, the largest last.
    sizes: &'a [usize],
    tag: u64,
}

impl<'a> AllToAll<'a> {
    pub fn connect(member: Member, mut endpoint: Endpoint, buffers: &'a Buffers, sizes: &'a [usize]) -> Result<Self> {
        endpoint.yields = true;
        let names = member.gather(&endpoint.name()?)?;
        let insert = |distance: usize| endpoint.insert(&names[(member.rank + distance) % member.size]);
        let peers = (1..member.size).map(insert).collect::<Result<_>>()?;
        member.meet()?;
        Ok(Self { endpoint, buffers, rank: member.rank, peers, sizes, tag: 0 })
    }

    /// Sends to the peer that is `distance` ranks ahead, and receives from the one as far behind.
    fn shift(&mut self, distance: usize) -> Result<()> {
        for (tag, &size) in (self.tag..).zip(self.sizes) {
            self.endpoint.receive(&self.buffers.sink, size, tag)?;
        }
        for (tag, &size) in (self.tag..).zip(self.sizes) {
            self.endpoint.send(&self.buffers.source, size, self.peers[distance - 1], tag)?;
        }
        self.tag += self.sizes.len() as u64;
        self.endpoint.finish_transmits()?;
        self.endpoint.finish_receives()
    }
}

impl Contender for AllToAll<'_> {
    fn run(&mut self, repetitions: usize) -> Result<usize> {
        for _ in 0..repetitions {
            (1..=self.peers.len()).try_for_each(|distance| self.shift(distance))?;
        }
        Ok(repetitions * self.peers.len() * self.sizes.len())
    }

    fn progress(&mut self) -> Result<()> {
        self.endpoint.progress()
    }

    fn verify(&mut self, member: Member, seed: u64) -> Result<()> {
        self.buffers.source.fill(seed + self.rank as u64);
        for distance in 1..member.size {
            self.shift(distance)?;
            let sender = (self.rank + member.size - distance) % member.size;
            self.buffers.sink.check(seed + sender as u64, self.sizes[self.sizes.len() - 1])?;
        }
        member.meet_while(|| self.progress())
    }
}
