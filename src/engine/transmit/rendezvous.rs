//! The rendezvous: the data stays here, granted to the peer, until the target has a place for it. The target then
//! moves it, or asks for it in records.

use super::{
    Transmitter,
    operation::{Operation, Stage},
};
use crate::{
    base::{Fallback, Flags, limits::INJECT_SIZE},
    engine::{
        handles::Handle,
        protocol::OpKind,
        wire::{self, NoRoom, Sent, Taken, Untaken},
    },
    mem::Payload,
    transport::{Direction, EXTRA_WORDS, Record, Transport, Urgency},
};

/// Sends the offer. An inject without memory for its copy waits, as for room.
pub fn begin(operation: &mut Operation, transport: &mut impl Transport, handle: Handle, how: (u8, Urgency)) -> Sent {
    if operation.has(Flags::INJECT) {
        operation.take_copy().map_err(|_| NoRoom)?;
    }
    if operation.len() > 0 && operation.granted.is_empty() {
        let direction = if operation.has(Flags::READ) { Direction::Push } else { Direction::Pull };
        let granted = transport.grant(operation.peer, operation.buffer.loan(), direction);
        operation.granted.extend(granted.unwrap_or_default().iter());
    }
    transport
        .send(operation.peer, operation.opening(handle, how, Payload::bytes(&[]), &mut [0; EXTRA_WORDS]))
        .ok_or(NoRoom)?;
    (operation.done, operation.path) = (0, None);
    Ok(())
}

/// The target cannot move the data, and wants `len` bytes of it in records.
pub fn on_request(operation: &mut Operation, record: &Record) -> Taken {
    let [len] = record.extra.words_at(0).filter(|_| record.extra.len() == 8).ok_or(Untaken::Violation)?;
    let is_offer = operation.stage == Stage::Awaiting && operation.done == 0;
    if !is_offer || !matches!(operation.kind, OpKind::Send | OpKind::Write) || len > operation.buffer.len() as u64 {
        return Err(Untaken::Violation);
    }
    operation.stage = Stage::Streaming { to: record.header.words[1], len: len as usize };
    let fallback = if record.header.flags == 0 { Fallback::Unavailable } else { Fallback::Refused };
    operation.fallback = operation.fallback.or(Some(fallback).filter(|_| operation.len() > INJECT_SIZE));
    Ok(())
}

impl Transmitter {
    /// Sends one fragment of what the target has requested, and says whether there are more.
    pub fn send_fragment(&mut self, transport: &mut impl Transport, handle: Handle) -> Sent<bool> {
        let Some(operation) = self.operations.get_mut(handle) else { return Ok(false) };
        let (Stage::Streaming { to, len }, peer, offset) = (operation.stage, operation.peer, operation.done) else {
            return Ok(false);
        };
        let part = operation.buffer.part(offset, transport.fragment(peer, len).min(len - offset));
        let path = transport.send(peer, wire::plain(wire::DATA, 0, [to, offset as u64], part, len)).ok_or(NoRoom)?;
        operation.done += part.len();
        operation.note_path(path);
        Ok(operation.done < len)
    }
}
