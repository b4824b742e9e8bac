//! The peer's half of making a link: taking its connection and its greeting.
//!
//! Each side sends one greeting. When both connect at once, the socket made by the side with the higher
//! token stays; the other side closes its own once it has accepted that one.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
    },
    time::Duration,
};

use nix::errno::Errno;

use super::{
    Shm,
    acceptor::Incoming,
    cannot, channel,
    handles::Watched,
    hello::{self, Hello, LinkPacket, Peeked, Traits, peek_packet},
    inbox::Location,
    link::ShmLink,
    remote::{PeerMappings, Segments},
};
use crate::{
    base::{Error, PeerId, is_scarcity},
    mem::Words,
    os::{
        poll,
        socket::{Socket, has_no_process},
    },
    transport::{
        Dial, Sink,
        dialler::{Crossing, LinkStage},
    },
};

/// Other users' connections that one call refuses: a full backlog, so that it still comes to all that were waiting.
const MOST_REFUSALS: usize = 4097;

/// What a greeting on a new socket is to the link that we have under its name.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Relation {
    /// The link's other half, or its beginning.
    Same,
    /// They belong to different owners of the name, or one of them has been ended.
    Rival,
    /// It was retired or ended unread, so its records come before the link's.
    Earlier,
}

impl ShmLink {
    fn relation(&self, socket: &Socket, remote: &PeerMappings, pid: i32) -> Relation {
        let hello = &remote.hello;
        let reply = self.handles.socket.as_deref().and_then(|own| match peek_packet(own) {
            Peeked::Packet(LinkPacket::Hello(reply), _) => Some(reply),
            _ => None,
        });
        // In this order, since a peer that gives way to our socket takes our channel before it hangs up.
        let has_left = poll::is_hung_up(socket.as_fd()) || pid > 0 && has_no_process(pid);
        let is_live = reply.is_some() || self.handles.is_there();
        if self.remote.is_none() && has_left && is_live && !self.is_read_by(hello.token) {
            return Relation::Earlier;
        } else if self.remote.is_some()
            || reply.is_some_and(|reply| reply.token != hello.token || reply.serial < hello.serial)
        {
            return Relation::Rival;
        } else if remote.was_retired_unread() {
            // If the peer has read our channel, the link's other half is a later greeting, which must still find it.
            let is_over = self.handles.is_gone() && reply.is_none() && !self.is_read_by(hello.token);
            return if is_over { Relation::Rival } else { Relation::Earlier };
        }
        // A peer that has read our channel may have closed either socket, and its records may answer ours.
        let has_ended = self.handles.is_gone() || has_left || self.handles.pid != pid;
        let is_rival = self.has_greeted() && has_ended && !self.is_read_by(hello.token);
        if is_rival || reply.is_some() { Relation::Rival } else { Relation::Same }
    }
}

impl Shm {
    pub(super) fn accept(&mut self, sink: &mut impl Sink) {
        let mut refusals = 0;
        while refusals < MOST_REFUSALS && poll::wait_readable(self.acceptor.listener.as_fd(), Some(Duration::ZERO)) {
            // If waiting has not helped, the connection gets the descriptor that was kept for it.
            let room = if self.has_starved() {
                self.reserve = None;
                Ok(())
            } else {
                self.check_headroom()
            };
            match room.and_then(|()| self.acceptor.accept(&self.poller, Watched::Accepted.token(0))) {
                Ok(Incoming::Accepted(index)) => self.read_accepted(index, sink),
                Ok(Incoming::OtherUser) => refusals += 1,
                Ok(Incoming::Nothing) => break,
                Err(error) => {
                    self.starve(Watched::Listener, 0, error);
                    break;
                }
            }
        }
        self.reserve = self.reserve.take().or_else(|| self.inbox.try_clone().ok());
    }

    /// Reads the first packet of an accepted connection. A greeting joins the peer's link, or begins one.
    pub(super) fn read_accepted(&mut self, index: usize, sink: &mut impl Sink) {
        let Some(socket) = self.acceptor.sockets.get(index) else { return };
        let pid = socket.credentials().map_or(0, |peer| peer.pid);
        let greeted = match peek_packet(socket) {
            Peeked::Nothing => return,
            Peeked::Starved(error) => Err(error),
            Peeked::End => Err(Errno::ECONNRESET),
            Peeked::Packet(LinkPacket::Hello(hello), files) => self
                .map_remote(&hello, files, pid)
                .and_then(|remote| Ok((remote, self.new_link(&hello.address, Dial::Once)?))),
            Peeked::Packet(LinkPacket::Note(hello::QUESTION), _) => {
                return if hello::send_note(socket, hello::ANSWER) {
                    socket.skip()
                } else {
                    self.postpone(Watched::Accepted, index)
                };
            }
            Peeked::Packet(packet, _) => {
                packet.warn_unexpected();
                let _ = socket.send(&hello::version_notice(), &[]);
                Err(Errno::EPROTO)
            }
        };
        let (remote, mut fresh) = match greeted {
            Ok(greeted) => greeted,
            Err(error) if is_scarcity(error) && !self.has_starved() => {
                return self.starve(Watched::Accepted, index, error);
            }
            Err(error) => return self.reject_accepted(index, error),
        };
        if self.follows_unread(&remote.hello, index) {
            return self.postpone(Watched::Accepted, index);
        }

        let peer = sink.identify(&remote.hello.address);
        let is_stuck = |link: &ShmLink| link.ending.is_some() || link.earlier.is_some();
        let relation = self.links.get(peer).map(|link| (link.relation(socket, &remote, pid), is_stuck(link)));
        if relation == Some((Relation::Rival, false)) {
            self.peer_ended(peer, sink);
        }
        let is_earlier = matches!(relation, Some((Relation::Earlier, _)));
        let is_in_the_way = |link: &ShmLink| if is_earlier { link.earlier.is_some() } else { is_stuck(link) };
        if self.links.get(peer).is_some_and(is_in_the_way) {
            return self.postpone(Watched::Accepted, index);
        }
        let socket = self.acceptor.take(&self.poller, index);
        socket.skip();
        match self.links.get_mut(peer) {
            Some(link) if is_earlier => {
                fresh.remote = Some(remote);
                link.earlier = Some(fresh);
                self.drain(peer, sink);
                return;
            }
            Some(_) => {}
            None => self.links.insert(peer, fresh),
        }
        let (is_over, token) = (remote.was_retired_unread(), remote.hello.token);
        let adopted = self.adopt(peer, socket, token, pid);
        sink.opened(peer);
        self.establish(peer, remote);
        // A peer that cannot be kept is still heard out, since it was told that its sends had completed.
        let kept = adopted.and_then(|()| if self.has_starved() { self.check_headroom() } else { Ok(()) });
        let kept = kept.map_err(|error| cannot("keep the link that a peer has made", error));
        match kept.and_then(|()| if is_over { Err(Error::FI_ECONNRESET) } else { self.greet(peer) }) {
            Ok(()) => _ = self.drain(peer, sink),
            Err(error) => self.finish_link(peer, error, sink),
        }
        self.send_owed(peer);
    }

    /// Ends a connection whose greeting cannot be taken. If only memory is lacking, the peer sees the end now, and its
    /// records are delivered once there is room.
    pub(super) fn reject_accepted(&mut self, index: usize, error: Errno) {
        if error == Errno::ENOMEM && self.check_headroom().is_ok() {
            self.acceptor.sockets[index].hang_up_sending();
            return self.starve(Watched::Accepted, index, error);
        } else if is_scarcity(error) {
            log::warn!("turned a peer away, with what it had sent: {}", Error::from(error));
        }
        let socket = self.acceptor.take(&self.poller, index);
        let pid = socket.credentials().map_or(0, |peer| peer.pid);
        self.left_parts.refuse_greetings(self.inbox.as_fd(), &socket, pid);
    }

    /// Whether an older greeting of the same endpoint still waits: postponed, or on a connection that we accepted empty.
    fn follows_unread(&self, hello: &Hello, own: usize) -> bool {
        self.acceptor.sockets.iter().filter(|&(index, _)| index != own).any(|(_, socket)| {
            matches!(peek_packet(socket), Peeked::Packet(LinkPacket::Hello(other), _)
                if other.token == hello.token && other.serial < hello.serial)
        })
    }

    pub(super) fn map_remote(&self, hello: &Hello, mut files: Vec<OwnedFd>, pid: i32) -> nix::Result<PeerMappings> {
        let location = files.pop().map_or(Location::Inbox(hello.part), Location::File);
        let mut remote =
            PeerMappings::map(hello, &location, pid, &self.hello(), self.inbox.as_fd()).inspect_err(|&error| {
                if !is_scarcity(error) {
                    log::warn!("cannot map the channel of the peer at {}: {}", hello.address, Error::from(error));
                }
            })?;
        drop(location);
        remote.segments = match Segments::fetch(hello, pid) {
            Err(_) if self.has_starved() => None,
            fetched => fetched?,
        };
        Ok(remote)
    }

    /// Joins an accepted socket to the peer's link. Both channels stay after a crossing, so only a socket is chosen.
    fn adopt(&mut self, peer: PeerId, socket: Socket, token: u64, pid: i32) -> nix::Result<()> {
        let Some(link) = self.links.get_mut(peer) else { return Ok(()) };
        let stage = if link.has_greeted() { LinkStage::Requested } else { LinkStage::Preparing };
        if Crossing::decide(stage, (*self.token).cmp(&token), false) == Crossing::KeepOurs {
            self.poller.add(&socket, Watched::Spare.token(peer.index()))?;
            link.handles.spare = Some(Arc::new(socket));
            return Ok(());
        }
        self.poller.add(&socket, Watched::Socket.token(peer.index()))?;
        if let Some(ours) = link.handles.socket.replace(Arc::new(socket)) {
            self.poller.remove(&ours);
            // A region's close may be watching this socket, and must not take it that the peer has gone.
            ours.hang_up_sending();
            link.passing.forget_question();
        }
        if std::mem::replace(&mut link.handles.pid, pid) != pid {
            self.processes.forget(&self.poller, peer, &link.handles);
            link.handles.process = None;
        }
        Ok(())
    }

    /// Starts to read the peer's channel.
    pub(super) fn establish(&mut self, peer: PeerId, mut remote: PeerMappings) {
        let Some(link) = self.links.get_mut(peer) else { return };
        link.copies.direct = (remote.hello.traits & self.traits).contains(Traits::ALLOWS_DIRECT);
        remote.channel.store(channel::BELL_SLOT, peer.index() as u64, Relaxed);
        let sleeps = if self.sleeps { channel::MAY_SLEEP } else { 0 };
        remote.signal(channel::COLD | sleeps | if remote.segments.is_some() { channel::HAS_POOL } else { 0 }, true);
        // The writer may have read the old signals, so the ring is read once after they are visible.
        remote.channel.fence(SeqCst);
        link.remote = Some(remote);
        self.pending.unarmed.insert(peer);
        self.warm(peer);
    }
}
