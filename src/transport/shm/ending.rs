//! The end of a link: delivering what the peer left behind, and keeping what the peer may still use.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::Ordering::Relaxed,
};

use super::{
    Shm, channel,
    events::SocketState,
    hello::{LAST_PACKETS, Traits},
    left_parts::LeftParts,
    link::ShmLink,
    pool::{InjectPool, Staging},
    receive::Drained,
};
use crate::{
    base::{Error, PeerId},
    mem::Words,
    transport::Sink,
};

impl ShmLink {
    /// For a link that has ended: takes back what it can, and says whether the peer may still read our buffers, be
    /// copying in our memory, or have descriptors of ours in its socket.
    fn is_still_used(&mut self, pool: &mut InjectPool, staging: &mut Option<Staging>) -> bool {
        self.reclaim(pool, staging);
        let has_permits = self.passing.release(&self.channel);
        if (has_permits || self.has_leases() || self.is_visited()) && self.handles.is_there() {
            return true;
        }
        self.give_back(u64::MAX, pool, staging);
        false
    }

    fn release_channel(&mut self, inbox: BorrowedFd, left_parts: &mut LeftParts) {
        self.handles.socket.iter().for_each(|socket| left_parts.refuse_greetings(inbox, socket, self.handles.pid));
        if self.has_greeted() && channel::leave(&self.channel) {
            self.channel.discard();
            self.overflow.discard();
        }
    }
}

impl Shm {
    pub(super) fn peer_ended(&mut self, peer: PeerId, sink: &mut impl Sink) {
        self.finish_link(peer, Error::FI_ECONNRESET, sink);
    }

    /// Delivers all that a peer has sent, and ends its link. What cannot be delivered yet is left to the timer.
    #[inline(never)]
    pub(super) fn finish_link(&mut self, peer: PeerId, error: Error, sink: &mut impl Sink) {
        let read = self.read_socket(peer, LAST_PACKETS);
        let Some(link) = self.links.get_mut(peer) else { return };
        let error = read.err().unwrap_or(error);
        link.ending = Some(error);
        // Sends are refused as if the reader had closed.
        link.channel.store(channel::SIGNALS, link.signals() | channel::CLOSED, Relaxed);
        link.remote.iter_mut().for_each(|remote| remote.signal(channel::CLOSED, true));
        let is_unread = link.remote.is_none() && read == Ok(SocketState::Unfinished);
        if self.drain(peer, sink) != Drained::Deferred && !is_unread {
            return self.end_link(peer, error, sink);
        }
        // Nothing watches the process from here on, and its pid may pass to another.
        self.links.get_mut(peer).and_then(|link| link.remote.as_mut()).into_iter().for_each(|remote| remote.pid = None);
        self.unwatch(peer);
        self.defer(peer);
    }

    pub(super) fn end_link(&mut self, peer: PeerId, error: Error, sink: &mut impl Sink) {
        let Some(link) = self.links.get_mut(peer) else { return };
        link.confirm_loans(peer, sink);
        let is_retired = error == Error::FI_ECONNRESET && link.is_retired();
        self.remove_link(peer);
        match () {
            _ if is_retired => sink.retired(peer),
            _ if error.is_unreachable() => sink.unreachable(peer, error, None),
            _ => sink.closed(peer, error),
        }
    }

    fn unwatch(&mut self, peer: PeerId) {
        let Some(link) = self.links.get(peer) else { return };
        link.handles.socket.iter().chain(&link.handles.spare).for_each(|socket| self.poller.remove(socket));
        self.processes.forget(&self.poller, peer, &link.handles);
        self.pending.ungreeted.remove(peer);
        self.pending.unpermitted.remove(peer);
    }

    #[inline(never)]
    pub(super) fn remove_link(&mut self, peer: PeerId) {
        self.unwatch(peer);
        let Some(mut link) = self.links.remove(peer) else { return };
        self.hot.retain(|&hot| hot != peer);
        self.pending.forget(peer);
        self.itself.take_if(|itself| *itself == peer);
        self.choices.add(&link.tuners);
        link.withdraw_loans(&mut self.pool);
        link.stop_copies();
        self.fence_visitors();
        if !link.has_greeted() {
            link.passing.drop_permits();
        } else if [0, channel::RETIRED_UNREAD].contains(&link.channel.load(channel::READER, Relaxed)) {
            self.traits |= Traits::HAS_LEFT_UNREAD;
        }
        let is_gone = link.handles.is_gone();
        link.handles.socket.iter().for_each(|socket| socket.hang_up_sending());
        link.handles.spare.take().iter().for_each(|spare| spare.hang_up());
        let pid = link.handles.pid;
        link.remote.iter().filter(|_| !is_gone).for_each(|remote| self.left_parts.add(&remote.hello, pid, false));
        link.leave_remotes(self.inbox.as_fd(), is_gone);
        if link.is_still_used(&mut self.pool, &mut self.staging) {
            self.ended_links.push(link);
        } else {
            link.release_channel(self.inbox.as_fd(), &mut self.left_parts);
        }
    }

    pub(super) fn reclaim_ended_links(&mut self) {
        for mut link in self.ended_links.extract_if(.., |link| !link.is_still_used(&mut self.pool, &mut self.staging)) {
            link.release_channel(self.inbox.as_fd(), &mut self.left_parts);
        }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        // A forked child only lets go of its copies; the links are still its parent's.
        if !self.poller.is_inherited() {
            self.acceptor.listener.stop();
            self.links.peers().for_each(|peer| self.remove_link(peer));
            for link in &mut self.ended_links {
                // Nobody could tell a region's close of these copies afterwards.
                link.handles.wait_until(|| !link.is_visited());
                link.release_channel(self.inbox.as_fd(), &mut self.left_parts);
            }
        }
    }
}
