//! `FI_EP_MSG` on an RDMA device: a native endpoint whose queue pair rdma_cm connects.

use std::sync::Arc;

use super::{NativeEndpoint, NativeState, work::NativeQueuePair};
use crate::{
    base::Result,
    endpoint::{
        base::wake_all,
        connection::{MsgConnection, MsgTransport},
    },
    transport::{
        connector::{Connector, Request},
        verbs::{
            connector::{DATA_SIZE, VerbsConnector},
            device::ProtectionDomain,
        },
    },
};

struct VerbsMsgTransport {
    connector: VerbsConnector,
    endpoint: Arc<NativeEndpoint>,
}

/// Makes the connection of an endpoint that has no queue pair yet.
#[inline(never)]
pub fn connection(
    endpoint: &Arc<NativeEndpoint>,
    protection: &ProtectionDomain,
    request: Option<Request>,
) -> Result<Arc<MsgConnection>> {
    let (requester, caller) = request.map(|request| (request.peer, request.caller)).unzip();
    let connector = VerbsConnector::open(&endpoint.domain.settings, protection.port(), endpoint.setup.source, caller)?;
    Ok(MsgConnection::new(Box::new(VerbsMsgTransport { connector, endpoint: endpoint.clone() }), DATA_SIZE, requester))
}

impl MsgTransport for VerbsMsgTransport {
    fn connector(&mut self) -> &mut dyn Connector {
        &mut self.connector
    }

    fn enable(&mut self) -> Result {
        let Self { connector, endpoint } = self;
        endpoint.bindings.lock().check(false)?;
        endpoint.create_queue_pair(|queues, depths| connector.equip(queues, depths).map(NativeQueuePair::Connected))?;
        endpoint.enable()
    }

    fn check(&mut self) -> bool {
        let probe = |state: &mut NativeState| {
            state.progress();
            state.work.as_mut().is_some_and(|work| work.probe(&state.report))
        };
        self.endpoint.control(probe) == Some(true)
    }

    fn end(&mut self) -> bool {
        self.endpoint.control(|state| {
            state.work.iter_mut().for_each(|work| work.stop(&mut state.report));
            wake_all(&state.waiters);
        });
        true
    }
}
