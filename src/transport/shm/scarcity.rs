//! Running out of descriptors or memory while a link is made.
//!
//! A link that we ask for is refused. One that a peer asks for waits, since its ring may hold sends that have
//! completed: the greeting stays in its socket, and the timer tries again.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;

use super::{Shm, connect::Source};
use crate::{
    base::{Error, PeerId},
    os::socket::DESCRIPTORS,
};

impl Shm {
    /// Checks that a new link's two descriptors would leave room for a greeting's. Without that room the links
    /// that are already on their way could never be finished.
    pub(super) fn check_headroom(&self) -> nix::Result<()> {
        let copies = (0..2 + DESCRIPTORS).map(|_| self.bell_file.try_clone());
        copies.collect::<Result<Vec<_>, _>>().map(drop).map_err(|_| Errno::EMFILE)
    }

    fn watched(&self, source: Source, index: usize) -> Option<BorrowedFd<'_>> {
        match source {
            Source::Listener => Some(self.listener.as_fd()),
            Source::Stranger => self.strangers.get(index).map(AsFd::as_fd),
            _ => self.links.get(PeerId(index as u32))?.ties.socket.as_ref().map(AsFd::as_fd),
        }
    }

    /// Leaves a readable descriptor alone for a while, so that it does not keep a sleeper awake.
    pub(super) fn starve(&mut self, source: Source, index: usize, error: Errno) {
        self.warn_starved("taking in a peer", Error::from(error));
        if self.watched(source, index).is_some_and(|watched| self.poller.mute(watched, source.token(index)).is_ok())
            && !self.starved.contains(&(source, index))
        {
            self.starved.push((source, index));
        }
        self.retry_later();
    }

    pub(super) fn retry_starved(&mut self) {
        for (source, index) in std::mem::take(&mut self.starved) {
            // This fails only for a descriptor that has left the set.
            let _ = self.watched(source, index).map(|watched| self.poller.rename(watched, source.token(index)));
        }
    }

    pub(super) fn warn_starved(&mut self, doing: &str, cause: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.warned_starved, true) {
            log::warn!("{doing} has to wait: {cause}");
        }
    }
}
