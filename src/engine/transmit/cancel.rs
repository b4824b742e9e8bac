//! Ending our operations before their time: by `fi_cancel`, a cancelling flush or a close. The caller of each method
//! serves the outbox afterwards.

use super::{
    Transmitter,
    operation::{Operation, Stage},
    ordering::Standing,
};
use crate::{
    base::{Error, Flags, PeerId},
    engine::{common::Common, handles::Handle, outbox::Reply, protocol::OpKind},
    transport::Transport,
};

impl Transmitter {
    /// Cancels one operation that has not begun, or one send that waits for its match. Only the target can tell the
    /// latter from a send that it is receiving, so that ends with its answer.
    pub fn cancel(&mut self, common: &mut Common, context: u64) {
        let can_end = |operation: &Operation| match (operation.kind, operation.stage) {
            (OpKind::Ping, _) => false,
            _ if operation.has(Flags::INJECT) && !operation.has(Flags::REPORTABLE) => false,
            (_, Stage::Queued) => true,
            _ => operation.awaits_match() && !operation.cancelling,
        };
        let Some(handle) = self.operations.find(&context, can_end) else { return };
        match self.operations.get_mut(handle) {
            Some(operation) if operation.stage != Stage::Queued => {
                operation.cancelling = true;
                common.outbox.reply(operation.peer, Reply::Cancel { from: handle });
            }
            _ => self.end(common, handle, Err(Error::FI_ECANCELED)),
        }
    }

    /// Ends our operations to a peer now, and takes their buffers back. `ends` may spare some that have not begun.
    pub(super) fn cancel_all(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        peer: PeerId,
        mut ends: impl FnMut(&Operation) -> bool,
    ) {
        let (mut operations, mut begun) = (self.operations_to(peer), false);
        operations.retain(|&handle| {
            let Some(operation) = self.operations.get(handle).filter(|it| ends(it)) else { return false };
            if operation.stage != Stage::Queued {
                begun = true;
                // Its records may still be on their way, and must not land on top of a later direct copy.
                let in_flight = &mut self.queues[peer].traffic.in_flight;
                in_flight.note_message();
                operation.regions().iter().for_each(|iov| in_flight.note_write(iov));
            }
            if operation.stage == Stage::Moving {
                transport.stop_move(peer, handle);
            }
            true
        });
        self.revoke(transport, peer);
        operations.into_iter().for_each(|handle| self.end(common, handle, Err(Error::FI_ECANCELED)));
        self.drop_requests(peer);
        common.outbox.schedule(peer);
        if begun {
            common.outbox.reply(peer, Reply::Abort);
        }
    }

    /// The same for the close of a transmit context. Injects that have been accepted still go.
    pub fn cancel_all_but_injects(&mut self, common: &mut Common, transport: &mut impl Transport, peer: PeerId) {
        self.hand_over_injects(common, transport, peer);
        // An inject behind a write that is dropped could tell of data that never came.
        let mut writes = false;
        self.cancel_all(common, transport, peer, |operation| {
            let spared = (operation.is_moving_inject() || operation.is_unsent_inject()) && !writes;
            writes |= !spared && operation.kind == OpKind::Write;
            !spared
        });
    }

    /// Takes back all that our operations have granted to a peer.
    fn revoke(&mut self, transport: &mut impl Transport, peer: PeerId) {
        let mut has_grants = false;
        for handle in self.operations_to(peer) {
            let Some(operation) = self.operations.get_mut(handle) else { continue };
            has_grants |= !std::mem::take(&mut operation.granted).is_empty() || operation.is_lent;
        }
        if has_grants {
            transport.revoke(peer);
            self.queues[peer].traffic.releasing.clear();
        }
    }

    /// Gives a peer the data of the injects that it has held back, since we will not be there when it asks.
    pub fn hand_over_injects(&mut self, common: &mut Common, transport: &mut impl Transport, peer: PeerId) {
        let mut injects = self.operations_to(peer);
        injects.retain(|&handle| self.operations.get(handle).is_some_and(Operation::is_offered_inject));
        if !injects.is_empty() {
            self.revoke(transport, peer);
        }
        for handle in injects {
            let mut bytes = Vec::new();
            self.operations.get(handle).inspect(|operation| operation.buffer.payload().append_to(&mut bytes));
            self.end(common, handle, Ok(()));
            common.outbox.reply(peer, Reply::Fill { from: handle, bytes });
        }
    }

    /// For a close, which drops the sends that wait for their match: no fence or order waits for them any more.
    pub fn pass_unmatched_sends(&mut self, peer: PeerId) {
        if self.queues[peer].traffic.in_flight.begun() == 0 {
            return;
        }
        for handle in self.operations_to(peer) {
            if let Some(operation) = self.operations.get_mut(handle).filter(|it| it.awaits_match()) {
                self.queues[peer].traffic.in_flight.set(OpKind::Send, &mut operation.standing, Standing::None);
            }
        }
    }

    pub fn unsent_injects(&self, peer: PeerId) -> usize {
        let is_unsent = |handle: &&Handle| self.operations.get(**handle).is_some_and(Operation::is_unsent_inject);
        self.queues[peer].traffic.backlog.iter().filter(is_unsent).count()
    }

    pub fn moving_injects(&self) -> usize {
        self.operations.iter().filter(|(_, operation)| operation.is_moving_inject()).count()
    }

    /// The peers that may be copying in the buffers of our operations.
    pub fn peers_with_buffers(&self) -> Vec<PeerId> {
        self.peers_with(|operation| {
            !operation.granted.is_empty() || operation.is_lent || operation.stage == Stage::Moving
        })
    }

    pub fn peers_with_offered_injects(&self) -> Vec<PeerId> {
        self.peers_with(Operation::is_offered_inject)
    }

    fn peers_with(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<PeerId> {
        let mut peers = Vec::from_iter(self.operations.iter().filter(|(_, it)| wanted(it)).map(|(_, it)| it.peer));
        peers.sort_unstable_by_key(|peer| peer.0);
        peers.dedup();
        peers
    }
}
