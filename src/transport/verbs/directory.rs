//! A datagram queue pair, and how it finds those of its peers.
//!
//! A name from `fi_getname` has the peer's queue pair in it. One that is only an IP address and a port is looked up
//! through rdma_cm, which the peer answers when it makes progress. Nothing tells of that peer's restart, so while
//! datagrams go to it, it is looked up again each second.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use hashbrown::HashMap;

use super::cm_driver;
use super::device::{
    self, AddressHandle, CmChannel, CmId, DatagramQueuePair, Port, PortAddress, RdmaEventKind, warned,
};
use crate::{
    base::{Address, Error, Result, Settings, refuse},
    os::process,
};

const BACKLOG: i32 = 4096;
/// Between attempts to look up a peer that is not there yet.
const PAUSE: Duration = Duration::from_millis(20);
const LOOKUP_LIFE: Duration = Duration::from_secs(1);

pub struct DatagramRoute {
    pub handle: AddressHandle,
    pub queue_pair: u32,
    port: PortAddress,
    /// When a route that was looked up has to pass through [`Directory::find`] again.
    expiry: Option<Duration>,
}

struct PendingLookup {
    /// None after an attempt has failed.
    id: Option<CmId>,
    next_attempt: Duration,
    deadline: Duration,
    found: Option<(PortAddress, u32)>,
}

/// A native datagram endpoint's queue pair, its routes to its peers, and the listener at which peers look it up.
pub struct Directory {
    /// By `fi_addr_t`, as are the lookups.
    routes: Vec<Option<DatagramRoute>>,
    lookups: HashMap<u64, PendingLookup>,
    /// Removed, while a send may still name them.
    retired: Vec<DatagramRoute>,
    pub queue_pair: DatagramQueuePair,
    listener: CmId,
    last_tick: Duration,
    port: Arc<Port>,
    settings: Arc<Settings>,
}

fn listen(channel: &Arc<CmChannel>, port: &Port, name: Address) -> device::Result<CmId> {
    let mut address = port.address;
    address.set_port(name.socket.map_or(0, |socket| socket.port()));
    CmId::for_datagrams(channel, u64::MAX, address)?.bound().and_then(|id| id.listen(BACKLOG).map(|()| id))
}

impl Directory {
    pub fn new(
        settings: &Arc<Settings>,
        port: &Arc<Port>,
        queue_pair: DatagramQueuePair,
        name: Address,
    ) -> Result<Self> {
        let channel = CmChannel::new().map_err(warned)?;
        Ok(Self {
            routes: Vec::new(),
            lookups: HashMap::new(),
            retired: Vec::new(),
            queue_pair,
            listener: listen(&channel, port, name).map_err(warned)?,
            last_tick: Duration::ZERO,
            port: port.clone(),
            settings: settings.clone(),
        })
    }

    /// Unless it has to be a socket address, the name has the port's GID for an IP address. On RoCE they are the same.
    pub fn name(&self, as_socket: bool) -> Address {
        let (own, mut socket) = (self.port.datagram_address, self.listener.local_address());
        if !as_socket {
            socket.iter_mut().for_each(|socket| socket.set_ip(Ipv6Addr::from(own.gid).to_canonical()));
        }
        Address::of_queue_pair(socket, self.queue_pair.queue_pair().number(), own.lid)
    }

    pub fn rename(&mut self, name: Address) -> Result {
        if name.socket.map(|socket| socket.port()) != self.listener.local_address().map(|socket| socket.port()) {
            self.listener = listen(self.listener.channel(), &self.port, name).map_err(warned)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn route(&self, index: u64) -> Option<&DatagramRoute> {
        let route = self.routes.get(index as usize)?.as_ref()?;
        route.expiry.is_none_or(|expiry| process::coarse_time() < expiry).then_some(route)
    }

    /// Gives an entry its route, or `Error::FI_EAGAIN` while the peer is being asked for the first time.
    pub fn find(&mut self, index: u64, address: Address) -> Result {
        let socket = address.socket.ok_or_else(|| refuse!(FI_EINVAL, "the address {address} has no RDMA part"))?;
        let gid = match socket.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let found = match address.queue_pair() {
            Some((number, lid)) => Ok((PortAddress { gid, lid }, number)),
            None => self.look_up(index, socket),
        };
        let expiry = |life| address.queue_pair().is_none().then(|| process::coarse_time() + life);
        // The old route serves until the peer gives another.
        if let Some(Some(old)) = self.routes.get_mut(index as usize)
            && found.ok().is_none_or(|found| found == (old.port, old.queue_pair))
        {
            old.expiry = expiry(if found == Err(Error::FI_EAGAIN) { PAUSE } else { LOOKUP_LIFE });
            return Ok(());
        }
        let (port, queue_pair) = found?;
        let handle =
            self.queue_pair.address_handle(port, self.settings.traffic_class.unwrap_or(0)).map_err(|failure| {
                refuse!(FI_EHOSTUNREACH, "no route from {} to {}: {failure}", self.port.address.ip(), socket.ip())
            })?;
        self.routes.resize_with(self.routes.len().max(index as usize + 1), || None);
        let route = DatagramRoute { handle, queue_pair, port, expiry: expiry(LOOKUP_LIFE) };
        self.retired.extend(self.routes[index as usize].replace(route));
        Ok(())
    }

    fn look_up(&mut self, index: u64, peer: SocketAddr) -> Result<(PortAddress, u32)> {
        self.serve();
        let (now, timeout) = (process::coarse_time(), self.settings.connect_timeout);
        let fresh = PendingLookup { id: None, next_attempt: now, deadline: now + timeout, found: None };
        let lookup = self.lookups.entry(index).or_insert(fresh);
        if lookup.found.is_some() || now > lookup.deadline {
            return self.lookups.remove(&index).and_then(|lookup| lookup.found).ok_or_else(|| {
                let variable = self.settings.profile.variable("connect_timeout");
                refuse!(FI_EHOSTUNREACH, "no datagram endpoint has answered at {peer} within {timeout:?} ({variable})")
            });
        } else if lookup.id.is_none() && now >= lookup.next_attempt {
            let id = CmId::for_datagrams(self.listener.channel(), index, self.port.address).map_err(warned)?;
            id.resolve_address(peer, timeout).map_err(warned)?;
            (lookup.id, lookup.next_attempt) = (Some(id), now + PAUSE);
        }
        Err(Error::FI_EAGAIN)
    }

    /// With `is_idle`, no send is outstanding.
    pub fn forget(&mut self, indices: &[u64], is_idle: bool) {
        for &index in indices {
            self.lookups.remove(&index);
            self.retired.extend(self.routes.get_mut(index as usize).and_then(Option::take));
        }
        self.retired.retain(|_| !is_idle);
    }

    /// As [`Self::serve`], once in each tick of the coarse clock.
    pub fn serve_if_due(&mut self) {
        let tick = process::coarse_time();
        if std::mem::replace(&mut self.last_tick, tick) != tick {
            self.serve();
        }
    }

    /// Answers the peers that ask, and takes our own lookups a step further.
    pub fn serve(&mut self) {
        while let Some(event) = self.listener.channel().next() {
            if let RdmaEventKind::Request(id) = event.kind {
                // The peer asks again if this fails.
                _ = id.answer(self.queue_pair.queue_pair().number());
            } else if let Some(lookup) = self.lookups.get_mut(&event.token) {
                lookup.found = lookup.found.or(event.found);
                let timeout = self.settings.connect_timeout;
                lookup.id.take_if(|id| cm_driver::advance(&event, id, None, timeout, Vec::new) != Ok(None));
            }
        }
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.channel().as_fd()
    }
}
