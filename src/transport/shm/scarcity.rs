//! Running out of descriptors or memory while a link is made, and sending what had to wait for room or a permit.
//!
//! A link that we ask for is refused. One that a peer asks for waits, since its ring may hold sends that have
//! completed: the greeting stays in its socket, and the timer tries again. After half the connect timeout, such links
//! are read and ended with a descriptor that was kept for that, so that their initiators get an error. One that
//! cannot even be mapped is ended at once, and read when there is room.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;

use super::{Shm, handles::Watched, hello};
use crate::{
    base::{Error, PeerId},
    os::poller::Interest,
    os::{process, socket::DESCRIPTORS},
    transport::Sink,
};

impl Shm {
    /// Checks that a link with its socket would leave room to watch its process and to take a packet's descriptors.
    /// Without that room the links that are already on their way could never be finished.
    pub(super) fn check_headroom(&mut self) -> nix::Result<()> {
        let has_room =
            |shm: &Self| (0..=DESCRIPTORS).map(|_| shm.inbox.try_clone()).collect::<Result<Vec<_>, _>>().is_ok();
        if has_room(self) {
            return Ok(());
        }
        self.drop_permits();
        if has_room(self) { Ok(()) } else { Err(Errno::EMFILE) }
    }

    /// Whether waiting has not helped.
    pub(super) fn has_starved(&self) -> bool {
        self.starved_since.is_some_and(|since| process::coarse_time() - since >= self.settings.connect_timeout / 2)
    }

    /// Whether the peer's greeting on our socket has to wait for connections that may hold older records.
    pub(super) fn waits_for_accepted(&self, peer: PeerId) -> bool {
        // Unless something is scarce, a connection may itself be waiting for this link to end.
        let is_awaited = self.starved_since.is_none() && self.links.get(peer).is_some_and(|link| link.ending.is_some());
        !is_awaited && !self.has_starved() && self.postponed.iter().any(|&(source, _)| source != Watched::Socket)
    }

    fn watched(&self, source: Watched, index: usize) -> Option<BorrowedFd<'_>> {
        match source {
            Watched::Listener => Some(self.acceptor.listener.as_fd()),
            Watched::Accepted => self.acceptor.sockets.get(index).map(AsFd::as_fd),
            _ => self.links.get(PeerId(index as u32))?.handles.socket.as_ref().map(AsFd::as_fd),
        }
    }

    pub(super) fn starve(&mut self, source: Watched, index: usize, error: Errno) {
        if self.pending.retiring.is_empty() {
            self.warn_starved("taking in a peer", Error::from(error));
        }
        self.starved_since.get_or_insert_with(process::coarse_time);
        self.postpone(source, index);
    }

    /// Leaves a readable descriptor alone until the timer, so that it does not keep a sleeper awake.
    pub(super) fn postpone(&mut self, source: Watched, index: usize) {
        // Muting it again would report a hang-up again.
        if !self.postponed.contains(&(source, index)) {
            let _ = self
                .watched(source, index)
                .map(|watched| self.poller.watch(watched, source.token(index), Interest::NONE));
            self.postponed.push((source, index));
        }
        self.retry_later();
    }

    pub(super) fn retry_starved(&mut self, sink: &mut impl Sink) {
        let mut postponed = std::mem::take(&mut self.postponed);
        // Connections that were accepted come before those that wait, and may hold older records than a link's socket.
        postponed.sort_by_key(|&(source, _)| (source != Watched::Accepted, source == Watched::Listener));
        for (source, index) in postponed {
            // This fails only for a descriptor that has left the set.
            let _ = self
                .watched(source, index)
                .map(|watched| self.poller.watch(watched, source.token(index), Interest::READ));
            match self.links.get(PeerId(index as u32)).and_then(|link| link.ending) {
                Some(error) if source == Watched::Socket => {
                    self.accept_first(PeerId(index as u32), sink);
                    self.finish_link(PeerId(index as u32), error, sink);
                }
                _ => self.handle(source, index, sink),
            }
        }
        self.starved_since.take_if(|_| self.postponed.is_empty());
    }

    pub(super) fn warn_starved(&mut self, doing: &str, cause: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.warned_starved, true) {
            log::warn!("{doing} has to wait: {cause}");
        }
    }

    /// Answers the peer's question, and asks for its segments if `/proc` did not give them. What finds the socket full
    /// is left to the timer.
    pub(super) fn send_owed(&mut self, peer: PeerId) {
        self.pending.owing.remove(peer);
        let Some(link) = self.links.get_mut(peer) else { return };
        let Some(socket) = &link.handles.socket else { return };
        link.passing.owes_answer = link.passing.owes_answer && !hello::send_note(socket, hello::ANSWER);
        let mut owes = link.passing.owes_answer;
        if link.has_greeted()
            && let Some(remote) = &mut link.remote
            && remote.segments.is_none()
            && !remote.has_asked
        {
            remote.has_asked = hello::send_note(socket, hello::SEGMENTS_WANTED);
            owes |= !remote.has_asked;
        }
        if owes {
            self.pending.owing.insert(peer);
            self.retry_later();
        }
    }

    /// Gives permits that have come free to the greetings that wait.
    pub(super) fn retry_permits(&mut self) {
        for peer in self.pending.unpermitted.to_vec() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            if !link.passing.take_greeting_permit() {
                return self.retry_later();
            }
            self.pending.unpermitted.remove(peer);
            self.pending.passing.insert(peer);
            self.pending.ungreeted.insert(peer);
        }
    }

    /// Gives back the permits for what has been read, and sends the segments that are owed as far as permits go.
    #[inline(never)]
    pub(super) fn advance_passing(&mut self) {
        let (files, mut has_permits) = ([self.inbox.as_fd(), self.pool.file(), self.regions.file()], true);
        self.pending.passing.retain(|peer| {
            let Some(link) = self.links.get_mut(peer) else { return false };
            let passing = &mut link.passing;
            if let Some(socket) = link.handles.socket.as_ref().filter(|_| passing.owes_segments && has_permits) {
                has_permits = passing.send_segments(socket, &files);
            }
            passing.release(&link.channel) || passing.owes_segments
        });
    }

    /// A link needs their descriptors more.
    pub(super) fn drop_permits(&mut self) {
        for peer in self.pending.passing.to_vec() {
            self.links.get_mut(peer).into_iter().for_each(|link| link.passing.drop_permits());
        }
        self.ended_links.iter_mut().for_each(|link| link.passing.drop_permits());
        self.reclaim_ended_links();
    }
}
