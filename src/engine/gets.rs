//! Short reads of one region, which travel in batches both ways.
//!
//! A read goes at once if nothing else is under way to its peer. Otherwise it waits for others, until the batch is
//! full, another operation follows, or the application makes the progress that the read needs anyway.

use super::{
    Core, Counted, Engine, Transmit,
    operation::Stage,
    ordering::{Kind, Standing},
    outbox::Reply,
    wire::{self, Taken, Untaken},
};
use crate::{
    base::{Flags, PeerId, Piece, limits::INJECT_SIZE},
    mem::Payload,
    transport::{Record, Transport},
};

const BATCH: usize = 16;
/// A request is a handle, an address, a length and a key. An answer is a handle, a length and the data.
const REQUEST: usize = 32;
const ANSWER: usize = 16;
/// The answers to a batch fit one record.
const LONGEST: usize = INJECT_SIZE / BATCH - ANSWER;

impl<T: Transport> Engine<T> {
    /// After `None`, nothing has been done.
    #[inline(always)]
    pub(super) fn get(&mut self, request: &Transmit) -> Option<()> {
        let (core, piece) = (&mut self.core, request.remote.iter().next()?);
        let is_plain = request.envelope.flags & (Flags::RMA | Flags::READ | Flags::FENCE) == Flags::RMA | Flags::READ;
        let is_short = request.remote.count() == 1 && request.len() <= LONGEST;
        let peer = core.peers.routed(request.envelope.destination).filter(|_| is_plain && is_short)?;
        let state = &core.peers[peer];
        let joins =
            (1..BATCH).contains(&state.traffic.gets.len()) && state.traffic.backlog.is_empty() && !state.is_flushed();
        if !(state.clear || joins) || state.queued >= core.config.transmit_size {
            return None;
        }
        let handle = core.add_operation(peer, request.envelope, request.buffer, Stage::Awaiting);
        let (operation, traffic) = (core.operations.get_mut(handle)?, &mut core.peers[peer].traffic);
        (operation.answered, operation.covers) = (true, traffic.in_flight.unanswered());
        traffic.in_flight.set(Kind::Read, &mut operation.standing, Standing::Records);
        traffic.gets.push([handle, piece.address, piece.len, piece.key]);
        let sent = (traffic.in_flight.begun() == 1 || traffic.gets.len() == BATCH) && self.send_gets(peer).is_some();
        self.core.peers[peer].clear = sent;
        if !sent {
            self.core.peers.busy(peer);
            self.unfinished = true;
        }
        Some(())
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
    pub(super) fn on_gets(&mut self, peer: PeerId, record: &Record) -> Taken {
        if record.payload.len() > BATCH * REQUEST || self.peers[peer].is_flooding() {
            return Err(Untaken::Nonsense);
        }
        let mut bytes =
            self.budget.buffer(record.payload.len() / REQUEST * (ANSWER + LONGEST)).ok_or(Untaken::NoMemory)?;
        for offset in (0..record.payload.len()).step_by(REQUEST) {
            let request = record.payload.words_at(offset).filter(|words| words[2] <= LONGEST as u64);
            let [to, address, len, key] = request.ok_or(Untaken::Nonsense)?;
            let piece = Piece { address, len, key };
            let Some(buffer) = self.regions.get(key).and_then(|region| region.admit(piece, Flags::REMOTE_READ)) else {
                self.deny(peer, Some(to));
                continue;
            };
            bytes.extend_from_slice([to, len].map(u64::to_ne_bytes).as_flattened());
            buffer.append_to(&mut bytes);
            self.report.count(Counted::RemoteRead, false);
        }
        self.reply(peer, Reply::Gotten { bytes });
        Ok(())
    }

    pub(super) fn on_gotten(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let mut offset = 0;
        while offset < record.payload.len() {
            let [handle, len] = record.payload.words_at(offset)?;
            let data = record.payload.slice(offset + ANSWER, len as usize);
            offset += ANSWER + data.len();
            let Some(operation) = self.answered(peer, handle)? else { continue };
            if !operation.has(Flags::READ) || data.len() != operation.buffer.len() {
                return None;
            }
            operation.buffer.write(0, data);
            operation.path = Some(record.path);
            self.end_operation(handle, Ok(()));
        }
        Some(())
    }
}
