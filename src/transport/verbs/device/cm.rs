//! rdma_cm: event channels, and the ids that listen and resolve. Nothing here blocks.
//!
//! librdmacm does not lock an id. It changes the id's addresses, device and queue pair in calls on it, and also while
//! it reads an event for it. So both happen only under the lock of the id's channel.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once};
use std::time::Duration;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use parking_lot::Mutex;

use super::error::{DeviceError, Result, check, set_nonblocking};
use super::library::{Owned, load, loaded};
use crate::os::fork::Withheld;
use crate::sys::verbs as sys;

/// Where the events of some ids arrive. Its descriptor is readable while one is waiting.
pub struct CmChannel {
    /// First, since it has to go before the descriptor is closed.
    _withheld: Withheld,
    raw: Owned<sys::rdma_event_channel, ()>,
    ids: Mutex<()>,
    /// Each id gets these two events, and one warning serves for all.
    address_changed: Once,
    device_removed: Once,
}

/// What a datagram needs to reach a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortAddress {
    pub gid: [u8; 16],
    /// 0 except on InfiniBand.
    pub lid: u16,
}

pub struct RdmaEvent {
    /// The token of the id concerned; for a request, the listener's.
    pub token: u64,
    pub kind: RdmaEventKind,
    /// The peer's private data. InfiniBand and RoCE pad it with zeros.
    pub data: Vec<u8>,
    /// The answer to [`CmId::ask`]: a port, and the number of a queue pair there.
    pub found: Option<(PortAddress, u32)>,
}

pub enum RdmaEventKind {
    AddressResolved,
    RouteResolved,
    /// The query for a route has failed, with an errno.
    NoRoute(i32),
    /// A new id, on the listener's channel and with its token. Accept it through a `Connection`, or reject it.
    Request(CmId),
    /// The peer accepted, and the queue pair is external: call `Connection::establish`.
    Response,
    Outcome(CmOutcome),
}

/// How a connect or an accept has ended, or later the connection.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CmOutcome {
    Established,
    /// Refused by the peer, or because nothing listens there.
    Rejected,
    /// Resolving or connecting failed, or the device is gone; with an errno.
    Failed(i32),
    Disconnected,
}

impl CmChannel {
    pub fn new() -> Result<Arc<Self>> {
        let library = load().map_err(|_| DeviceError { call: "dlopen", errno: libc::ELIBACC })?;
        // SAFETY: the channel has no parent, each id holds it, and its descriptor never changes.
        let channel = unsafe {
            let raw = library.rdma_create_event_channel();
            let raw = Owned::new("rdma_create_event_channel", raw, sys::Rdma::rdma_destroy_event_channel)?;
            Self {
                _withheld: Withheld::new((*raw.as_ptr()).fd),
                raw,
                ids: Mutex::new(()),
                address_changed: Once::new(),
                device_removed: Once::new(),
            }
        };
        set_nonblocking(&channel).map(|()| Arc::new(channel))
    }

    /// Takes the next event. It costs a system call even when there is none.
    pub fn next(self: &Arc<Self>) -> Option<RdmaEvent> {
        let _guard = self.ids.lock();
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is alive and does not block. The event and its id live until it is acknowledged,
            // which is done once, after the copy.
            let event = unsafe {
                check("rdma_get_cm_event", loaded().rdma_get_cm_event(self.raw.as_ptr(), &mut raw)).ok()?;
                let event = self.copy_event(&*raw);
                loaded().rdma_ack_cm_event(raw);
                event
            };
            if event.is_some() {
                return event;
            }
        }
    }

    /// # Safety
    /// The event came from this channel, whose lock is held, and has not been acknowledged.
    unsafe fn copy_event(self: &Arc<Self>, event: &sys::rdma_cm_event) -> Option<RdmaEvent> {
        use RdmaEventKind::Outcome;
        let id = NonNull::new(event.id)?.as_ptr();
        // SAFETY: both kinds of parameters are plain data, and start with the private data.
        let parameters = unsafe { event.param.conn };
        let errno = |otherwise| if event.status < 0 { -event.status } else { otherwise };
        let failed = |otherwise| Outcome(CmOutcome::Failed(errno(otherwise)));
        let kind = match event.event {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => RdmaEventKind::AddressResolved,
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => RdmaEventKind::RouteResolved,
            sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                let asked = Some((parameters.responder_resources, parameters.initiator_depth));
                // SAFETY: a request's id is new and ours, and `next` acknowledges the event before it can be dropped.
                let raw = unsafe { Owned::new("rdma_get_cm_event", id, sys::Rdma::rdma_destroy_id) }.ok()?;
                RdmaEventKind::Request(CmId { raw, channel: self.clone(), source: None, asked })
            }
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE => RdmaEventKind::Response,
            sys::RDMA_CM_EVENT_ESTABLISHED => Outcome(CmOutcome::Established),
            sys::RDMA_CM_EVENT_REJECTED => Outcome(CmOutcome::Rejected),
            sys::RDMA_CM_EVENT_DISCONNECTED => Outcome(CmOutcome::Disconnected),
            sys::RDMA_CM_EVENT_ROUTE_ERROR => RdmaEventKind::NoRoute(errno(libc::EHOSTUNREACH)),
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_UNREACHABLE => failed(libc::EHOSTUNREACH),
            sys::RDMA_CM_EVENT_CONNECT_ERROR => failed(libc::ECONNABORTED),
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                self.device_removed.call_once(|| log::warn!("an endpoint's RDMA device has been removed"));
                Outcome(CmOutcome::Failed(libc::ENODEV))
            }
            // Connections outlive this where the bond is within one device, so it is no reason to end them.
            sys::RDMA_CM_EVENT_ADDR_CHANGE => {
                self.address_changed.call_once(|| {
                    log::warn!(
                        "an endpoint's address has moved to another port of a bond; reopen it if peers time out"
                    );
                });
                return None;
            }
            _ => return None,
        };
        let data = match NonNull::new(parameters.private_data.cast_mut()) {
            // SAFETY: the event owns that many bytes there.
            Some(data) => unsafe {
                std::slice::from_raw_parts(data.as_ptr().cast::<u8>(), parameters.private_data_len.into()).to_vec()
            },
            None => Vec::new(),
        };
        // SAFETY: destroying the id waits for this event's acknowledgement.
        let token = unsafe { (*id).context }.addr() as u64;
        // SAFETY: the id is alive, and a datagram id's events have parameters of that kind.
        let found = unsafe {
            let (is_datagram, answer) = ((*id).ps == sys::RDMA_PS_UDP, &event.param.ud);
            let port = || PortAddress { gid: answer.ah_attr.grh.dgid.raw, lid: answer.ah_attr.dlid };
            (is_datagram && matches!(kind, Outcome(CmOutcome::Established))).then(|| (port(), answer.qp_num))
        };
        Some(RdmaEvent { token, kind, data, found })
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

/// rdma_cm's counterpart of a socket. Events that were not read when it is dropped are discarded.
pub struct CmId {
    raw: Owned<sys::rdma_cm_id>,
    channel: Arc<CmChannel>,
    /// For an id that was made unbound: the address that it dials from.
    source: Option<SocketAddr>,
    /// For a request: how many RDMA reads at once it wants us to serve, and allows us to issue.
    pub(super) asked: Option<(u8, u8)>,
}

fn milliseconds(timeout: Duration) -> i32 {
    i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX)
}

impl CmId {
    /// Binds to a local address, and so to its device unless the address is a wildcard. Port 0 picks a free one.
    /// `token` comes back in each event of this id.
    pub fn new(channel: &Arc<CmChannel>, token: u64, address: SocketAddr) -> Result<Self> {
        Self::unbound(channel, token, address)?.bound()
    }

    /// An id for dialling from `source`, whose port is 0. It has no device until `AddressResolved`.
    ///
    /// Binding takes one of the host's ports for the id alone. The port that [`Self::resolve_address`] picks is shared
    /// with ids that have other destinations.
    pub fn unbound(channel: &Arc<CmChannel>, token: u64, source: SocketAddr) -> Result<Self> {
        Self::in_space(channel, token, source, sys::RDMA_PS_TCP)
    }

    /// The same for an id that looks up datagram queue pairs, or, once it is bound, listens for those who do.
    pub fn for_datagrams(channel: &Arc<CmChannel>, token: u64, source: SocketAddr) -> Result<Self> {
        Self::in_space(channel, token, source, sys::RDMA_PS_UDP)
    }

    fn in_space(channel: &Arc<CmChannel>, token: u64, source: SocketAddr, space: u32) -> Result<Self> {
        let (mut raw, context) = (ptr::null_mut(), ptr::without_provenance_mut(token as usize));
        // SAFETY: the id holds its channel, and its queue pair holds the id. The library never follows the context.
        let raw = unsafe {
            check("rdma_create_id", loaded().rdma_create_id(channel.raw.as_ptr(), &mut raw, context, space))?;
            Owned::new("rdma_create_id", raw, sys::Rdma::rdma_destroy_id)?
        };
        Ok(Self { raw, channel: channel.clone(), source: Some(source), asked: None })
    }

    /// Binds an unbound id to its source.
    pub fn bound(mut self) -> Result<Self> {
        self.bind()?;
        self.source = None;
        Ok(self)
    }

    /// The same for an id that is shared. It fails once the id is bound or resolves an address.
    pub fn bind(&self) -> Result<()> {
        let source = self.source.ok_or(DeviceError { call: "rdma_bind_addr", errno: libc::EINVAL })?;
        let source = SockaddrStorage::from(source);
        // SAFETY: the address is complete for its family, and is only read.
        self.call("rdma_bind_addr", |rdma, id| unsafe { rdma.rdma_bind_addr(id, source.as_ptr().cast_mut().cast()) })
    }

    /// The address that an id which has no device yet is going to dial from.
    pub(super) fn pending_source(&self) -> Option<SocketAddr> {
        self.source.filter(|_| self.context().is_null())
    }

    pub fn channel(&self) -> &Arc<CmChannel> {
        &self.channel
    }

    /// The only way to the library's id, which is alive and is `work`'s alone.
    pub(super) fn with<T>(&self, work: impl FnOnce(&sys::Rdma, *mut sys::rdma_cm_id) -> T) -> T {
        let _guard = self.channel.ids.lock();
        work(&loaded(), self.raw.as_ptr())
    }

    /// The same for a call that gives a status.
    pub(super) fn call(
        &self,
        name: &'static str,
        call: impl FnOnce(&sys::Rdma, *mut sys::rdma_cm_id) -> i32,
    ) -> Result<()> {
        self.with(|rdma, id| check(name, call(rdma, id)))
    }

    /// For calls in which the library follows the id's device unchecked. An id never loses its device.
    pub(super) fn on_device(&self) -> Result<&Self> {
        if self.context().is_null() { Err(DeviceError { call: "rdma_cm", errno: libc::ENODEV }) } else { Ok(self) }
    }

    pub fn set_token(&self, token: u64) {
        // SAFETY: the field is ours.
        self.with(|_, id| unsafe { (*id).context = ptr::without_provenance_mut(token as usize) });
    }

    /// Moves the id, with its unread events, to a channel of its own.
    pub fn migrate(mut self) -> Result<Self> {
        let channel = CmChannel::new()?;
        // SAFETY: nobody else has the new channel, so it needs no lock, and the id holds it from here on.
        self.call("rdma_migrate_id", |rdma, id| unsafe { rdma.rdma_migrate_id(id, channel.raw.as_ptr()) })?;
        self.channel = channel;
        Ok(self)
    }

    /// Sets one of the options that are a byte long.
    pub(super) fn set_option(&self, name: u32, mut value: u8) -> Result<()> {
        let (level, name, value) = (sys::RDMA_OPTION_ID as i32, name as i32, (&raw mut value).cast());
        // SAFETY: the value is one byte long.
        self.call("rdma_set_option", |rdma, id| unsafe { rdma.rdma_set_option(id, level, name, value, 1) })
    }

    pub fn listen(&self, backlog: i32) -> Result<()> {
        // SAFETY: the call takes only the id.
        self.call("rdma_listen", |rdma, id| unsafe { rdma.rdma_listen(id, backlog) })
    }

    /// Ends in `AddressResolved` or `Failed`.
    pub fn resolve_address(&self, destination: SocketAddr, timeout: Duration) -> Result<()> {
        let (source, destination) =
            (self.local_address().map(SockaddrStorage::from), SockaddrStorage::from(destination));
        let from = source.as_ref().map_or(ptr::null_mut(), |source| source.as_ptr().cast_mut().cast());
        let (to, timeout) = (destination.as_ptr().cast_mut().cast(), milliseconds(timeout));
        // SAFETY: the addresses are complete for their families, and are only read.
        self.call("rdma_resolve_addr", |rdma, id| unsafe { rdma.rdma_resolve_addr(id, from, to, timeout) })
    }

    /// Ends in `RouteResolved` or `NoRoute`.
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let timeout = milliseconds(timeout);
        // SAFETY: the id has a device.
        self.on_device()?.call("rdma_resolve_route", |rdma, id| unsafe { rdma.rdma_resolve_route(id, timeout) })
    }

    /// Sends a request with no queue pair, which asks for the datagram queue pair at a resolved address. It ends in `Established` or a failure.
    pub fn ask(&self) -> Result<()> {
        // SAFETY: the id has a device, and the parameters point to nothing.
        self.on_device()?.call("rdma_connect", |rdma, id| unsafe { rdma.rdma_connect(id, &mut Default::default()) })
    }

    /// Answers a request that [`Self::ask`] made.
    pub fn answer(&self, qp_num: u32) -> Result<()> {
        let mut parameters = sys::rdma_conn_param { qp_num, ..Default::default() };
        // SAFETY: as in `ask`.
        self.on_device()?.call("rdma_accept", |rdma, id| unsafe { rdma.rdma_accept(id, &mut parameters) })
    }

    /// Tells the peer, if there is one, that the connection has ended.
    pub fn disconnect(&self) {
        // SAFETY: the id has a device. The call fails only if there is no connection to end.
        _ = self.on_device().map(|id| id.with(|rdma, id| unsafe { rdma.rdma_disconnect(id) }));
    }

    /// Refuses a request. `data` holds at most 148 bytes.
    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let length = private_length("rdma_reject", data)?;
        // SAFETY: the length is that of the data.
        self.call("rdma_reject", |rdma, id| unsafe { rdma.rdma_reject(id, data.as_ptr().cast(), length) })
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the field is a whole `sockaddr_storage`.
        let bound = self.with(|_, id| unsafe { socket_address((&raw const (*id).route.addr.__bindgen_anon_1).cast()) });
        bound.or(self.source)
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: as in `local_address`.
        self.with(|_, id| unsafe { socket_address((&raw const (*id).route.addr.__bindgen_anon_2).cast()) })
    }

    /// The device that the id is bound to, or null.
    pub(super) fn context(&self) -> *mut sys::ibv_context {
        // SAFETY: this only reads a field.
        self.with(|_, id| unsafe { (*id).verbs })
    }
}

pub(super) fn private_length(call: &'static str, data: &[u8]) -> Result<u8> {
    u8::try_from(data.len()).map_err(|_| DeviceError { call, errno: libc::EINVAL })
}

pub(super) fn ip_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let version4 = address.as_sockaddr_in().map(|&address| SocketAddr::V4(address.into()));
    version4.or_else(|| address.as_sockaddr_in6().map(|&address| SocketAddr::V6(address.into())))
}

/// # Safety
/// `raw` points to a `sockaddr_storage`.
unsafe fn socket_address(raw: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: a `sockaddr_storage` is long enough for whatever family it names.
    ip_address(&unsafe { SockaddrStorage::from_raw(raw, None) }?)
}
