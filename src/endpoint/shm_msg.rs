//! `FI_EP_MSG` on shared memory: an engine with one peer, which a handshake supplies.

use std::sync::Arc;

use super::{
    base::Setup,
    bindings::Binding,
    connection::{MsgConnection, MsgTransport, PEER},
    engine_endpoint::EngineEndpoint,
};
use crate::{
    base::{Address, Error, Flags, Result},
    domain::{AddressVector, Domain},
    transport::{
        connector::{Connector, Request},
        shm::handshake::{DATA_SIZE, ShmConnector},
    },
};

struct ShmMsgTransport {
    connector: ShmConnector,
    endpoint: Arc<EngineEndpoint>,
    /// The engine's own. It gets the peer, as [`PEER`], when the connection is made.
    addresses: Arc<AddressVector>,
}

/// The setup's source names the connection. The engine under it gets a name of its own.
#[inline(never)]
pub fn open(
    domain: &Arc<Domain>,
    setup: Setup,
    request: Option<Request>,
) -> Result<(Arc<EngineEndpoint>, Arc<MsgConnection>)> {
    let (name, place) = (setup.source, setup.source.place);
    let setup = Setup { source: Address { place, ..Address::default() }, wants_port: false, ..setup };
    let (endpoint, addresses) = (EngineEndpoint::open(domain, setup)?, Arc::new(AddressVector::new(place)));
    endpoint.bind(Binding::Addresses(addresses.clone(), domain.clone()), Flags::empty())?;
    let requester = request.as_ref().map(|request| request.peer);
    let connector = match request {
        Some(request) => ShmConnector::incoming(&domain.settings, request, endpoint.name())?,
        None => ShmConnector::outgoing(&domain.settings, name, endpoint.name())?,
    };
    let transport = Box::new(ShmMsgTransport { connector, endpoint: endpoint.clone(), addresses });
    Ok((endpoint, MsgConnection::new(transport, DATA_SIZE, requester)))
}

impl MsgTransport for ShmMsgTransport {
    fn connector(&mut self) -> &mut dyn Connector {
        &mut self.connector
    }

    fn enable(&mut self) -> Result {
        self.endpoint.enable()
    }

    fn begin(&mut self) -> Result {
        self.addresses.insert(self.connector.peer_engine.ok_or(Error::FI_ENOTCONN)?, None)?;
        self.endpoint.control_engine(|engine| engine.reach(PEER)).unwrap_or(Err(Error::FI_ENOTCONN))
    }

    fn end(&mut self) -> bool {
        self.endpoint.control_engine(|engine| engine.try_sever()).unwrap_or(true)
    }
}
