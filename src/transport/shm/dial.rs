//! Our half of making a link: connecting to the peer's socket, and sending the greeting with a new channel.
//!
//! An attempt ends within the call, so none has to be timed out or probed for. The link's `Dialler` says after each
//! failure whether to go on, and the next attempt comes with the endpoint's one retry timer.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use nix::errno::Errno;

use super::{
    RETRY, Shm, cannot,
    handles::Watched,
    hello::Hello,
    inbox::{self, Location},
    link::{Greeting, ShmLink},
    open_socket,
    remote::{PeerMappings, Segments},
};
use crate::{
    base::{Address, Error, PeerId, Result, is_scarcity, refuse},
    os::{memfd::FileId, process, socket::Socket},
    transport::{
        Dial,
        dialler::{DialAction, DialEvent, Dialler},
    },
};

const IN_FLIGHT: &str = "this user has RLIMIT_NOFILE descriptors in flight";

fn unconnected(address: &Address, error: Errno) -> Error {
    cannot(format_args!("connect to {address}"), error)
}

impl Shm {
    pub(super) fn start_link(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        if (address.local, address.context) == (self.address.local, self.address.context) {
            return self.link_to_self(peer).map_err(|error| unconnected(address, error));
        }
        // This comes before anything costly, since each operation to a dead peer gets here.
        let socket = match open_socket(&self.settings, address) {
            Err(Errno::ECONNREFUSED | Errno::ENOENT) if dial == Dial::Once => return Err(Error::FI_EHOSTUNREACH),
            socket => socket,
        };
        let link = self.new_link(address, dial).map_err(|error| unconnected(address, error))?;
        self.links.insert(peer, link);
        (self.needs_rearm, self.retry) = (true, RETRY);
        let greeted = socket.and_then(|socket| self.attach_socket(peer, socket)).and_then(|()| self.send_hello(peer));
        match greeted {
            // Links that are about to retire will free what is lacking.
            Err(error) if is_scarcity(error) && self.pending.retiring.is_empty() => Err(unconnected(address, error)),
            greeted => self.follow_up(peer, greeted),
        }
        .inspect_err(|_| self.remove_link(peer))
    }

    pub(super) fn new_link(&self, address: &Address, dial: Dial) -> nix::Result<Box<ShmLink>> {
        let dialler = Dialler::new(Some(dial), self.settings.connect_timeout, RETRY, process::coarse_time());
        ShmLink::new(Greeting::Unsent { address: *address, dialler })
    }

    fn link_to_self(&mut self, peer: PeerId) -> nix::Result<()> {
        let (mut link, hello) = (self.new_link(&self.address, Dial::Once)?, self.hello());
        let (channel, overflow, location) = inbox::new_channel(None, hello.token)?;
        link.prepare(&channel, peer, self.sleeps);
        link.begin(channel, overflow);
        let mut remote = PeerMappings::map(&hello, &location, std::process::id() as i32, &hello, self.inbox.as_fd())?;
        remote.segments = Some(Segments::map(self.files())?);
        self.links.insert(peer, link);
        (self.needs_rearm, self.itself) = (true, Some(peer));
        self.establish(peer, remote);
        Ok(())
    }

    /// Our greeting, but for where things are.
    pub(super) fn hello(&self) -> Hello {
        Hello {
            traits: self.traits,
            token: *self.token,
            token_address: std::ptr::from_ref::<u64>(&self.token).expose_provenance() as u64,
            serial: self.greetings,
            part: 0,
            files: Default::default(),
            address: self.address,
        }
    }

    /// In the order of [`Segments::map`].
    pub(super) fn files(&self) -> [BorrowedFd<'_>; 3] {
        [self.inbox.as_fd(), self.pool.file(), self.regions.file()]
    }

    /// Connects and greets as far as is possible now, and leaves the rest to the timer.
    pub(super) fn greet(&mut self, peer: PeerId) -> Result {
        let Some(ShmLink { greeting: Greeting::Unsent { address, .. }, handles, .. }) = self.links.get(peer) else {
            return Ok(());
        };
        let attached = match handles.socket {
            None => open_socket(&self.settings, address).and_then(|socket| self.attach_socket(peer, socket)),
            Some(_) => Ok(()),
        };
        let greeted = attached.and_then(|()| self.send_hello(peer));
        self.follow_up(peer, greeted)
    }

    /// Decides whether a greeting that has not gone is tried again.
    fn follow_up(&mut self, peer: PeerId, greeted: nix::Result<()>) -> Result {
        self.pending.ungreeted.remove(peer);
        self.pending.unpermitted.remove(peer);
        if self.links.get(peer).is_some_and(|link| link.handles.lacks_process()) {
            self.pending.unwatched.insert(peer);
            self.retry_later();
        }
        let (Err(error), Some(ShmLink { greeting: Greeting::Unsent { address, dialler }, .. })) =
            (greeted, self.links.get_mut(peer))
        else {
            return Ok(());
        };
        let mut goes_on = |event| dialler.handle(event, process::coarse_time()) == DialAction::Wait;
        match error {
            // The peer is there, with a full backlog.
            Errno::EAGAIN | Errno::EINTR => {}
            Errno::ECONNREFUSED | Errno::ENOENT if goes_on(DialEvent::NobodyListens) => {}
            Errno::ECONNREFUSED | Errno::ENOENT => {
                if dialler.waits_for_peer() {
                    let (limit, variable) =
                        (self.settings.connect_timeout, self.settings.profile.variable("connect_timeout"));
                    log::warn!("no endpoint has appeared at {address} within {limit:?} ({variable})");
                }
                return Err(Error::FI_EHOSTUNREACH);
            }
            Errno::ETOOMANYREFS if goes_on(DialEvent::Starved(error.into())) => {
                self.warn_starved("greeting a peer", IN_FLIGHT)
            }
            Errno::ETOOMANYREFS => {
                log::warn!("cannot greet {address}: {IN_FLIGHT}");
                return Err(Errno::EMFILE.into());
            }
            Errno::EACCES => return Err(refuse!(FI_EACCES, "the endpoint at {address} belongs to another user")),
            // The socket's end is noticed in the usual way, after the peer's records are read.
            Errno::EPIPE | Errno::ECONNRESET => return Ok(()),
            Errno::EINPROGRESS => {
                self.pending.unpermitted.insert(peer);
                self.retry_later();
                return Ok(());
            }
            error if is_scarcity(error) && goes_on(DialEvent::Starved(error.into())) => {
                if self.pending.retiring.is_empty() {
                    self.warn_starved("greeting a peer", Error::from(error));
                }
            }
            error => return Err(unconnected(address, error)),
        }
        self.pending.ungreeted.insert(peer);
        self.retry_later();
        Ok(())
    }

    fn attach_socket(&mut self, peer: PeerId, socket: Socket) -> nix::Result<()> {
        let credentials = socket.credentials()?;
        if !credentials.is_same_user() {
            return Err(Errno::EACCES);
        }
        self.check_headroom()?;
        self.poller.add(&socket, Watched::Socket.token(peer.index()))?;
        if let Some(link) = self.links.get_mut(peer) {
            (link.handles.socket, link.handles.pid) = (Some(Arc::new(socket)), credentials.pid);
        }
        Ok(())
    }

    fn send_hello(&mut self, peer: PeerId) -> nix::Result<()> {
        self.greetings += 1;
        let [bell, pool, regions] = self.files().map(FileId::of);
        let hello = Hello { files: [bell?, pool?, regions?], ..self.hello() };
        let Some(link) = self.links.get_mut(peer) else { return Ok(()) };
        self.processes.watch(&self.poller, peer, &mut link.handles)?;
        let (Greeting::Unsent { address, .. }, Some(socket)) = (&link.greeting, link.handles.socket.clone()) else {
            return Ok(());
        };
        let theirs = match &link.remote {
            Some(remote) => Some(remote.hello.files[0]),
            None => inbox::find(link.handles.pid, self.address.place, address, &mut self.last_inbox),
        };
        let theirs = theirs.and_then(|file| file.open(link.handles.pid).ok());
        let (channel, overflow, location) = inbox::new_channel(theirs, hello.token)?;
        link.prepare(&channel, peer, self.sleeps);
        match &location {
            Location::Inbox(part) => socket.send(&Hello { part: *part, ..hello }.encode(), &[]),
            Location::File(file) => {
                self.pending.passing.insert(peer);
                link.passing.permit_greeting(&socket).and_then(|()| socket.send(&hello.encode(), &[file.as_fd()]))
            }
        }
        .inspect_err(|_| channel.discard())?;
        link.begin(channel, overflow);
        Ok(())
    }
}
