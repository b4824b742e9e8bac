//! Reading completions, and the progress that a read makes.

use super::{Engine, wire};
use crate::{
    domain::{QueueHead, Side},
    mem::Entries,
    transport::{PollOutcome, Take, Transport},
};

/// Reads that find completions waiting still make progress this often and at each tick of the clock, for the peers' sake.
const READY_READS_PER_POLL: u8 = 32;

impl<T: Transport> Engine<T> {
    /// Moves completions into `entries`. On the small-message path, that of an arriving message goes straight there.
    #[inline(always)]
    pub fn read(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        if !self.parts.common.report.queue(side).is_empty() {
            self.ready_reads = self.ready_reads.wrapping_add(1);
            let is_due = self.ready_reads.is_multiple_of(READY_READS_PER_POLL) || self.transport.is_poll_due();
            if !is_due && entries.room() > 0 {
                return self.parts.common.report.queue(side).read(entries);
            }
        } else if self.parts.common.outbox.scheduled().is_empty() {
            return match self.poll_one(side, entries, false) {
                PollOutcome::Quiet | PollOutcome::Awaited => QueueHead::Nothing,
                PollOutcome::Taken if entries.room() == 0 => QueueHead::Nothing,
                PollOutcome::Declined if self.transport.is_poll_due() => self.read_after_poll(side, entries),
                PollOutcome::Taken | PollOutcome::Declined => self.read_on(side, entries),
            };
        }
        self.read_after_poll(side, entries)
    }

    /// The first quick poll of a read takes one record, so that its code has no loop.
    #[inline(always)]
    fn poll_one(&mut self, side: Side, entries: &mut Entries, again: bool) -> PollOutcome {
        let (parts, wants_entries) = (&mut self.parts, entries.room() > 0);
        self.transport.poll_one(
            again,
            #[inline(always)]
            |peer, header, data| {
                match header.kind {
                    wire::MESSAGE if parts.common.report.has_receives(side) && entries.room() > 0 => {
                        if !parts.receiver.deliver_quickly(&mut parts.common, (peer, header, data), Some(entries)) {
                            return Take::Left;
                        }
                    }
                    // A write is left to the second quick poll, which keeps the first one short.
                    wire::PUT if again => parts.target.on_put(&mut parts.common, peer, header, data),
                    _ => return Take::Left,
                }
                if again && (entries.room() > 0 || !wants_entries) { Take::More } else { Take::Enough }
            },
        )
    }

    /// The same for further messages, and for writes.
    #[inline(never)]
    fn read_on(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        let wants_entries = entries.room() > 0;
        loop {
            match self.poll_one(side, entries, true) {
                PollOutcome::Declined => return self.read_after_poll(side, entries),
                PollOutcome::Taken if entries.room() > 0 || !wants_entries => {}
                PollOutcome::Taken | PollOutcome::Awaited | PollOutcome::Quiet => return QueueHead::Nothing,
            }
        }
    }

    #[inline(never)]
    fn read_after_poll(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        self.parts.common.report.aim(side, entries.room());
        self.progress();
        self.parts.common.report.queue(side).read(entries)
    }
}
