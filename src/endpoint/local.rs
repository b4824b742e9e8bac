//! `FI_EP_MSG` on shared memory: a reliable endpoint with one peer, which a handshake supplies.

use std::sync::Arc;

use super::{
    Binding, Endpoint, EngineEndpoint, Setup,
    connected::{Connected, MsgTransport, PEER},
};
use crate::{
    base::{Address, Error, Flags, Result},
    domain::{AddressVector, Domain},
    transport::{connector::Request, shm::handshake::ShmConnector},
};

pub struct Local {
    line: ShmConnector,
    addresses: Arc<AddressVector>,
}

impl Connected<Local> {
    /// The setup's source names the connection. The engine under it gets a name of its own.
    pub fn over_shared_memory(domain: &Arc<Domain>, setup: Setup, request: Option<Request>) -> Result<Self> {
        let (name, place) = (setup.source, setup.source.place);
        let setup = Setup { source: Address { place, ..Address::default() }, wants_port: false, ..setup };
        let (data, addresses) = (EngineEndpoint::open(domain.clone(), setup)?, Arc::new(AddressVector::new(place)));
        data.bind(Binding::Addresses(addresses.clone(), domain.clone()), Flags::empty())?;
        let caller = request.as_ref().map(|request| request.peer);
        let line = match request {
            Some(request) => ShmConnector::incoming(&domain.settings, request, data.name())?,
            None => ShmConnector::outgoing(&domain.settings, name, data.name())?,
        };
        Ok(Self::new(Local { line, addresses }, Arc::new(data), caller))
    }
}

impl MsgTransport for Local {
    type Connector = ShmConnector;
    type Data = EngineEndpoint;

    fn line(&mut self) -> &mut ShmConnector {
        &mut self.line
    }

    fn enable(&mut self, data: &Arc<EngineEndpoint>) -> Result {
        data.enable()
    }

    fn begin(&mut self, data: &EngineEndpoint) -> Result {
        self.addresses.insert(self.line.peer_engine.ok_or(Error::FI_ENOTCONN)?, None)?;
        data.control(|engine| engine.reach(PEER)).unwrap_or(Err(Error::FI_ENOTCONN))
    }

    fn end(&mut self, data: &EngineEndpoint) -> bool {
        data.control(|engine| engine.try_sever()).unwrap_or(true)
    }
}
