//! Messages that went in one record and wait only for the transport's ticket. An [`Operation`] costs more to make
//! than such a message does to send, so they get one only when something else has to see them.
//!
//! A peer's departed messages are all younger than its unconfirmed operations.
//!
//! [`Operation`]: super::operation::Operation

use super::{Core, Envelope, operation::Stage, ordering::Standing};
use crate::{
    base::{Flags, PeerId},
    mem::Buffer,
};

#[derive(Clone, Copy, Default)]
pub struct UnackedSend {
    pub ticket: u64,
    pub context: u64,
    pub flags: Flags,
}

impl Core {
    /// Makes operations of a peer's departed messages and short reads, for a later operation to wait for or an error to end.
    #[inline]
    pub(super) fn recall_departed(&mut self, peer: PeerId) {
        if self.peers[peer].traffic.unlisted_reads() > 0 {
            self.list_reads(peer);
        }
        while let Some(&UnackedSend { ticket, context, flags }) = self.peers[peer].traffic.departed.first() {
            self.peers[peer].traffic.departed.drop_first();
            self.await_ticket(peer, Envelope { context, flags, ..Envelope::default() }, ticket);
        }
    }

    /// Adds an operation whose records have gone, and which ends when the transport confirms the ticket.
    #[inline(never)]
    pub(super) fn await_ticket(&mut self, peer: PeerId, envelope: Envelope, ticket: u64) {
        let handle = self.add_operation(peer, envelope, Buffer::default(), Stage::Unconfirmed);
        let traffic = &mut self.peers[peer].traffic;
        if let Some(operation) = self.operations.get_mut(handle) {
            traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::Records);
        }
        traffic.unconfirmed.push_back((ticket, handle));
    }

    pub(super) fn on_confirmed(&mut self, peer: PeerId, ticket: u64) {
        while let Some(&(_, handle)) = self.peers[peer].traffic.unconfirmed.front().filter(|front| front.0 <= ticket) {
            self.peers[peer].traffic.unconfirmed.pop_front();
            self.end_operation(handle, Ok(()));
        }
        let departed = &mut self.peers[peer].traffic.departed;
        while let Some(&message) = departed.first().filter(|front| front.ticket <= ticket) {
            departed.drop_first();
            self.report.transmitted(message.context, message.flags);
        }
        self.peers.note_end(peer);
    }
}
