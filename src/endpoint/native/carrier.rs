//! `FI_EP_MSG` on an RDMA device: a native endpoint whose queue pair rdma_cm connects.

use std::sync::Arc;

use super::{Native, work::Pair};
use crate::{
    base::{Address, Result},
    endpoint::{
        Endpoint,
        connected::{Connected, MsgTransport},
    },
    transport::{connector::Request, verbs::connector::VerbsConnector},
};

pub struct Remote(VerbsConnector);

impl Connected<Remote> {
    pub fn over_device(data: Native, name: Address, request: Option<Request>) -> Result<Self> {
        let (peer, caller) = request.map(|request| (request.peer, request.caller)).unzip();
        let port = data.state.control().protection.port().clone();
        let line = VerbsConnector::open(&data.domain.settings, &port, name, caller)?;
        Ok(Self::new(Remote(line), Arc::new(data), peer))
    }
}

impl MsgTransport for Remote {
    type Connector = VerbsConnector;
    type Data = Native;

    fn line(&mut self) -> &mut VerbsConnector {
        &mut self.0
    }

    fn enable(&mut self, data: &Arc<Native>) -> Result {
        data.bindings.lock().check(false)?;
        data.equip(|queues, depths| self.0.equip(queues, depths).map(Pair::Connected))?;
        data.enable()
    }

    fn begin(&mut self, _: &Native) -> Result {
        Ok(())
    }

    fn check(&mut self, data: &Native) -> bool {
        let state = &mut *data.state.control();
        state.progress();
        state.work.as_mut().is_some_and(|work| work.probe(&state.report))
    }

    fn end(&mut self, data: &Native) -> bool {
        let state = &mut *data.state.control();
        state.work.iter_mut().for_each(|work| work.stop(&mut state.report));
        state.wake_waiters();
        true
    }
}
