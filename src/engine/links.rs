//! The life of a link, as the engine sees it: dialling at the first operation, and again after each end.

use super::{
    Core, Engine, Service,
    operation::Stage,
    outbox::Reply,
    peers::{Link, Traffic},
};
use crate::{
    base::{Error, PeerId, Result},
    transport::{Dial, Moved, Transport},
};

impl<T: Transport> Engine<T> {
    #[inline(always)]
    pub(super) fn route(&mut self, index: u64) -> Result<PeerId> {
        self.core.peers.routed_with_context(index).map_or_else(|| self.route_anew(index), Ok)
    }

    #[cold]
    fn route_anew(&mut self, index: u64) -> Result<PeerId> {
        self.sweep_peers();
        let (peer, younger) = self.core.peers.route(index)?;
        if younger && self.core.peers[peer].link == Link::Made {
            // The link may be to an earlier owner of the name, whose end has not been noticed.
            self.progress_thoroughly();
        }
        Ok(peer)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: PeerId) -> Result {
        if self.core.peers[peer].link == Link::Made { Ok(()) } else { self.dial(peer) }
    }

    #[cold]
    fn dial(&mut self, peer: PeerId) -> Result {
        let (state, service) = (&self.core.peers[peer], self.core.config.service);
        if let (Link::Failed(error), Service::Connected) = (state.link, service) {
            return Err(error);
        }
        let dial = if state.was_there || service == Service::Datagram { Dial::Once } else { Dial::UntilTimeout };
        self.transport.connect(peer, &state.address, dial).map_err(|error| self.core.cause(peer, error))?;
        self.core.peers.note_link(peer);
        Ok(())
    }

    /// Starts the link to an entry of the address vector, unless its peer has.
    pub fn reach(&mut self, index: u64) -> Result {
        self.progress_thoroughly();
        let peer = self.route(index)?;
        match self.core.peers[peer].link {
            Link::None => self.link(peer),
            _ => Ok(()),
        }
    }

    /// Ends a link, which tells the peer that what it has begun will not be answered.
    pub(super) fn reset(&mut self, peer: PeerId) {
        self.transport.disconnect(peer, Error::FI_ECANCELED);
        self.core.on_closed(peer, Error::FI_ECANCELED);
    }

    /// Follows a change of entries in the address vector, or their removal.
    pub fn forget_addresses(&mut self, indices: &[u64]) {
        indices.iter().for_each(|&index| self.core.peers.unroute(index));
        self.serve_if_due();
    }
}

impl Core {
    /// What the application is told when a link fails with `error`.
    fn cause(&self, peer: PeerId, error: Error) -> Error {
        let has_gone = self.peers[peer].was_there && self.config.service != Service::Datagram;
        match error {
            Error::FI_EHOSTUNREACH if has_gone => Error::FI_ECONNRESET,
            Error::FI_ECANCELED => Error::FI_ECONNRESET,
            error => error,
        }
    }

    /// The transport has no link to the peer any more. `Error::FI_ECANCELED` is a reset, which does not end a connection.
    pub(super) fn on_closed(&mut self, peer: PeerId, error: Error) {
        let (cause, operations) = (self.cause(peer, error), self.operations_to(peer));
        let drops =
            self.config.service == Service::Datagram && matches!(cause, Error::FI_ECONNRESET | Error::FI_EHOSTUNREACH);
        let (count, address) = (operations.len() + self.peers[peer].transfer_count, self.peers[peer].address);
        let level = if count > 0 && !drops { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "the link to {address} has ended ({cause}), with {count} operations in progress");
        operations.into_iter().for_each(|handle| self.end_operation(handle, if drops { Ok(()) } else { Err(cause) }));
        self.abandon_incoming(peer, Some(error));

        let state = &mut self.peers[peer];
        let in_flight = &state.traffic.in_flight;
        if in_flight.has_unanswered_writes() {
            state.lost_before_fence = Some(cause);
        }
        if in_flight.has_unanswered_writes() || in_flight.has_unanswered_messages() {
            state.lost_before_flush.get_or_insert(cause);
        }
        state.untold = Some(cause).filter(|_| state.traffic.deferred_inject && !drops);
        state.was_there |= matches!(error, Error::FI_ECONNRESET | Error::FI_EIO);
        state.link = if error == Error::FI_ECANCELED { Link::None } else { Link::Failed(cause) };
        state.failures += 1;
        (state.clear, state.unwanted, state.traffic) = (false, false, Traffic::default());
        state.held = state.held.map(|_| 0);
    }

    /// The link has gone with nothing lost. What had not begun goes on over a new one.
    pub(super) fn on_retired(&mut self, peer: PeerId) {
        for handle in self.operations_to(peer).into_iter().rev() {
            let Some(operation) = self.operations.get_mut(handle) else { continue };
            operation.granted.clear();
            if operation.stage == Stage::Moving {
                self.on_moved_directly(handle, Moved::Revoked);
            }
        }
        self.on_confirmed(peer, u64::MAX);
        // The peer was idle, so it has cancelled whatever move of its data was still under way here.
        self.abandon_incoming(peer, Some(Error::FI_ECANCELED));
        let state = &mut self.peers[peer];
        (state.link, state.was_there, state.clear, state.unwanted) = (Link::None, true, false, false);
        let traffic = self.peers.busy(peer);
        // The peer waits for no answer, and its handles may mean something else on the next link.
        traffic.replies.retain(|reply| matches!(reply, Reply::Refused));
        traffic.reply_bytes = 0;
        traffic.releasing.clear();
        traffic.told_to_hold = false;
    }
}
