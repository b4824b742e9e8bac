//! Reading completions, and the progress that a read makes.

use super::{Engine, wire};
use crate::{
    domain::{Left, Side},
    mem::Entries,
    transport::{Glance, Transport},
};

/// Reads that find completions waiting still make progress this often and at each tick of the clock, for the peers' sake.
const READY_READS_PER_POLL: u8 = 32;

impl<T: Transport> Engine<T> {
    /// Moves completions into `entries`. On the small-message path, that of an arriving message goes straight there.
    #[inline(always)]
    pub fn read(&mut self, side: Side, entries: &mut Entries) -> Left {
        if !self.core.report.queue(side).is_empty() {
            self.ready_reads = self.ready_reads.wrapping_add(1);
            let is_due = self.ready_reads.is_multiple_of(READY_READS_PER_POLL) || self.transport.is_poll_due();
            if !is_due && entries.room() > 0 {
                return self.core.report.queue(side).read(entries);
            }
        } else if !self.core.peers.any_busy() {
            return match self.glance(side, entries, false) {
                Glance::Quiet => Left::Nothing,
                Glance::Taken if entries.room() == 0 => Left::Nothing,
                Glance::Taken | Glance::Declined => self.read_on(side, entries),
            };
        }
        self.read_after_poll(side, entries)
    }

    #[inline(always)]
    fn glance(&mut self, side: Side, entries: &mut Entries, writes_too: bool) -> Glance {
        let core = &mut self.core;
        self.transport.glance(
            #[inline(always)]
            |peer, header, data| match header.kind {
                wire::MESSAGE if core.report.has_receives(side) && entries.room() > 0 => {
                    core.deliver_quickly(peer, header, data, Some(entries))
                }
                wire::PUT if writes_too => {
                    core.on_put(peer, header, data);
                    true
                }
                _ => false,
            },
        )
    }

    /// The same for further messages, and for writes. Apart, so that a read of one entry has no loop.
    #[inline(never)]
    fn read_on(&mut self, side: Side, entries: &mut Entries) -> Left {
        let wants_entries = entries.room() > 0;
        loop {
            match self.glance(side, entries, true) {
                Glance::Declined => return self.read_after_poll(side, entries),
                Glance::Taken if entries.room() > 0 || !wants_entries => {}
                Glance::Taken | Glance::Quiet => return Left::Nothing,
            }
        }
    }

    #[inline(never)]
    fn read_after_poll(&mut self, side: Side, entries: &mut Entries) -> Left {
        self.core.report.aim(side, entries.room());
        self.progress();
        self.core.report.queue(side).read(entries)
    }
}
