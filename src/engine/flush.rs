//! Flush: a completion that comes once every earlier operation to a peer, or to all, has ended.

use super::{
    Core, Engine, Envelope, Transmit,
    peers::{Link, Peer},
};
use crate::{
    base::{Error, Flags, PeerId, Result, refuse},
    domain::{Completion, NO_ADDRESS, Side},
    transport::Transport,
};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FlushKind {
    Local,
    Remote,
    Cancel,
}

pub struct Flush {
    context: u64,
    kind: FlushKind,
    /// May be `PeerId::ANY`.
    peer: PeerId,
    /// The last operation that it covers, and how many of those have not ended.
    sequence: u64,
    remaining: usize,
    outcome: Result,
}

impl Flush {
    fn covers(&self, peer: PeerId, sequence: u64) -> bool {
        sequence <= self.sequence && (self.peer == PeerId::ANY || self.peer == peer)
    }
}

impl Core {
    /// Follows the end of an operation.
    pub(super) fn advance_flushes(&mut self, peer: PeerId, sequence: u64, outcome: Result) {
        for flush in self.flushes.iter_mut().filter(|flush| flush.covers(peer, sequence)) {
            flush.remaining -= 1;
            // A local flush promises only that the buffers are free, which they also are after these two.
            if flush.kind == FlushKind::Remote || !matches!(outcome, Err(Error::FI_EACCES | Error::FI_ECANCELED)) {
                flush.outcome = flush.outcome.and(outcome);
            }
        }
        self.end_flushes();
    }

    fn end_flushes(&mut self) {
        for flush in self.flushes.extract_if(.., |flush| flush.remaining == 0) {
            self.report.write(Side::Transmit, Completion::new(flush.context, Flags::empty()), flush.outcome, 0);
        }
    }
}

impl<T: Transport> Engine<T> {
    pub fn flush(&mut self, destination: u64, kind: FlushKind, context: u64) -> Result {
        self.check_enabled(Side::Transmit)?;
        if !self.core.report.has_queue(Side::Transmit) {
            return Err(refuse!(FI_ENOCQ, "a flush needs a completion queue for transmit operations"));
        }
        let (scope, peers) = if destination == NO_ADDRESS {
            let is_done = |peer, state: &Peer| match kind {
                FlushKind::Remote => true,
                _ => state.is_idle() && (state.link != Link::Made || self.transport.unconfirmed(peer).is_none()),
            };
            (PeerId::ANY, self.core.peers.take_unflushed(kind == FlushKind::Remote, is_done))
        } else {
            let peer = self.route(destination)?;
            if matches!(self.core.peers[peer].link, Link::Failed(_)) && kind != FlushKind::Cancel {
                self.link(peer)?;
            }
            let has_work = kind != FlushKind::Remote || self.core.peers[peer].needs_remote_flush();
            (peer, Vec::from_iter(has_work.then_some(peer)))
        };
        let mut outcome = Ok(());
        for peer in peers {
            if let Some(error) = self.core.peers[peer].lost_before_flush.take_if(|_| kind == FlushKind::Remote) {
                outcome = Err(error);
            }
            self.flush_peer(peer, kind);
        }
        if kind == FlushKind::Cancel {
            self.serve();
        }
        let core = &mut self.core;
        let remaining = if scope == PeerId::ANY { core.operations.len() } else { core.peers[scope].outstanding };
        let flush = Flush { context, kind, peer: scope, sequence: core.sequence, remaining, outcome };
        core.flushes.push(flush);
        core.end_flushes();
        Ok(())
    }

    fn flush_peer(&mut self, peer: PeerId, kind: FlushKind) {
        let ping = Transmit { envelope: Envelope { tag: 1, ..Envelope::default() }, ..Transmit::default() };
        self.core.recall_departed(peer);
        let state = &self.core.peers[peer];
        let is_linked = state.link == Link::Made;
        // A link that was retired may have left its last records unread.
        let in_flight = &state.traffic.in_flight;
        let needs_ping = is_linked
            || state.outstanding > 0
            || in_flight.has_unanswered_writes()
            || in_flight.has_unanswered_messages();
        match (kind, is_linked.then(|| self.transport.unconfirmed(peer)).flatten()) {
            (FlushKind::Cancel, _) => self.cancel_all(peer, |_| true),
            (FlushKind::Remote, _) if needs_ping => drop(self.enqueue(peer, &ping, false)),
            // What has completed unobserved would still be lost with this process.
            (FlushKind::Local, Some(ticket)) => {
                self.core.peers.note_unflushed(peer, false);
                self.core.await_ticket(peer, Envelope::default(), ticket);
            }
            (FlushKind::Local | FlushKind::Remote, _) => {}
        }
    }
}
