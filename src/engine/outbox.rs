//! Sending what has had to wait, and all else that a poll leaves to be done with the transport.

use super::{
    Engine, Transmit,
    handles::Handle,
    operation::Stage,
    peers::Link,
    transfer,
    wire::{self, plain},
};
use crate::{
    base::{Flags, Path, PeerId, Result},
    mem::Payload,
    transport::{Outgoing, Transport},
};

/// Fragments that one peer's streams send in one turn, so that a huge transfer does not shut out the rest.
const FRAGMENTS_PER_TURN: usize = 64;

/// How a close stands.
pub enum WindDown {
    Finished,
    Advancing,
    /// For a peer to read.
    Waiting,
}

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
    Abort,
}

impl Reply {
    #[inline]
    fn send(&self, transport: &mut impl Transport, peer: PeerId) -> Option<Path> {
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
        };
        transport.send(peer, record)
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

    /// One step of a close: sends what peers would miss.
    pub fn wind_down(&mut self) -> WindDown {
        let owed = |engine: &Self| -> usize {
            let busy = (0..).map_while(|turn| engine.core.peers.nth_busy(turn));
            busy.map(|peer| engine.core.peers[peer].traffic.replies.len()).sum()
        };
        let before = owed(self);
        if before == 0 {
            return WindDown::Finished;
        }
        self.progress_thoroughly();
        if owed(self) < before { WindDown::Advancing } else { WindDown::Waiting }
    }

    /// Says whether nothing is left to do for the peer.
    pub(super) fn serve_peer(&mut self, peer: PeerId) -> bool {
        let state = &mut self.core.peers[peer];
        if state.link != Link::Made {
            state.traffic = Default::default();
            return true;
        }
        if std::mem::replace(&mut state.traffic.told_to_hold, state.held) != state.held {
            self.transport.hold(peer, state.held);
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
        while let Some(exposed) = state.traffic.concealing.pop() {
            self.transport.conceal(peer, &exposed);
        }
        state.clear = opened && state.traffic.used && state.traffic.barrier.is_none();
        opened && streamed
    }

    #[inline]
    fn send_replies(&mut self, peer: PeerId) -> Option<()> {
        let replies = &mut self.core.peers[peer].traffic.replies;
        while let Some(reply) = replies.front() {
            reply.send(&mut self.transport, peer)?;
            if let Some(Reply::Result { bytes, .. } | Reply::Gotten { bytes }) = replies.pop_front() {
                self.core.budget.recycle(bytes);
            }
        }
        Some(())
    }

    #[inline]
    fn send_backlog(&mut self, peer: PeerId) -> Option<()> {
        while let Some(&handle) = self.core.peers[peer].traffic.backlog.front() {
            let traffic = &mut self.core.peers[peer].traffic;
            match self.core.operations.get_mut(handle).map(|operation| (operation.stage, operation.flags())) {
                Some((Stage::Sending, _)) => self.send_rest(peer, handle)?,
                Some((Stage::Queued, _)) if traffic.barrier.is_some() => return None,
                Some((Stage::Queued, flags)) if flags.contains(Flags::FENCE) && traffic.begun > 0 => return None,
                Some((Stage::Queued, flags)) if flags.contains(Flags::FENCE) && traffic.unanswered.any() => {
                    // Only an answer shows that the earlier writes have been executed.
                    let ping = self.core.add_operation(peer, &Transmit::default(), Stage::Queued);
                    self.core.peers[peer].traffic.backlog.push_front(ping);
                }
                Some((Stage::Queued, _)) => self.open(peer, handle)?,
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
        let part = operation.request.buffer.slice(offset, fragment.min(len - offset));
        let path = self.transport.send(peer, plain(wire::DATA, 0, [to, offset as u64], part.payload(), len))?;
        operation.note_path(path);
        operation.done += part.len();
        Some(operation.done < len)
    }
}
