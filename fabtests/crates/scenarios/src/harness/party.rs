//! Message and datagram endpoints with all that they need. Their memory comes from one region, as devices demand.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::link::Plain;
use super::{Peer, SETTINGS, linger, until};
use crate::fabric::*;

const ARENA: usize = 1 << 20;
const ACCESS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// More private data than any provider has.
pub const DATA_ROOM: usize = 512;

/// What a scenario asks of such an endpoint.
#[derive(Clone, Copy)]
pub struct EndpointKind {
    pub endpoint: sys::fi_ep_type,
    pub caps: u64,
    pub format: u32,
    /// Another provider than the one under test.
    pub provider: Option<&'static str>,
}

pub const CONNECTED: EndpointKind =
    EndpointKind { endpoint: sys::fi_ep_type_FI_EP_MSG, caps: FI_MSG | FI_RMA, format: 0, provider: None };
pub const DATAGRAM: EndpointKind = EndpointKind { endpoint: sys::fi_ep_type_FI_EP_DGRAM, caps: FI_MSG, ..CONNECTED };

impl EndpointKind {
    pub fn hints(self) -> Info {
        let mut hints = Info::empty();
        (hints.caps, hints.addr_format) = (self.caps, self.format);
        hints.mode = sys::FI_RX_CQ_DATA | sys::FI_MSG_PREFIX;
        hints.fabric_mut().prov_name = owned_string(self.provider.unwrap_or(&SETTINGS.provider));
        hints.endpoint_mut().type_ = self.endpoint;
        hints.domain_mut().mr_mode =
            (sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY) as i32;
        hints
    }

    pub fn info(self) -> Info {
        // Upstream's datagram endpoints take no IP address.
        let node = Some(SETTINGS.host()).filter(|_| self.provider.is_none() || self.format != sys::FI_ADDR_IB_UD);
        Query { node, flags: node.map_or(0, |_| FI_SOURCE), ..Query::new(&self.hints()) }.first().expect("fi_getinfo")
    }

    pub fn resolve(self, host: &str, port: u16) -> Name {
        let (hints, service) = (self.hints(), port.to_string());
        let query = Query { node: Some(host), service: Some(&service), ..Query::new(&hints) };
        Name::destination(&query.first().expect("fi_getinfo"))
    }
}

fn next_event(events: &Events) -> Event {
    events.read(30_000 * SETTINGS.slowness as i32, DATA_ROOM).expect("an event")
}

pub struct Listener {
    pub passive: Passive,
    pub events: Events,
    pub domain: Arc<Domain>,
}

impl Listener {
    pub fn open(kind: EndpointKind) -> Self {
        let domain = Domain::open(kind.info()).unwrap();
        let listener = Self { passive: Passive::open(&domain).unwrap(), events: Events::open(&domain), domain };
        listener.passive.bind(&listener.events).and_then(|()| listener.passive.listen()).unwrap();
        listener
    }

    /// The next request, which has to carry this data.
    pub fn request(&self, data: &[u8]) -> Info {
        let event = next_event(&self.events);
        assert_eq!((event.kind, event.fid, &event.data[..]), (Ok(sys::FI_CONNREQ), self.passive.object.fid(), data));
        event.info.unwrap()
    }
}

/// Fields close in this order.
pub struct Party {
    pub endpoint: Endpoint,
    pub arena: Region,
    pub queue: Queue,
    pub events: Events,
    pub addresses: Option<AddressVector>,
    pub domain: Arc<Domain>,
    used: Cell<usize>,
    /// The contexts of the operations that have not ended, and the entries that nobody has taken.
    open: RefCell<Vec<u64>>,
    ended: RefCell<Vec<Entry>>,
    contexts: Cell<u64>,
}

impl Party {
    /// Opens and binds everything, and leaves the endpoint disabled.
    pub fn prepare(info: Info) -> Self {
        let domain = Domain::open(info).unwrap();
        let queue = Queue::open(&domain, sys::fi_cq_format_FI_CQ_FORMAT_DATA, sys::fi_wait_obj_FI_WAIT_FD, 0).unwrap();
        let (events, endpoint) = (Events::open(&domain), Endpoint::open(&domain, &domain.info).unwrap());
        let is_datagram = domain.info.endpoint().type_ == DATAGRAM.endpoint;
        let is_connected = domain.info.endpoint().type_ == CONNECTED.endpoint;
        let addresses = (!is_connected).then(|| AddressVector::open(&domain, sys::fi_av_type_FI_AV_MAP).unwrap());
        addresses.as_ref().map_or_else(|| endpoint.bind(&events.object, 0), |it| endpoint.bind(&it.object, 0)).unwrap();
        endpoint.bind(&queue.object, FI_SEND | FI_RECV).unwrap();
        let access = if is_datagram { FI_SEND | FI_RECV } else { ACCESS };
        let arena = Region::register(&domain, Buffer::blank(ARENA), access, 1, 0).unwrap();
        let (used, open, ended, contexts) = Default::default();
        Self { endpoint, arena, queue, events, addresses, domain, used, open, ended, contexts }
    }

    pub fn open(info: Info) -> Self {
        let party = Self::prepare(info);
        party.endpoint.enable().unwrap();
        party
    }

    pub fn calling(kind: EndpointKind, to: Name, data: &[u8]) -> Self {
        let party = Self::open(kind.info());
        party.endpoint.connect(to, data).unwrap();
        party
    }

    pub fn accepting(request: Info, data: &[u8]) -> Self {
        let party = Self::open(request);
        party.endpoint.accept(data).unwrap();
        party
    }

    pub fn is_on_device(&self) -> bool {
        self.domain.info.domain().mr_mode as u32 & sys::FI_MR_LOCAL != 0
    }

    pub fn event(&self) -> Event {
        let event = next_event(&self.events);
        assert_eq!(event.fid, self.endpoint.object.fid());
        event
    }

    pub fn expect_event(&self, kind: Result<u32>, data: &[u8]) {
        let event = self.event();
        assert_eq!((event.kind, &event.data[..]), (kind, data));
    }

    pub fn expect_no_event(&self) {
        assert_eq!(self.events.read(50 * SETTINGS.slowness as i32, DATA_ROOM).map(|event| event.kind), Err(FI_EAGAIN));
    }

    /// One `FI_SHUTDOWN`, after which every operation has had its one entry.
    pub fn expect_end(&self) {
        self.expect_event(Ok(sys::FI_SHUTDOWN), &[]);
        self.poll();
        assert_eq!(*self.open.borrow(), []);
        self.expect_no_event();
        self.poll();
    }

    /// Blank memory in the region, aligned to 8 bytes.
    pub fn memory(&self, len: usize) -> Buffer {
        self.arena.memory.part(self.used.replace(self.used.get() + len.next_multiple_of(8)), len)
    }

    pub fn payload(&self, len: usize, seed: u64) -> Buffer {
        let buffer = self.memory(len);
        buffer.fill(seed);
        buffer
    }

    pub fn window(&self, buffer: &Buffer) -> Window {
        self.arena.window.part(buffer.pointer() as usize - self.arena.memory.pointer() as usize, buffer.len())
    }

    pub fn exposed(&self, window: Window) -> Buffer {
        self.arena.memory.part((window.address - self.arena.window.address) as usize, window.len)
    }

    /// A request with the region's descriptor.
    pub fn to(&self, peer: Address) -> Request {
        Request { descriptor: self.arena.descriptor(), ..with(peer) }
    }

    pub fn poll(&self) {
        loop {
            let entries = match self.queue.read() {
                Err(FI_EAGAIN) => return,
                Err(FI_EAVAIL) => vec![self.queue.read_error().unwrap()],
                read => read.unwrap(),
            };
            for entry in entries {
                let place = self.open.borrow().iter().position(|&context| context == entry.context);
                self.open.borrow_mut().remove(place.unwrap_or_else(|| panic!("{entry:?} is of no open operation")));
                self.ended.borrow_mut().push(entry);
            }
        }
    }

    /// Gives the operation's context. Its buffers have to be in the region, or be refused.
    pub fn offer(&self, request: Request, transfer: Transfer) -> Result<u64> {
        let context = self.contexts.replace(self.contexts.get() + 8) + 8;
        until("room for an operation", || {
            // SAFETY: the region's memory outlives the endpoint.
            let posted = unsafe { self.endpoint.post(request, transfer, context) };
            Some(posted).filter(|posted| *posted != Err(FI_EAGAIN)).or_else(|| (self.poll(), None).1)
        })?;
        self.open.borrow_mut().extend(Some(context).filter(|_| !request.call.is_inject()));
        Ok(context)
    }

    pub fn post(&self, transfer: Transfer) -> u64 {
        self.offer(self.to(ANYONE), transfer).unwrap()
    }

    pub fn has_ended(&self, context: u64) -> bool {
        self.poll();
        !self.open.borrow().contains(&context)
    }

    pub fn wait(&self, context: u64) -> Entry {
        until("a completion", || {
            self.poll();
            self.ended.borrow_mut().extract_if(.., |entry| entry.context == context).next()
        })
    }

    pub fn finish(&self, context: u64) -> Entry {
        let entry = self.wait(context);
        assert_eq!(entry.error, None);
        entry
    }

    pub fn send(&self, peer: Address, len: usize, seed: u64) {
        self.finish(self.offer(self.to(peer), Transfer::Send(&[self.payload(len, seed)])).unwrap());
    }

    /// Posts a receive, and gives its context and memory.
    pub fn receive(&self, len: usize) -> (u64, Window) {
        let buffer = self.memory(len);
        (self.post(Transfer::Receive(std::slice::from_ref(&buffer))), self.window(&buffer))
    }

    /// The message has to fill the receive.
    pub fn expect(&self, (context, window): (u64, Window), seed: u64) -> Entry {
        let entry = self.finish(context);
        assert_eq!((entry.len, entry.flags & (FI_MSG | FI_RECV)), (window.len, FI_MSG | FI_RECV));
        self.exposed(window).assert_holds(seed);
        entry
    }

    /// Gives a wrong entry time to come.
    pub fn linger(&self) {
        linger(20);
        self.poll();
    }
}

thread_local! {
    /// The party of a peer process.
    static PARTY: RefCell<Option<Rc<Party>>> = const { RefCell::new(None) };
}

pub fn keep_party(party: Party) {
    PARTY.set(Some(Rc::new(party)));
}

/// In a peer's process, its party.
pub fn own_party() -> Rc<Party> {
    PARTY.with_borrow(Clone::clone).expect("an open party")
}

impl Peer {
    /// A process with a party, which makes progress only within the closures that it is handed.
    pub fn with_party(kind: EndpointKind, open: impl FnOnce() -> Party + Plain) -> Self {
        let peer = Self::spawn();
        peer.run_bare(move || {
            if let Some(provider) = kind.provider {
                // SAFETY: the process has one thread.
                unsafe { std::env::set_var("FI_PROVIDER", provider) };
            }
            keep_party(open());
        });
        peer
    }

    pub fn act<R: Plain>(&self, job: impl FnOnce(&Party) -> R + Plain) -> R {
        self.run_bare(move || job(&own_party()))
    }

    pub fn close_party(&self) {
        self.run_bare(|| PARTY.set(None));
    }
}

/// A party that has accepted a peer's connection.
pub fn connection(kind: EndpointKind) -> (Party, Peer) {
    let listener = Listener::open(kind);
    let name = listener.passive.name();
    let peer = Peer::with_party(kind, move || Party::open(kind.info()));
    let connected = peer.start_bare(move || {
        own_party().endpoint.connect(name, &[]).unwrap();
        own_party().expect_event(Ok(sys::FI_CONNECTED), &[]);
    });
    let party = Party::accepting(listener.request(&[]), &[]);
    party.expect_event(Ok(sys::FI_CONNECTED), &[]);
    connected.join();
    (party, peer)
}
