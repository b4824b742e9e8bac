//! One link's queue pair on one rail, and how its two ends find each other.
//!
//! Each end announces how it is reached, connects when it has the other's announcement, and then says that it is ready.
//! Neither posts before the other has said so.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{
    note::Contact,
    rail::{DEPTHS, Rail},
};
use crate::{
    os::process,
    transport::verbs::{
        cm_driver,
        device::{CmId, CmOutcome, ConnectOptions, Connection, DeviceError, RdmaEvent, RdmaQp, RemoteMemory, Result},
    },
};

/// Far from any power of two, so that the generations spread over the packet numbers.
const PACKETS_PER_GENERATION: u32 = 0x9e_3779;

/// What a pair needs to know of its link.
pub struct PairSetup {
    pub id: Arc<CmId>,
    /// The link's place in the endpoint.
    pub index: usize,
    pub is_dialler: bool,
    pub options: ConnectOptions,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum PairStage {
    #[default]
    Idle,
    /// It waits for the peer's announcement, or its request.
    Announced,
    /// With the ticket for its request.
    Dialling([u64; 2]),
    /// It is connected, and waits for its first probe. On iWARP the other end may not speak before that.
    Probing,
    Ready,
    /// Since this time.
    Unavailable(Duration),
}

#[derive(Default)]
pub struct Pair {
    pub queue_pair: Option<RdmaQp>,
    pub stage: PairStage,
    /// What we announce while the stage is neither idle nor unavailable.
    contact: Option<Contact>,
    pub needs_announcing: bool,
    pub is_peer_ready: bool,
    pub peer_probe: RemoteMemory,
}

impl Pair {
    #[inline]
    pub fn is_up(&self) -> bool {
        self.stage == PairStage::Ready && self.is_peer_ready
    }

    pub fn is_unavailable(&self) -> bool {
        matches!(self.stage, PairStage::Unavailable(_))
    }

    pub fn contact(&self) -> Contact {
        if self.is_unavailable() { Contact::Unavailable } else { self.contact.unwrap_or(Contact::Idle) }
    }

    pub fn enter(&mut self, stage: PairStage) {
        (self.stage, self.needs_announcing) = (stage, true);
    }

    /// Makes our end, unless that has been done.
    pub fn begin(&mut self, rail: &mut Rail, setup: &PairSetup) -> Result<()> {
        if self.stage != PairStage::Idle {
            return Ok(());
        }
        self.contact = Some(match &rail.listener {
            None => Contact::Sibling(
                self.queue_pair.insert(RdmaQp::sibling(&setup.id, rail.queues.clone(), DEPTHS)?).number(),
            ),
            Some(_) if setup.is_dialler => Contact::Dialler,
            Some(_) => {
                let secret =
                    process::random().map_err(|errno| DeviceError { call: "getrandom", errno: errno as i32 })?;
                Contact::Listener(rail.listen()?, [setup.index as u64, secret])
            }
        });
        self.enter(PairStage::Announced);
        Ok(())
    }

    /// Follows the peer's announcement that it has made its end.
    pub fn meet(&mut self, rail: &mut Rail, setup: &PairSetup, contact: Contact, generation: u32) -> Result<()> {
        self.begin(rail, setup)?;
        match (self.stage, self.contact(), contact, &self.queue_pair, &rail.listener) {
            (PairStage::Announced, Contact::Sibling(_), Contact::Sibling(number), Some(sibling), _) => {
                let skip = generation.wrapping_add(1).wrapping_mul(PACKETS_PER_GENERATION);
                sibling.join(number, skip, setup.options.traffic_class)?;
                self.enter(PairStage::Ready);
            }
            (PairStage::Announced, Contact::Dialler, Contact::Listener(mut socket, ticket), _, Some(listener)) => {
                let own = rail.queues.domain.port().address;
                // A link-local scope means something only on its own host.
                if let (SocketAddr::V6(socket), SocketAddr::V6(own)) = (&mut socket, own) {
                    socket.set_scope_id(own.scope_id());
                }
                let id = Arc::new(CmId::unbound(&listener.events, setup.index as u64, own)?);
                let connection = Connection::new(id, rail.queues.clone(), DEPTHS, setup.options)?;
                connection.id().resolve_address(socket, setup.timeout)?;
                (self.queue_pair, self.stage) = (Some(RdmaQp::Dialled(connection)), PairStage::Dialling(ticket));
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes a request with the ticket that we have announced. Any other is refused, by dropping its id.
    pub fn accept(&mut self, rail: &Rail, setup: &PairSetup, id: CmId, ticket: [u64; 2]) -> Result<()> {
        if self.stage == PairStage::Announced && matches!(self.contact(), Contact::Listener(_, own) if own == ticket) {
            id.set_token(setup.index as u64);
            let connection = Connection::new(Arc::new(id), rail.queues.clone(), DEPTHS, setup.options)?;
            connection.accept(&[])?;
            self.queue_pair = Some(RdmaQp::Dialled(connection));
            self.enter(PairStage::Ready);
        }
        Ok(())
    }

    /// Takes an event of our own id, and says whether the connection has just come up.
    pub fn on_event(&mut self, event: &RdmaEvent, setup: &PairSetup) -> Result<bool> {
        let Some(RdmaQp::Dialled(connection)) = &self.queue_pair else { return Ok(false) };
        let ticket = if let PairStage::Dialling(ticket) = self.stage { Some(ticket) } else { None };
        let request = || ticket.into_iter().flatten().flat_map(u64::to_le_bytes).collect();
        match cm_driver::advance(event, connection.id(), Some(connection), setup.timeout, request)? {
            Some(CmOutcome::Established) if ticket.is_some() => self.stage = PairStage::Probing,
            None | Some(CmOutcome::Established) => return Ok(false),
            Some(CmOutcome::Failed(errno)) => return Err(DeviceError { call: "rdma_connect", errno }),
            Some(_) => return Err(DeviceError { call: "rdma_connect", errno: libc::ECONNRESET }),
        }
        Ok(true)
    }
}

/// The ticket in a request's data. Its first word is the link's place in the listening endpoint.
pub fn read_ticket(data: &[u8]) -> Option<[u64; 2]> {
    let [first, second, ..] = data.as_chunks().0 else { return None };
    Some([first, second].map(|word| u64::from_le_bytes(*word)))
}
