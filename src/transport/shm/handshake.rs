//! Connecting two message endpoints on one host: a request and its answer on a Unix socket.
//!
//! Each packet carries the address of its sender's engine, and data then takes the usual rings. The socket stays open,
//! and its end is the end of the connection.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use nix::errno::Errno;

use super::{
    acceptor::{Acceptor, Incoming},
    bind, cannot, open_socket,
};
use crate::{
    base::{Address, Error, Result, Settings, address::NATIVE_LEN, refuse},
    os::{
        fork::Owner,
        poll::wait_readable,
        poller::{Events, Poller, Source},
        socket::{Listener, Socket},
    },
    transport::connector::{CmEvent, ConnRequest, Connector, Listen, Request},
};

const VERSION: u8 = 1;
const MAGIC: &[u8; 4] = b"Wfcm";
pub const DATA_SIZE: usize = 256;
const PACKET_LEN: usize = MAGIC.len() + 2 + 2 * NATIVE_LEN + DATA_SIZE;
/// No scalable endpoint has this context, so connections have ports of their own.
const CONTEXT: u8 = u8::MAX;
const LISTENER: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum CmPacketKind {
    Request,
    Accept,
    Reject,
}

#[derive(Debug, Eq, PartialEq)]
pub(super) struct CmPacket {
    kind: CmPacketKind,
    name: Address,
    engine: Address,
    data: Vec<u8>,
}

impl CmPacket {
    fn rejection(data: &[u8]) -> Self {
        Self { kind: CmPacketKind::Reject, name: Address::default(), engine: Address::default(), data: data.into() }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        [MAGIC, &[VERSION, self.kind as u8][..], &self.name.to_native(), &self.engine.to_native(), &self.data].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let decode = |kind: u8, rest: &[u8]| {
            let data = rest.get(2 * NATIVE_LEN..).filter(|data| data.len() <= DATA_SIZE)?.into();
            let kind = *[CmPacketKind::Request, CmPacketKind::Accept, CmPacketKind::Reject].get(usize::from(kind))?;
            let [name, engine] = [0, NATIVE_LEN].map(|at| Address::from_native(&rest[at..]).ok());
            Some(Self { kind, name: name?, engine: engine?, data })
        };
        match bytes.strip_prefix(MAGIC) {
            Some([VERSION, kind, rest @ ..]) => decode(*kind, rest).ok_or_else(nonsense),
            Some(&[theirs, _, ..]) => Err(refuse!(
                FI_ECONNREFUSED,
                "a peer speaks version {theirs} of the connection protocol and this Weft {VERSION}; use one release"
            )),
            _ => Err(nonsense()),
        }
    }

    /// `FI_EAGAIN` if there is none yet, and `FI_ECONNRESET` at the socket's end.
    fn receive(socket: &Socket) -> Result<Self> {
        let mut bytes = [0; PACKET_LEN + 1];
        match socket.receive(&mut bytes) {
            Ok((len @ 1.., _)) => Self::decode(&bytes[..len]),
            Err(Errno::EAGAIN | Errno::EINTR) => Err(Error::FI_EAGAIN),
            _ => Err(Error::FI_ECONNRESET),
        }
    }
}

fn nonsense() -> Error {
    refuse!(FI_EIO, "a peer sent a connection packet that makes no sense, and is cut off")
}

fn failed(error: Errno) -> Error {
    cannot("set up a shared-memory connection", error)
}

/// Takes a name, choosing a port if it has none.
fn reserve(settings: &Settings, name: Address) -> Result<(Listener, Address)> {
    let mut address = Address { context: CONTEXT, ..name };
    Ok((bind(settings, &mut address, true)?, Address { context: name.context, ..address }))
}

/// A socket whose peer hears of its end even if a forked child holds a copy.
struct CmSocket {
    socket: Socket,
    owner: Owner,
}

impl CmSocket {
    fn reject(&self, data: &[u8]) {
        // This fails only if the caller has given up.
        _ = self.socket.send(&CmPacket::rejection(data).encode(), &[]);
    }
}

impl Drop for CmSocket {
    fn drop(&mut self) {
        if !self.owner.is_inherited() {
            self.socket.hang_up();
        }
    }
}

struct ShmConnRequest {
    socket: CmSocket,
    engine: Address,
}

impl ConnRequest for ShmConnRequest {
    fn reject(&self, data: &[u8]) {
        self.socket.reject(data);
    }
}

/// The socket of a passive endpoint.
pub struct ShmListener {
    acceptor: Acceptor,
    name: Address,
    poller: Poller,
    warned: bool,
}

impl ShmListener {
    pub fn bind(settings: &Settings, name: Address) -> Result<Self> {
        let (listener, name) = reserve(settings, name)?;
        Ok(Self { acceptor: Acceptor::new(listener), name, poller: Poller::new().map_err(failed)?, warned: false })
    }

    fn accept(&mut self) -> Option<usize> {
        let accepted = self.acceptor.accept(&self.poller, 0).inspect_err(|&error| {
            if !std::mem::replace(&mut self.warned, true) {
                log::warn!("a connection request has to wait: {}", Error::from(error));
            }
        });
        if let Ok(Incoming::Accepted(index)) = accepted { Some(index) } else { None }
    }

    fn read_request(&mut self, index: usize) -> Option<Request> {
        let packet = CmPacket::receive(self.acceptor.sockets.get(index)?);
        if packet == Err(Error::FI_EAGAIN) {
            return None;
        }
        let socket = CmSocket { socket: self.acceptor.take(&self.poller, index), owner: Owner::current() };
        let Ok(CmPacket { kind: CmPacketKind::Request, name: peer, engine, data }) = packet else {
            // It tells a peer of another version ours.
            socket.reject(&[]);
            return None;
        };
        let caller = Box::new(ShmConnRequest { socket, engine });
        Some(Request { caller, names_device: false, name: self.name, peer, data })
    }
}

impl Listen for ShmListener {
    fn source(&self) -> Source {
        self.poller.source()
    }

    fn name(&self) -> Address {
        self.name
    }

    /// Requests wait in the kernel, which has room for `net.core.somaxconn` of them.
    fn listen(&mut self, _: i32) -> Result {
        self.acceptor.listen(&self.poller, LISTENER).map_err(failed)
    }

    fn next(&mut self) -> Option<Request> {
        self.poller.ready(&mut Events::default()).find_map(|token| {
            let index = if token == LISTENER { self.accept()? } else { token as usize };
            self.read_request(index)
        })
    }
}

/// The connection of one message endpoint, from its name to its end. Its data takes an ordinary link between the engines.
pub struct ShmConnector {
    name: Address,
    /// Keeps others from taking a connecting endpoint's name.
    reservation: Option<Listener>,
    /// The addresses of the engines at this end and at the other.
    engine: Address,
    pub peer_engine: Option<Address>,
    socket: Option<CmSocket>,
    /// Shows the peer's death while a forked child of it holds the socket.
    process: Option<OwnedFd>,
    /// What `connect` or `accept` found out at once. The caller looks for an event after either.
    known: Option<CmEvent>,
    poller: Poller,
    settings: Arc<Settings>,
}

impl ShmConnector {
    fn new(settings: &Arc<Settings>, name: Address, engine: Address) -> Result<Self> {
        Ok(Self {
            name,
            reservation: None,
            engine,
            peer_engine: None,
            socket: None,
            process: None,
            known: None,
            poller: Poller::new().map_err(failed)?,
            settings: settings.clone(),
        })
    }

    pub fn outgoing(settings: &Arc<Settings>, name: Address, engine: Address) -> Result<Self> {
        let mut connector = Self::new(settings, name, engine)?;
        connector.rename(name).map(|()| connector)
    }

    pub fn incoming(settings: &Arc<Settings>, request: Request, engine: Address) -> Result<Self> {
        let mut connector = Self::new(settings, request.name, engine)?;
        let caller = *request.caller.downcast::<ShmConnRequest>()?;
        (connector.socket, connector.peer_engine) = (Some(caller.socket), Some(caller.engine));
        Ok(connector)
    }

    /// Sends our one packet, and from then on watches the peer.
    fn send_and_watch(&mut self, kind: CmPacketKind, data: &[u8]) -> nix::Result<()> {
        let socket = &self.socket.as_ref().ok_or(Errno::ENOTCONN)?.socket;
        self.process = socket.watch_peer()?;
        self.process.iter().try_for_each(|process| self.poller.add(process, 0))?;
        self.poller.add(socket, 0)?;
        socket.send(&CmPacket { kind, name: self.name, engine: self.engine, data: data.into() }.encode(), &[])
    }

    fn dial(&mut self, to: Address, data: &[u8]) -> nix::Result<()> {
        let socket = open_socket(&self.settings, &Address { context: CONTEXT, ..to })?;
        if !socket.credentials()?.is_same_user() {
            return Err(Errno::EACCES);
        }
        self.socket = Some(CmSocket { socket, owner: Owner::current() });
        self.send_and_watch(CmPacketKind::Request, data)
    }
}

impl Connector for ShmConnector {
    fn source(&self) -> Source {
        self.poller.source()
    }

    fn name(&self) -> Address {
        self.name
    }

    fn rename(&mut self, name: Address) -> Result {
        if self.reservation.is_none() || name.local != self.name.local {
            let (reservation, name) = reserve(&self.settings, Address { place: self.engine.place, ..name })?;
            (self.reservation, self.name) = (Some(reservation), name);
        }
        Ok(())
    }

    fn connect(&mut self, to: Address, data: &[u8]) -> Result {
        if !to.is_near(self.engine.place) {
            self.known = Some(CmEvent::Failed(refuse!(FI_EHOSTUNREACH, "shared memory cannot reach {to}")));
            return Ok(());
        }
        self.known = self.dial(to, data).err().map(|error| match error {
            Errno::ECONNREFUSED | Errno::ENOENT | Errno::EPIPE | Errno::ECONNRESET => CmEvent::Rejected(Vec::new()),
            Errno::EAGAIN => {
                CmEvent::Failed(refuse!(FI_ECONNREFUSED, "{to} has net.core.somaxconn requests waiting already"))
            }
            Errno::EACCES => CmEvent::Failed(refuse!(FI_EACCES, "the listener at {to} belongs to another user")),
            error => CmEvent::Failed(failed(error)),
        });
        Ok(())
    }

    fn accept(&mut self, data: &[u8]) {
        self.known = Some(match self.send_and_watch(CmPacketKind::Accept, data) {
            Ok(()) => CmEvent::Established(Vec::new()),
            Err(Errno::EPIPE | Errno::ECONNRESET) => CmEvent::Closed,
            Err(error) => CmEvent::Failed(failed(error)),
        });
    }

    fn reject(&mut self, data: &[u8]) {
        self.socket.iter().for_each(|socket| socket.reject(data));
    }

    fn hang_up(&mut self) {
        self.socket.take().into_iter().for_each(|socket| self.poller.remove(&socket.socket));
        self.process.take().into_iter().for_each(|process| self.poller.remove(&process));
    }

    fn next(&mut self) -> Option<CmEvent> {
        if self.known.is_some() {
            return self.known.take();
        }
        // Death is looked for first, so that a last packet is not missed.
        let dead =
            self.process.as_ref().is_some_and(|process| wait_readable(process.as_fd(), Some(Default::default())));
        let awaited = self.peer_engine.is_none();
        Some(match CmPacket::receive(&self.socket.as_ref()?.socket) {
            Ok(CmPacket { kind: CmPacketKind::Accept, engine, data, .. }) if awaited => {
                self.peer_engine = Some(engine);
                CmEvent::Established(data)
            }
            Ok(CmPacket { kind: CmPacketKind::Reject, data, .. }) if awaited => CmEvent::Rejected(data),
            Ok(_) => CmEvent::Failed(nonsense()),
            Err(Error::FI_EAGAIN) if !dead => return None,
            Err(Error::FI_EAGAIN | Error::FI_ECONNRESET) if awaited => CmEvent::Rejected(Vec::new()),
            Err(Error::FI_EAGAIN | Error::FI_ECONNRESET) => CmEvent::Closed,
            Err(error) => CmEvent::Failed(error),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_of_another_version_is_told_from_nonsense() {
        let packet = CmPacket::rejection(&[7; DATA_SIZE]);
        let mut bytes = packet.encode();
        assert_eq!(CmPacket::decode(&bytes), Ok(packet));
        assert_eq!(CmPacket::decode(&[&bytes[..], &[0]].concat()), Err(Error::FI_EIO));
        for len in 0..PACKET_LEN - DATA_SIZE {
            assert_eq!(CmPacket::decode(&bytes[..len]), Err(Error::FI_EIO));
        }
        bytes[MAGIC.len()] += 1;
        assert_eq!(CmPacket::decode(&bytes), Err(Error::FI_ECONNREFUSED));
    }
}
