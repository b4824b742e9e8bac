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
    let settings = endpoint.setup.settings(&endpoint.domain);
    let connector = VerbsConnector::open(&settings, protection.port(), endpoint.setup.source, caller)?;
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
            if let Some(work) = &mut state.work {
                // Only a failed queue pair gives back a shared receive that it has begun to fill.
                if state.protection.port().acknowledges_late() && !work.is_stopped() && work.shared.is_none() {
                    work.pair = NativeQueuePair::Destroyed;
                    self.connector.hang_up();
                }
                work.stop(&mut state.report);
            }
            wake_all(&state.waiters);
        });
        true
    }
}
