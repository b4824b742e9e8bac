//! Flush: a completion that comes once every earlier operation to a peer, or to all, has ended.

use super::{Transmitter, operation::Stage, queue::Queue};
use crate::{
    base::{Error, Flags, PeerId, Result},
    domain::{Completion, Side},
    engine::{common::Common, report::Reporter, request::Envelope},
    mem::Buffer,
    transport::Transport,
};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FlushKind {
    Local,
    Remote,
    Cancel,
}

struct Flush {
    context: u64,
    kind: FlushKind,
    /// May be `PeerId::ANY`.
    peer: PeerId,
    /// The last operation that it covers, and how many of those have not ended.
    sequence: u64,
    remaining: usize,
    outcome: Result,
}

#[derive(Default)]
pub struct Flushes {
    waiting: Vec<Flush>,
    /// The peers that the next local flush of all has to look at, and the next remote one. Swept ones are skipped.
    unflushed: [Vec<PeerId>; 2],
}

impl Flushes {
    /// Has the next flushes of all peers, of these two kinds, look at this one.
    #[inline]
    pub fn note_unflushed(&mut self, peer: PeerId, queue: &mut Queue, kinds: [bool; 2]) {
        for kind in (0..2).filter(|&kind| kinds[kind]) {
            if !std::mem::replace(&mut queue.unflushed[kind], true) {
                self.unflushed[kind].push(peer);
            }
        }
    }

    /// Follows the end of an operation.
    #[inline]
    pub fn on_ended(&mut self, report: &mut Reporter, peer: PeerId, sequence: u64, outcome: Result) {
        if self.waiting.is_empty() {
            return;
        }
        let covers = |flush: &&mut Flush| sequence <= flush.sequence && [PeerId::ANY, peer].contains(&flush.peer);
        for flush in self.waiting.iter_mut().filter(covers) {
            flush.remaining -= 1;
            // A local flush promises only that the buffers are free, which they also are after these two.
            if flush.kind == FlushKind::Remote || !matches!(outcome, Err(Error::FI_EACCES | Error::FI_ECANCELED)) {
                flush.outcome = flush.outcome.and(outcome);
            }
        }
        self.report_ended(report);
    }

    fn report_ended(&mut self, report: &mut Reporter) {
        for flush in self.waiting.extract_if(.., |flush| flush.remaining == 0) {
            report.write(Side::Transmit, Completion::new(flush.context, Flags::empty()), flush.outcome, 0);
        }
    }
}

impl Transmitter {
    /// Follows a sweep of the peers.
    pub fn forget_swept(&mut self) {
        for (kind, list) in self.flushes.unflushed.iter_mut().enumerate() {
            list.retain(|&peer| self.queues[peer].unflushed[kind]);
        }
    }

    /// `scope` is a peer or `PeerId::ANY`. The caller serves the outbox afterwards.
    pub fn flush(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        scope: PeerId,
        (kind, context): (FlushKind, u64),
    ) {
        let remote = usize::from(kind == FlushKind::Remote);
        let peers = match scope {
            PeerId::ANY => std::mem::take(&mut self.flushes.unflushed[remote]),
            peer => Vec::from_iter((kind != FlushKind::Remote || self.queues[peer].unflushed[1]).then_some(peer)),
        };
        let mut outcome = Ok(());
        for peer in peers {
            let (queue, is_linked) = (&mut self.queues[peer], common.peers[peer].is_linked());
            let ticket = (is_linked && kind != FlushKind::Remote).then(|| transport.unreceived(peer)).flatten();
            if scope == PeerId::ANY {
                // A peer that this flush leaves with nothing to do is left out of the next of its kind.
                let stays = kind != FlushKind::Remote && (!queue.is_idle() || ticket.is_some());
                (queue.unflushed[remote], queue.clear) = (false, queue.clear && stays);
                self.flushes.note_unflushed(peer, queue, [stays, false]);
            }
            outcome = queue.lost_before_flush.take_if(|_| kind == FlushKind::Remote).map_or(outcome, Err);
            self.list_quick(peer);
            let Queue { traffic, outstanding, .. } = &self.queues[peer];
            // A link that was retired may have left its last records unread.
            let is_unsure = traffic.in_flight.has_unanswered();
            match (kind, ticket) {
                (FlushKind::Cancel, _) => self.cancel_all(common, transport, peer, |_| true),
                (FlushKind::Remote, _) if is_linked || *outstanding > 0 || is_unsure => {
                    self.flushes.note_unflushed(peer, &mut self.queues[peer], [true, false]);
                    let envelope = Envelope { tag: 1, ..Envelope::default() };
                    let (ping, _, queue) = self.add(peer, envelope, Buffer::default(), Stage::Queued);
                    queue.traffic.backlog.push_back(ping);
                    common.outbox.schedule(peer);
                }
                // What has completed unobserved would still be lost with this process.
                (FlushKind::Local, Some(ticket)) => {
                    self.flushes.note_unflushed(peer, &mut self.queues[peer], [true, false]);
                    self.await_ticket(peer, Envelope::default(), ticket);
                }
                (FlushKind::Local | FlushKind::Remote, _) => {}
            }
        }
        let remaining = if scope == PeerId::ANY { self.operations.len() } else { self.queues[scope].outstanding };
        self.flushes.waiting.push(Flush { context, kind, peer: scope, sequence: self.sequence, remaining, outcome });
        self.flushes.report_ended(&mut common.report);
    }
}
