//! Short reads of one region, which travel in batches both ways and are answered in order.
//!
//! A read goes at once if nothing else is under way to its peer. Otherwise it waits for others, until the batch is
//! full, another operation follows, or the application makes the progress that the read needs anyway.

use super::{Transmitter, answers::refusal, operation::Stage, ordering::Standing, queue::ShortRead, quick::SPECIAL};
use crate::{
    base::{Flags, Path, PeerId, RmaIov, RmaIovs},
    engine::{
        common::Common,
        report::Ended,
        request::Envelope,
        wire::{
            self, NoRoom, Sent, Taken, Untaken,
            short_read::{ANSWER, BATCH, DENIED, LONGEST},
        },
    },
    mem::{Buffer, Payload, TargetBuffer, View},
    transport::{Record, Records},
};

impl Transmitter {
    /// The quick tier of a read. It takes the buffer, or gives `false` and has done nothing.
    #[inline(always)]
    pub fn read_quickly(
        &mut self,
        common: &mut Common,
        transport: &mut impl Records,
        &Envelope { context, flags, .. }: &Envelope,
        (peer, buffer, iov): (PeerId, &mut TargetBuffer, RmaIov),
    ) -> bool {
        let is_plain = !flags.intersects(SPECIAL) && buffer.len() <= LONGEST;
        let Some(queue) = self.queues.get_mut(peer).filter(|_| is_plain) else { return false };
        let may_go = queue.clear
            || (1..BATCH).contains(&queue.traffic.requests.len())
                && queue.traffic.backlog.is_empty()
                && !queue.is_flushed();
        if !may_go || queue.queued + queue.traffic.unlisted_reads() >= common.config.transmit_size {
            return false;
        }
        let traffic = &mut queue.traffic;
        let covers = traffic.in_flight.unanswered();
        let read = traffic.reads.push_slot();
        (read.context, read.flags, read.covers, read.handle) = (context, flags, covers, 0);
        read.buffer.take_from(buffer);
        traffic.requests.push([iov.address, iov.len, iov.key]);
        self.unlisted_reads += 1;
        let is_due = traffic.reads.len() == 1 && traffic.in_flight.begun() == 0 || traffic.requests.len() == BATCH;
        if is_due || queue.clear {
            self.send_or_delay_requests(common, transport, peer, is_due);
        }
        true
    }

    #[inline(never)]
    fn send_or_delay_requests(
        &mut self,
        common: &mut Common,
        transport: &mut impl Records,
        peer: PeerId,
        is_due: bool,
    ) {
        let sent = is_due && self.send_requests(transport, peer).is_ok();
        self.queues[peer].clear = sent;
        if !sent {
            common.outbox.schedule_next_turn(peer);
        }
    }

    #[inline]
    pub(super) fn send_requests(&mut self, transport: &mut impl Records, peer: PeerId) -> Sent {
        let requests = &mut self.queues[peer].traffic.requests;
        if !requests.is_empty() {
            let payload = Payload::Whole(requests.as_flattened().into());
            transport.send(peer, wire::plain(wire::SHORT_READS, 0, [0; 2], payload, payload.len())).ok_or(NoRoom)?;
            requests.clear();
        }
        Ok(())
    }

    /// Forgets the reads that have not been asked for. Their operations have ended.
    pub(super) fn drop_requests(&mut self, peer: PeerId) {
        let traffic = &mut self.queues[peer].traffic;
        traffic.listed_reads -= traffic.requests.len();
        traffic.requests.drain(..).for_each(|_| traffic.reads.drop_last());
    }

    /// Makes operations of a peer's short reads.
    #[inline(never)]
    pub(super) fn list_reads(&mut self, peer: PeerId) {
        for index in self.queues[peer].traffic.listed_reads..self.queues[peer].traffic.reads.len() {
            let read = self.queues[peer].traffic.reads.get_mut(index);
            let envelope = Envelope { context: read.context, flags: read.flags, ..Envelope::default() };
            let buffer = Buffer::Target(std::mem::take(&mut read.buffer));
            // If an atomic is cancelled, later direct copies have to know where it may still land.
            let rma = read.flags.contains(Flags::ATOMIC).then(|| {
                let mut rma = self.spare_rmas.pop().unwrap_or_default();
                rma.iovs = RmaIovs::collect([read.changed]).unwrap_or_default();
                rma
            });
            let (handle, operation, queue) = self.add(peer, envelope, buffer, Stage::Awaiting);
            operation.rma = rma;
            queue.traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::Records);
            queue.traffic.reads.get_mut(index).handle = handle;
            queue.traffic.listed_reads += 1;
            self.unlisted_reads -= 1;
        }
    }

    pub fn on_read_replies(&mut self, common: &mut Common, peer: PeerId, record: &Record) -> Taken {
        let mut offset = 0;
        while offset < record.payload.len() {
            let [len] = record.payload.words_at(offset).ok_or(Untaken::Violation)?;
            let data = record.payload.slice(offset + ANSWER, if len == DENIED { 0 } else { len as usize });
            offset += ANSWER + data.len();
            self.end_first_read(common, peer, (len, data), record.path)?;
        }
        common.note_end(peer);
        Ok(())
    }

    /// The same for an inline record, if it has one answer and that is sound. After `false`, nothing has been done.
    #[inline(always)]
    pub fn take_reply_quickly(&mut self, common: &mut Common, peer: PeerId, payload: View) -> bool {
        let data = payload.slice(ANSWER, usize::MAX);
        let len = data.len() as u64;
        let is_taken =
            payload.words_at(0) == Some([len]) && self.end_first_read(common, peer, (len, data), Path::Inline).is_ok();
        common.note_end(peer);
        is_taken
    }

    /// Takes one answer. After an error, the read still waits.
    #[inline(always)]
    fn end_first_read(&mut self, common: &mut Common, peer: PeerId, (len, data): (u64, View), path: Path) -> Taken {
        let traffic = &mut self.queues[peer].traffic;
        let read = traffic.reads.first().filter(|_| traffic.reads.len() > traffic.requests.len());
        let read @ &ShortRead { context, flags, handle, covers, .. } = read.ok_or(Untaken::Violation)?;
        let is_listed = traffic.listed_reads > 0;
        // A read that has been cancelled has no buffer any more.
        let buffer = match is_listed {
            true => self.operations.get_mut(handle).and_then(|operation| {
                operation.path = Some(path);
                operation.buffer.target()
            }),
            false => Some(&read.buffer),
        };
        match buffer.filter(|_| len != DENIED) {
            Some(buffer) if buffer.len() != data.len() => return Err(Untaken::Violation),
            Some(buffer) => buffer.write(0, data),
            None => {}
        }
        traffic.reads.drop_first();
        traffic.in_flight.note_answer(covers);
        let outcome = if len == DENIED { Err(refusal()) } else { Ok(()) };
        if is_listed {
            traffic.listed_reads -= 1;
            self.end(common, handle, outcome);
            return Ok(());
        }
        self.unlisted_reads -= 1;
        if outcome.is_ok() {
            common.stats.note(path, data.len());
            common.stats.atomics += u64::from(flags.contains(Flags::ATOMIC));
            common.report.transmitted(context, flags);
        } else {
            common.report.conclude(flags, &Ended::bare(context, flags, outcome));
        }
        Ok(())
    }
}
