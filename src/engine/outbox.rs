//! Sending what has had to wait, and all else that a poll leaves to be done with the transport.

use std::collections::VecDeque;

use super::{
    Core, Engine, Envelope,
    handles::Handle,
    operation::Stage,
    peers::{Link, Traffic},
    transfer,
    wire::{self, plain},
};
use crate::{
    base::{Flags, Path, PeerId, Result},
    mem::{Buffer, Payload},
    transport::{Outgoing, Transport, Urgency},
};

/// Fragments that one peer's streams send in one turn, so that a huge transfer does not shut out the rest.
const FRAGMENTS_PER_TURN: usize = 64;

/// A record that opens nothing. These go ahead of the backlog, in order.
pub enum Reply {
    /// With the path, if the data moved without records.
    Done {
        to: Handle,
        outcome: Result,
        path: Option<Path>,
    },
    Request {
        to: Handle,
        from: Handle,
        len: usize,
        refused: bool,
    },
    /// What a small read or an atomic found, as of its turn.
    Result {
        to: Handle,
        bytes: Vec<u8>,
    },
    Gotten {
        bytes: Vec<u8>,
    },
    Unexpected {
        to: Handle,
    },
    Refused,
    Cancel {
        from: Handle,
    },
    Fill {
        from: Handle,
        bytes: Vec<u8>,
    },
    Abort,
}

impl Core {
    #[inline]
    pub(super) fn reply(&mut self, peer: PeerId, reply: Reply) {
        let traffic = self.peers.busy(peer);
        if let Reply::Result { bytes, .. } | Reply::Gotten { bytes } = &reply {
            traffic.reply_bytes += bytes.len();
        }
        traffic.replies.push_back(reply);
    }
}

impl Reply {
    /// The data of a read waits for room unless it is `urgent`. All else is small, or has no later chance.
    #[inline]
    fn send(&self, transport: &mut impl Transport, peer: PeerId, urgent: bool) -> Option<Path> {
        let (empty, extra) = (Payload::bytes(&[]), &mut [0]);
        let record = match *self {
            Self::Done { to, outcome, path } => {
                let words = [to, outcome.err().map_or(0, |error| error.0 as u64)];
                plain(wire::DONE, path.map_or(0, |path| 1 + path as u8), words, empty, 0)
            }
            Self::Request { to, from, len, refused } => {
                extra[0] = len as u64;
                Outgoing { extra, ..plain(wire::REQUEST, refused.into(), [to, from], empty, 0) }
            }
            Self::Result { to, ref bytes } => plain(wire::RESULT, 0, [to, 0], Payload::bytes(bytes), bytes.len()),
            Self::Gotten { ref bytes } => plain(wire::GOTTEN, 0, [0; 2], Payload::bytes(bytes), bytes.len()),
            Self::Abort => plain(wire::ABORT, 0, [0; 2], empty, 0),
            Self::Unexpected { to } => plain(wire::UNEXPECTED, 0, [to, 0], empty, 0),
            Self::Refused => plain(wire::REFUSED, 0, [0; 2], empty, 0),
            Self::Cancel { from } => plain(wire::CANCEL, 0, [from, 0], empty, 0),
            Self::Fill { from, ref bytes } => plain(wire::FILL, 0, [from, 0], Payload::bytes(bytes), bytes.len()),
        };
        let can_wait = matches!(self, Self::Result { .. } | Self::Gotten { .. }) && !urgent;
        transport.send(peer, Outgoing { urgency: if can_wait { Urgency::Normal } else { Urgency::Final }, ..record })
    }
}

impl<T: Transport> Engine<T> {
    #[inline(never)]
    pub(super) fn serve(&mut self) {
        self.unfinished = false;
        let mut turn = 0;
        while let Some(peer) = self.core.peers.nth_busy(turn) {
            if self.serve_peer(peer) { self.core.peers.rest_nth(turn) } else { turn += 1 }
        }
        self.sweep_peers();
    }

    pub(super) fn sweep_peers(&mut self) {
        if self.core.peers.wants_sweep() {
            let patterns = self.core.classes.iter().flat_map(|class| class.posted.patterns());
            self.core.peers.sweep(patterns.map(|pattern| pattern.label.source));
        }
    }

    /// Says whether nothing is left to do for the peer.
    pub(super) fn serve_peer(&mut self, peer: PeerId) -> bool {
        if self.core.peers[peer].link != Link::Made {
            // Only a retired link leaves operations behind.
            if self.core.peers[peer].outstanding == 0 {
                return true;
            } else if let Err(error) = self.link(peer) {
                self.core.on_closed(peer, error);
                return true;
            }
        }
        let state = &mut self.core.peers[peer];
        let held = state.held.is_some();
        if std::mem::replace(&mut state.traffic.told_to_hold, held) != held {
            self.transport.hold(peer, held);
        }
        if !state.traffic.beginning.is_empty() {
            let mut beginning = std::mem::take(&mut state.traffic.beginning);
            beginning.drain(..).for_each(|handle| self.begin_transfer(handle));
            self.core.peers[peer].traffic.beginning = beginning;
        }
        let replied = self.send_replies(peer).is_some();
        let opened = replied && self.send_gets(peer).is_some() && self.send_backlog(peer).is_some();
        let streamed = replied && self.send_streams(peer).is_some();

        let state = &mut self.core.peers[peer];
        while let Some(granted) = state.traffic.releasing.pop() {
            self.transport.release(peer, &granted);
        }
        // The peer stays busy until it is known that an inject which was turned away has its link.
        let is_awaited = state.traffic.deferred_inject && self.transport.is_connecting(peer);
        state.traffic.deferred_inject = is_awaited;
        let Traffic { in_flight, in_order, .. } = &state.traffic;
        state.clear = opened && !state.is_flushed() && in_flight.is_open() && in_order.iter().all(VecDeque::is_empty);
        if state.unwanted && state.is_idle() {
            state.unwanted = false;
            self.transport.retire(peer);
        }
        opened && streamed && !is_awaited
    }

    #[inline]
    fn send_replies(&mut self, peer: PeerId) -> Option<()> {
        let Core { peers, operations, budget, closing, .. } = &mut self.core;
        let traffic = &mut peers[peer].traffic;
        while let Some(reply) = traffic.replies.front() {
            let next = traffic.backlog.front().and_then(|&handle| operations.get_mut(handle));
            reply.send(&mut self.transport, peer, *closing || next.is_some_and(|next| next.has(Flags::INJECT)))?;
            if let Some(Reply::Result { bytes, .. } | Reply::Gotten { bytes }) = traffic.replies.pop_front() {
                traffic.reply_bytes -= bytes.len();
                budget.recycle(bytes);
            }
        }
        Some(())
    }

    #[inline]
    fn send_backlog(&mut self, peer: PeerId) -> Option<()> {
        while let Some(&handle) = self.core.peers[peer].traffic.backlog.front() {
            let traffic = &mut self.core.peers[peer].traffic;
            match self.core.operations.get_mut(handle).map(|operation| (operation.stage, &*operation)) {
                Some((Stage::Sending, _)) => self.send_rest(peer, handle)?,
                Some((Stage::Queued, operation)) if !traffic.holds_up(self.core.rules, operation) => {
                    self.open(peer, handle)?
                }
                Some((Stage::Queued, operation)) if operation.has(Flags::FENCE) && traffic.in_flight.begun() == 0 => {
                    // Only an answer shows that the earlier writes have been executed.
                    let ping = self.core.add_operation(peer, Envelope::default(), Buffer::default(), Stage::Queued);
                    self.core.peers[peer].traffic.backlog.push_front(ping);
                }
                Some((Stage::Queued, _)) => return None,
                _ => drop(traffic.backlog.pop_front()),
            }
        }
        Some(())
    }

    #[inline]
    fn send_streams(&mut self, peer: PeerId) -> Option<()> {
        for _ in 0..FRAGMENTS_PER_TURN {
            let Some(&handle) = self.core.peers[peer].traffic.streams.front() else { return Some(()) };
            let more = match handle & transfer::MARK {
                0 => self.stream_offer(peer, handle)?,
                _ => self.stream_read(handle)?,
            };
            if !more {
                self.core.peers[peer].traffic.streams.pop_front();
            }
        }
        self.unfinished = true;
        None
    }

    /// Sends one fragment, and says whether there are more. `None` for no room.
    fn stream_offer(&mut self, peer: PeerId, handle: Handle) -> Option<bool> {
        let Some(operation) = self.core.operations.get_mut(handle) else { return Some(false) };
        let Stage::Streaming { to, len } = operation.stage else { return Some(false) };
        let (offset, fragment) = (operation.done, self.transport.fragment(peer, len));
        let part = operation.buffer.slice(offset, fragment.min(len - offset));
        let path = self.transport.send(peer, plain(wire::DATA, 0, [to, offset as u64], part.payload(), len))?;
        operation.note_path(path);
        operation.done += part.len();
        Some(operation.done < len)
    }
}
