//! Writes and reads of middling size, which go by CMA within their call where the link finds that faster.

use std::time::{Duration, Instant};

use super::{
    channel::{self, GATE, Ring},
    cma::{access, enter_regions},
    gate,
    hello::Traits,
    link::ShmLink,
    tuner::{self, Tuned},
};
use crate::{
    base::RmaIov,
    mem::Buffer,
    transport::{CopyMethod, Direction},
};

/// Shorter writes are in the target's ring before a system call has begun.
const SHORTEST_WRITE: usize = 2049;
/// How long to wait for a target that may be reading, each time that it has got further.
const READER_PAUSE: Duration = Duration::from_micros(10);

fn kind(direction: Direction) -> Tuned {
    if direction == Direction::Pull { Tuned::Read } else { Tuned::Write }
}

impl ShmLink {
    /// Whether we may copy to and from the peer's regions.
    #[inline]
    pub(super) fn reaches_regions(&self) -> bool {
        self.copies.direct
            && self.remote.as_ref().is_some_and(|remote| {
                remote.pid.is_some() && remote.segments.is_some() && !remote.hello.traits.contains(Traits::COUNTS_RMA)
            })
    }

    /// See `Copies::choose_method`.
    #[inline]
    pub(super) fn choose_method(&mut self, direction: Direction, len: usize) -> Option<CopyMethod> {
        if len > tuner::LONGEST || direction == Direction::Push && len < SHORTEST_WRITE || !self.reaches_regions() {
            return None;
        }
        let tuner = self.tuners.get(kind(direction), len);
        let method = tuner.wanted();
        tuner.note(method, len, Instant::now);
        Some(method)
    }

    pub(super) fn give_up_method(&mut self, direction: Direction, len: usize) {
        self.tuners.get(kind(direction), len).give_up();
    }

    /// See `Copies::move_at_once`. The general path finds out why one fails.
    #[inline]
    pub(super) fn move_at_once(&mut self, direction: Direction, local: &Buffer, region: RmaIov) -> bool {
        self.copies.visits = self.copies.visits.wrapping_add(1);
        // The pid of a peer that has gone may name another process.
        let Some(remote) = self.remote.as_ref().filter(|_| self.is_alive()) else { return false };
        let Some(pid) = remote.pid else { return false };
        gate::name_regions(&remote.channel, GATE, [region.key].into_iter());
        gate::visit(&remote.channel, GATE, self.copies.visits, |epoch| {
            let address = enter_regions(remote, epoch).and_then(|table| table.address_of(region, access(direction)));
            address.is_some_and(|address| local.copy_whole_across(pid, direction, address))
        })
    }

    /// See `Copies::await_execution`.
    pub(super) fn await_execution(&mut self) -> bool {
        let (Some(remote), end) = (&self.remote, self.writer.position()) else { return false };
        let mailbox = if remote.hosts { &self.channel } else { &remote.channel };
        if remote.mailbox.comes_before(mailbox, end) || self.writer.is_behind_marker() {
            return false;
        }
        // The reader says at once only that it has passed a record with a leased buffer.
        let will_say = self.pool_leases.last_position() == Some(end) && self.signals() & channel::COLD == 0;
        let (mut read, mut since) = (self.writer.refresh::<Ring>(&self.channel), Instant::now());
        while read != end && will_say && since.elapsed() < READER_PAUSE {
            std::hint::spin_loop();
            if std::mem::replace(&mut read, self.writer.refresh::<Ring>(&self.channel)) != read {
                since = Instant::now();
            }
        }
        read == end
    }
}
