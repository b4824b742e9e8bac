//! Ending operations before their time: cancelling one or all, a peer's abort, and the endpoint's close.

mod withdraw;

use super::{
    Core, Engine,
    handles::Handle,
    operation::{Operation, Stage},
    ordering::{Kind, Standing},
    outbox::Reply,
    peers::Link,
    transfer::Purpose,
};
use crate::{
    base::{Error, Flags, PeerId},
    domain::Side,
    transport::Transport,
};

/// How a close stands.
pub enum WindDown {
    Finished,
    Advancing,
    /// For a peer to read.
    Waiting,
}

impl Operation {
    fn awaits_match(&self) -> bool {
        self.kind == Kind::Send && self.stage == Stage::Awaiting && !self.is_queued
    }

    /// Whether it is an inject that we have accepted and not sent.
    fn is_unsent_inject(&self) -> bool {
        self.stage == Stage::Queued && self.has(Flags::INJECT)
    }

    /// Whether it is an inject of which the target has only the envelope.
    fn is_offered_inject(&self) -> bool {
        let is_offered = matches!(self.stage, Stage::Awaiting | Stage::Streaming { .. }) && self.done == 0;
        is_offered && self.kind == Kind::Send && self.has(Flags::INJECT) && !self.copy.is_empty()
    }
}

impl Core {
    /// In the order in which they were posted.
    pub(super) fn operations_to(&mut self, peer: PeerId) -> Vec<Handle> {
        self.recall_departed(peer);
        self.operations.listed(self.peers[peer].operations)
    }

    /// For a close, which drops the sends that wait for their match: no fence or order waits for them any more.
    fn pass_unmatched_sends(&mut self) {
        for peer in Vec::from_iter((0..).map_while(|turn| self.peers.nth_busy(turn))) {
            if self.peers[peer].traffic.in_flight.begun() == 0 {
                continue;
            }
            for handle in self.operations_to(peer) {
                if let Some(operation) = self.operations.get_mut(handle).filter(|it| it.awaits_match()) {
                    self.peers[peer].traffic.in_flight.set(Kind::Send, &mut operation.standing, Standing::None);
                }
            }
        }
    }

    /// Ends what a peer has begun. With no `error` the peer has cancelled it, and the link goes on.
    pub(super) fn abandon_incoming(&mut self, peer: PeerId, error: Option<Error>) {
        let cause = error.unwrap_or(Error::FI_ECANCELED);
        for handle in self.transfers.listed(self.peers[peer].transfers) {
            if error.is_some() { self.end_transfer(handle, Err(cause), None) } else { self.abort_transfer(handle) }
        }
        self.abandon_kept(peer, cause);
    }
}

impl<T: Transport> Engine<T> {
    /// One step of a close: sends the answers that peers wait for, and the injects that we have kept.
    pub fn wind_down(&mut self) -> WindDown {
        if !std::mem::replace(&mut self.core.closing, true) {
            self.core.peers.ids().for_each(|peer| self.hand_over(peer));
        }
        let before = self.owed();
        if before == 0 {
            return WindDown::Finished;
        }
        self.core.pass_unmatched_sends();
        self.progress_thoroughly();
        match self.owed() {
            0 => WindDown::Finished,
            after if after < before => WindDown::Advancing,
            _ => WindDown::Waiting,
        }
    }

    fn owed(&mut self) -> usize {
        let Core { peers, operations, .. } = &mut self.core;
        let traffic = (0..).map_while(|turn| peers.nth_busy(turn)).map(|peer| &peers[peer].traffic);
        let mut is_owed = |handle: &&Handle| operations.get_mut(**handle).is_some_and(|it| it.is_unsent_inject());
        traffic.map(|traffic| traffic.replies.len() + traffic.backlog.iter().filter(&mut is_owed).count()).sum()
    }

    /// Gives a peer the data of the injects that it has held back, since we will not be there when it asks.
    fn hand_over(&mut self, peer: PeerId) {
        let mut injects = self.core.operations_to(peer);
        injects.retain(|&handle| self.core.operations.get_mut(handle).is_some_and(|it| it.is_offered_inject()));
        if !injects.is_empty() {
            self.revoke(peer);
        }
        for handle in injects {
            let mut bytes = Vec::new();
            self.core.operations.get_mut(handle).inspect(|operation| operation.buffer.append_to(&mut bytes));
            self.core.end_operation(handle, Ok(()));
            self.core.reply(peer, Reply::Fill { from: handle, bytes });
        }
    }

    /// Takes back all that our operations have granted to a peer.
    fn revoke(&mut self, peer: PeerId) {
        let mut grants = false;
        for handle in self.core.operations_to(peer) {
            grants |=
                self.core.operations.get_mut(handle).is_some_and(|it| !std::mem::take(&mut it.granted).is_empty());
        }
        if grants {
            self.transport.revoke(peer);
            self.core.peers[peer].traffic.releasing.clear();
        }
    }

    /// Ends every link and cancels all that is outstanding.
    pub(super) fn sever(&mut self) {
        for peer in self.core.peers.ids() {
            if self.core.peers[peer].link == Link::Made {
                self.transport.disconnect(peer, Error::FI_ECONNRESET);
                let operations = self.core.operations_to(peer);
                operations.into_iter().for_each(|handle| self.core.end_operation(handle, Err(Error::FI_ECANCELED)));
                self.core.on_closed(peer, Error::FI_ECONNRESET);
            }
        }
        self.core.cancel_receives();
    }

    /// Ends all the operations of one side, and takes their buffers back. Injects that have been accepted still go.
    pub fn end_side(&mut self, side: Side) {
        for peer in self.core.peers.ids() {
            match side {
                _ if self.core.peers[peer].link != Link::Made => {}
                Side::Transmit => {
                    self.hand_over(peer);
                    // An inject behind a write that is dropped could tell of data that never came.
                    let mut writes = false;
                    self.cancel_all(peer, |operation| {
                        let spared = operation.is_unsent_inject() && !writes;
                        writes |= !spared && operation.kind == Kind::Write;
                        !spared
                    });
                }
                Side::Receive if self.core.peers[peer].transfer_count > 0 => self.reset(peer),
                Side::Receive => {}
            }
        }
        if side == Side::Receive {
            self.core.cancel_receives();
        }
        self.serve();
    }

    /// Ends some of the peers' transfers now. Afterwards `stop` is all that may keep a peer from their buffers.
    pub(super) fn end_transfers(
        &mut self,
        wanted: impl Fn(&Purpose) -> bool,
        stop: fn(&mut T, PeerId, u64),
        error: Error,
    ) {
        for handle in self.core.transfers.select(|transfer| wanted(&transfer.purpose)) {
            let Some(transfer) = self.core.transfers.get_mut(handle) else { continue };
            if transfer.is_moving() {
                stop(&mut self.transport, transfer.peer, handle);
            }
            self.core.end_transfer(handle, Err(error), None);
        }
    }

    /// Cancels one receive that has not matched, one transmit operation that has not begun, or one send that waits for
    /// its match. Only the target can tell the last from a send that it is receiving, so that ends with its answer.
    pub fn cancel(&mut self, context: u64) {
        if self.core.cancel_receive(context) {
            return;
        }
        let can_end = |operation: &Operation| match (operation.kind, operation.stage) {
            (Kind::Ping, _) => false,
            _ if operation.has(Flags::INJECT) && !operation.has(Flags::REPORTABLE) => false,
            (_, Stage::Queued) => true,
            _ => operation.awaits_match() && !operation.cancelling,
        };
        let Some(handle) = self.core.operations.find(&context, can_end) else { return };
        match self.core.operations.get_mut(handle) {
            Some(operation) if operation.stage != Stage::Queued => {
                let peer = operation.peer;
                operation.cancelling = true;
                self.core.reply(peer, Reply::Cancel { from: handle });
            }
            _ => self.core.end_operation(handle, Err(Error::FI_ECANCELED)),
        }
        self.serve_if_due();
    }

    /// Ends our operations to a peer now, and takes their buffers back. `ends` may spare some that have not begun.
    /// The caller serves the outbox afterwards.
    pub(super) fn cancel_all(&mut self, peer: PeerId, mut ends: impl FnMut(&Operation) -> bool) {
        let (mut operations, mut begun) = (self.core.operations_to(peer), false);
        operations.retain(|&handle| {
            let Some(operation) = self.core.operations.get_mut(handle).filter(|it| ends(it)) else { return false };
            if operation.stage != Stage::Queued {
                begun = true;
                // Its records may still be on their way, and must not land on top of a later direct copy.
                let in_flight = &mut self.core.peers[peer].traffic.in_flight;
                in_flight.note_message();
                operation.regions().iter().for_each(|piece| in_flight.note_write(piece));
            }
            if operation.stage == Stage::Moving {
                self.transport.stop_move(peer, handle);
            }
            true
        });
        self.revoke(peer);
        operations.into_iter().for_each(|handle| self.core.end_operation(handle, Err(Error::FI_ECANCELED)));
        self.core.peers.busy(peer).drop_gets();
        if begun {
            self.core.reply(peer, Reply::Abort);
        }
    }
}
