//! Short reads of one region, which travel in batches both ways and are answered in order.
//!
//! A read goes at once if nothing else is under way to its peer. Otherwise it waits for others, until the batch is
//! full, another operation follows, or the application makes the progress that the read needs anyway. Like a message in
//! `departed`, it gets an entry among the operations only when something else has to see it.

use super::{
    Core, Counted, Ended, Engine, Envelope,
    handles::Handle,
    operation::Stage,
    ordering::{Kind, Standing, Unanswered},
    outbox::Reply,
    peers::Traffic,
    target::refusal,
    wire::{self, Taken, Untaken},
};
use crate::{
    base::{Flags, PeerId, RmaIov, limits::INJECT_SIZE},
    mem::{Buffer, Payload},
    transport::{Record, Transport},
};

const BATCH: usize = 16;
/// A request is an address, a length and a key. An answer is a length and the data.
const REQUEST: usize = 24;
const ANSWER: usize = 8;
/// In place of an answer's length.
const DENIED: u64 = u64::MAX;
/// The answers to a batch fit one record.
const LONGEST: usize = INJECT_SIZE / BATCH - ANSWER;

#[derive(Clone, Copy, Default)]
pub struct ShortRead {
    buffer: Buffer,
    context: u64,
    flags: Flags,
    covers: Unanswered,
    /// Its entry among the operations, once it has one.
    handle: Handle,
}

impl Traffic {
    /// The short reads that are not among the operations.
    #[inline(always)]
    pub fn unlisted_reads(&self) -> usize {
        self.reads.len() - self.listed_reads
    }

    /// Forgets the reads that have not been asked for. Their operations have ended.
    pub fn drop_gets(&mut self) {
        self.listed_reads -= self.gets.len();
        self.gets.drain(..).for_each(|_| self.reads.drop_last());
    }
}

impl<T: Transport> Engine<T> {
    /// The short path of a read. After `false`, nothing has been done.
    #[inline(always)]
    pub fn read_quickly(&mut self, envelope: &Envelope, buffer: &Buffer, address: u64, key: u64) -> bool {
        let (core, &Envelope { context, flags, .. }) = (&mut self.core, envelope);
        let is_plain = !flags.intersects(Flags::FENCE | Flags::TRIGGER | Flags::DIVERTED) && buffer.len() <= LONGEST;
        let Some(peer) = core.peers.routed(envelope.destination).filter(|_| is_plain) else { return false };
        let state = &mut core.peers[peer];
        let may_go = state.clear
            || (1..BATCH).contains(&state.traffic.gets.len())
                && state.traffic.backlog.is_empty()
                && !state.is_flushed();
        if !may_go || state.queued + state.traffic.unlisted_reads() >= core.config.transmit_size {
            return false;
        }
        let traffic = &mut state.traffic;
        let covers = traffic.in_flight.unanswered();
        traffic.reads.push(ShortRead { buffer: *buffer, context, flags, covers, handle: 0 });
        traffic.gets.push([address, buffer.len() as u64, key]);
        core.unlisted_reads += 1;
        let is_due = traffic.reads.len() == 1 && traffic.in_flight.begun() == 0 || traffic.gets.len() == BATCH;
        if is_due || state.clear {
            self.send_or_delay_gets(peer, is_due);
        }
        true
    }

    #[inline(never)]
    fn send_or_delay_gets(&mut self, peer: PeerId, is_due: bool) {
        let sent = is_due && self.send_gets(peer).is_some();
        self.core.peers[peer].clear = sent;
        if !sent {
            self.core.peers.busy(peer);
            self.unfinished = true;
        }
    }

    /// `None` for no room.
    #[inline]
    pub(super) fn send_gets(&mut self, peer: PeerId) -> Option<()> {
        let gets = &mut self.core.peers[peer].traffic.gets;
        if !gets.is_empty() {
            let payload = Payload::Whole(gets.as_flattened().into());
            self.transport.send(peer, wire::plain(wire::GETS, 0, [0; 2], payload, payload.len()))?;
            gets.clear();
        }
        Some(())
    }
}

impl Core {
    /// Makes operations of a peer's short reads.
    #[inline(never)]
    pub(super) fn list_reads(&mut self, peer: PeerId) {
        for index in self.peers[peer].traffic.listed_reads..self.peers[peer].traffic.reads.len() {
            let ShortRead { buffer, context, flags, .. } = *self.peers[peer].traffic.reads.get_mut(index);
            let handle =
                self.add_operation(peer, Envelope { context, flags, ..Envelope::default() }, buffer, Stage::Awaiting);
            let traffic = &mut self.peers[peer].traffic;
            if let Some(operation) = self.operations.get_mut(handle) {
                traffic.in_flight.set(Kind::Read, &mut operation.standing, Standing::Records);
            }
            traffic.reads.get_mut(index).handle = handle;
            traffic.listed_reads += 1;
            self.unlisted_reads -= 1;
        }
    }

    pub(super) fn on_gets(&mut self, peer: PeerId, record: &Record) -> Taken {
        if record.payload.len() > BATCH * REQUEST || self.peers[peer].is_flooding() {
            return Err(Untaken::Nonsense);
        }
        let room = record.payload.len() / REQUEST * (ANSWER + LONGEST);
        let mut bytes = self.budget.buffer(room).ok_or(Untaken::NoMemory)?;
        for offset in (0..record.payload.len()).step_by(REQUEST) {
            let request = record.payload.words_at(offset).filter(|words| words[1] <= LONGEST as u64);
            let [address, len, key] = request.ok_or(Untaken::Nonsense)?;
            let piece = RmaIov { address, len, key };
            let buffer = self.regions.get(key).and_then(|region| region.admit(piece, Flags::REMOTE_READ));
            bytes.extend_from_slice(&if buffer.is_some() { len } else { DENIED }.to_ne_bytes());
            if let Some(buffer) = buffer {
                buffer.append_to(&mut bytes);
                self.report.count(Counted::RemoteRead, false);
            }
        }
        self.reply(peer, Reply::Gotten { bytes });
        Ok(())
    }

    pub(super) fn on_gotten(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let mut offset = 0;
        while offset < record.payload.len() {
            let ([len], traffic) = (record.payload.words_at(offset)?, &mut self.peers[peer].traffic);
            let data = record.payload.slice(offset + ANSWER, if len == DENIED { 0 } else { len as usize });
            offset += ANSWER + data.len();
            let read = traffic.reads.first().filter(|_| traffic.reads.len() > traffic.gets.len())?;
            let ShortRead { context, flags, handle, covers, .. } = *read;
            if len != DENIED && data.len() != read.buffer.len() {
                return None;
            }
            let is_listed = traffic.listed_reads > 0;
            // The buffer of a read that has been cancelled is the application's again.
            if !is_listed || self.operations.get_mut(handle).map(|it| it.path = Some(record.path)).is_some() {
                read.buffer.write(0, data);
            }
            traffic.reads.drop_first();
            traffic.in_flight.note_answer(covers);
            let outcome = if len == DENIED { Err(refusal()) } else { Ok(()) };
            if is_listed {
                traffic.listed_reads -= 1;
                self.end_operation(handle, outcome);
                continue;
            }
            self.unlisted_reads -= 1;
            if outcome.is_ok() {
                self.stats.note(record.path, data.len());
                self.report.transmitted(context, flags);
            } else {
                self.report.conclude(flags, &Ended::bare(context, flags, outcome));
            }
        }
        self.peers.note_end(peer);
        Some(())
    }
}
