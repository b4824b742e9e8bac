//! Connecting two message endpoints through rdma_cm, in the way that libfabric's own `verbs` does.
//!
//! InfiniBand and RoCE pad private data, so its first byte is the length of the rest.

use std::{
    net::SocketAddr,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use super::cm_driver;
use super::device::{
    self, CmChannel, CmId, CmOutcome, Connection, Depths, LinkLayer, Port, Queues, RdmaEvent, RdmaEventKind, warned,
};
use crate::{
    base::{Address, Error, Result, Settings, refuse},
    os::{
        poll::{Timer, wait_readable},
        poller::{Poller, Source},
    },
    transport::connector::{CmEvent, ConnRequest, Connector, Listen, Request},
};

/// What a request has room for, less the length.
pub const DATA_SIZE: usize = 55;
/// How long a connect waits for its route, so that the request normally leaves without a read of the event queue.
const PROMPT: Duration = Duration::from_millis(50);
/// How often a failed query for a route is repeated.
const ROUTE_RETRIES: u8 = 4;

fn frame(data: &[u8]) -> Vec<u8> {
    [&[data.len() as u8], data].concat()
}

fn unframe(bytes: &[u8]) -> Vec<u8> {
    bytes.split_first().map_or(Vec::new(), |(&len, rest)| rest.iter().copied().take(len.into()).collect())
}

fn address_of(socket: Option<SocketAddr>) -> Address {
    Address { socket, rdma: true, ..Address::default() }
}

/// An id with a name. What the name leaves open is the port's address, and any free port number.
fn bound(channel: &Arc<CmChannel>, port: &Port, name: Address) -> Result<CmId> {
    CmId::new(channel, 0, name.socket.unwrap_or(port.address)).map_err(warned)
}

struct VerbsConnRequest(CmId);

impl ConnRequest for VerbsConnRequest {
    fn reject(&self, data: &[u8]) {
        // This fails only if the caller has given up.
        _ = self.0.reject(&frame(data));
    }
}

pub struct VerbsListener {
    id: CmId,
    failure: Option<Error>,
}

impl VerbsListener {
    pub fn bind(port: &Port, name: Address) -> Result<Self> {
        bound(&CmChannel::new().map_err(warned)?, port, name).map(|id| Self { id, failure: None })
    }
}

impl Listen for VerbsListener {
    fn source(&self) -> Source {
        self.id.channel().as_fd().into()
    }

    fn name(&self) -> Address {
        address_of(self.id.local_address())
    }

    fn listen(&mut self, backlog: i32) -> Result {
        self.id.listen(backlog).map_err(warned)
    }

    /// The other events are of callers that have given up, which shows when they are accepted.
    fn next(&mut self) -> Option<Request> {
        std::iter::from_fn(|| self.id.channel().next()).find_map(|event| {
            if let RdmaEventKind::Outcome(CmOutcome::Failed(libc::ENODEV)) = event.kind {
                self.failure = Some(Error(libc::ENODEV));
            }
            let RdmaEventKind::Request(id) = event.kind else { return None };
            let (name, peer) = (address_of(id.local_address()), address_of(id.peer_address()));
            Some(Request {
                caller: Box::new(VerbsConnRequest(id)),
                names_device: true,
                name,
                peer,
                data: unframe(&event.data),
            })
        })
    }

    fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}

/// A queue pair as the data path holds it.
pub struct ConnectedQueuePair {
    pub connection: Connection,
    /// The deadline of the attempt, and later the time of the next check.
    alarm: Arc<Timer>,
}

impl ConnectedQueuePair {
    /// Makes the connector ask for a check at once.
    pub fn report_failure(&self) {
        self.alarm.start(Duration::ZERO);
    }
}

/// The connection of one native message endpoint, from its name to its end. The data path shares only the queue pair.
pub struct VerbsConnector {
    queue_pair: Option<Arc<ConnectedQueuePair>>,
    id: Arc<CmId>,
    /// The private data of a request that waits for its route.
    unsent: Option<Vec<u8>>,
    /// What `connect` or `accept` found out at once. The caller looks for an event after either.
    known: Option<CmEvent>,
    lost_routes: u8,
    is_caller: bool,
    established: bool,
    alarm: Arc<Timer>,
    poller: Poller,
    port: Arc<Port>,
    settings: Arc<Settings>,
}

impl VerbsConnector {
    /// The connector that answers a caller, or else one with the name.
    pub fn open(
        settings: &Arc<Settings>,
        port: &Arc<Port>,
        name: Address,
        caller: Option<Box<dyn ConnRequest>>,
    ) -> Result<Self> {
        let is_caller = caller.is_none();
        let id = match caller {
            None if name.socket.is_none_or(|socket| socket == port.address) => {
                CmId::unbound(&CmChannel::new().map_err(warned)?, 0, port.address).map_err(warned)?
            }
            None => bound(&CmChannel::new().map_err(warned)?, port, name)?,
            Some(caller) => caller.downcast::<VerbsConnRequest>()?.0.migrate().map_err(warned)?,
        };
        let watched = Poller::with_timer(&[id.channel().as_fd()]).map_err(Error::from);
        let (poller, alarm) = watched.inspect_err(|error| log::warn!("cannot open a message endpoint: {error}"))?;
        let (id, alarm, port, settings) = (Arc::new(id), Arc::new(alarm), port.clone(), settings.clone());
        let (queue_pair, unsent, known) = (None, None, None);
        Ok(Self {
            queue_pair,
            id,
            unsent,
            known,
            lost_routes: 0,
            is_caller,
            established: false,
            alarm,
            poller,
            port,
            settings,
        })
    }

    /// Makes the queue pair, which has to come before a connect or an accept.
    pub fn equip(&mut self, queues: Queues, depths: Depths) -> Result<Arc<ConnectedQueuePair>> {
        if !self.port.serves(&self.id) {
            return Err(refuse!(FI_EDOMAIN, "the endpoint's address is not one of the device {}", self.port.device));
        }
        let connection = Connection::new(self.id.clone(), queues, depths, (&*self.settings).into());
        let connection = connection.map_err(|failure| match failure.errno {
            libc::EINVAL if !self.is_caller => refuse!(FI_ECONNRESET, "the caller has given up ({failure})"),
            _ => warned(failure),
        })?;
        Ok(self.queue_pair.insert(Arc::new(ConnectedQueuePair { connection, alarm: self.alarm.clone() })).clone())
    }

    fn react(&mut self, event: RdmaEvent) -> device::Result<Option<CmEvent>> {
        let Some(ConnectedQueuePair { connection, .. }) = self.queue_pair.as_deref() else { return Ok(None) };
        if matches!(event.kind, RdmaEventKind::NoRoute(_)) && self.lost_routes < ROUTE_RETRIES {
            self.lost_routes += 1;
            return cm_driver::query_route(&self.id, self.settings.connect_timeout).map(|()| None);
        }
        let (timeout, request) = (self.settings.connect_timeout, || self.unsent.take().unwrap_or_default());
        Ok(cm_driver::advance(&event, &self.id, Some(connection), timeout, request)?.map(|outcome| match outcome {
            CmOutcome::Established => {
                connection.shorten_receiver_backoff();
                self.plan_check();
                CmEvent::Established(if self.is_caller { unframe(&event.data) } else { Vec::new() })
            }
            CmOutcome::Rejected => CmEvent::Rejected(unframe(&event.data)),
            CmOutcome::Failed(errno) => self.failure(Error(errno)),
            CmOutcome::Disconnected => CmEvent::Closed,
        }))
    }

    /// On iWARP a write completes once TCP has taken it, so a probe would show nothing.
    fn plan_check(&self) {
        match self.settings.keepalive {
            interval if interval.is_zero() || self.port.link == LinkLayer::Iwarp => self.alarm.stop(),
            interval => self.alarm.start(interval),
        }
    }

    fn failure(&self, error: Error) -> CmEvent {
        let peer = self.id.peer_address().map_or("the peer".into(), |peer| peer.to_string());
        log::warn!("the connection to {peer} has failed: {error}");
        CmEvent::Failed(error)
    }
}

impl Connector for VerbsConnector {
    fn source(&self) -> Source {
        self.poller.source()
    }

    fn name(&self) -> Address {
        // An endpoint takes a port of its own only if it is asked for its name before it connects.
        if self.id.local_address().is_some_and(|socket| socket.port() == 0) {
            _ = self.id.bind();
        }
        address_of(self.id.local_address())
    }

    fn rename(&mut self, name: Address) -> Result {
        if name.socket != self.id.local_address() {
            self.id = Arc::new(bound(self.id.channel(), &self.port, name)?);
        }
        Ok(())
    }

    fn connect(&mut self, to: Address, data: &[u8]) -> Result {
        let to = to.socket.ok_or_else(|| refuse!(FI_EINVAL, "the address {to} has no RDMA part"))?;
        let (timeout, started) = (self.settings.connect_timeout, Instant::now());
        self.unsent = Some(frame(data));
        self.alarm.start(timeout);
        self.known = self.id.resolve_address(to, timeout).err().map(|failure| CmEvent::Failed(warned(failure)));
        while self.known.is_none()
            && self.unsent.is_some()
            && wait_readable(self.poller.as_fd(), Some(PROMPT.saturating_sub(started.elapsed())))
        {
            self.known = self.next();
        }
        Ok(())
    }

    fn accept(&mut self, data: &[u8]) {
        self.alarm.start(self.settings.connect_timeout);
        let accepted = self.queue_pair.as_ref().map(|queue_pair| queue_pair.connection.accept(&frame(data)));
        self.known = accepted.and_then(|accepted| accepted.err()).map(|failure| match failure.errno {
            // rdma_cm finds the state invalid when the caller has given up.
            libc::EINVAL => CmEvent::Closed,
            _ => CmEvent::Failed(warned(failure)),
        });
    }

    fn reject(&mut self, data: &[u8]) {
        // This fails only if the caller has given up.
        _ = self.id.reject(&frame(data));
    }

    fn hang_up(&mut self) {
        match self.queue_pair.take().map(Arc::try_unwrap) {
            Some(Ok(last)) => {
                last.connection.prepare_to_drop();
                drop(last);
                self.id.disconnect();
            }
            Some(Err(shared)) => shared.connection.disconnect(),
            None => {}
        }
    }

    fn next(&mut self) -> Option<CmEvent> {
        while self.known.is_none()
            && let Some(event) = self.id.channel().next()
        {
            self.known = self.react(event).unwrap_or_else(|failure| Some(CmEvent::Failed(warned(failure))));
            self.established |= matches!(self.known, Some(CmEvent::Established(_)));
        }
        self.known.take().or_else(|| match wait_readable(self.alarm.as_fd(), Some(Duration::ZERO)) {
            false => None,
            true if self.established => {
                // Before the check, so that a failure which this overwrites is still found.
                self.plan_check();
                Some(CmEvent::Check)
            }
            true => {
                let (limit, variable) =
                    (self.settings.connect_timeout, self.settings.profile.variable("connect_timeout"));
                Some(CmEvent::Failed(refuse!(FI_ETIMEDOUT, "a peer has not answered within {limit:?} ({variable})")))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_data_loses_its_padding_and_a_false_length_reads_no_further() {
        assert_eq!(unframe(&[&frame(b"weft")[..], &[0; 51]].concat()), b"weft");
        assert_eq!(unframe(&[200, 1, 2]), [1, 2]);
        assert_eq!(unframe(&[]), []);
    }
}
