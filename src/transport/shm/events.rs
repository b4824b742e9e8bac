//! What the poller shows: connections, packets on a link's socket, the ends of processes, and the timer.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use nix::errno::Errno;

use super::{
    RETRY, Shm, channel,
    handles::Watched,
    hello::{self, LinkPacket, Peeked, Traits, peek_packet},
    remote::{PeerStaging, Segments},
};
use crate::{
    base::{Error, PeerId, Result, is_scarcity},
    mem::{ReadOnly, Words},
    os::{
        poller::{Events, Poller},
        process,
        socket::Socket,
    },
    transport::Sink,
};

/// How often we ask after the processes that have no descriptor.
const PROCESS_CHECK: Duration = Duration::from_secs(1);
/// Packets taken from one socket at a time.
pub const PACKETS_PER_TURN: usize = 64;

/// Why reading a socket stopped.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum SocketState {
    Empty,
    /// Packets are left, because there were many or because the next needs descriptors or memory.
    Unfinished,
    Ended,
}

impl Shm {
    pub(super) fn retry_later(&mut self) {
        if !std::mem::replace(&mut self.retrying, true) {
            self.timer.start(self.retry.pause);
        }
    }

    /// Starts the timer's backoff anew.
    pub(super) fn retry_soon(&mut self) {
        self.retry = RETRY;
        self.retry_later();
    }

    #[inline(never)]
    pub(super) fn poll_descriptors(&mut self, sink: &mut impl Sink) {
        self.must_poll_descriptors = false;
        // Enough rounds to see each descriptor once, since ready ones take turns.
        for _ in 0..=(self.links.slots() * 3 + self.acceptor.sockets.len()) / Poller::BATCH {
            let mut events = Events::default();
            let ready = self.poller.ready(&mut events);
            let more = ready.len() == Poller::BATCH;
            for token in ready {
                self.needs_rearm = true;
                self.handle(Watched::ALL[(token >> 32) as usize], token as u32 as usize, sink);
            }
            if !more {
                break;
            }
        }
    }

    #[inline(never)]
    pub(super) fn handle(&mut self, source: Watched, index: usize, sink: &mut impl Sink) {
        match source {
            Watched::Listener => self.accept(sink),
            Watched::Timer => self.on_timer(sink),
            Watched::Accepted => self.read_accepted(index, sink),
            Watched::Socket => self.read_peer_socket(PeerId(index as u32), sink),
            Watched::Spare => self.read_spare_socket(PeerId(index as u32), sink),
            Watched::Process => self.processes.peers(index).into_iter().for_each(|peer| self.check_alive(peer, sink)),
        }
    }

    /// Each step may free what a later one needs.
    #[inline(never)]
    fn on_timer(&mut self, sink: &mut impl Sink) {
        self.timer.stop();
        self.check_unwatched(sink);
        if !std::mem::take(&mut self.retrying) {
            return;
        }
        self.retry.grow();
        self.advance_retirements(sink);
        for peer in self.pending.deferred.to_vec() {
            match self.links.get(peer).and_then(|link| link.ending) {
                Some(error) => self.finish_link(peer, error, sink),
                None => _ = self.drain(peer, sink),
            }
        }
        self.retry_starved(sink);
        self.retry_permits();
        self.pending.owing.to_vec().into_iter().for_each(|peer| self.send_owed(peer));
        for peer in self.pending.ungreeted.to_vec() {
            self.pending.ungreeted.remove(peer);
            match self.greet(peer) {
                Ok(()) => self.send_owed(peer),
                Err(error) => self.finish_link(peer, error, sink),
            }
        }
    }

    /// It comes first in the timer's work, so that any shorter delay replaces the one that it sets.
    fn check_unwatched(&mut self, sink: &mut impl Sink) {
        self.pending.unwatched.retain(|peer| self.links.get(peer).is_some_and(|link| link.handles.lacks_process()));
        if self.pending.unwatched.is_empty() {
            return;
        }
        let now = process::coarse_time();
        self.timer.start(PROCESS_CHECK);
        if now - self.processes_checked >= PROCESS_CHECK / 2 {
            self.processes_checked = now;
            self.pending.unwatched.to_vec().into_iter().for_each(|peer| self.check_alive(peer, sink));
        }
    }

    /// Until the peer's greeting is here, it or older records may wait on a connection of the peer's own.
    pub(super) fn accept_first(&mut self, peer: PeerId, sink: &mut impl Sink) {
        if self.links.get(peer).is_some_and(|link| link.remote.is_none()) {
            let accepted = self.acceptor.sockets.iter().map(|(index, _)| index);
            let unread =
                Vec::from_iter(accepted.filter(|&index| !self.postponed.contains(&(Watched::Accepted, index))));
            unread.into_iter().for_each(|index| self.read_accepted(index, sink));
            self.accept(sink);
        }
    }

    fn read_peer_socket(&mut self, peer: PeerId, sink: &mut impl Sink) {
        self.accept_first(peer, sink);
        if self.links.get(peer).is_some_and(|link| link.ending.is_none()) {
            match self.read_socket(peer, PACKETS_PER_TURN) {
                Ok(SocketState::Ended) => self.peer_ended(peer, sink),
                Ok(_) => self.visit_cold(peer, sink),
                Err(error) => self.end_link(peer, error, sink),
            }
        }
    }

    /// Takes the waiting packets of a link's socket.
    #[inline(never)]
    pub(super) fn read_socket(&mut self, peer: PeerId, most: usize) -> Result<SocketState> {
        for _ in 0..most {
            let Some(socket) = self.links.get(peer).and_then(|link| link.handles.socket.clone()) else {
                return Ok(SocketState::Empty);
            };
            self.pending.unarmed.insert(peer);
            let taken = match peek_packet(&socket) {
                Peeked::Nothing => return Ok(SocketState::Empty),
                Peeked::End => return Ok(SocketState::Ended),
                Peeked::Starved(error) => Err(error.into()),
                Peeked::Packet(packet, files) => self.take_packet(peer, packet, files),
            };
            match taken {
                Ok(()) => socket.skip(),
                // The peer has ended the link, and taken our greeting for the start of another.
                Err(Error::FI_ECONNRESET) => return Ok(SocketState::Ended),
                Err(Error::FI_EAGAIN) => {
                    self.postpone(Watched::Socket, peer.index());
                    break;
                }
                Err(error) if is_scarcity(error) && !self.has_starved() => {
                    self.starve(Watched::Socket, peer.index(), Errno::from_raw(error.0));
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(SocketState::Unfinished)
    }

    fn take_packet(&mut self, peer: PeerId, packet: LinkPacket, mut files: Vec<OwnedFd>) -> Result {
        let may_pass = matches!(packet, LinkPacket::Hello(hello) if hello.traits.contains(Traits::HAS_LEFT_UNREAD))
            && self.waits_for_accepted(peer);
        let Some(link) = self.links.get_mut(peer) else { return Ok(()) };
        match (&packet, &mut link.remote, &files[..]) {
            (LinkPacket::Note(hello::WAKE), ..) => {}
            // Its records would pass those that wait.
            (LinkPacket::Hello(_), None, _) if link.earlier.is_some() || may_pass => return Err(Error::FI_EAGAIN),
            (LinkPacket::Hello(hello), None, _) => {
                let pid = link.handles.pid;
                let remote = self.map_remote(hello, files, pid)?;
                self.establish(peer, remote);
                self.send_owed(peer);
            }
            (LinkPacket::Hello(_), Some(_), _) => return Err(Error::FI_ECONNRESET),
            (LinkPacket::Note(hello::QUESTION), ..) => {
                link.passing.owes_answer = true;
                self.send_owed(peer);
            }
            (LinkPacket::Note(hello::ANSWER), ..) => {
                link.passing.take_answer();
                self.pending.ungreeted.insert(peer);
                self.retry_soon();
            }
            (LinkPacket::Note(hello::SEGMENTS_WANTED), ..) => {
                link.passing.owes_segments = true;
                self.pending.passing.insert(peer);
                self.advance_passing();
            }
            // If they cannot be mapped, the link does without.
            (LinkPacket::Note(hello::SEGMENTS), Some(remote), [bell, pool, regions]) if remote.segments.is_none() => {
                remote.segments = Segments::map([bell, pool, regions].map(AsFd::as_fd)).ok();
                remote.signal(channel::GOT_SEGMENTS, true);
                remote.signal(channel::HAS_POOL, remote.segments.is_some());
            }
            (LinkPacket::Note(hello::STAGING), Some(remote), [file]) => {
                remote.signal(channel::GOT_STAGING, true);
                match ReadOnly::open(file.as_fd()) {
                    Ok(staging) => remote.staging = Some(PeerStaging::Mapped(staging)),
                    Err(error) if is_scarcity(error) => {
                        log::info!("cannot map a peer's staging segment, so it uses SAR: {}", Error::from(error));
                        remote.staging = files.pop().map(PeerStaging::File);
                        remote.signal(channel::NO_STAGING, true);
                    }
                    Err(_) => return Err(packet.warn_unexpected()),
                }
            }
            _ => return Err(packet.warn_unexpected()),
        }
        Ok(())
    }

    fn read_spare_socket(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let ended = |spare: &Socket| {
            for _ in 0..PACKETS_PER_TURN {
                match peek_packet(spare) {
                    Peeked::Packet(LinkPacket::Note(hello::WAKE), _) => spare.skip(),
                    heard => return !matches!(heard, Peeked::Nothing),
                }
            }
            false
        };
        self.pending.unarmed.insert(peer);
        if link.handles.spare.as_deref().is_some_and(ended) {
            // A peer that gives way to our socket has taken our channel first. This one has ended its link instead.
            if link.channel.load(channel::READER, Relaxed) == 0 {
                return self.peer_ended(peer, sink);
            }
            link.handles.spare.take().iter().for_each(|spare| self.poller.remove(spare));
        }
        self.visit_cold(peer, sink);
    }

    /// The event may be about a link that was replaced earlier in the same batch.
    pub(super) fn check_alive(&mut self, peer: PeerId, sink: &mut impl Sink) {
        self.accept_first(peer, sink);
        if self.links.get(peer).is_some_and(|link| link.ending.is_none() && link.handles.is_gone()) {
            self.peer_ended(peer, sink);
        }
    }
}
