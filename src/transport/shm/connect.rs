//! The life of a link: connecting, greeting, crossed connects, and noticing that the peer has gone.
//!
//! Each side sends one greeting. When both connect at once, the socket made by the side with the higher
//! token stays; the other side closes its own once it has accepted that one.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use nix::errno::Errno;

use super::{
    Shm, channel,
    hello::{self, HELLO_LEN, Hello, Packet, Traits},
    link::{Greeting, Link, Remote},
    socket_name,
};
use crate::{
    base::{Address, Error, PeerId, Result, is_scarcity, refuse},
    mem::{ReadOnly, Words},
    os::{poll::Poller, process, socket::Socket},
    transport::Sink,
};

const FIRST_RETRY: Duration = Duration::from_micros(500);
const LONGEST_RETRY: Duration = Duration::from_millis(32);
/// Packets taken from one socket in one look.
const PACKETS_PER_LOOK: usize = 64;
/// Packets taken from a peer that has gone: more than a socket holds, since a segment may come behind wake-ups.
const LAST_PACKETS: usize = 1 << 16;

/// What a descriptor in the poller is. A token is one of these and an index.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Source {
    Listener,
    Timer,
    /// Accepted, and not yet greeted.
    Stranger,
    Socket,
    Spare,
    Process,
}

impl Source {
    const ALL: [Self; 6] = [Self::Listener, Self::Timer, Self::Stranger, Self::Socket, Self::Spare, Self::Process];

    pub fn token(self, index: usize) -> u64 {
        (self as u64) << 32 | index as u64
    }
}

enum Heard {
    Nothing,
    Packet(Packet, Vec<OwnedFd>),
    /// A packet waits until this process has descriptors for it.
    Starved(Errno),
    End,
}

/// The packet stays in the socket until it is skipped.
fn hear(socket: &Socket) -> Heard {
    let mut bytes = [0; HELLO_LEN + 1];
    match socket.peek(&mut bytes) {
        Ok((0, _)) => Heard::End,
        Ok((len, files)) => Heard::Packet(Packet::decode(&bytes[..len]), files),
        Err(Errno::EAGAIN | Errno::EINTR) => Heard::Nothing,
        Err(error) if is_scarcity(error) => Heard::Starved(error),
        Err(_) => Heard::End,
    }
}

/// Says what is wrong with a packet that should have been a greeting or a wake-up.
fn complain(packet: &Packet) -> Error {
    match packet {
        Packet::OtherVersion(theirs) => refuse!(
            CONNECTION_REFUSED,
            "a peer speaks version {theirs} of the shared-memory protocol and this Weft {}; use one release on both sides",
            hello::VERSION
        ),
        _ => refuse!(IO, "a shared-memory peer sent a packet that makes no sense, and is cut off"),
    }
}

impl Shm {
    pub(super) fn start_link(&mut self, peer: PeerId, address: &Address) -> Result {
        let failed = |error: Errno| {
            log::warn!("cannot connect to {address}: {}", Error::from(error));
            Error::from(error)
        };
        self.check_headroom().map_err(failed)?;
        let mut link =
            Link::new(address, self.sleeps, process::coarse_time() + self.settings.connect_timeout).map_err(failed)?;
        self.stirred = true;
        if (address.local, address.context) == (self.address.local, self.address.context) {
            let Greeting::Unsent { channel, .. } = std::mem::replace(&mut link.greeting, Greeting::Sent) else {
                return Ok(());
            };
            let files = self.files(&channel).map(|file| file.try_clone_to_owned());
            let files = files.into_iter().collect::<std::io::Result<Vec<_>>>().map_err(|_| failed(Errno::EMFILE))?;
            let hello = self.hello();
            let remote = Remote::map(&hello, &files, std::process::id() as i32, &hello).map_err(failed)?;
            self.links.insert(peer, link);
            self.establish(peer, remote);
            return Ok(());
        }
        self.links.insert(peer, link);
        self.retry = FIRST_RETRY;
        self.greet(peer).inspect_err(|_| self.remove_link(peer))
    }

    fn hello(&self) -> Hello {
        let token_address = std::ptr::from_ref::<u64>(&self.token).expose_provenance() as u64;
        Hello { traits: self.traits, token: *self.token, token_address, address: self.address }
    }

    fn files<'a>(&'a self, channel: &'a OwnedFd) -> [std::os::fd::BorrowedFd<'a>; 4] {
        [channel.as_fd(), self.bell_file.as_fd(), self.pool.file(), self.regions.file()]
    }

    /// Connects and greets as far as is possible now, and leaves the rest to the timer.
    fn greet(&mut self, peer: PeerId) -> Result {
        let Some(Link { greeting: Greeting::Unsent { address, deadline, .. }, .. }) = self.links.get(peer) else {
            return Ok(());
        };
        let (address, late) = (*address, process::coarse_time() >= *deadline);
        // The process is watched again after the greeting, in case its descriptor was given up below.
        match self.dial(peer, &address).and_then(|()| self.send_hello(peer)).and_then(|()| self.watch_process(peer)) {
            Ok(()) => return Ok(()),
            Err(Errno::ECONNREFUSED | Errno::ENOENT) if late => {
                let (timeout, variable) =
                    (self.settings.connect_timeout, self.settings.flavor.variable("connect_timeout"));
                return Err(refuse!(
                    HOST_UNREACHABLE,
                    "no endpoint has appeared at {address} within {timeout:?} ({variable})"
                ));
            }
            // Not there yet, or there with a full backlog.
            Err(Errno::ECONNREFUSED | Errno::ENOENT | Errno::EAGAIN | Errno::EINTR) => {}
            Err(Errno::ETOOMANYREFS) => {
                // The channel's descriptor stays open meanwhile, and a peer may cost no more than two.
                let process = self.links.get_mut(peer).and_then(|link| link.ties.process.take());
                process.iter().for_each(|process| self.poller.remove(process));
                self.warn_starved("greeting a peer", "this user has RLIMIT_NOFILE descriptors in flight")
            }
            Err(Errno::EACCES) => return Err(refuse!(ACCESS, "the endpoint at {address} belongs to another user")),
            // The socket's end is noticed in the usual way, after the peer's records are read.
            Err(Errno::EPIPE | Errno::ECONNRESET) => return Ok(()),
            Err(error) => {
                log::warn!("cannot connect to {address}: {}", Error::from(error));
                return Err(error.into());
            }
        }
        self.retry_later();
        Ok(())
    }

    fn dial(&mut self, peer: PeerId, address: &Address) -> nix::Result<()> {
        let Some(link) = self.links.get_mut(peer).filter(|link| link.ties.socket.is_none()) else { return Ok(()) };
        let socket = Socket::connect(self.settings.socket_dir.as_deref(), &socket_name(address))?;
        if !socket.credentials()?.is_same_user() {
            return Err(Errno::EACCES);
        }
        self.poller.add(&socket, Source::Socket.token(peer.index()))?;
        link.ties.socket = Some(socket);
        self.watch_process(peer)
    }

    fn watch_process(&mut self, peer: PeerId) -> nix::Result<()> {
        let Some(link) = self.links.get_mut(peer).filter(|link| link.ties.process.is_none()) else { return Ok(()) };
        link.ties.process = link.ties.socket.as_ref().map_or(Ok(None), Socket::watch_peer)?;
        link.ties
            .process
            .as_ref()
            .map_or(Ok(()), |process| self.poller.add(process, Source::Process.token(peer.index())))
    }

    fn send_hello(&mut self, peer: PeerId) -> nix::Result<()> {
        if let Some(Link { greeting: Greeting::Unsent { channel, .. }, ties, .. }) = self.links.get(peer)
            && let Some(socket) = &ties.socket
        {
            socket.send(&self.hello().encode(), &self.files(channel))?;
            self.links.get_mut(peer).into_iter().for_each(|link| link.greeting = Greeting::Sent);
        }
        Ok(())
    }

    pub(super) fn retry_later(&mut self) {
        if !std::mem::replace(&mut self.retrying, true) {
            self.timer.start(self.retry);
        }
    }

    /// Handles what the sockets, the timer and the peers' processes show.
    #[inline(never)]
    pub(super) fn look(&mut self, sink: &mut impl Sink) {
        self.must_look = false;
        // Enough rounds to see each descriptor once, since ready ones take turns.
        for _ in 0..=self.links.slots() * 3 / Poller::BATCH {
            let ready = self.poller.ready();
            let more = ready.len() == Poller::BATCH;
            for token in ready {
                self.stirred = true;
                let (index, peer) = (token as u32 as usize, PeerId(token as u32));
                match Source::ALL[(token >> 32) as usize] {
                    Source::Listener => self.accept(sink),
                    Source::Timer => self.on_timer(sink),
                    Source::Stranger => self.hear_stranger(index, sink),
                    Source::Socket => self.hear_peer(peer, sink),
                    Source::Spare => self.hear_spare(peer, sink),
                    Source::Process => self.check_alive(peer, sink),
                }
            }
            if !more {
                break;
            }
        }
    }

    fn on_timer(&mut self, sink: &mut impl Sink) {
        self.timer.stop();
        if std::mem::take(&mut self.retrying) {
            self.retry = LONGEST_RETRY.min(self.retry * 2);
            self.retry_starved();
            for peer in self.links.peers() {
                if let Err(error) = self.greet(peer) {
                    self.drain(peer, sink);
                    self.end_link(peer, error, sink);
                }
            }
        }
    }

    fn accept(&mut self, sink: &mut impl Sink) {
        loop {
            let accepted = self.check_headroom().and_then(|()| self.listener.accept()).and_then(|socket| {
                self.poller.add(&socket, Source::Stranger.token(self.strangers.vacant_key()))?;
                Ok((socket.credentials()?, socket))
            });
            match accepted {
                Ok((credentials, socket)) if credentials.is_same_user() => {
                    let index = self.strangers.insert(socket);
                    self.hear_stranger(index, sink);
                }
                Ok((credentials, socket)) => {
                    log::warn!("refused a connection from user {}: shared memory is for one user", credentials.uid);
                    self.poller.remove(&socket);
                }
                Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNABORTED | Errno::EINVAL) => return,
                Err(error) => return self.starve(Source::Listener, 0, error),
            }
        }
    }

    fn hear_stranger(&mut self, index: usize, sink: &mut impl Sink) {
        let Some(socket) = self.strangers.get(index) else { return };
        let greeted = match hear(socket) {
            Heard::Nothing => return,
            Heard::Starved(error) => Err(error),
            Heard::End => Err(Errno::ECONNRESET),
            Heard::Packet(Packet::Hello(hello), files) => self
                .map_remote(socket, &hello, files)
                .and_then(|remote| Ok((hello, remote, Link::new(&hello.address, self.sleeps, Duration::MAX)?))),
            Heard::Packet(packet, _) => {
                complain(&packet);
                let _ = socket.send(&hello::version_notice(), &[]);
                Err(Errno::EPROTO)
            }
        };
        match greeted {
            Err(error) if is_scarcity(error) => return self.starve(Source::Stranger, index, error),
            _ => socket.skip(),
        }
        let socket = self.strangers.remove(index);
        self.poller.remove(&socket);
        let Ok((hello, remote, fresh)) = greeted else { return };

        let peer = sink.identify(&hello.address);
        // A link that has had its greeting, or died unread, was to an earlier owner of the name. One that this
        // peer read before it left is half of a crossed connect, and the answers to its records are here.
        let is_stale = |link: &Link| link.remote.is_some() || (link.ties.is_gone() && !link.is_read_by(hello.token));
        if self.links.get(peer).is_some_and(is_stale) {
            self.peer_ended(peer, sink);
        }
        if self.links.get(peer).is_none() {
            self.links.insert(peer, fresh);
        }
        match self.adopt(peer, socket, &hello) {
            Ok(()) => {
                sink.opened(peer);
                self.establish(peer, remote);
                let greeted = self.greet(peer);
                self.drain(peer, sink);
                greeted.unwrap_or_else(|error| self.end_link(peer, error, sink));
            }
            Err(error) => {
                log::warn!("cannot accept the peer at {}: {}", hello.address, Error::from(error));
                self.end_link(peer, error.into(), sink);
            }
        }
    }

    fn map_remote(&self, socket: &Socket, hello: &Hello, files: Vec<OwnedFd>) -> nix::Result<Remote> {
        socket.credentials().and_then(|peer| Remote::map(hello, &files, peer.pid, &self.hello())).inspect_err(
            |&error| {
                if error != Errno::ECONNRESET && !is_scarcity(error) {
                    log::warn!("cannot map the segments of the peer at {}: {}", hello.address, Error::from(error));
                }
            },
        )
    }

    /// Joins an accepted socket to the peer's link.
    fn adopt(&mut self, peer: PeerId, socket: Socket, hello: &Hello) -> nix::Result<()> {
        let Some(link) = self.links.get_mut(peer) else { return Ok(()) };
        if matches!(link.greeting, Greeting::Sent) && *self.token > hello.token {
            self.poller.add(&socket, Source::Spare.token(peer.index()))?;
            link.ties.spare = Some(socket);
            return Ok(());
        }
        self.poller.add(&socket, Source::Socket.token(peer.index()))?;
        if let Some(ours) = link.ties.socket.replace(socket) {
            self.poller.remove(&ours);
            ours.hang_up();
        }
        self.watch_process(peer)
    }

    fn establish(&mut self, peer: PeerId, mut remote: Remote) {
        let Some(link) = self.links.get_mut(peer) else { return };
        link.copies.direct = (remote.traits & self.traits).contains(Traits::ALLOWS_DIRECT);
        remote.channel.store(channel::BELL_SLOT, peer.index() as u64, Relaxed);
        remote.signal(channel::COLD | if self.sleeps { channel::MAY_SLEEP } else { 0 }, true);
        // The writer may have read the old signals, so the ring is read once after they are visible.
        remote.channel.fence(std::sync::atomic::Ordering::SeqCst);
        link.remote = Some(remote);
        self.warm(peer);
    }

    fn hear_peer(&mut self, peer: PeerId, sink: &mut impl Sink) {
        match self.read_socket(peer, PACKETS_PER_LOOK) {
            Ok(true) => self.visit_cold(peer, sink),
            Ok(false) => self.peer_ended(peer, sink),
            Err(error) => self.end_link(peer, error, sink),
        }
    }

    /// Takes the waiting packets of a link's socket. `false` at its end.
    fn read_socket(&mut self, peer: PeerId, most: usize) -> Result<bool> {
        for _ in 0..most {
            let Some((link, socket)) = self.links.get(peer).and_then(|link| Some((link, link.ties.socket.as_ref()?)))
            else {
                break;
            };
            let segments = match hear(socket) {
                Heard::Nothing => break,
                Heard::End => return Ok(false),
                Heard::Starved(error) => Err(error),
                Heard::Packet(Packet::Wake, _) => Ok((None, None)),
                Heard::Packet(Packet::Hello(hello), files) if link.remote.is_none() => {
                    self.map_remote(socket, &hello, files).map(|remote| (Some(remote), None))
                }
                Heard::Packet(Packet::Staging, files) if files.len() == 1 => match ReadOnly::open(files[0].as_fd()) {
                    Err(error) if !is_scarcity(error) => return Err(complain(&Packet::Staging)),
                    staging => staging.map(|staging| (None, Some(staging))),
                },
                Heard::Packet(packet, _) => return Err(complain(&packet)),
            };
            if let Some(&error) = segments.as_ref().err().filter(|&&error| is_scarcity(error)) {
                self.starve(Source::Socket, peer.index(), error);
                break;
            }
            socket.skip();
            let (remote, staging) = segments?;
            remote.into_iter().for_each(|remote| self.establish(peer, remote));
            if staging.is_some() {
                self.links.get_mut(peer).ok_or(Error::IO)?.peer_staging = staging;
            }
        }
        Ok(true)
    }

    /// Maps the staging segment that a record names. `false` if the peer has sent none.
    pub(super) fn fetch_staging(&mut self, peer: PeerId) -> bool {
        self.stirred = true;
        let read = self.read_socket(peer, PACKETS_PER_LOOK);
        let waiting = |socket: &Socket| crate::os::poll::wait_readable(socket.as_fd(), Some(Duration::ZERO));
        self.links.get(peer).is_some_and(|link| {
            link.peer_staging.is_some() || (read == Ok(true) && link.ties.socket.as_ref().is_some_and(waiting))
        })
    }

    fn hear_spare(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let is_wake = |heard: &Heard| matches!(heard, Heard::Packet(Packet::Wake, _));
        let ended = |spare: &mut Socket| {
            let spare = &*spare;
            (0..PACKETS_PER_LOOK)
                .map(|_| hear(spare))
                .inspect(|heard| _ = is_wake(heard).then(|| spare.skip()))
                .find(|heard| !is_wake(heard))
                .is_some_and(|heard| !matches!(heard, Heard::Nothing))
        };
        if let Some(spare) = link.ties.spare.take_if(ended) {
            self.poller.remove(&spare);
            // If the peer has ended its link, it takes the closing of this socket to mean that we have read all.
            self.drain(peer, sink);
        }
        self.visit_cold(peer, sink);
    }

    /// The event may be about a link that was replaced earlier in the same look.
    fn check_alive(&mut self, peer: PeerId, sink: &mut impl Sink) {
        if self.links.get(peer).is_some_and(|link| link.ties.is_gone()) {
            self.peer_ended(peer, sink);
        }
    }

    /// Delivers all that a peer left behind, and ends its link.
    pub(super) fn peer_ended(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let error = self.read_socket(peer, LAST_PACKETS).err().unwrap_or(Error::CONNECTION_RESET);
        self.drain(peer, sink);
        self.end_link(peer, error, sink);
    }

    pub(super) fn end_link(&mut self, peer: PeerId, error: Error, sink: &mut impl Sink) {
        if self.links.get(peer).is_some() {
            self.remove_link(peer);
            sink.closed(peer, error);
        }
    }

    pub(super) fn remove_link(&mut self, peer: PeerId) {
        let Some(mut link) = self.links.remove(peer) else { return };
        self.hot.retain(|&hot| hot != peer);
        link.stop_copies();
        link.ties.descriptors().for_each(|descriptor| self.poller.remove(descriptor));
        link.ties.socket.iter().for_each(Socket::take_leave);
        link.ties.spare.take().iter().for_each(Socket::hang_up);
        if let Some(mut remote) = link.remote.take() {
            remote.signal(channel::CLOSED, true);
        }
        link.peer_staging = None;
        if link.still_lends(&mut self.pool, &mut self.staging) {
            self.departed.push(*link);
        }
    }
}
