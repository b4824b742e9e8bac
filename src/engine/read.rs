//! Reading completions, and the progress that a read makes.

use super::{Dispatcher, Engine, outbox::Reply, wire};
use crate::{
    base::PeerId,
    domain::{QueueHead, Side},
    mem::{Entries, View},
    transport::{Header, PollOutcome, Take, Transport},
};

/// Reads that find completions waiting still make progress this often and at each tick of the clock, for the peers' sake.
const READY_READS_PER_POLL: u8 = 32;

/// What a record of the second quick poll leaves to do once that poll is over.
enum Sequel {
    Nothing,
    /// To send the reply to a short read or atomic.
    Reply(PeerId, Vec<u8>),
    /// To look for the completion of one of ours.
    Completion,
}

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
            return match self.poll_one(side, entries, None) {
                PollOutcome::Quiet | PollOutcome::Awaited => QueueHead::Nothing,
                PollOutcome::Taken if entries.room() == 0 => QueueHead::Nothing,
                PollOutcome::Declined if self.transport.is_poll_due() => self.read_after_poll(side, entries),
                PollOutcome::Taken | PollOutcome::Declined => self.read_on(side, entries),
            };
        }
        self.read_after_poll(side, entries)
    }

    /// The first quick poll of a read takes one record, so that its code has no loop. Only the later ones have a `sequel`.
    #[inline(always)]
    fn poll_one(&mut self, side: Side, entries: &mut Entries, mut sequel: Option<&mut Sequel>) -> PollOutcome {
        let again = sequel.is_some();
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
                    _ => {
                        let Some(sequel) = &mut sequel else { return Take::Left };
                        return take_short(parts, (peer, header, data), sequel);
                    }
                }
                if again && (entries.room() > 0 || !wants_entries) { Take::More } else { Take::Enough }
            },
        )
    }

    /// The same for further messages, for writes, and for short reads and atomics.
    #[inline(never)]
    fn read_on(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        let wants_entries = entries.room() > 0;
        loop {
            let mut sequel = Sequel::Nothing;
            let outcome = self.poll_one(side, entries, Some(&mut sequel));
            match sequel {
                Sequel::Nothing => {}
                Sequel::Reply(peer, bytes) => {
                    if !self.reply_quickly(peer, bytes) {
                        return self.read_after_poll(side, entries);
                    }
                }
                Sequel::Completion => {
                    self.serve_if_due();
                    // No later message may go straight to the entries, past this completion.
                    match self.parts.common.report.queue(side) {
                        queue if queue.is_empty() => {}
                        queue if wants_entries => return queue.read(entries),
                        _ => return self.read_after_poll(side, entries),
                    }
                }
            }
            match outcome {
                PollOutcome::Declined => return self.read_after_poll(side, entries),
                PollOutcome::Taken if entries.room() > 0 || !wants_entries => {}
                PollOutcome::Taken | PollOutcome::Awaited | PollOutcome::Quiet => return QueueHead::Nothing,
            }
        }
    }

    /// After `false`, the reply waits in the outbox.
    #[inline(always)]
    fn reply_quickly(&mut self, peer: PeerId, bytes: Vec<u8>) -> bool {
        let header = Header { kind: wire::READ_REPLIES, flags: 0, words: [0; 2] };
        let is_sent = self.transport.send_inline(peer, header, bytes.as_slice().into(), false).is_some();
        if is_sent {
            self.parts.common.outbox.recycle(bytes);
        } else {
            self.parts.common.outbox.reply(peer, Reply::ShortReads { bytes });
        }
        is_sent
    }

    #[inline(never)]
    fn read_after_poll(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        self.parts.common.report.aim(side, entries.room());
        self.progress();
        self.parts.common.report.queue(side).read(entries)
    }
}

/// Takes a short atomic, a lone short read, or the answer to either. What is not sound is left for a full poll to reject.
#[inline(never)]
fn take_short(parts: &mut Dispatcher, (peer, header, data): (PeerId, Header, View), sequel: &mut Sequel) -> Take {
    let Dispatcher { common, transmitter, target, .. } = parts;
    let reply = match header.kind {
        wire::READ_REPLIES if transmitter.take_reply_quickly(common, peer, data) => {
            *sequel = Sequel::Completion;
            return Take::Enough;
        }
        // A reply may not pass those that wait.
        _ if common.outbox.is_scheduled(peer) => return Take::Left,
        wire::SHORT_READS if data.len() == wire::short_read::REQUEST => target.on_short_reads(common, data).map(Some),
        wire::SHORT_ATOMIC => target.on_short_atomic(common, peer, header.words, data),
        _ => return Take::Left,
    };
    match reply {
        Ok(Some(bytes)) => {
            *sequel = Sequel::Reply(peer, bytes);
            Take::Enough
        }
        Ok(None) => Take::More,
        Err(_) => Take::Left,
    }
}
