//! The eager protocol: an operation's data goes in its first record and in the fragments that follow.

use super::operation::Operation;
use crate::{
    base::{
        Flags, Path, PeerId,
        limits::{ATOMIC_SIZE, INJECT_SIZE},
    },
    engine::{
        handles::Handle,
        protocol::OpKind,
        request::Operands,
        wire::{self, NoRoom, Sent},
    },
    mem::{Payload, ViewMut},
    transport::{EXTRA_WORDS, Outgoing, Records, Transport, Urgency},
};

/// Sends the first record, with as much of the data as fits. A read and a ping have none.
pub fn begin(operation: &mut Operation, transport: &mut impl Records, handle: Handle, how: (u8, Urgency)) -> Sent {
    let (len, is_final) = (operation.len(), how.1 == Urgency::Final);
    let first = match operation.kind {
        OpKind::Send | OpKind::Write if len <= INJECT_SIZE || is_final => len.min(INJECT_SIZE),
        OpKind::Send | OpKind::Write => transport.fragment(operation.peer, len).min(len),
        OpKind::Read | OpKind::Atomic | OpKind::Ping => 0,
    };
    let mut send = |payload: Payload| {
        transport.send(operation.peer, operation.opening(handle, how, payload, &mut [0; EXTRA_WORDS]))
    };
    let path = match operation.operands() {
        None => send(operation.buffer.part(0, first)),
        Some(operands) if operands.compare.len() == 0 => send(operands.values.payload()),
        Some(operands) => send_both(operands, send),
    };
    let path = path.ok_or(NoRoom)?;
    (operation.done, operation.path) = (first, Some(path).filter(|_| !operation.has(Flags::READ)));
    Ok(())
}

/// Sends the first record of a send or a write, with its buffer as a loan in place of data. Gives the transport's ticket.
pub fn lend(
    operation: &mut Operation,
    transport: &mut impl Transport,
    handle: Handle,
    how: (u8, Urgency),
) -> Sent<u64> {
    let mut words = [0; EXTRA_WORDS];
    let record = operation.opening(handle, how, Payload::bytes(&[]), &mut words);
    let (ticket, path) = transport.lend(operation.peer, record, operation.buffer.loan()).ok_or(NoRoom)?;
    (operation.done, operation.path, operation.is_lent) = (operation.len(), Some(path), true);
    let must_arrive = how.0 == 0 && operation.has(Flags::TRANSMIT_COMPLETE);
    Ok(must_arrive.then(|| transport.unreceived(operation.peer)).flatten().unwrap_or(ticket))
}

/// Apart, so that only a compare has the operands on its stack.
#[inline(never)]
fn send_both(operands: &Operands, send: impl FnOnce(Payload) -> Option<Path>) -> Option<Path> {
    let (split, mut both) = (operands.values.len(), smallvec::SmallVec::<[u8; 256]>::new());
    both.resize(ATOMIC_SIZE.min(split + operands.compare.len()), 0);
    operands.values.payload().copy_to(both.as_mut_slice().into());
    operands.compare.payload().copy_to(ViewMut::from(both.as_mut_slice()).skip(split));
    send(Payload::bytes(&both))
}

/// The ticket that an operation with these flags has to wait for, now that its records have all gone.
#[inline(always)]
pub fn ticket(transport: &mut impl Records, peer: PeerId, flags: Flags) -> Option<u64> {
    if flags.contains(Flags::TRANSMIT_COMPLETE) { transport.unreceived(peer) } else { transport.unconfirmed(peer) }
}

pub fn has_fragments(operation: &Operation) -> bool {
    matches!(operation.kind, OpKind::Send | OpKind::Write) && operation.done < operation.len()
}

/// Sends the fragments that follow the first record.
pub fn send_rest(operation: &mut Operation, transport: &mut impl Records, is_closing: bool) -> Sent {
    let (peer, total) = (operation.peer, operation.buffer.len());
    while operation.done < total {
        // Only a record of an inject's size is sure to find room that the peer has not made.
        let (len, urgency) = match is_closing {
            true => (INJECT_SIZE, Urgency::Final),
            false => (transport.fragment(peer, total), Urgency::Normal),
        };
        let part = operation.buffer.part(operation.done, len);
        let record = Outgoing { urgency, ..wire::plain(wire::MORE, 0, [0; 2], part, total) };
        let (path, sent) = (transport.send(peer, record).ok_or(NoRoom)?, part.len());
        operation.note_path(path);
        operation.done += sent;
    }
    Ok(())
}
